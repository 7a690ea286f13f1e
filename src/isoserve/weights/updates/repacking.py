"""Loads a model again after an update, and packs only the matrices whose tensors have changed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Format
from isoserve.backends.operations import Linear
from isoserve.backends.stored import Array, MetaTensor, Stored
from isoserve.weights.loader import Loader

# A CPU packs matrices end to end, so the memory of a replaced one is freed only with that of its neighbours.
# Every matrix is packed again once the replaced ones may hold this share of the model's size.
_MAX_WASTED_SHARE = 0.25


class _Packed(NamedTuple):
    linear: Linear
    # The tensors that it was cut from. None stands for a part that was computed, and so is never kept.
    tensor_names: set[str | None]
    bias: bytes | None


class PackedMatrices:
    """The matrices on the device, each under its module's name and its index among that module's matrices."""

    def __init__(self) -> None:
        self.matrices: dict[tuple[str, int], _Packed] = {}
        self._wasted_bytes = 0

    def forget(self, tensor_names: set[str]) -> None:
        """Drop the matrices that may depend on these tensors."""
        total = sum(each.linear.bytes for each in self.matrices.values())
        for key, packed in list(self.matrices.items()):
            if None in packed.tensor_names or not packed.tensor_names.isdisjoint(tensor_names):
                self._wasted_bytes += self.matrices.pop(key).linear.bytes
        if self._wasted_bytes > _MAX_WASTED_SHARE * total:
            self.clear()

    def clear(self) -> None:
        self.matrices.clear()
        self._wasted_bytes = 0


@dataclass
class RepackingLoader(Loader):
    """A `Loader` that takes what it can from `packed`, and adds to that what it has to pack."""

    packed: PackedMatrices = field(default_factory=PackedMatrices)
    # The names of the embedding's and the output head's tensors, if the two share a matrix.
    tied: tuple[str, ...] = ()
    _counts: Counter[str] = field(default_factory=Counter)

    def embedding_and_head(
        self, embedding: str, head: str, vocabulary: int, width: int, *, tied: bool
    ) -> tuple[Linear, Linear]:
        table, output = super().embedding_and_head(embedding, head, vocabulary, width, tied=tied)
        self.tied = (f"{embedding}.weight", f"{head}.weight") if table is output else ()
        return table, output

    def _pack(
        self,
        name: str,
        parts: Sequence[Stored | MetaTensor],
        format: Format,
        bias: NDArray[np.float32] | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Linear:
        key, bias_bytes = (name, self._counts[name]), None if bias is None else bias.tobytes()
        self._counts[name] += 1
        if (kept := self.packed.matrices.get(key)) and kept.bias == bias_bytes:
            self.bytes += kept.linear.bytes
            return kept.linear
        linear = super()._pack(name, parts, format, bias, *arguments, **keywords)
        names = {part.name if isinstance(part, Array) else None for part in parts}
        self.packed.matrices[key] = _Packed(linear, names, bias_bytes)
        return linear
