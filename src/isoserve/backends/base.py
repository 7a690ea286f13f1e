"""What the engine and the loader ask of a back end. `cpu/` and `cuda/` each implement `Backend`.

A back end packs weights, records a model's forward pass as a `Program`, and runs that on a `Batch`.
The other interfaces are in these modules:

- `operations`: the operations that a model's forward pass calls.
- `graph_builder`: what `tracer` turns those calls into, for one rank of one back end.
- `stored`: weights as a checkpoint holds them.
- `shards`: which part of a model each rank holds.
- `cache_layout`: what each layer keeps in the KV cache.
- `recurrent`: recurrent layers and their states.
- `images`: the operations of a vision tower, and images in a step.
- `links`: how a rank reaches the other ranks.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.cache_layout import CacheLayout, CacheShape
from isoserve.backends.images import StepImages, TowerOperations
from isoserve.backends.operations import Activation, Linear, Operations
from isoserve.backends.shards import Shard, Split
from isoserve.backends.stored import Array, Dtype, MetaTensor, Stored
from isoserve.config import LogprobsMode
from isoserve.request import Sampling

Part = TypeVar("Part", contravariant=True)

Format = Dtype | Literal["int8", "int8-hadamard", "int4", "fp8", "nf4"]
"""How a matrix is held on the device, unless the checkpoint has already quantized it."""

StepSpan = tuple[int, int, int, int]
"""One sequence's part of a step: `(slot, first position, number of rows, number of logits rows)`.

The logits rows are the last of its rows.
"""

LogprobsReport = tuple[list[int], list[float], list[int]]
"""The token ids, values and ranks of one position's logprobs."""

NOT_FINITE = -1
"""`Program.run` gives this in place of a token if a row's logits aren't all finite."""
NO_TOKEN = -2
"""`Program.run` gives this in place of a token if a row's masks rule out every token."""


class Adapter(Protocol):
    """A LoRA adapter on the device. A row that uses it adds `b(a(x))` to each matrix that it adapts."""


class Batch(Protocol):
    """Preallocated tables with a slot for each running sequence. The engine's runner fills them in."""

    tokens: NDArray[np.int32]
    # By slot, page table and page of the sequence. A `CacheLayout` says which layers use each table.
    page_tables: NDArray[np.int32]

    def bind(
        self,
        slot: int,
        sampling: Sampling,
        prompt_length: int,
        mode: LogprobsMode,
        adapter: Adapter | None = None,
    ) -> None:
        """Set how the slot's tokens are chosen and scored. The caller keeps the adapter alive."""

    def constrain(self, slot: int, position: int, masks: NDArray[np.uint32]) -> None:
        """Set which tokens may follow `position` and those after it. Each has a bitmask in `masks`."""


class Program(Protocol):
    """A recorded forward pass with its KV cache. The engine's runner calls `run` once in each step."""

    def run(
        self, batch: Batch, rows: list[StepSpan], images: StepImages | None = None
    ) -> tuple[list[int], dict[int, LogprobsReport]]:
        """Run a step. Return a token for each logits row, and the requested logprobs by the row's index.

        A row inside a prompt gives the prompt's next token.
        """

    def rows(self) -> NDArray[np.float32]:
        """For a pass that ends in `return_rows`, return the last step's rows. `run` then gives no tokens."""

    def read_pages(self, pages: list[int]) -> bytes:
        """Return a copy of these pages of the cache, in the back end's own arrangement.

        Here and in the next two methods, the states of recurrent layers are numbered after the pages. One
        call takes either pages or states.
        """

    def write_pages(self, pages: list[int], data: bytes | memoryview) -> None:
        """Fill pages with what `read_pages` gave, for the same model, kernels and parallel layout."""

    def poison(self, page: int) -> None:
        """Fill a page with NaN, so that a test can show that nothing reads it before it is written."""


class MatrixBackend(Protocol[Part]):
    """The part of a back end that `Loader` uses. A meta back end takes meta tensors in place of weights."""

    @property
    def shard(self) -> Shard: ...

    def linear(
        self,
        parts: Sequence[Part],
        format: Format,
        *,
        bias: NDArray[np.float32] | None,
        gated: bool,
        activation: Activation = "none",
        split: Split = "columns",
        exact: bool = False,
        dtype: Dtype = "bfloat16",
    ) -> Linear:
        """Fuse `[outputs, inputs]` matrices into one, and put this rank's rows of it on the device.

        A gated matrix is given as gate and then up, and its `activation` applies to the gate alone.
        Quantized parts keep their codes, and `format` is then the model's `dtype`.
        With `exact`, 4-bit formats avoid the integer kernels, which round the inputs.
        """


class MetaBackend(MatrixBackend[MetaTensor], Protocol):
    """A back end that allocates nothing, to count the memory that a model would take."""

    def step_bytes(self, forward: Callable[[Operations], None], layout: CacheLayout) -> tuple[int, int]:
        """Return a program's memory apart from weights and cache: a fixed part, and a part for each row."""


class Backend(MatrixBackend[Stored], Protocol):
    """One rank's device. `Rank` starts it, and `Loader` gives it the weights."""

    arithmetic: str
    """Names the rules of rounding, such as `cpu-1`. Back ends with the same name give the same bits."""
    instruction_set: str
    threads: int
    step_rows: int
    """The step size past which a step gets no more efficient."""

    def adapter(self, factors: Iterable[tuple[Linear, Array, Array]], dtype: Dtype) -> Adapter:
        """Put an adapter on the device, given each matrix that it adapts with its `a` and `b`."""

    def tower_operations(self) -> TowerOperations: ...

    def rows_per_read(self, format: Format) -> float:
        """Return roughly how many rows take as long to compute as the weights take to read."""

    def page_bytes(self, shape: CacheShape) -> int:
        """Return the size of this rank's part of one page of the KV cache."""

    def gpu_memory(self) -> int:
        """Return the GPU's memory in bytes, or 0 if this back end uses the host's."""

    def meta_backend(self) -> MetaBackend | None:
        """Return a back end that only counts memory, or None if `NominalBackend` is close enough."""

    def traffic(self) -> tuple[int, int]:
        """Return how many collectives this rank has taken part in, and how many bytes it has sent."""

    def abort(self) -> None:
        """Fail a step that waits for other ranks, and all later ones. Any thread may call it."""

    def release_unused(self) -> None:
        """Give back the memory of dropped programs and matrices, and keep later matrices apart from these."""

    def capture_graphs(self, max_sequences: int) -> None:
        """Prepare the recorded programs for their common steps. Every rank calls it once all have loaded."""

    def batch(self, slots: int, max_length: int, num_tables: int = 1) -> Batch: ...

    def record(
        self,
        forward: Callable[[Operations], None],
        layout: CacheLayout,
        *,
        pages: int,
        max_rows: int,
        states: int = 0,
    ) -> Program:
        """Trace `forward` for steps of up to `max_rows` rows, and allocate the cache's pages and states."""
