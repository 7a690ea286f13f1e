"""Tool calls written as a Python list of calls, as in Llama 3.2, LFM2 and OLMo 3."""

from collections.abc import Sequence

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.literals import encode_json, parse_literal
from isoserve.processing.parsers.scanner import SPACE, ParseError, ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import (
    ToolParser,
    arguments_rule,
    listed,
    read_name,
    repeated,
)


class PythonicToolParser(ToolParser):
    """Parses a reply that is exactly `[f(a=1, b="x"), g()]`.

    A grammar makes the model write the values as JSON. If a schema is more than a list of parameters, the
    grammar makes it write `f(**{...})`.
    """

    start_markers = ("[",)
    calls_may_follow_text = False

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        yield from self._read_list(scanner, calls)
        yield from scanner.take_while(SPACE)
        if (yield from scanner.peek()):
            raise ParseError
        calls.close()

    def _read_list(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        yield from scanner.expect("[")
        while True:
            yield from self._read_call(scanner, calls)
            more = yield from scanner.skip(",")
            if (yield from scanner.skip("]")):
                # Some models write each call in a list of its own.
                if not (yield from scanner.skip("[")):
                    break
            elif not more:
                raise ParseError

    def _read_call(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        name = yield from read_name(scanner)
        yield from scanner.expect("(")
        calls.open(name)
        yield from self._read_arguments(scanner, calls)

    def _read_arguments(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        if (yield from scanner.skip("**")):
            yield from scanner.value(calls.arguments)
            yield from scanner.expect(")")
            return
        separator, keys = "{", set()
        while not (yield from scanner.skip(")")):
            key = yield from read_name(scanner)
            if key in keys:
                raise ParseError
            keys.add(key)
            yield from scanner.expect("=")
            value = parse_literal((yield from collect(scanner.value)), python_escapes=True)
            calls.arguments(f"{separator}{encode_json(key)}: {encode_json(value)}")
            separator = ", "
            if not key or not ((yield from scanner.skip(",")) or (yield from scanner.has(")"))):
                raise ParseError
        calls.arguments("{}" if separator == "{" else "}")

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        return repeated(self._call_rule(grammar, tools), '", "', parallel) + ' "]"'

    def _call_rule(self, grammar: GrammarBuilder, tools: Sequence[Tool]) -> str:
        return grammar.either(
            [f'{quote(t.name + "(")} {self._arguments_rule(grammar, t)} ")"' for t in tools]
        )

    def _arguments_rule(self, grammar: GrammarBuilder, tool: Tool) -> str:
        if not tool.strict:
            return grammar.rule(repeated(grammar.rule(f"/\\w+=/ {grammar.json({})}"), '", "', True)) + "?"
        flat_parameters = tool.flat_parameters()
        if flat_parameters is None:
            return f'"**" {arguments_rule(grammar, tool)}'
        items = [
            (f"{quote(key + '=')} {grammar.json(schema)}", required)
            for key, (schema, required) in flat_parameters.items()
        ]
        return listed(grammar, items, ", ")


class Lfm2ToolParser(PythonicToolParser):
    """Parses `<|tool_call_start|>[f(a=1), g()]<|tool_call_end|>`."""

    start_markers = ("<|tool_call_start|>",)
    other_markers = ("<|tool_call_end|>",)
    calls_may_follow_text = True

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        yield from scanner.expect(*self.start_markers)
        yield from self._read_list(scanner, calls)
        calls.close()
        yield from scanner.skip(*self.other_markers)

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        return f'"[" {super().rule(grammar, tools, parallel)} {grammar.literal(*self.other_markers)}'


class Olmo3ToolParser(PythonicToolParser):
    """Parses `<function_calls>f(a=1)</function_calls>`, with each call on a line of its own."""

    start_markers = ("<function_calls>",)
    other_markers = ("</function_calls>",)
    calls_may_follow_text = True

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        yield from scanner.expect(*self.start_markers)
        while True:
            yield from self._read_call(scanner, calls)
            if (yield from scanner.skip(*self.other_markers)) or not (yield from scanner.peek()):
                break
        calls.close()

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        calls = repeated(self._call_rule(grammar, tools), quote("\n"), parallel)
        return f"{calls} {grammar.literal(*self.other_markers)}"
