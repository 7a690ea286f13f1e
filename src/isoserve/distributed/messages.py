"""The messages between rank 0 and a worker, which travel as MessagePack.

A start is `Join`, answered by `Needs`, and then `Sizes`, answered by `Loaded`. `Sizes` comes again after a
`Release`. Each other message says whether it has an answer. `Failed` may take the place of any answer.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from isoserve.backends.base import StepSpan
from isoserve.backends.images import TABLE_WIDTH, StepImages
from isoserve.backends.stored import Dtype
from isoserve.request import RankInfo

# The two arrays of `StepImages`, and the shape of the second.
PackedImages = tuple[bytes, bytes, tuple[int, ...]]


class Join(msgspec.Struct, tag=True, kw_only=True):
    """Tells a worker its rank and config, and how to reach the other ranks."""

    rank: int
    # As JSON, since overrides may hold numbers that MessagePack can't.
    config: bytes
    # The descriptor of the shared memory, or else the address of torch.distributed's store.
    memory: int | None
    store: tuple[str, int] | None


class Needs(msgspec.Struct, tag=True, kw_only=True):
    """The memory that a rank needs and has, known before it loads. The engine sizes the cache from it."""

    weight_bytes: int
    # The cache's bytes for one page of tokens in every layer.
    page_bytes: int
    # The bytes of one state of the recurrent layers, if there are any.
    state_bytes: int = 0
    # This rank's share of its machine.
    memory: int
    step_rows: int
    # What a step takes in any case, and for each row.
    step_bytes: int
    row_bytes: int
    # Whether the memory is a GPU's.
    gpu: bool


class Sizes(msgspec.Struct, tag=True, kw_only=True):
    """What every rank allocates for: pages of cache, rows in a step, sequences, and tokens in a sequence."""

    # The cache has the memory for this many pages of tokens in every layer.
    pages: int
    rows: int
    slots: int
    length: int
    # How many states the recurrent layers have, for running sequences and for snapshots.
    states: int = 0


class Loaded(msgspec.Struct, tag=True):
    """A worker has loaded its shard of the model."""

    info: RankInfo
    # A digest of part of the model, to show that every rank has read the same one.
    partial_digest: str


class CaptureGraphs(msgspec.Struct, tag=True):
    """Sent once every rank has loaded, since capturing runs collectives, which have a time limit."""

    max_sequences: int


class Span(msgspec.Struct, array_like=True):
    """One sequence's part of a step, with what a worker needs to fill in that sequence's slot."""

    rows: StepSpan
    # The rows' tokens, and for each group of layers the page-table entries that the rows use.
    tokens: bytes
    page_tables: list[bytes]
    adapter: int | None


class Run(msgspec.Struct, tag=True):
    """One step of the model's program, or of the draft model's."""

    program: int
    spans: list[Span]
    images: PackedImages | None = None


def pack_images(images: StepImages) -> PackedImages:
    return images.table.tobytes(), images.embeddings.tobytes(), images.embeddings.shape


def unpack_images(packed: PackedImages) -> StepImages:
    table, embeddings, shape = packed
    return StepImages(
        np.frombuffer(table, np.int32).reshape(-1, TABLE_WIDTH),
        np.frombuffer(embeddings, np.float32).reshape(shape),
    )


class ReadPages(msgspec.Struct, tag=True):
    """Asks a worker for its part of some pages of the cache. It answers with `PageData`."""

    program: int
    pages: list[int]


class PageData(msgspec.Struct, tag=True):
    data: bytes


class WritePages(msgspec.Struct, tag=True):
    """Gives a worker its own part of some pages of the cache."""

    program: int
    pages: list[int]
    data: bytes


class Poison(msgspec.Struct, tag=True):
    """See `Program.poison`."""

    program: int
    page: int


class Attach(msgspec.Struct, tag=True):
    """Gives a worker a LoRA adapter, under a number that spans then use. It answers with `Attached`."""

    adapter: int
    # By module: the rank, and `a` and `b` in float32.
    factors: dict[str, tuple[int, bytes, bytes]]


class Attached(msgspec.Struct, tag=True):
    """A worker has the adapter on its device."""


class Detach(msgspec.Struct, tag=True):
    """Frees an adapter that rank 0 has dropped."""

    adapter: int


class NewTensor(msgspec.Struct, tag=True):
    """One tensor of an update of the weights. `EndUpdate` follows the last one."""

    name: str
    dtype: Dtype
    # The values as `Array` holds them: their numpy type, their shape and their bytes.
    numpy_type: str
    shape: tuple[int, ...]
    data: memoryview


class EndUpdate(msgspec.Struct, tag=True):
    """Says whether to keep the tensors since the last update. A worker answers with `Done`."""

    keep: bool


class LoadToDevice(msgspec.Struct, tag=True):
    """See `Rank.load_to_device`. A worker answers with `Done`."""


class Release(msgspec.Struct, tag=True):
    """See `Rank.release`. A worker answers with `Done`."""

    weights: bool


class Done(msgspec.Struct, tag=True):
    """A worker has done what it was asked."""


class Failed(msgspec.Struct, tag=True):
    """A worker can't do what it was asked, for this reason."""

    message: str


Message = (
    Join
    | Needs
    | Sizes
    | Loaded
    | CaptureGraphs
    | Run
    | ReadPages
    | PageData
    | WritePages
    | Poison
    | Attach
    | Attached
    | Detach
    | NewTensor
    | EndUpdate
    | LoadToDevice
    | Release
    | Done
    | Failed
)
# The receiver knows from the order above which kind of message comes next.
decode: Callable[[bytearray], Any] = msgspec.msgpack.Decoder(Message).decode
encode = msgspec.msgpack.encode
