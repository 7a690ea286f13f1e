"""Turns a prompt's images into the tower's inputs, and their markers into the tokens that stand for them."""

import hashlib
import logging
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from PIL.Image import Image

from isoserve.bounds import brief
from isoserve.config import Config
from isoserve.errors import RequestError, SetupError, reading_model
from isoserve.processing.images.decode import open_image, upright_rgb
from isoserve.processing.images.families import PREPROCESSING, Preprocessing, Size
from isoserve.processing.images.fetch import Fetcher, ImageError
from isoserve.processing.images.prompt import ImagePrompt, runs_of
from isoserve.processing.tokenizer.base import BaseTokenizer, longest_text
from isoserve.request import PromptImage, VisionInfo
from isoserve.weights.fields import parse
from isoserve.weights.locate import locate, read_json

logger = logging.getLogger("isoserve")

# The most pixels that one prompt's images may have together: as they are sent, and once they are resized.
MAX_SENT_PIXELS = 2**28
MAX_PROMPT_PIXELS = 2**26
# Many threads may wait for URLs, but only this many hold an image at its full size.
_DECODERS = threading.Semaphore(2)
_FILES = ("processor_config.json", "preprocessor_config.json")


def _read_settings(folder: Path) -> dict[str, Any] | None:
    """Read the image settings. transformers 5 saves them in the first of `_FILES`, and 4 in the second."""
    newer, older = (read_json(folder / name) if (folder / name).is_file() else None for name in _FILES)
    nested = (newer or {}).get("image_processor")
    return nested if isinstance(nested, dict) else older


def _with_options(settings: Preprocessing, options: Mapping[str, Any]) -> Preprocessing:
    """Return the settings with the values of `mm_processor_kwargs` in place of their own."""
    fields = msgspec.to_builtins(settings)
    if "size" in options and "size" in fields:
        if not isinstance(size := options["size"], Mapping) or size.keys() - set(Size.__struct_fields__):
            raise SetupError(
                "The size in mm_processor_kwargs has only a shortest_edge and a longest_edge; correct it."
            )
        # A limit that isn't given stays. One that is given replaces Qwen's other spellings of it.
        for edge, pixels in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
            if (limit := size.get(edge, size.get(pixels))) is not None:
                fields[pixels], fields["size"][edge] = None, limit
        options = {**options, "size": fields["size"]}
    return parse(fields | dict(options), type(settings), "value of mm_processor_kwargs", "correct it")


class ImageProcessor:
    """Fetches, decodes and resizes a prompt's images, and expands their markers into tokens.

    `Processor` has one if the model has a vision tower. `tokenize` is slow, so a server calls it in a thread.
    """

    @reading_model()
    def __init__(self, config: Config, vision: VisionInfo, tokenizer: BaseTokenizer) -> None:
        self._config, self._vision, self._tokenizer = config, vision, tokenizer
        kind = PREPROCESSING[vision.shape.kind]
        fields = _read_settings(locate(config.model, _FILES, config.revision, config))
        # Mistral's releases have no such file.
        if fields is None and vision.shape.kind != "pixtral":
            raise SetupError(f"It has no {_FILES[1]}; download the model again.")
        self.settings = parse(fields or {}, kind, "model's preprocessor config", "repair it")
        self._marker, self._row_token = (tokenizer.token_of(token) for token in (kind.marker, kind.row_token))
        if self._marker is None or self._row_token is None:
            raise SetupError(f"The tokenizer has no token for {kind.marker}; use the model's own.")

    def set_defaults(self, options: Mapping[str, Any]) -> None:
        """Apply `--mm-processor-kwargs` to the model's own settings."""
        if unknown := sorted(options.keys() - set(self.settings.__struct_fields__)):
            logger.warning(
                "These keys of --mm-processor-kwargs have no effect on this model's images: %r.", unknown
            )
        self.settings = _with_options(self.settings, options)

    def check_count(self, count: int) -> None:
        if count > (limit := self._config.max_images):
            raise RequestError(
                f"The prompt has {count} images, and may have at most {limit} (--limit-mm-per-prompt).",
                "messages",
            )

    def tokenize(
        self, prompt: ImagePrompt, add_special_tokens: bool, max_tokens: int
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Return the prompt's ids and the tower's inputs.

        The prompt is refused as soon as its text alone, or its images alone, exceed `max_tokens`.
        """
        self.check_count(len(prompt.images))
        source, settings = prompt.source, self._settings_for(prompt.options)
        num_markers = (
            source.count(settings.marker) if isinstance(source, str) else source.count(self._marker or 0)
        )
        if num_markers != len(prompt.images):
            raise RequestError(
                f"The prompt has {len(prompt.images)} images and {num_markers} places for them, each of "
                f"which is a {settings.marker}; write that token nowhere else.",
                "messages",
            )
        if isinstance(source, str) and (
            len(source) > longest_text(max_tokens) or self._tokenizer.exceeds(source, max_tokens)
        ):
            raise _too_long(max_tokens)
        texts, inputs = self._prepare_all(prompt, settings, max_tokens)
        ids = self._expand(source, texts, add_special_tokens)
        positions = [index for index, token in enumerate(ids) if token == self._row_token]
        if len(positions) != sum(map(self._num_tokens, inputs)):
            raise RequestError(
                f"A prompt with images can't have {settings.row_token} in its text.", "messages"
            )
        # The inputs take the positions of the row tokens in order.
        placed, start = [], 0
        for each in inputs:
            placed.append(replace(each, runs=runs_of(positions[start : start + self._num_tokens(each)])))
            start += self._num_tokens(each)
        return ids, tuple(placed)

    def _settings_for(self, options: Mapping[str, Any]) -> Preprocessing:
        if unknown := options.keys() - set(self.settings.__struct_fields__):
            raise RequestError(
                f"mm_processor_kwargs can't set {brief(min(unknown))}; its keys are "
                f"{', '.join(self.settings.__struct_fields__)}.",
                "mm_processor_kwargs",
            )
        try:
            return _with_options(self.settings, options)
        except SetupError as error:
            raise RequestError(str(error), "mm_processor_kwargs") from None

    def _num_tokens(self, image: PromptImage) -> int:
        return image.height * image.width // self._vision.shape.token_size**2

    def _prepare_all(
        self, prompt: ImagePrompt, settings: Preprocessing, max_tokens: int
    ) -> tuple[list[str], list[PromptImage]]:
        """Return the text for each image, and all the tower's inputs.

        Only one image is at its full size at a time.
        """
        fetcher = Fetcher(self._config.allowed_media_domains, self._config.allowed_local_media_path)
        # A URL or an object that occurs again in the prompt is fetched and resized only once.
        known: dict[object, tuple[str, list[PromptImage]]] = {}
        texts, inputs, sent_pixels, num_tokens = [], [], 0, 0
        for number, source in enumerate(prompt.images, 1):
            key = source if isinstance(source, str) else id(source)
            try:
                if key not in known:
                    image = open_image(fetcher.fetch(source) if isinstance(source, str) else source)
                    if (sent_pixels := sent_pixels + image.width * image.height) > MAX_SENT_PIXELS:
                        raise ImageError(f"the prompt's images have more than {MAX_SENT_PIXELS} pixels")
                    with _DECODERS:
                        prepared = settings.prepare(upright_rgb(image), self._vision.shape)
                        del image
                    known[key] = prepared.text, [self._tower_input(tile, settings) for tile in prepared.tiles]
                text, tiles = known[key]
                num_tokens += sum(map(self._num_tokens, tiles))
                if num_tokens * self._vision.shape.token_size**2 > MAX_PROMPT_PIXELS:
                    raise ImageError(f"the prompt's resized images have more than {MAX_PROMPT_PIXELS} pixels")
            except ImageError as error:
                raise RequestError(f"Image {number} can't be used, since {error}.", "messages") from None
            if num_tokens > max_tokens:
                raise _too_long(max_tokens)
            texts.append(text)
            inputs += tiles
        return texts, inputs

    def _tower_input(self, tile: Image, settings: Preprocessing) -> PromptImage:
        image = PromptImage(
            pixels=tile.tobytes(),
            height=tile.height,
            width=tile.width,
            rescale_factor=settings.rescale_factor if settings.do_rescale else 1.0,
            mean=settings.image_mean if settings.do_normalize else (0.0, 0.0, 0.0),
            deviation=settings.image_std if settings.do_normalize else (1.0, 1.0, 1.0),
        )
        digest = hashlib.sha256(msgspec.msgpack.encode(image)).digest()
        return replace(image, digest=digest)

    def _expand(self, source: str | list[int], texts: list[str], add_special_tokens: bool) -> list[int]:
        """Put each image's text in the place of its marker, and return the ids."""
        tokenizer = self._tokenizer
        if isinstance(source, str):
            pieces = zip(source.split(self.settings.marker), [*texts, ""], strict=True)
            expanded = "".join(before + text for before, text in pieces)
            if not tokenizer.reads_special_tokens:
                return [
                    *tokenizer.encode("", add_special_tokens),
                    *self._encode_with_special_tokens(expanded),
                ]
            return tokenizer.encode(expanded, add_special_tokens)
        ids, rest = [], iter(texts)
        for token in source:
            ids += self._encode_with_special_tokens(next(rest)) if token == self._marker else [token]
        return ids

    def _encode_with_special_tokens(self, text: str) -> list[int]:
        ids = []
        for piece in self._tokenizer.split_special(text):
            ids += self._tokenizer.encode(piece, False) if isinstance(piece, str) else [piece]
        return ids


def _too_long(max_tokens: int) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {max_tokens} tokens, and the prompt with its images has "
        "more; send fewer images, or ask for fewer tokens in mm_processor_kwargs.",
        "messages",
    )
