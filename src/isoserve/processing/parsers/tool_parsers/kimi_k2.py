"""The tool calls of Kimi K2."""

from collections.abc import Sequence

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.scanner import ParseStep, Scanner
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import (
    ToolParser,
    arguments_rule,
    expect_tag_or_end,
    read_name,
    repeated,
)

SECTION_BEGIN, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL_BEGIN, _ARGUMENTS, _CALL_END = (
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
)


class KimiK2ToolParser(ToolParser):
    """Parses a list of calls, each an id such as `functions.NAME:0` and JSON arguments."""

    start_markers = (SECTION_BEGIN,)
    fallback_markers = (_CALL_BEGIN,)
    other_markers = (_SECTION_END, _CALL_BEGIN, _ARGUMENTS, _CALL_END)

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        yield from scanner.skip(SECTION_BEGIN)
        while True:
            yield from scanner.expect(_CALL_BEGIN)
            call_id = yield from read_name(scanner)
            yield from scanner.expect(_ARGUMENTS)
            calls.open(call_id.removeprefix("functions.").rpartition(":")[0])
            yield from scanner.value(calls.arguments)
            yield from expect_tag_or_end(scanner)
            calls.close()
            yield from scanner.skip(_CALL_END)
            if (yield from scanner.skip(_SECTION_END)) or not (yield from scanner.has(_CALL_BEGIN)):
                return

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        middle = f"/[0-9]{{1,6}}/ {grammar.literal(_ARGUMENTS)}"
        named = grammar.either(
            f"{quote(f'functions.{tool.name}:')} {middle} {arguments_rule(grammar, tool)}" for tool in tools
        )
        call = grammar.rule(f"{grammar.literal(_CALL_BEGIN)} {named} {grammar.literal(_CALL_END)}")
        return f"{repeated(call, quote(''), parallel)} {grammar.literal(_SECTION_END)}"

    def new_id(self, name: str, index: int) -> str:
        """The template shows the model a past call's id in place of its name."""
        return f"functions.{name}:{index}"
