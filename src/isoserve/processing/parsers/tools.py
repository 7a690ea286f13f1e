"""Validates a request's `tools` and `tool_choice`, and builds the grammar that they ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from isoserve.bounds import brief
from isoserve.errors import RequestError
from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.reasoning import Rules
from isoserve.processing.parsers.tool_calls import NAME_PATTERN, Tool
from isoserve.processing.parsers.tool_parsers.base import ToolParser
from isoserve.processing.parsers.tool_parsers.llama3_json import PlainJsonToolParser

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# Models put a blank line after their reasoning.
_SPACE = r"/[ \n]{1,2}/?"


class Function(msgspec.Struct):
    """The fields of a function that the server reads. The chat template gets the others too."""

    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolEntry(msgspec.Struct):
    """One item of `tools`, or a `tool_choice` that names a function."""

    function: Function
    type: Literal["function"] = "function"


class AllowedTools(msgspec.Struct):
    """A `tool_choice` that lets the reply call only some of the tools that the prompt shows."""

    mode: Literal["auto", "required"]
    tools: list[ToolEntry]


@dataclass(frozen=True)
class ToolUse:
    """A request's validated tools and tool choice. `ReplyParser` and `GuidedDecoding` both read it."""

    parser: ToolParser
    tools: dict[str, Tool]
    choice: Literal["auto", "required", "named"]
    parallel: bool
    # "text" means that `response_format` constrains the text that the model may write instead of calls.
    # "whole" means that `structured_outputs` constrains the whole reply.
    other_constraint: Literal["text", "whole"] | None
    # Whether `tools` is only the allowed part of the request's tools, so a grammar must exclude the rest.
    restricted: bool = False
    # The number of calls in the conversation so far.
    earlier_calls: int = 0

    def call_id(self, name: str, index: int) -> str:
        """Return the id for the call to `name` that is number `index` in its reply."""
        return self.parser.new_id(name, self.earlier_calls + index)

    @property
    def forced(self) -> bool:
        """Whether the reply must consist of tool calls."""
        return self.choice != "auto"

    @property
    def calls_guaranteed(self) -> bool:
        """Whether the grammar guarantees that whatever starts like a call is a call."""
        return self.forced or (
            self.other_constraint is None
            and (self.restricted or any(tool.strict for tool in self.tools.values()))
        )

    @property
    def constrained(self) -> bool:
        """Whether the reply needs a grammar for its tool calls."""
        return self.calls_guaranteed or self.other_constraint == "text"

    @property
    def calls_may_follow_text(self) -> bool:
        """Whether a call is recognized after other text, or only at the start of the reply."""
        return (
            self.parser.calls_may_follow_text
            and self.other_constraint != "text"
            and not (self.calls_guaranteed and self.parser.starts_like_text)
        )

    def rules(self, grammar: GrammarBuilder, text: str | None, ends_reasoning: Sequence[str]) -> Rules:
        """Return the grammar of a constrained reply. `text` is the rule for `response_format`, if any."""
        start_marker = self.parser.start_markers[0]
        rest = grammar.rule(self.parser.rule(grammar, list(self.tools.values()), self.parallel))
        calls = grammar.rule(f"{grammar.literal(start_marker)} {rest}")
        if self.forced:
            answer = f"{_SPACE} {calls}"
        elif text is not None:
            answer = grammar.either([calls, text])
        elif self.calls_may_follow_text:
            answer = grammar.either([f"{grammar.until(start_marker)} {rest}", grammar.text([start_marker])])
        else:
            # Ordinary text must not begin with a start marker.
            starts = " | ".join(map(quote, self.parser.start_markers))
            prose = grammar.rule(grammar.terminal(rf"/(?s:.*)/ & ~(/\s*/ ({starts}) /(?s:.*)/)"))
            opened = grammar.terminal(f"{_SPACE} {quote(start_marker)}")
            answer = grammar.either([f"{opened} {rest}", prose])
        return Rules(answer, calls if start_marker in ends_reasoning else None)


def tool_use(
    entries: Sequence[Any] | None,
    choice: str | Mapping[str, Any] | None,
    parallel: bool,
    other_constraint: Literal["text", "whole"] | None,
    parser: ToolParser | None,
    allow_auto: bool,
) -> ToolUse | None:
    """Validate a chat's `tools` and `tool_choice`. Return None if the reply cannot call tools."""
    if entries is not None and not 0 < len(entries) <= MAX_TOOLS:
        raise RequestError(f"tools must list 1 to {MAX_TOOLS} tools, or be left out.", "tools")
    if choice == "none" or (choice is None and not entries):
        return None
    if not entries:
        raise RequestError('tool_choice needs tools, unless it is "none".', "tool_choice")
    allowed: list[str] | None = None
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        choice, allowed = _allowed_tools(choice)
    auto = choice in (None, "auto")
    if auto and not allow_auto:
        raise RequestError(
            'tool_choice "auto" needs the server flag --enable-auto-tool-choice.',
            "tool_choice",
        )
    tools: dict[str, Tool] = {}
    for function in (_function(entry, "tools") for entry in entries):
        name, strict = function.name, bool(function.strict) or not auto
        if name in tools:
            raise RequestError(f"tools lists {brief(name)} twice; give each its own name.", "tools")
        if not (0 < len(name) <= MAX_NAME_LENGTH and NAME_PATTERN.fullmatch(name)):
            raise RequestError(
                f"A tool's name has 1 to {MAX_NAME_LENGTH} characters, with no spaces, quotes, brackets, "
                f"commas or equals signs; rename {brief(name)}.",
                "tools",
            )
        tools[name] = Tool(name, {"type": "object"} | (function.parameters or _NO_PARAMETERS), strict)
        if strict and tools[name].parameters["type"] != "object":
            raise RequestError(f'The parameters of {brief(name)} must have the type "object".', "tools")
    if allowed is not None:
        tools = {name: _chosen(tools, name) for name in allowed}
        if not tools:
            return None
    restricted = len(tools) < len(entries)
    if other_constraint == "whole" and (restricted or any(tool.strict for tool in tools.values())):
        raise RequestError(
            "A forced or strict tool, or allowed_tools, can't decide a reply together with "
            "structured_outputs or a structural tag; leave one out.",
            "tool_choice",
        )
    parser = parser or PlainJsonToolParser()
    if auto and other_constraint == "text" and "{" in parser.start_markers:
        raise RequestError(
            "This model's calls are bare JSON, so they can't be told from a reply in response_format; "
            'leave one out, or set tool_choice to "none" or "required".',
            "response_format",
        )
    if not isinstance(choice, Mapping):
        return ToolUse(parser, tools, "auto" if auto else "required", parallel, other_constraint, restricted)
    name = _function(choice, "tool_choice").name
    return ToolUse(parser, {name: _chosen(tools, name)}, "named", False, other_constraint)


def _chosen(tools: Mapping[str, Tool], name: str) -> Tool:
    if name not in tools:
        raise RequestError(f"tool_choice names {brief(name)}, which is not in tools.", "tool_choice")
    return tools[name]


def _allowed_tools(choice: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the mode and the names of a `tool_choice` of the type `allowed_tools`."""
    try:
        allowed = msgspec.convert(choice.get("allowed_tools"), AllowedTools)
    except msgspec.ValidationError as error:
        raise RequestError(
            f"allowed_tools needs a mode and a list of tools ({str(error)[:200]}).", "tool_choice"
        ) from None
    if allowed.mode == "required" and not allowed.tools:
        raise RequestError("allowed_tools requires a call, so it must list a function.", "tool_choice")
    return allowed.mode, [entry.function.name for entry in allowed.tools]


def _function(entry: Any, param: str) -> Function:
    try:
        return msgspec.convert(entry, ToolEntry, strict=False).function
    except msgspec.ValidationError as error:
        raise RequestError(
            f'{param} takes {{"type": "function", "function": {{"name": ...}}}} ({str(error)[:200]}).', param
        ) from None
