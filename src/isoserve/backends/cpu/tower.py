"""The `TowerOperations` protocol on the native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from isoserve.backends.graph_builder import ShardedLinear
from isoserve.backends.images import Rows, Work
from isoserve.backends.operations import Activation, Linear, Norm

# Attention yields after about this many multiply-adds for each thread, which take a twentieth of a second.
_WORK_PER_THREAD = 2**31
# Each task copies all the keys of its head, so it takes at least this many queries to spread that cost.
_MIN_QUERIES = 132


@dataclass(frozen=True)
class CpuTowerOperations:
    """Calls csrc/tower_bindings.cpp, whose arrays have rows that are padded to whole groups."""

    native: Any
    device: Any
    threads: int

    def _padded(self, x: Rows) -> Rows:
        padding = -x.shape[1] % self.native.GROUP
        return np.require(np.pad(x, ((0, 0), (0, padding))) if padding else x, np.float32, ["C", "W"])

    def _empty(self, rows: int, width: int) -> Rows:
        return np.empty((rows, width + -width % self.native.GROUP), np.float32)

    def linear(
        self, x: Rows, weights: Linear, *, norm: Norm | None = None, residual: Rows | None = None
    ) -> Rows:
        packed = cast(ShardedLinear, weights)
        out = self._empty(len(x), packed.outputs)
        added = None if residual is None else self._padded(residual)
        self.native.multiply(self.device, packed.matrix, self._padded(x), out, added, norm)
        return out[:, : packed.outputs]

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        out = self._empty(*x.shape)
        self.native.normalize(self.device, self._padded(x), norm, x.shape[1] // len(norm.weight), out)
        return out[:, : x.shape[1]]

    def gate(self, gates: Rows, x: Rows, activation: Activation) -> Rows:
        out, kind = self._empty(*x.shape), self.native.Activation[activation]
        self.native.gate(self.device, self._padded(gates), self._padded(x), x.shape[1], kind, out)
        return out[:, : x.shape[1]]

    def attention(
        self, qkv: Rows, cos_sin: Rows | None, heads: int, scale: float, lengths: Sequence[int]
    ) -> Work[Rows]:
        width, budget = qkv.shape[1] // 3, _WORK_PER_THREAD * self.threads
        inputs = self._padded(qkv), None if cos_sin is None else self._padded(cos_sin)
        out, first_row, work = self._empty(len(qkv), width), 0, 0
        # These wait for the next native call. Each has a run's first row and length, and the start and end of
        # a range of queries within that run.
        runs: list[tuple[int, int, int, int]] = []
        for length in lengths:
            # A query takes `width` multiply-adds for each key, and as many for each value.
            max_queries = max(_MIN_QUERIES, budget // (2 * width * length))
            for first in range(0, length, max_queries):
                end = min(length, first + max_queries)
                runs.append((first_row, length, first, end))
                work += 2 * width * length * (end - first)
                # Call the kernel once half of the budget has been collected, and after the last query.
                if 2 * work >= budget or first_row + end == len(qkv):
                    self.native.attend(self.device, *inputs, heads, width // heads, scale, runs, out)
                    runs, work = [], 0
                    yield
            first_row += length
        return out[:, :width]
