"""Finds the images in a chat's messages, in any of the forms that clients send."""

from collections.abc import Mapping, Sequence
from typing import Any

from isoserve.errors import RequestError
from isoserve.processing.templates.messages import ContentPart, is_image_part

# The keys that may hold the image. `url` and `image` are those of transformers' own chats.
_KEYS = ("image_url", "image_pil", "image", "url")


def _parts_of(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else [content]


def has_images(messages: Sequence[Any]) -> bool:
    return any(is_image_part(part) for message in messages for part in _parts_of(message))


def _source(part: Mapping[str, Any]) -> Any:
    source = next((part[key] for key in _KEYS if part.get(key) is not None), None)
    if (source := source.get("url") if isinstance(source, Mapping) else source) is None:
        raise RequestError("An image part needs the image's URL; a file id isn't supported.", "messages")
    return source


def take_out_images(messages: Sequence[Any], placeholder: str) -> tuple[list[Any], list[Any]]:
    """Return the messages with a numbered `ContentPart` in place of each image, and the images."""
    results, images = [], []
    for message in messages:
        parts = list(_parts_of(message))
        places = [index for index, part in enumerate(parts) if is_image_part(part)]
        if places and message.get("role") == "assistant":
            raise RequestError("An assistant's message holds only text; leave out the image.", "messages")
        for index in places:
            images.append(_source(parts[index]))
            parts[index] = ContentPart(placeholder, image=len(images) - 1)
        results.append({**message, "content": parts} if places else message)
    return results, images
