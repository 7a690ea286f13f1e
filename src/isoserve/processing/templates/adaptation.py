"""Rewrites a conversation so that a particular chat template shows all of it.

Templates disagree on the shape of a message, and many silently drop what they do not expect. `features.py`
finds out what a template needs, and this module applies it.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from isoserve.processing.templates import features
from isoserve.processing.templates.messages import (
    INSTRUCTION_ROLES,
    ContentPart,
    Message,
    clean_message,
    join_instructions,
    join_messages,
)


def adapt_messages(
    source: str, given: Sequence[Mapping[str, Any]], content_format: str, continued: bool
) -> list[Message]:
    """Return the `messages` variable for the template `source`.

    If the last message is `continued`, it stays one message and stays at the end.
    """
    messages, prefill = _arrange(source, given, continued)
    adapted: list[Message] = []
    for message in messages:
        adapted += _adapt_finished_message(
            source, _format_message(source, message, content_format, not adapted)
        )
    return adapted + [_format_message(source, message, content_format, not adapted) for message in prefill]


def order_of_images(source: str, given: Sequence[Mapping[str, Any]], continued: bool) -> list[int]:
    """Return the numbers of the images, in the order that they have after `adapt_messages`."""
    messages = itertools.chain(*_arrange(source, given, continued))
    return [part.image for message in messages for part in message["content"] if part.image is not None]


def _arrange(
    source: str, given: Sequence[Mapping[str, Any]], continued: bool
) -> tuple[list[Message], list[Message]]:
    """Join, split and move messages as the template needs.

    Return the finished messages, and a list that holds the last message if it is `continued`.
    """
    messages = [clean_message(message) for message in given]
    prefill = [messages.pop()] if continued else []
    # vLLM joins the instructions whenever it renames a developer message, so the same is done here.
    renamed = False
    for message in messages + prefill:
        if message["role"] == "developer" and not features.knows_developer_role(source):
            message["role"], renamed = "system", True
    has_later_instruction = any(message["role"] in INSTRUCTION_ROLES for message in messages[1:])
    if has_later_instruction and (renamed or features.needs_one_instruction(source)):
        messages = join_instructions(messages)
    kinds = set(itertools.pairwise(map(_kind, messages)))
    if kinds & {("user", "user"), ("reply", "reply")} and features.needs_alternating_roles(source):
        messages = _join_runs(messages)
    if ("tool use", "user") in kinds and features.needs_reply_after_calls(source):
        messages = _end_tool_use_with_replies(messages)
    if any(len(message.get("tool_calls", ())) > 1 for message in messages) and features.needs_single_calls(
        source
    ):
        messages = _separate_calls(messages)
    return messages, prefill


def _kind(message: Message) -> str:
    """Return "tool use" for calls and results, "reply" for an assistant's plain text, or else the role."""
    if message["role"] == "tool" or "tool_calls" in message:
        return "tool use"
    has_reasoning = "reasoning" in message or any(part.is_thinking for part in message["content"])
    return "reply" if message["role"] == "assistant" and not has_reasoning else str(message["role"])


def _join_runs(messages: Sequence[Message]) -> list[Message]:
    """Join user messages that follow each other, and replies too. Codex opens with two user messages."""
    joined: list[Message] = []
    for kind, group in itertools.groupby(messages, _kind):
        run = list(group)
        joined += [join_messages(run)] if kind in ("user", "reply") and len(run) > 1 else run
    return joined


def _end_tool_use_with_replies(messages: Sequence[Message]) -> list[Message]:
    """Put an empty reply before each user message that only tool use separates from the previous one."""
    ended: list[Message] = []
    awaits_reply = False
    for message in messages:
        if message["role"] == "user" and awaits_reply:
            ended.append({"role": "assistant", "content": []})
        if _kind(message) != "tool use" and message["role"] not in INSTRUCTION_ROLES:
            awaits_reply = message["role"] == "user"
        ended.append(message)
    return ended


def _separate_calls(messages: Sequence[Message]) -> list[Message]:
    """Give each of a message's calls its own turn, followed by its result, as if they were made in turn."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    separated = []
    for message, results in groups:
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            separated += [message, *results]
            continue
        turns = [[message | {"tool_calls": calls[:1]}]]
        turns += [[{"role": message["role"], "content": [], "tool_calls": [call]}] for call in calls[1:]]
        turn_of = {str(call["id"]): index for index, call in enumerate(calls) if call.get("id")}
        if len(turn_of) < len(calls):
            # Without distinct ids, only its position says which call a result answers.
            turn_of = {}
        for position, result in enumerate(results):
            turns[turn_of.get(str(result.get("tool_call_id")), min(position, len(calls) - 1))].append(result)
        separated += [each for turn in turns for each in turn]
    return separated


def _adapt_finished_message(source: str, message: Message) -> list[Message]:
    """Adapt a formatted message that is not being continued. It becomes two if the template needs that."""
    if message["role"] != "assistant":
        return [message]
    has_text = isinstance(message["content"], str) and isinstance(message.get("reasoning"), str)
    if has_text and "tool_calls" in message and features.needs_thinking_key(source):
        # Such a template has room for one text before a call.
        thinking = "\n".join(filter(None, (message["reasoning"], message["content"])))
        return [message | {"thinking": thinking, "content": ""}]
    if (
        "tool_calls" in message
        and isinstance(message["content"], str)
        and features.needs_lfm2_calls_as_text(source)
    ):
        calls = ", ".join(_as_python(call["function"]) for call in message["tool_calls"])
        return [message | {"content": f"<|tool_call_start|>[{calls}]<|tool_call_end|>{message['content']}"}]
    if "tool_calls" in message and features.needs_null_content(source):
        if not message["content"]:
            return [message | {"content": None}]
        text = {key: value for key, value in message.items() if key != "tool_calls"}
        return [text, {"role": "assistant", "content": None, "tool_calls": message["tool_calls"]}]
    # A reply is empty if the model stopped at once, or if `max_tokens` ended it during its reasoning.
    if "tool_calls" not in message and not message["content"]:
        return [message | {"content": features.empty_reply(source) or message["content"]}]
    return [message]


def _as_python(function: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in function["arguments"].items())
    return f"{function['name']}({arguments})"


def _format_message(source: str, message: Message, content_format: str, is_first: bool) -> Message:
    """Give a message's content and its calls' arguments the types that the template reads."""
    result, role = dict(message), message["role"]
    has_calls = "tool_calls" in message
    parts: list[ContentPart] = message["content"]

    def keeps_parts(first_type: str) -> bool:
        # As in vLLM, a tool's result is always a string.
        may_keep = content_format != "string" and role != "tool"
        return may_keep and features.shows_parts(source, first_type, role, is_first, has_calls)

    thoughts = [part.text for part in parts if part.is_thinking]
    if thoughts and not keeps_parts("thinking"):
        if role == "assistant":
            result["reasoning"] = result["reasoning_content"] = result.get("reasoning") or "\n".join(thoughts)
            parts = [part for part in parts if not part.is_thinking]
        else:
            parts = [part._replace(is_thinking=False) for part in parts]

    if placeholder := next((part.text for part in parts if part.image is not None), None):
        as_list = content_format != "string" and features.shows_images(source, role, placeholder)
        if not as_list:
            # Each image becomes a text part with its placeholder, since no image part would be rendered.
            parts = [ContentPart(part.text, part.is_thinking) for part in parts]
            as_list = features.needs_parts(source)
    elif content_format == "auto":
        as_list = features.needs_parts(source) or (len(parts) > 1 and keeps_parts("text"))
    else:
        as_list = content_format == "openai" and (role != "tool" or features.needs_parts(source))
    if as_list or any(part.is_thinking for part in parts):
        result["content"] = [part.as_dict() for part in parts]
    else:
        result["content"] = "\n".join(part.text for part in parts)

    if has_calls and not features.needs_argument_text(source):
        result["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return result
