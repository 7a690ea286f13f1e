"""A prompt with images, before and after it is tokenized.

This module needs no Pillow, which is slow to import.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from isoserve.errors import RequestError
from isoserve.request import PromptImage


class ImagePrompt(NamedTuple):
    """Text or token ids with a marker for each image. No image has been fetched or decoded yet."""

    source: str | list[int]
    # Each is a URL, a file's bytes, a PIL image or an array.
    images: Sequence[Any]
    # The request's `mm_processor_kwargs`.
    options: Mapping[str, Any]


def runs_of(positions: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Return the start and the length of each run of consecutive positions."""
    # Within a run, a position minus its index stays the same.
    groups = itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    return tuple((run[0][1], len(run)) for run in (list(group) for _, group in groups))


def images_within(images: Sequence[PromptImage], start: int, end: int) -> tuple[PromptImage, ...]:
    """Return the images of a prompt that is truncated to the tokens from `start` to `end`."""
    kept = [image for image in images if image.end > start and image.start < end]
    if any(image.start < start or image.end > end for image in kept):
        raise RequestError(
            "Truncating the prompt would cut an image in two; shorten it another way.",
            "truncate_prompt_tokens",
        )
    return tuple(
        replace(image, runs=tuple((first - start, count) for first, count in image.runs)) for image in kept
    )
