"""The tool calls of GLM, MiniMax and DeepSeek-V3.2, which put each argument between tags."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.literals import encode_json, parse_literal
from isoserve.processing.parsers.scanner import SPACE, ParseError, ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import ToolParser, arguments_rule, read_name, repeated
from isoserve.processing.parsers.tool_parsers.parameter_types import allowed_types, convert_value
from isoserve.processing.parsers.tool_parsers.unquoted import (
    is_unquoted,
    stream_string,
    stream_value,
    value_rule,
)

# This special token starts the name of each of DeepSeek-V3.2's tags.
DSML = "\uff5cDSML\uff5c"


class TaggedToolParser(ToolParser):
    """Parses a call of the shape `call_open NAME name_close {argument} call_close`.

    An argument is `key_open KEY key_close value_open VALUE value_close`. If a schema is more than a list of
    parameters, the grammar makes the model write all the arguments as one JSON object.
    """

    call_open: str
    name_close: str
    call_close: str
    key_open: str
    key_close: str
    value_open: str
    value_close: str
    block_close = ""
    """The end of a list of calls. Without one, each call is a block of its own."""
    line_break = "\n"
    """What the model writes before each call, each argument and each closing tag of a call or a block."""

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        if not self.block_close:
            yield from self._read_call(scanner, calls)
            return
        yield from scanner.expect(self.start_markers[0])
        while True:
            yield from self._read_call(scanner, calls)
            if (yield from scanner.skip(self.block_close)) or not (yield from scanner.has(self.call_open)):
                return

    def _read_call(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        yield from scanner.expect(self.call_open)
        name = yield from read_name(scanner)
        yield from scanner.expect(self.name_close)
        calls.open(name)
        yield from scanner.take_while(SPACE)
        if (yield from scanner.has("{")):
            yield from scanner.value(calls.arguments)
        else:
            yield from self._read_arguments(scanner, calls, calls.tools.get(name) or Tool(name, {}, False))
        yield from scanner.expect(self.call_close)
        calls.close()

    def _read_arguments(self, scanner: Scanner, calls: ToolCallWriter, tool: Tool) -> ParseStep[None]:
        keys: set[str] = set()
        while (yield from scanner.skip(self.key_open)):
            key = yield from collect(partial(scanner.until, (self.key_close,)))
            if key in keys and not calls.streaming:
                raise ParseError
            calls.arguments(f"{', ' if keys else '{'}{encode_json(key)}: ")
            keys.add(key)
            yield from scanner.expect(self.key_close)
            yield from self._read_value(scanner, calls, tool, key)
            yield from scanner.expect(self.value_close)
        calls.arguments("}" if keys else "{}")

    def _read_value(self, scanner: Scanner, calls: ToolCallWriter, tool: Tool, key: str) -> ParseStep[None]:
        yield from scanner.expect(self.value_open)
        if calls.streaming:
            yield from stream_value(scanner, calls, tool, key, self._value_ends)
            return
        text = yield from collect(partial(scanner.until, self._value_ends))
        types = allowed_types(calls.parameter_schemas(tool.name).get(key), tool.parameters)
        calls.arguments(encode_json(convert_value(text, types)))

    @property
    def _value_ends(self) -> tuple[str, str]:
        """A value stops at the next key too, so that a missing closing tag is an error."""
        return self.value_close, self.key_open

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        text = grammar.rule(grammar.until(self.value_close, [self.key_open]))
        named = grammar.either(
            f"{quote(tool.name + self.name_close)} {self._arguments_rule(grammar, tool, text)}"
            for tool in tools
        )
        call = grammar.rule(f"{named} {grammar.literal(self.line_break + self.call_close)}")
        opening = grammar.literal(self.line_break + self.call_open)
        calls = repeated(call, opening, parallel)
        if not self.block_close:
            return calls
        return f"{opening} {calls} {grammar.literal(self.line_break + self.block_close)}"

    def _arguments_rule(self, grammar: GrammarBuilder, tool: Tool, text: str) -> str:
        """Return the grammar of a call's arguments. `text` matches any string and the tag that closes it."""
        opening = grammar.literal(self.line_break + self.key_open)
        if not tool.strict:
            return f'({opening} /[^<>"\\n]+/ {self._any_value_rule(grammar, text)})*'
        parameters = tool.flat_parameters()
        if parameters is None:
            return f"{quote(self.line_break)} {arguments_rule(grammar, tool)}"
        return " ".join(
            grammar.rule(
                f"{opening} {quote(key)} {grammar.literal(self._before_value(schema))} "
                + value_rule(grammar, schema, self.value_close, text)
            )
            + ("" if required else "?")
            for key, (schema, required) in parameters.items()
        )

    def _before_value(self, schema: Any) -> str:
        """Return the text between a key and its value."""
        return self.key_close + self.value_open

    def _any_value_rule(self, grammar: GrammarBuilder, text: str) -> str:
        """Return the grammar of all that follows a key, for a tool that is not strict."""
        return f"{grammar.literal(self._before_value(None))} {text}"


class Glm47ToolParser(TaggedToolParser):
    """Parses `<tool_call>N<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`."""

    call_open, name_close, call_close = "<tool_call>", "", "</tool_call>"
    key_open, key_close, value_open, value_close = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    start_markers = (call_open,)
    other_markers = (call_close, key_open, key_close, value_open, value_close)
    line_break = ""


class Glm45ToolParser(Glm47ToolParser):
    """GLM-4.5 and 4.6 put each tag on a line of its own. Both parsers read both forms."""

    line_break = "\n"

    def _before_value(self, schema: Any) -> str:
        return f"{self.key_close}\n{self.value_open}"


class MiniMaxM2ToolParser(TaggedToolParser):
    """Parses `<minimax:tool_call><invoke name="N"><parameter name="K">V</parameter></invoke>...`."""

    call_open, name_close, call_close = '<invoke name="', '">', "</invoke>"
    key_open, key_close, value_open, value_close = '<parameter name="', '"', ">", "</parameter>"
    block_close = "</minimax:tool_call>"
    start_markers = ("<minimax:tool_call>",)
    other_markers = (block_close,)


class DeepSeekV32ToolParser(TaggedToolParser):
    """Parses DeepSeek's markup language, in which each parameter's tag says whether its value is a string."""

    call_open, name_close, call_close = f'<{DSML}invoke name="', '">', f"</{DSML}invoke>"
    key_open, key_close, value_close = f'<{DSML}parameter name="', '"', f"</{DSML}parameter>"
    block_close = f"</{DSML}function_calls>"
    start_markers = (f"<{DSML}function_calls>",)
    other_markers = (DSML,)

    def _read_value(self, scanner: Scanner, calls: ToolCallWriter, tool: Tool, key: str) -> ParseStep[None]:
        if (yield from scanner.skip('string="true">')):
            yield from stream_string(scanner, calls, self._value_ends)
            return
        yield from scanner.expect('string="false">')
        if calls.streaming:
            yield from scanner.value(calls.arguments)
        else:
            text = yield from collect(partial(scanner.until, self._value_ends))
            calls.arguments(encode_json(parse_literal(text)))

    def _before_value(self, schema: Any) -> str:
        return f'" string="{"true" if is_unquoted(schema) else "false"}">'

    def _any_value_rule(self, grammar: GrammarBuilder, text: str) -> str:
        return grammar.either(
            f"{quote(self._before_value(schema))} {value_rule(grammar, schema, self.value_close, text)}"
            for schema in ({"type": "string"}, {})
        )
