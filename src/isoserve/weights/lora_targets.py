"""Records which matrix each of a model's modules was loaded into, so that a LoRA adapter can find it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.operations import Linear
from isoserve.backends.stored import Array
from isoserve.errors import SetupError
from isoserve.weights.lora import LowRank
from isoserve.weights.projection import Projection

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class _Fused:
    """Modules that were fused into one matrix, with which of its outputs each one gave."""

    matrix: Linear
    parts: Sequence[tuple[str, range | NDArray[np.int64]]]

    def place(self, factors: Mapping[str, LowRank]) -> Iterator[tuple[Linear, Floats, Floats]]:
        """Stack the modules' `a`, and make `b` block-diagonal so that each module reads only its own."""
        adapted = {name: factors[name] for name, _ in self.parts if name in factors}
        a = np.concatenate([own.a for own in adapted.values()])
        ends = dict(zip(adapted, np.cumsum([len(own.a) for own in adapted.values()]), strict=True))
        b, row = np.zeros((sum(len(rows) for _, rows in self.parts), len(a)), np.float32), 0
        for name, rows in self.parts:
            if own := adapted.get(name):
                b[row : row + len(rows), ends[name] - len(own.a) : ends[name]] = own.b[rows]
            row += len(rows)
        yield self.matrix, a, b


@dataclass(frozen=True, eq=False)
class _Absorbed:
    """A module that was cut into two matrices for each head by `Loader.absorbed_projections`."""

    name: str
    into_latent: list[Linear | None]
    from_latent: list[Linear | None]
    key_size: int

    def place(self, factors: Mapping[str, LowRank]) -> Iterator[tuple[Linear, Floats, Floats]]:
        own = factors[self.name]
        for into_latent, from_latent, b in zip(
            self.into_latent, self.from_latent, np.split(own.b, len(self.into_latent)), strict=True
        ):
            if into_latent and from_latent:
                yield into_latent, b[: self.key_size].T, own.a.T
                yield from_latent, own.a, b[self.key_size :]


class LoraTargets:
    """`Loader` fills this in, and `ModelSource.attach` then places each adapter's factors with it."""

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._targets: defaultdict[str, list[_Fused | _Absorbed]] = defaultdict(list)

    def add(self, matrix: Linear, parts: Sequence[Projection]) -> Linear:
        fused = _Fused(matrix, [(part.module, part.selection) for part in parts])
        for part in parts:
            self._shapes[part.module] = part.module_outputs, part.weights.shape[1]
            self._targets[part.module].append(fused)
        return matrix

    def add_absorbed(
        self,
        name: str,
        into_latent: list[Linear | None],
        from_latent: list[Linear | None],
        key_size: int,
        shape: tuple[int, ...],
    ) -> None:
        self._shapes[name] = shape
        self._targets[name].append(_Absorbed(name, into_latent, from_latent, key_size))

    def place(self, factors: Mapping[str, LowRank]) -> Iterator[tuple[Linear, Array, Array]]:
        """Yield each matrix that the adapter changes, with the `a` and `b` to add to it."""
        for name, own in factors.items():
            if name not in self._shapes:
                raise SetupError(
                    f"The adapter changes {name!r}, which is no linear module of this model; "
                    "use an adapter made for it."
                )
            if (shape := (len(own.b), own.a.shape[1])) != self._shapes[name]:
                raise SetupError(
                    f"The adapter takes {name!r} to have shape {list(shape)} where the model's is "
                    f"{list(self._shapes[name])}; use an adapter made for this model."
                )
        for target in dict.fromkeys(target for name in factors for target in self._targets[name]):
            for matrix, a, b in target.place(factors):
                yield matrix, Array("float32", a), Array("float32", b)
