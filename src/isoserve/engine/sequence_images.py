"""The images in one sequence's prompt: where they lie, and what they change for its rows and its blocks."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from isoserve.backends.images import AHEAD, EMBEDDING, ROPE_SHIFTS, TABLE_WIDTH, Rows, StepImages
from isoserve.config import PAGE_SIZE
from isoserve.request import PromptImage


class ImageRules(NamedTuple):
    """How a model treats images, as far as the scheduler must know."""

    # Returns an image's embeddings under a cache salt, if the tower has computed them.
    find: Callable[[PromptImage, str | None], Rows | None]
    # Whether an image's tokens see each other, so that no step may end among them.
    sees_ahead: bool = False
    # With multimodal RoPE, the side of a token in pixels, and otherwise 0.
    rope_token_size: int = 0
    # The disk cache goes by the text model's fingerprint, so a block's key must also name the tower.
    tower_digest: str = ""


class SequenceImages:
    """The images of one `Sequence`. The scheduler fits chunks to them, and the runner reads their rows.

    It holds an image's embeddings from when a step first needs them until the sequence has passed them, so
    an eviction from the cache of embeddings can't interrupt a prefill.
    """

    def __init__(self, images: Sequence[PromptImage], salt: str | None, rules: ImageRules) -> None:
        self._images, self.salt, self._rules = images, salt, rules
        # The embeddings that the next chunk needs, by the index of their image.
        self._held: dict[int, Rows] = {}
        self.awaited: PromptImage | None = None
        """The image whose embeddings the sequence waits for, if any."""
        self.end = images[-1].end
        # These extend the prefix cache's keys. A block has a digest for each image that overlaps it, which
        # covers the image's content and its positions.
        self.block_digests: dict[int, bytes] = {}
        for image in images:
            digest = hashlib.sha256(
                rules.tower_digest.encode() + image.digest + np.array(image.runs, "<i8").tobytes()
            ).digest()
            for block in range(image.start // PAGE_SIZE, (image.end - 1) // PAGE_SIZE + 1):
                self.block_digests[block] = self.block_digests.get(block, b"") + digest
        # This holds a row of `StepImages.table` for each position up to the end of the last image. One more
        # row serves for all later positions, which share the same RoPE shifts.
        self._table = np.zeros((self.end + 1, TABLE_WIDTH), np.int32)
        for image in images:
            self._fill_table(image)

    def _fill_table(self, image: PromptImage) -> None:
        """Fill in one image. `EMBEDDING` counts from 1 within it, until `step_images` renumbers it."""
        positions = np.concatenate([np.arange(start, start + count) for start, count in image.runs])
        table, indices = self._table, np.arange(len(positions))
        table[positions, EMBEDDING] = indices + 1
        if self._rules.sees_ahead:
            table[positions, AHEAD] = image.end - 1 - positions
        if size := self._rules.rope_token_size:
            # If the image starts at the RoPE position p, a token's time, height and width are p, p + row and
            # p + column. Later text continues after the largest of these. The table holds how far each is
            # from the token's position in the sequence.
            rows, columns = np.divmod(indices, image.width // size)
            table[positions, ROPE_SHIFTS] += np.stack([0 * rows, rows, columns], axis=1) - indices[:, None]
            table[image.end :, ROPE_SHIFTS] += max(image.height, image.width) // size - len(positions)

    def fit_chunk(self, start: int, num_tokens: int) -> int:
        """Return how many tokens from `start` a step computes, in place of `num_tokens`.

        A chunk stops before an image whose embeddings aren't ready, and that image becomes `awaited`. If an
        image's tokens see each other, a chunk that would end inside the image grows to its end.
        """
        end, held, self.awaited = start + num_tokens, {}, None
        for index, image in enumerate(self._images if start < self.end else ()):
            # Even an empty chunk holds or awaits the image at `start`.
            if image.end <= start or image.start >= max(end, start + 1):
                continue
            embeddings = self._held[index] if index in self._held else self._rules.find(image, self.salt)
            if embeddings is None:
                self.awaited, end = image, max(start, image.start)
                break
            held[index] = embeddings
            if self._rules.sees_ahead and num_tokens:
                end = max(end, image.end)
        self._held = held
        return end - start

    def release(self) -> None:
        """Drop the held embeddings when the sequence stops running."""
        self._held, self.awaited = {}, None

    def rows(self, start: int, count: int) -> tuple[np.ndarray, list[Rows]]:
        """Return the table for these positions, and the embeddings of those that are in images."""
        table, embeddings = self._table[np.minimum(np.arange(start, start + count), self.end)], []
        for index, image_embeddings in self._held.items():
            image = self._images[index]
            numbers = table[max(0, image.start - start) : max(0, image.end - start), EMBEDDING]
            embeddings.append(image_embeddings[numbers[numbers > 0] - 1])
        return table, embeddings


def step_images(spans: Sequence[tuple[SequenceImages | None, int, int]]) -> StepImages | None:
    """Join the rows of a step's spans, or return None if images change none of them.

    Each span is given as its sequence's images, its first position and its length.
    """
    tables, embeddings = [], []
    for images, start, count in spans:
        if images:
            table, span_embeddings = images.rows(start, count)
            embeddings += span_embeddings
        else:
            table = np.zeros((count, TABLE_WIDTH), np.int32)
        tables.append(table)
    if not (table := np.concatenate(tables)).any():
        return None
    in_images = table[:, EMBEDDING] > 0
    table[in_images, EMBEDDING] = np.arange(1, in_images.sum() + 1)
    return StepImages(table, np.concatenate(embeddings) if embeddings else np.empty((0, 1), np.float32))
