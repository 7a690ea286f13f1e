"""Validates a chat's messages and tools, and reduces the ways that clients spell them to one.

Nothing here depends on the model. `ChatTemplate` and `MistralChat` both start from these results.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from isoserve.bounds import brief
from isoserve.errors import RequestError
from isoserve.nesting import MAX_DEPTH, deeper_than
from isoserve.processing.templates import sandbox

Message = dict[str, Any]
"""A message from `clean_message`, or a later copy of it."""

INSTRUCTION_ROLES = ("system", "developer")

_MEDIA = re.compile("(?:input_)?(image|audio|video)(?:s|_url|_embeds|_pil)?")
_IMAGE_TYPES = ("image_url", "input_image", "image_pil", "image")
# The key that holds the text, for each type of content part.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# Claude Code starts its system prompt with this line. The line changes with every request, so a prompt
# that kept it would never hit the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header"
# These are the keys that vLLM passes on, in its order, and the `return` that transformers generates.
_FUNCTION_KEYS = ("name", "description", "parameters", "return", "strict", "defer_loading")


class ContentPart(NamedTuple):
    """One part of a message's content: text, the text of a `thinking` part, or an image's placeholder."""

    text: str
    is_thinking: bool = False
    # For an image, its index in the list that `take_out_images` returns.
    image: int | None = None

    def as_dict(self) -> dict[str, str]:
        if self.image is not None:
            return {"type": "image"}
        key = "thinking" if self.is_thinking else "text"
        return {"type": key, key: self.text}


def texts_of(content: Any) -> list[str]:
    """Return the text parts of a message's content, without its thinking. Refuse any other content."""
    return [part.text for part in _content_parts(content) if not part.is_thinking]


def is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    if "type" in part:
        return part["type"] in _IMAGE_TYPES
    # A part that leaves out its type is recognized by its keys.
    return "text" not in part and any(key in part for key in _IMAGE_TYPES)


def texts_beside_images(content: Any) -> list[str]:
    """Like `texts_of`, but skip image parts, which that function refuses."""
    parts = content if isinstance(content, list | tuple) else [] if content is None else [content]
    return texts_of([part for part in parts if not is_image_part(part)])


def check_message(message: Any) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a role.", "messages")
    _refuse_media(key for key, value in message.items() if value not in (None, [], ""))


def clean_message(message: Mapping[str, Any]) -> Message:
    """Return a copy of a message that has passed `check_message`.

    Its content is a list of `ContentPart` with no empty part. The arguments of each of its tool calls are
    the JSON text of an object.
    """
    # Templates test whether a key is present, so drop the nulls and empty lists that clients send.
    result = {key: value for key, value in message.items() if value is not None and value != []}
    parts = _content_parts(message.get("content"))
    if result["role"] == "system":
        parts = [
            ContentPart(part.text.partition("\n")[2]) if part.text.startswith(BILLING_HEADER) else part
            for part in parts
        ]
    result["content"] = [part for part in parts if part.text]
    if reasoning := result.get("reasoning") or result.get("reasoning_content"):
        result["reasoning"] = result["reasoning_content"] = reasoning
    if "tool_calls" in result:
        if not isinstance(result["tool_calls"], list | tuple):
            raise RequestError("A message's tool_calls must be a list.", "messages")
        result["tool_calls"] = [_clean_call(call) for call in result["tool_calls"]]
    return result


def clean_tool(tool: Any) -> Any:
    """Return a function tool with its keys in the usual order, and without keys such as `cache_control`.

    Many templates print a tool as JSON, so any other spelling would change the prompt. The schema is left
    as it is, because the order of its properties is the order in which the model writes them.
    """
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    deferred = {} if tool.get("defer_loading") is None else {"defer_loading": tool["defer_loading"]}
    given = deferred | {key: value for key, value in function.items() if value is not None}
    ordered = {key: given[key] for key in _FUNCTION_KEYS if key in given}
    return {"type": "function", "function": ordered} | deferred


def join_instructions(messages: Sequence[Message]) -> list[Message]:
    """Move all the system and developer messages into one at the start."""
    instructions = [message for message in messages if message["role"] in INSTRUCTION_ROLES]
    others = [message for message in messages if message["role"] not in INSTRUCTION_ROLES]
    if not instructions or (len(instructions) == 1 and instructions[0] is messages[0]):
        return list(messages)
    return [join_messages(instructions), *others]


def join_messages(messages: Sequence[Message]) -> Message:
    """Return one message with the first one's role, and a blank line between the texts."""
    if any(part.image is not None for message in messages for part in message["content"]):
        # The parts stay separate, so that each image keeps its place.
        parts = [part for message in messages for part in (ContentPart("\n\n"), *message["content"])]
        return {"role": messages[0]["role"], "content": parts[1:]}
    texts = ("\n".join(part.text for part in message["content"]) for message in messages)
    return {"role": messages[0]["role"], "content": [ContentPart("\n\n".join(filter(None, texts)))]}


def _content_parts(content: Any) -> list[ContentPart]:
    if content is None:
        return []
    parts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, ContentPart):
            parts.append(part)
            continue
        kind, text = "text", part
        if isinstance(part, Mapping):
            kind = part.get("type", "text")
            # A media part may leave out its type.
            _refuse_media([kind, *(key for key, value in part.items() if value is not None)])
            if kind == "redacted_thinking":
                continue
            if not isinstance(kind, str) or kind not in _TEXT_KEYS:
                raise RequestError(f"Content of type {brief(kind)} is not supported; send text.", "messages")
            text = part.get(_TEXT_KEYS[kind])
            if kind == "thinking" and isinstance(text, list):
                # Mistral's API nests text parts inside a thinking part.
                text = "".join(texts_of(text))
        if not isinstance(text, str):
            raise RequestError("A message's content must be a string or a list of text parts.", "messages")
        parts.append(ContentPart(text, kind == "thinking"))
    return parts


def _refuse_media(names: Iterable[Any]) -> None:
    for name in names:
        if name == "image_embeds":
            raise RequestError("image_embeds isn't supported; send the image itself.", "messages")
        if isinstance(name, str) and (match := _MEDIA.fullmatch(name)):
            raise RequestError(
                f"This server can't read that kind of input here; leave out the {match[1]}.", "messages"
            )


def _clean_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise RequestError("Each of a message's tool_calls must be an object with a function.", "messages")
    cleaned = {"name": function.get("name", ""), "arguments": _arguments_text(function.get("arguments"))}
    return {**call, "type": "function", "function": cleaned}


def _arguments_text(arguments: Any) -> str:
    """Return a past call's arguments as JSON text, or "{}" if they are not a valid JSON object.

    A call that `max_tokens` cut short stays in the client's history. Refusing it would fail every later
    turn of the conversation.
    """
    try:
        text = arguments if isinstance(arguments, str) else sandbox.tojson(arguments)
        value = json.loads(text)
        if not isinstance(value, dict) or deeper_than(value, MAX_DEPTH, text):
            return "{}"
        # This fails on an escaped lone surrogate, which no tokenizer accepts.
        sandbox.tojson(value).encode()
    except (ValueError, RecursionError):
        return "{}"
    return text
