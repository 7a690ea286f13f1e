"""The XML-like tool calls of Qwen3-Coder and Qwen3.5."""

from collections.abc import Sequence
from functools import partial

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.literals import encode_json
from isoserve.processing.parsers.scanner import SPACE, ParseError, ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import arguments_rule, read_name
from isoserve.processing.parsers.tool_parsers.hermes import HermesToolParser
from isoserve.processing.parsers.tool_parsers.parameter_types import allowed_types, convert_value
from isoserve.processing.parsers.tool_parsers.qwen3_parameters import read_parameters
from isoserve.processing.parsers.tool_parsers.unquoted import stream_value, value_rule


class Qwen3CoderToolParser(HermesToolParser):
    """Parses `<tool_call><function=N><parameter=K>V</parameter></function></tool_call>`.

    Strings have no quotes. If a schema is more than a list of parameters, the grammar makes the model write
    all the arguments as one JSON object.
    """

    fallback_markers = ("<function=",)

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        if (yield from scanner.has("<tool_call>")):
            yield from super().read(scanner, calls)
            return
        # With no `<tool_call>` before it, the text is a call only if it names one of the request's tools.
        yield from self._read_function(scanner, calls, unmarked=True)
        calls.close()
        yield from scanner.skip("</tool_call>")

    def _read_call(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        # These models sometimes fall back on the JSON syntax of their predecessors.
        if (yield from scanner.has("{")):
            yield from super()._read_call(scanner, calls)
        else:
            yield from self._read_function(scanner, calls, unmarked=False)

    def _read_function(self, scanner: Scanner, calls: ToolCallWriter, unmarked: bool) -> ParseStep[None]:
        yield from scanner.expect("<function=")
        name = yield from read_name(scanner)
        if unmarked and name not in calls.tools:
            raise ParseError
        if not (yield from scanner.skip(">")) and (yield from scanner.peek()) != "<":
            raise ParseError
        calls.open(name)
        tool, schemas = calls.tools.get(name) or Tool(name, {}, False), calls.parameter_schemas(name)
        yield from scanner.take_while(SPACE)
        if (yield from scanner.has("{")):
            yield from scanner.value(calls.arguments)
            yield from scanner.expect("</function>")
        elif calls.streaming:
            yield from self._stream_parameters(scanner, calls, tool)
            yield from scanner.expect("</function>")
        else:
            texts = yield from read_parameters(scanner, schemas)
            arguments = {
                key: convert_value(text, allowed_types(schemas.get(key), tool.parameters))
                for key, text in texts.items()
            }
            calls.arguments(encode_json(arguments))

    def _stream_parameters(self, scanner: Scanner, calls: ToolCallWriter, tool: Tool) -> ParseStep[None]:
        """Pass on the parameters as they arrive. A grammar guarantees that their tags are well formed."""
        separator = "{"
        while (yield from scanner.skip("<parameter=")):
            key = yield from collect(partial(scanner.until, (">",)))
            yield from scanner.expect(">")
            calls.arguments(f"{separator}{encode_json(key)}: ")
            separator = ", "
            if (yield from scanner.has("\n")):
                scanner.take(1)
            yield from stream_value(scanner, calls, tool, key, ("\n</parameter>", "</parameter>"))
            yield from scanner.expect("</parameter>")
        calls.arguments("{}" if separator == "{" else "}")

    def _call_rule(self, grammar: GrammarBuilder, tools: Sequence[Tool]) -> str:
        # Without the bans, a model that forgot `</parameter>` would write the next tags into the value.
        text = grammar.rule(grammar.until("</parameter>", ["<parameter=", "\n<parameter", "\n</function"]))
        named = [f"{quote(tool.name + '>')} {self._parameters_rule(grammar, tool, text)}" for tool in tools]
        return f'"\\n<function=" {grammar.either(named)} "\\n</function>"'

    def _parameters_rule(self, grammar: GrammarBuilder, tool: Tool, text: str) -> str:
        if not tool.strict:
            return f'("\\n<parameter=" /[^>\\n]+>/ {text})*'
        flat_parameters = tool.flat_parameters()
        if flat_parameters is None:
            return f'"\\n" {arguments_rule(grammar, tool)}'
        items = []
        for key, (schema, required) in flat_parameters.items():
            value = value_rule(grammar, schema, "\n</parameter>", text)
            head = quote(f"\n<parameter={key}>\n")
            items.append(grammar.rule(f"{head} {value}") + ("" if required else "?"))
        return " ".join(items)
