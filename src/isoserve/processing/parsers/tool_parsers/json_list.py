"""Tool calls that are a JSON list after a marker, as in Granite 3 and Phi-4-mini."""

from collections.abc import Sequence

from isoserve.processing.grammar.builder import GrammarBuilder
from isoserve.processing.parsers.scanner import ParseStep, Scanner
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import ToolParser, repeated
from isoserve.processing.parsers.tool_parsers.json_call import json_call_rule, read_json_calls


class GraniteToolParser(ToolParser):
    """Parses `<|tool_call|>[{"name": N, "arguments": {...}}]`. Granite 3.1 writes `<tool_call>`."""

    start_markers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")
    # This is the grammar of the text between the first start marker and the first call's first key.
    _opening = '"[{"'

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        for marker in self.start_markers:
            yield from scanner.skip(marker)
        yield from read_json_calls(scanner, calls)
        calls.close()

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        calls = repeated(json_call_rule(grammar, tools), '", {"', parallel)
        return f'{self._opening} {calls} "]"'


class Phi4MiniToolParser(GraniteToolParser):
    """Parses `functools[{"name": N, "arguments": {...}}]`, or the same list after `<|tool_call|>`."""

    start_markers = ("functools[", "<|tool_call|>")
    _opening = '"{"'
