"""The tool calls of Gemma 4."""

import re
from collections.abc import Sequence
from functools import partial

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.literals import encode_json
from isoserve.processing.parsers.scanner import SPACE, ParseError, ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import (
    ToolParser,
    arguments_rule,
    expect_tag_or_end,
    listed,
    read_name,
    repeated,
)
from isoserve.processing.parsers.tool_parsers.unquoted import is_unquoted, stream_string, value_rule

CALL_OPEN, _CALL_CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
# This matches a bare key, a number, `true`, `false` or `null`.
_WORD = re.compile(r'[^,:{}\[\]<"]*')
_PUNCTUATION = {",": ", ", ":": ": ", "{": "{", "}": "}", "[": "[", "]": "]"}
# Under a grammar, the arguments of a tool that is not strict can nest this deep.
_MAX_DEPTH = 8


class Gemma4ToolParser(ToolParser):
    """Parses `<|tool_call>call:N{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`.

    That is JSON with bare keys, and with a token around each string, in which nothing is escaped. Plain JSON
    is read too, because a grammar has the model write that for a value whose schema is not a simple string.
    """

    start_markers = (CALL_OPEN,)
    other_markers = (_CALL_CLOSE, _QUOTE)

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        yield from scanner.expect(CALL_OPEN, "call:")
        calls.open((yield from read_name(scanner)))
        yield from scanner.expect("{")
        calls.arguments("{")
        depth = 1
        while depth:
            yield from scanner.take_while(SPACE)
            character = yield from scanner.peek()
            if character in _PUNCTUATION:
                depth += (character in "{[") - (character in "]}")
                calls.arguments(_PUNCTUATION[scanner.take(1)])
            elif character == '"':
                yield from scanner.value(calls.arguments)
            elif (yield from scanner.skip(_QUOTE)):
                yield from stream_string(scanner, calls, (_QUOTE,))
                yield from scanner.expect(_QUOTE)
            elif word := (yield from collect(partial(scanner.take_while, _WORD))).strip():
                # A word before a colon is a key, which JSON quotes.
                calls.arguments(encode_json(word) if (yield from scanner.has(":")) else word)
            else:
                raise ParseError
        yield from expect_tag_or_end(scanner)
        calls.close()
        yield from scanner.skip(_CALL_CLOSE)

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        text = grammar.rule(grammar.until(_QUOTE))
        any_object = "" if all(tool.strict for tool in tools) else _any_object_rule(grammar, text)
        named = grammar.either(
            f"{quote('call:' + tool.name)} {_strict_rule(grammar, tool, text) if tool.strict else any_object}"
            for tool in tools
        )
        call = grammar.rule(f"{named} {grammar.literal(_CALL_CLOSE)}")
        return repeated(call, grammar.literal(CALL_OPEN), parallel)


def _strict_rule(grammar: GrammarBuilder, tool: Tool, text: str) -> str:
    """Return the grammar of a strict tool's arguments. `text` matches a string and its closing token."""
    parameters = tool.flat_parameters()
    if parameters is None or any(":" in key for key in parameters):
        return arguments_rule(grammar, tool)
    items = []
    for key, (schema, required) in parameters.items():
        mark = _QUOTE if is_unquoted(schema) else ""
        item = f"{quote(key + ':')} {grammar.literal(mark)} {value_rule(grammar, schema, mark, text)}"
        items.append((item, required))
    return f'"{{" {listed(grammar, items, ",")} "}}"'


def _any_object_rule(grammar: GrammarBuilder, text: str) -> str:
    """Return the grammar of any object in Gemma's syntax. Each pass of the loop adds a level of nesting."""
    number = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/"
    value = scalar = grammar.either([f"{grammar.literal(_QUOTE)} {text}", number, "/true|false|null/"])
    for _ in range(_MAX_DEPTH):
        members = repeated(grammar.rule(rf"/[\w$.-]+:/ {value}"), '","', True)
        mapping = grammar.rule(f'"{{" ({members})? "}}"')
        value = grammar.either([scalar, mapping, f'"[" ({repeated(value, quote(","), True)})? "]"'])
    return mapping
