"""The tool calls of Mistral's models."""

import secrets
import string
from collections.abc import Sequence

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.scanner import ParseError, ParseStep, Scanner
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import ToolParser, arguments_rule, read_name, repeated
from isoserve.processing.parsers.tool_parsers.json_call import json_call_rule, read_json_calls


class MistralToolParser(ToolParser):
    """Parses `[TOOL_CALLS][{"name": N, "arguments": {...}}]` and the newer `[TOOL_CALLS]N[ARGS]{...}`."""

    start_markers = ("[TOOL_CALLS]",)
    other_markers = ("[ARGS]", "[CALL_ID]")

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        while (yield from scanner.skip("[TOOL_CALLS]")):
            pass
        if (yield from scanner.peek()) in ("[", "{"):
            yield from read_json_calls(scanner, calls)
            calls.close()
            return
        calls.open((yield from read_name(scanner)))
        if (yield from scanner.skip("[CALL_ID]")):
            yield from read_name(scanner)
        yield from scanner.skip("[ARGS]")
        yield from scanner.value(calls.arguments)
        while (yield from scanner.has("}")):
            scanner.take(1)
        # Any of these means that the model closed its arguments too early.
        if (yield from scanner.peek()) in (",", "{", '"'):
            raise ParseError
        calls.close()

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        # Version 11 of the tokenizer introduced both the [ARGS] token and the newer syntax.
        if grammar.tokenizer.token_of("[ARGS]") is None:
            calls = repeated(json_call_rule(grammar, tools), '", {"', parallel)
            return f'" "? "[{{" {calls} "]"'
        marker = grammar.literal("[ARGS]")
        call = grammar.either([f"{quote(t.name)} {marker} {arguments_rule(grammar, t)}" for t in tools])
        return repeated(call, grammar.literal("[TOOL_CALLS]"), parallel)

    def new_id(self, name: str, index: int) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
