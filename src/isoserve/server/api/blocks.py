"""What Responses and Messages share: rules for their input, and a reply as a list of blocks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

from isoserve.errors import RequestError
from isoserve.processing.parsers.literals import decode_json
from isoserve.processing.parsers.scanner import ParseError
from isoserve.server.generation.events import Delta
from isoserve.server.generation.plan import Plan
from isoserve.server.protocol import Json, loggable_name, warn_once

# These fields ask for output that only a chat completion has a place for.
CHAT_ONLY = ("echo", "logprobs", "prompt_logprobs", "return_token_ids", "return_prompt_text", "n")


def refuse_chat_fields(fields: Mapping[str, Any]) -> None:
    for name in CHAT_ONLY:
        if fields.get(name, False) is not False and not (name == "n" and fields[name] == 1):
            raise RequestError(f"Only /v1/chat/completions takes {name}; leave it out.", name)


def leave_out_builtin_tool(kind: str) -> None:
    """Logs a tool such as `web_search`, which OpenAI or Anthropic would run or describe to the model."""
    warn_once(f"Leaving out the built-in tool {loggable_name(kind)}, which this server doesn't have.")


def check_tools_remain(choice: object) -> None:
    """Refuses a request whose only tools were built-in ones, since the model would make up their results."""
    if choice != "none":
        raise RequestError(
            "tools has only built-in tools, and this server has none; list a function or leave tools out.",
            "tools",
        )


def in_call_order(messages: Iterable[Json]) -> list[Json]:
    """Sorts each run of tool results by the order of their calls.

    Agents send results in the order in which the tools finished. Most templates show no call ids, so the
    model can only pair a result with a call by its position.
    """
    ordered: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if ordered else ()
        positions = {call["id"]: position for position, call in enumerate(calls)}
        group = list(run)
        has_distinct_ids = len(positions) == len(calls)
        if is_result and has_distinct_ids and all(each.get("tool_call_id") in positions for each in group):
            group.sort(key=lambda result: positions[result["tool_call_id"]])
        ordered += group
    return ordered


def arguments_object(arguments: str) -> Json:
    """Returns a call's arguments, or no arguments if the call has yet to stream or was cut short."""
    try:
        value: Json = decode_json(arguments, dict[str, Any])
    except ParseError:
        return {}
    return value


@dataclass
class Block:
    """A run of reasoning, a run of content, or one tool call, whose text is its arguments."""

    # This is `reasoning`, `content` or `call`.
    kind: str
    index: int
    # Only a call has these two.
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvents(Protocol):
    """Makes an API's stream events for the start of a block, more of its text, and its end."""

    def block_started(self, block: Block) -> list[Json]: ...

    def block_extended(self, block: Block, text: str) -> list[Json]: ...

    def block_ended(self, block: Block, cut_short: bool) -> list[Json]: ...


class BlockBuilder:
    """Builds the blocks of a reply that has one choice. A formatter passes it each delta."""

    def __init__(self, plan: Plan) -> None:
        self.blocks: list[Block] = []
        self._tools = plan.output_format.tools if plan.output_format else None
        self._num_calls = 0

    def add(self, delta: Delta, api: BlockEvents) -> list[Json]:
        """Adds a delta's parts to the blocks, and returns the events that `api` makes of the changes."""
        events: list[Json] = []
        blocks = self.blocks
        for kind, text in delta.parts:
            if not text:
                continue
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                events += api.block_ended(blocks[-1], False) if blocks else ()
                blocks.append(block := Block(kind, len(blocks)))
                if kind == "call":
                    assert self._tools
                    block.name, block.call_id = text, self._tools.call_id(text, self._num_calls)
                    self._num_calls += 1
                events += api.block_started(block)
            if kind != "call":
                blocks[-1].pieces.append(text)
                events += api.block_extended(blocks[-1], text)
        if delta.finish and blocks:
            events += api.block_ended(blocks[-1], delta.finish.reason != "stop")
        return events
