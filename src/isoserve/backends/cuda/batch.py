"""The `Batch` protocol: what the host keeps of each running sequence."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from isoserve.backends.base import Adapter
from isoserve.config import LogprobsMode, pages_for
from isoserve.request import Sampling


@dataclass(frozen=True, eq=False)
class Factors:
    """An adapter: a record for each of the model's matrices, and the arrays that they point to."""

    records: torch.Tensor
    held: list[torch.Tensor]

    @cached_property
    def address(self) -> int:
        return self.records.data_ptr()


@dataclass(frozen=True, eq=False)
class Binding:
    sampling: Sampling
    prompt_length: int
    mode: LogprobsMode


class Slots:
    def __init__(self, slots: int, max_length: int) -> None:
        self.tokens = np.zeros((slots, max_length), np.int32)
        self.pages = np.zeros((slots, pages_for(max_length)), np.int32)
        self.bindings: dict[int, Binding] = {}
        # By slot: a position, and a grammar's masks from there on.
        self.masks: dict[int, tuple[int, NDArray[np.uint32]]] = {}
        # Weak, so that an idle slot doesn't hold an unloaded adapter.
        self._adapters: WeakValueDictionary[int, Factors] = WeakValueDictionary()

    def bind(
        self,
        slot: int,
        sampling: Sampling,
        prompt_length: int,
        mode: LogprobsMode,
        adapter: Adapter | None = None,
    ) -> None:
        self.bindings[slot] = Binding(sampling, prompt_length, mode)
        self.masks.pop(slot, None)
        self._adapters.pop(slot, None)
        if adapter:
            self._adapters[slot] = cast(Factors, adapter)

    def constrain(self, slot: int, position: int, masks: NDArray[np.uint32]) -> None:
        self.masks[slot] = position, masks.copy()

    def owner(self, slot: int) -> int:
        """The address of the slot's adapter, or 0."""
        adapter = self._adapters.get(slot) if self._adapters else None
        return adapter.address if adapter else 0
