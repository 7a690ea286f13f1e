"""Runs the vision tower between steps, and caches the embeddings of the latest images."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from isoserve.backends.images import Rows, Work
from isoserve.engine.sequence_images import SequenceImages
from isoserve.request import PromptImage

# An image's digest and its request's cache salt.
_Key = tuple[bytes, str | None]


class ImageEncoder:
    """Computes the image embeddings that sequences wait for, and keeps them in an LRU cache.

    The engine calls `work` after each step, and the scheduler looks up results through `find`. The tower runs
    on one image at a time, and pauses for steps, so other requests keep getting tokens.
    """

    def __init__(self, encode: Callable[[PromptImage], Work[Rows]], max_cache_bytes: int) -> None:
        self._encode, self._max_cache_bytes = encode, max_cache_bytes
        self._cache: OrderedDict[_Key, Rows] = OrderedDict()
        self._cache_bytes = 0
        self._running: tuple[_Key, Work[Rows]] | None = None
        # How many images the tower has finished.
        self.num_encoded = 0

    def find(self, image: PromptImage, salt: str | None) -> Rows | None:
        """Return an image's embeddings if they are cached, and mark them as recently used."""
        if (key := (image.digest, salt)) in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    def clear(self) -> None:
        self._cache, self._cache_bytes, self._running = OrderedDict(), 0, None

    def work(self, waiting: Sequence[SequenceImages], seconds: float) -> None:
        """Run the tower for about `seconds`, or until it finishes an image.

        It continues the unfinished image if a sequence still waits for that, and otherwise starts the first
        image that one waits for.
        """
        awaited = {(each.awaited.digest, each.salt): each.awaited for each in waiting if each.awaited}
        awaited = {key: image for key, image in awaited.items() if key not in self._cache}
        if not self._running or self._running[0] not in awaited:
            self._running = next(((key, self._encode(image)) for key, image in awaited.items()), None)
        if not self._running:
            return
        (key, work), deadline = self._running, time.monotonic() + seconds
        try:
            # Values that aren't finite reach the logits, and so fail only their own request.
            with np.errstate(all="ignore"):
                next(work)
                while time.monotonic() < deadline:
                    next(work)
        except StopIteration as finished:
            self._running = None
            self._keep(key, np.ascontiguousarray(finished.value))

    def _keep(self, key: _Key, embeddings: Rows) -> None:
        """Cache a result, even one that exceeds the limit alone, since the next step must find it."""
        self.num_encoded += 1
        while self._cache and self._cache_bytes + embeddings.nbytes > self._max_cache_bytes:
            self._cache_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache[key] = embeddings
        self._cache_bytes += embeddings.nbytes
