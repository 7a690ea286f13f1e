"""The harmony format of gpt-oss, in which a reply is a series of messages.

A message is a header, `<|message|>`, a text and an end token. The header names a channel: `analysis` holds
reasoning, and `final` and `commentary` hold content. A header that also names a recipient makes the message a
tool call, which ends the reply.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.scanner import ParseError, ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import NAME_PATTERN, Tool, ToolCallWriter
from isoserve.processing.parsers.tool_parsers.base import ToolParser, arguments_rule, expect_tag_or_end

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
ENDS = (END, CALL, RETURN)
ASSISTANT = START + "assistant"

_CHANNEL_NAME = re.compile(re.escape(CHANNEL) + r"\s*(\w*)")
_RECIPIENT = re.compile(rf"\bto=({NAME_PATTERN.pattern})")
_CALL_HEADER = f"{CHANNEL}commentary to=functions."


class Header(NamedTuple):
    channel: str
    # The name of the tool that the message calls, if it calls one.
    tool: str | None


def parse_header(text: str) -> Header:
    """Read a message's header, in which the recipient may stand before the channel or after it."""
    channel, recipient = _CHANNEL_NAME.search(text), _RECIPIENT.search(text)
    tool = recipient[1].removeprefix("functions.") if recipient and recipient[1] != "assistant" else None
    return Header(channel[1] if channel else "final", tool)


def read_call(scanner: Scanner, calls: ToolCallWriter, name: str) -> ParseStep[None]:
    """Parse the text of a message to the tool `name`."""
    calls.open(name)
    yield from scanner.value(calls.arguments)
    yield from expect_tag_or_end(scanner)
    calls.close()


class HarmonyToolParser(ToolParser):
    """Parses `<|channel|>commentary to=functions.N <|constrain|>json<|message|>{...}`."""

    start_markers = (_CALL_HEADER,)
    other_markers = MARKERS

    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        header = parse_header((yield from collect(partial(scanner.until, (MESSAGE,)))))
        yield from scanner.expect(MESSAGE)
        if header.tool is None:
            raise ParseError
        yield from read_call(scanner, calls, header.tool)
        yield from scanner.skip(CALL)

    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        rest = grammar.literal(f"{CONSTRAIN}json{MESSAGE}")
        return grammar.either(
            f"{quote(tool.name + ' ')} {rest} {arguments_rule(grammar, tool)}" for tool in tools
        )


def reply_rule(
    grammar: GrammarBuilder,
    answer: str | None,
    calls: str | None,
    forced: bool,
    budget: int | None,
    eos_ids: Sequence[int],
) -> str:
    """Return the grammar of a whole reply: reasoning of at most `budget` tokens, then an answer or a call.

    `answer` is the rule of the final text, or None for any text. `calls` is `HarmonyToolParser.rule`.
    With `forced`, the reply must end in a call.
    """
    markers = [token for token in map(grammar.tokenizer.token_of, MARKERS) if token is not None]
    # This matches any one token except a marker or an end token.
    any_token = f"<[^{','.join(map(str, sorted({*markers, *eos_ids})))}]>"

    def optional_message(channel: str, repeats: str) -> str:
        """Match a message that another one follows. `repeats` is the quantifier for its tokens."""
        header = grammar.literal(CHANNEL + channel + MESSAGE)
        return f"({header} {any_token}{repeats} {grammar.literal(END + ASSISTANT)})?"

    repeats = "*" if budget is None else f"{{0,{budget}}}"
    reasoning = "" if budget == 0 else optional_message("analysis", repeats)
    endings = []
    if calls:
        preamble = "" if forced or answer else optional_message("commentary", "*")
        endings.append(f"{preamble} {grammar.literal(_CALL_HEADER)} {calls}")
    if not forced:
        header = f"{grammar.literal(CHANNEL + 'final')} ({grammar.literal(f' {CONSTRAIN}json')})?"
        endings.append(f"{header} {grammar.literal(MESSAGE)} {answer or any_token + '*'}")
    return f"{reasoning} {grammar.either(endings)}"
