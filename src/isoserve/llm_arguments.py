"""The forms that the arguments of `LLM`'s methods may take, and how each is reduced to one."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, TypeVar

from isoserve.errors import RequestError
from isoserve.lora.request import LoRARequest
from isoserve.pooling_params import PoolingParams
from isoserve.processing.images.prompt import ImagePrompt
from isoserve.processing.pooling import InputOptions
from isoserve.processing.tokenization_options import TokenizationOptions
from isoserve.sampling_params import SamplingParams


class TextPrompt(TypedDict):
    """A prompt as text. It may have images, and a salt for the prefix cache."""

    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    """A prompt as token ids. It may have images, and a salt for the prefix cache."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


PromptType = str | TextPrompt | TokensPrompt | list[int]
Params = SamplingParams | Sequence[SamplingParams] | None
PoolingChoices = PoolingParams | Sequence[PoolingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None
Message = Mapping[str, Any]
T = TypeVar("T")


def as_list(prompts: Any) -> list[Any]:
    """Return one prompt, or some, as a list of prompts."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Integral) else items


def checked_pooling_params(params: object) -> PoolingParams:
    if not isinstance(params, PoolingParams | None):
        raise RequestError("pooling_params must be PoolingParams objects.", "pooling_params")
    return params or PoolingParams()


def input_options(keep: int | None, tokenization_kwargs: Mapping[str, Any] | None) -> InputOptions:
    # Unlike a prompt, an input that is cut keeps its start.
    tokenization = TokenizationOptions.read({"truncation_side": "right", **(tokenization_kwargs or {})})
    return InputOptions(
        truncate_prompt_tokens=tokenization.tokens_to_keep if keep is None else keep,
        truncation_side=tokenization.truncation_side,
        add_special_tokens=tokenization.add_special_tokens is not False,
    )


def one_each(name: str, value: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} items for {count} prompts; pass one for each.", name)
    return value


def unpack(source: Any, image_options: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """Return a prompt's text or tokens, which is an `ImagePrompt` if it has images, and its cache salt."""
    if not isinstance(source, Mapping):
        return source, None
    given = {key: value for key, value in source.items() if value is not None}
    if others := given.keys() - {"prompt_token_ids", "multi_modal_uuids", *TextPrompt.__annotations__}:
        raise RequestError(
            f"A prompt can't have {', '.join(sorted(map(repr, others)))}; leave it out.", "prompts"
        )
    content, media = given.get("prompt_token_ids", given.get("prompt")), given.get("multi_modal_data", {})
    if isinstance(media, Mapping):
        media = {kind: items for kind, items in media.items() if items is not None}
    if not isinstance(given.get("mm_processor_kwargs", {}), Mapping):
        raise RequestError("mm_processor_kwargs must be a dict.", "prompts")
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise RequestError(
            "multi_modal_data may have only the key image; leave out video and audio.", "prompts"
        )
    images = media.get("image", ())
    if images := images if isinstance(images, list | tuple) else [images]:
        options = {**(image_options or {}), **given.get("mm_processor_kwargs", {})}
        content = ImagePrompt(
            content if isinstance(content, str) else list(map(int, content or ())), images, options
        )
    return content, given.get("cache_salt")
