"""Reduces the rows of one input as the steps return them."""

import math

import numpy as np
from numpy.typing import NDArray

from isoserve.request import PoolingMode


class PooledRows:
    """What a sequence keeps of its rows. The result doesn't depend on how the steps divide them."""

    def __init__(self, mode: PoolingMode, length: int) -> None:
        self._mode, self._length = mode, length
        self._kept: list[NDArray[np.float32]] = []
        self.next_position = length - 1 if mode == "last" else 0
        """The first position whose row is still needed."""

    def add(self, rows: NDArray[np.float32]) -> None:
        """Take the rows from `next_position` on."""
        self.next_position += len(rows)
        if self._mode == "all":
            self._kept += list(rows.copy())
        elif self._mode in ("cls", "last"):
            self._kept = self._kept or [rows[0].copy()]
        else:
            # Unlike `sum`, `accumulate` is defined to go in rising order.
            operation = np.maximum if self._mode == "max" else np.add
            rows = np.vstack([*self._kept, rows]) if self._kept else rows
            self._kept = [operation.accumulate(rows)[-1].copy()]

    def result(self) -> list[NDArray[np.float32]]:
        """Return the pooled row, or in the mode `all` every row."""
        divisor = {"mean": self._length, "mean_sqrt_len": math.sqrt(self._length)}.get(self._mode)
        return [self._kept[0] / np.float32(divisor)] if divisor else self._kept
