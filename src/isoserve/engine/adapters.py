"""The LoRA adapters that an engine holds."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from isoserve.backends.base import Adapter
from isoserve.config import Config
from isoserve.errors import SetupError, reading_model
from isoserve.models.source import ModelSource
from isoserve.weights.lora import LowRank, read_adapter

logger = logging.getLogger("isoserve")


class Adapters:
    """Loads adapters for the engine, keyed by a digest of their content, and counts the loads of each."""

    def __init__(
        self, config: Config, attach: Callable[[Mapping[str, LowRank]], Adapter], source: ModelSource
    ) -> None:
        self._config, self._attach, self._source = config, attach, source
        self._loaded: dict[str, Adapter] = {}
        self._load_counts: Counter[str] = Counter()
        self._folders: dict[str, str] = {}
        self._detached = False

    def find(self, digest: str) -> Adapter | None:
        return self._loaded.get(digest)

    def load(self, folder: str) -> str:
        """Put the adapter on the device unless an equal one is there, and return its digest."""
        digest = self._read(folder)
        self._load_counts[digest] += 1
        self._folders[digest] = folder
        return digest

    def detach(self) -> None:
        """Take every adapter off the device, because the matrices that they belong to are about to go."""
        self._loaded.clear()
        self._detached = True

    def attach_again(self) -> None:
        """Read the detached adapters again. The requests for one whose files have changed are refused."""
        self._detached = False
        for digest, folder in self._folders.items():
            try:
                if digest not in self._loaded and (found := self._read(folder)) not in self._folders:
                    del self._loaded[found]
            except SetupError as error:
                logger.warning("The adapter in %r can't be loaded again. %s", folder, error)

    @reading_model()
    def _read(self, folder: str) -> str:
        if not self._config.enable_lora:
            raise SetupError("Adapters are off; start with --enable-lora.")
        try:
            content, factors = read_adapter(
                Path(folder), self._config.max_lora_rank, self._source.base_weight
            )
            # The model's fingerprint may not name the dtype that the factors are held in.
            digest = hashlib.sha256(f"{content} {self._source.dtype}".encode()).hexdigest()[: len(content)]
            if digest not in self._loaded and not self._detached:
                self._loaded[digest] = self._attach(factors)
        except MemoryError as error:
            raise SetupError("There is too little memory for this adapter; unload another.") from error
        return digest

    def unload(self, digest: str) -> None:
        self._load_counts[digest] -= 1
        if self._load_counts[digest] <= 0:
            del self._load_counts[digest]
            self._loaded.pop(digest, None)
            self._folders.pop(digest, None)
