"""Finds out what a chat template can show, by rendering small sample conversations with it.

Each question is asked only when a conversation raises it, and its answer is cached. A template is said to
need something only if a sample fails without it and works with it. So a template that can render none of
the samples gets its messages unchanged.
"""

import json
from functools import lru_cache
from typing import Any

from isoserve.processing.templates import sandbox
from isoserve.processing.templates.budget import OverBudget

MARKER = "isoserve-7f3a9c-mark"
"""Text to look for in a rendered prompt. No template writes it, and no filter but `upper` alters it."""

_FIRST, _SECOND, _TOOL_NAME = f"{MARKER}-1", f"{MARKER}-2", f"{MARKER}-tool"
_USER, _ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "c"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": _TOOL_NAME, "description": "d", "parameters": _SCHEMA}}
_cached = lru_cache(maxsize=32)


def knows_developer_role(source: str) -> bool:
    return "'developer'" in source or '"developer"' in source


def needs_lfm2_calls_as_text(source: str) -> bool:
    """Whether this is LFM2's first template, which shows a call only if the message's text has it."""
    return "<|tool_response_start|>" in source and "tool_calls" not in source


@_cached
def needs_parts(source: str) -> bool:
    """Whether the template reads content only as a list of parts, and not as a string."""
    as_string, as_parts = ({"role": "user", "content": content} for content in (_FIRST, [_text(_FIRST)]))
    return _FIRST not in _render(source, as_string) and _FIRST in _render(source, as_parts)


@_cached
def shows_parts(source: str, first_type: str, role: str, is_first: bool, with_calls: bool) -> bool:
    """Whether the template shows both a part of `first_type` and a text part in one message.

    Templates treat messages differently by their role, by whether they come first, and by their tool calls.
    """
    parts = [{"type": first_type, first_type: _FIRST}, _text(_SECOND)]
    message: dict[str, Any] = {"role": role, "content": parts}
    if with_calls:
        message["tool_calls"] = _calls(needs_argument_text(source), "f")
    before = [] if is_first else [_USER] if role == "assistant" else [_USER, _ASSISTANT]
    prompt = _render(source, *before, message, *([] if role in ("user", "assistant") else [_USER]))
    # A template that expects a string may print the list itself, with quotes around each text.
    return (
        _FIRST in prompt and _SECOND in prompt and f"{_FIRST}'" not in prompt and f'{_FIRST}"' not in prompt
    )


@_cached
def shows_images(source: str, role: str, placeholder: str) -> bool:
    """Whether the template writes the placeholder for an image part in a message of this role."""
    message = {"role": role, "content": [{"type": "image"}, _text(_FIRST)], "tool_call_id": "123456780"}
    call = {"role": "assistant", "content": "", "tool_calls": _calls(needs_argument_text(source), "f")}
    samples: dict[str, list[Any]] = {"user": [message], "tool": [_USER, call, message]}
    prompt = _render(source, *samples.get(role, [message, _USER]))
    return prompt.count(placeholder) == 1 and _FIRST in prompt


@_cached
def needs_one_instruction(source: str) -> bool:
    """Whether the template drops or refuses a system or developer message that is not the first message."""
    first = {"role": "system", "content": _FIRST}
    if _FIRST not in _render(source, first, _USER):
        return False
    for role in ("system", "developer") if knows_developer_role(source) else ("system",):
        second = {"role": role, "content": _SECOND}
        for sample in ([first, second, _USER], [first, _USER, _ASSISTANT, second, _USER]):
            prompt = _render(source, *sample)
            if _FIRST not in prompt or _SECOND not in prompt:
                return True
    return False


@_cached
def needs_alternating_roles(source: str) -> bool:
    """Whether the template refuses two user messages in a row, as Gemma 3's and Mistral Small's do."""
    return bool(_render(source, _USER, _ASSISTANT, _USER)) and not _render(source, _USER, _USER)


@_cached
def needs_reply_after_calls(source: str) -> bool:
    """Whether the template refuses a user message after tool calls unless a reply lies between them.

    Mistral's templates do, because they skip calls and results when they check that the roles alternate.
    """
    call = {"role": "assistant", "content": "", "tool_calls": _calls(needs_argument_text(source), "f")}
    return not _render(source, _USER, call, _USER) and bool(_render(source, _USER, call, _ASSISTANT, _USER))


@_cached
def needs_argument_text(source: str) -> bool:
    """Whether the template reads a call's arguments only as JSON text, as DeepSeek's templates do."""
    as_object, as_text = (
        any(_shows_calls(source, content, as_text, _FIRST) for content in ("", None))
        for as_text in (False, True)
    )
    return as_text and not as_object


@_cached
def needs_null_content(source: str) -> bool:
    """Whether the template shows a message's calls only if its content is None, as R1-Distill's does."""
    as_text = needs_argument_text(source)
    return not _shows_calls(source, "", as_text, _FIRST) and _shows_calls(source, None, as_text, _FIRST)


@_cached
def needs_single_calls(source: str) -> bool:
    """Whether the template drops or refuses the second call in a message, as Llama 3.1's does."""
    options = source, None if needs_null_content(source) else "", needs_argument_text(source)
    return _shows_calls(*options, _FIRST) and not _shows_calls(*options, _FIRST, _SECOND)


@_cached
def needs_thinking_key(source: str) -> bool:
    """Whether the template reads the reasoning before a call only from `thinking`, as gpt-oss's does."""
    call = {"role": "assistant", "content": "", "tool_calls": _calls(needs_argument_text(source), "f")}
    usual, thinking = (
        _render(source, _USER, call | dict.fromkeys(keys, _FIRST))
        for keys in (("reasoning", "reasoning_content"), ("thinking",))
    )
    return _FIRST in thinking and _FIRST not in usual


@_cached
def empty_reply(source: str) -> str | list[dict[str, str]]:
    """Return the content for an empty assistant message. Ministral's template refuses an empty string."""
    candidates: list[str | list[dict[str, str]]] = ["", [_text("")], " "]
    for content in candidates:
        prompt = _render(source, _USER, {"role": "assistant", "content": content}, _USER)
        if prompt and "[{'type'" not in prompt:
            return content
    return ""


@_cached
def ignores_tools(source: str) -> bool:
    """Whether the template renders a prompt that does not mention the request's tools."""
    prompts = [_render(source, *start, _USER) for start in ([], [{"role": "system", "content": "e"}])]
    return any(prompts) and not any(_TOOL_NAME in prompt for prompt in prompts)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _calls(as_text: bool, *values: str) -> list[dict[str, Any]]:
    """Return a sample tool call for each of `values`, which is its one argument."""
    calls = []
    for index, value in enumerate(values):
        function = {"name": "f", "arguments": json.dumps({"a": value}) if as_text else {"a": value}}
        calls.append({"id": f"12345678{index}", "type": "function", "function": function})
    return calls


def _shows_calls(source: str, content: str | None, as_text: bool, *values: str) -> bool:
    message = {"role": "assistant", "content": content, "tool_calls": _calls(as_text, *values)}
    prompt = _render(source, _USER, message)
    return all(value in prompt for value in values)


def _render(source: str, *messages: dict[str, Any]) -> str:
    """Return the prompt for a sample conversation, or "" if the template fails on it."""
    variables = {"messages": list(messages), "tools": [_TOOL], "bos_token": "", "eos_token": ""}
    try:
        return sandbox.render(source, variables)
    except OverBudget:
        raise
    except Exception:
        return ""
