"""Puts a checkpoint's tensors on a device, so that models needn't know formats."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from isoserve.backends.base import Backend, Format, Linear, Norm
from isoserve.weights.checkpoint import Tensors

logger = logging.getLogger("isoserve")


@dataclass
class Loader:
    tensors: Tensors
    backend: Backend
    format: Format
    bytes: int = 0

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool, gated: bool = False) -> Linear:
        """One matrix from the named modules, stacked in order."""
        parts = [self.tensors.read(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = None
        if bias:
            stored = [self.tensors.read(f"{name}.bias", rows) for name, rows in outputs.items()]
            biases = np.concatenate([part.float32() for part in stored])
        return self._count(self.backend.linear(parts, self.format, bias=biases, gated=gated))

    def norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.tensors.read(f"{name}.weight", width).float32(), epsilon)

    def embedding_and_head(
        self, embedding: str, head: str, vocabulary: int, width: int, *, tied: bool
    ) -> tuple[Linear, Linear]:
        # Four bits here cost more accuracy than in all the layers together.
        format = "int8" if self.format == "int4" else self.format
        if tied and f"{embedding}.weight" not in self.tensors and f"{head}.weight" in self.tensors:
            embedding, head = head, embedding
        table = self.tensors.read(f"{embedding}.weight", vocabulary, width)
        packed = self._count(self.backend.linear([table], format, bias=None, gated=False))
        if tied and f"{head}.weight" not in self.tensors:
            return packed, packed
        stored = self.tensors.read(f"{head}.weight", vocabulary, width)
        if tied:
            if stored.dtype == table.dtype and all(map(np.array_equal, stored.values, table.values)):
                return packed, packed
            logger.warning(
                "The config ties %s to the embedding, but they differ; using the stored one.", head
            )
        return packed, self._count(self.backend.linear([stored], format, bias=None, gated=False))

    def _count(self, linear: Linear) -> Linear:
        self.bytes += linear.bytes
        return linear
