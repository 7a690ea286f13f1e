"""What models and the engine ask of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.stored import Array as Array
from isoserve.backends.stored import Dtype as Dtype
from isoserve.config import LogprobsMode
from isoserve.request import Sampling

Format = Dtype | Literal["int8", "int4"]

Rows = tuple[int, int, int, int]
"""A slot, its first position, how many positions, and how many of the last of them need logits."""

Report = tuple[list[int], list[float], list[int]]
"""The token ids, values and ranks of one position's logprobs."""

NOT_FINITE = -1
"""Stands for the token of a row whose logits aren't all finite."""


class Tensor(Protocol):
    """Activations: a row for each of a step's tokens, or for each that needs logits."""

    @property
    def width(self) -> int: ...


class Linear(Protocol):
    """A weight matrix on the device. It carries its own format, bias and gating."""

    @property
    def bytes(self) -> int: ...


@dataclass(frozen=True)
class Norm:
    """An RMS norm, fused into the operation that reads its result."""

    weight: NDArray[np.float32]
    epsilon: float


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_size: int
    dtype: Dtype


class Operations(Protocol):
    """What a forward pass is made of. Calls are recorded, so a model can't branch on data."""

    def embed(self, table: Linear) -> Tensor:
        """Each row's token, looked up among the outputs of `table`."""

    def angles(self, frequencies: NDArray[np.float32]) -> Tensor:
        """The rotation of each row's position."""

    def linear(
        self, x: Tensor, weights: Linear, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + weights(norm(x))`. Gated weights give `silu(gate) * up`."""

    def attention(
        self, qkv: Tensor, angles: Tensor, *, layer: int, heads: int, scale: float, wanted_only: bool
    ) -> Tensor:
        """Caches every row's keys and values, then attends for all rows or those that need logits."""

    def wanted(self, x: Tensor) -> Tensor:
        """The rows that need logits."""

    def sample(self, x: Tensor, head: Linear, *, norm: Norm) -> None:
        """Ends the pass: computes the logits of `x`, which holds the wanted rows, and chooses tokens."""


class Batch(Protocol):
    """Preallocated tables with a slot for each running sequence."""

    tokens: NDArray[np.int32]
    pages: NDArray[np.int32]

    def bind(self, slot: int, sampling: Sampling, prompt_length: int, mode: LogprobsMode) -> None:
        """Sets how the slot's tokens are chosen and scored."""


class Program(Protocol):
    """A recorded forward pass, with its cache."""

    def run(self, batch: Batch, rows: list[Rows]) -> tuple[list[int], dict[int, Report]]:
        """A token for each wanted row, and by their index the logprobs that were asked for.

        A row inside a prompt gives the prompt's next token.
        """

    def spoil(self, page: int) -> None:
        """Fills a page with NaN, to show that nothing reads it before it is written."""


class Backend(Protocol):
    arithmetic: str
    instruction_set: str
    threads: int
    step_rows: int
    """The step size past which a step gets no more efficient."""

    def linear(
        self, parts: Sequence[Array], format: Format, *, bias: NDArray[np.float32] | None, gated: bool
    ) -> Linear:
        """Stacks `[outputs, inputs]` matrices into one. A gated one is given as gate, then up."""

    def rows_per_read(self, format: Format) -> float:
        """About how many rows' arithmetic takes as long as reading the weights once."""

    def page_bytes(self, shape: CacheShape) -> int: ...

    def batch(self, slots: int, max_length: int) -> Batch: ...

    def record(
        self, forward: Callable[[Operations], None], shape: CacheShape, *, pages: int, max_rows: int
    ) -> Program: ...
