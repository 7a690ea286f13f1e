"""One rank's KV cache and recurrent states in the host's memory."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.cache_layout import CacheLayout, CacheShape
from isoserve.backends.shards import Shard


def _native_shape(native: Any, shape: CacheShape, shard: Shard) -> Any:
    heads = len(shard.kv_heads(shape.heads))
    return native.CacheShape(shape.layers, heads, shape.head_size, native.Dtype[shape.dtype], shape.latent)


def page_bytes(native: Any, shape: CacheShape, shard: Shard) -> int:
    """Return what a rank needs for each page that it holds, with the index keys of other ranks' pages."""
    own = (
        shape.layers
        * len(shard.kv_heads(shape.heads))
        * int(_native_shape(native, shape, shard).page_bytes())
    )
    return own + (shard.parts * page_bytes(native, shape.index_shape, shard) if shape.index_size else 0)


def _reserve_states(count: int, floats: int) -> NDArray[np.float32]:
    """The system commits the memory only as it is first touched."""
    try:
        memory = mmap.mmap(-1, max(1, 4 * count * floats), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(str(error)) from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.float32, count * floats).reshape(count, floats)


class CpuCache:
    """Each program has one, whose parts the graph builder hands to the kernels."""

    def __init__(self, native: Any, layout: CacheLayout, shard: Shard, pages: int, states: int) -> None:
        first, *others = layout.page_shapes
        stride = max(page_bytes(native, shape, shard) for shape in layout.page_shapes) if others else 0
        main = native.Cache(_native_shape(native, first, shard), pages, shard.part, shard.parts, stride)
        # The native caches. Those of the other page shapes are views of the first one's memory.
        self.by_shape = {first: main} | {
            shape: main.view(_native_shape(native, shape, shard)) for shape in others
        }
        self._memories = [main]
        if first.index_size:
            index = native.Cache(_native_shape(native, first.index_shape, shard), pages, 0, 1)
            self.by_shape[first.index_shape] = index
            self._memories.append(index)
        self._pages, self.states = pages, _reserve_states(states, layout.state_floats(shard))

    def _state_numbers(self, pages: list[int]) -> list[int]:
        return [page - self._pages for page in pages if page >= self._pages]

    def read(self, pages: list[int]) -> bytes:
        if states := self._state_numbers(pages):
            return b"".join(self.states[state].data for state in states)
        return b"".join(memory.read(pages) for memory in self._memories)

    def write(self, pages: list[int], data: NDArray[np.uint8]) -> None:
        if states := self._state_numbers(pages):
            self.states[states] = data.view(np.float32).reshape(len(states), self.states.shape[1])
            return
        ends = np.cumsum([memory.copy_bytes(pages) for memory in self._memories[:-1]], dtype=np.int64)
        for memory, part in zip(self._memories, np.split(data, ends), strict=True):
            memory.write(pages, part)

    def poison(self, page: int) -> None:
        if states := self._state_numbers([page]):
            self.states[states] = np.nan
            return
        for memory in self._memories:
            memory.fill(page, 0xFF)
