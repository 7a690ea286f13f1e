"""The memory that a program's steps work in, and the operations that its forward pass is recorded as."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from isoserve.backends.cuda.device import Device, Work
from isoserve.backends.cuda.step import Step
from isoserve.backends.images import TABLE_WIDTH


@dataclass(frozen=True)
class Buffer:
    """Activations, with room for every row of the largest step."""

    values: torch.Tensor

    def columns(self, start: int, width: int) -> "Buffer":
        return Buffer(self.values[:, start : start + width])


@dataclass(frozen=True)
class Operation:
    """One recorded operation. `CudaProgram` calls `plan` with all of a step's rows or its logits rows."""

    plan: Callable[[Step], Iterable[Work]]
    logits_rows_only: bool


@dataclass(frozen=True)
class CollectiveOperation:
    """Work that needs the other ranks, so that a rank leaves it out when it runs something alone."""

    work: Work
    sent_bytes: int

    def __call__(self) -> object:
        return self.work()


class Workspace:
    """Allocates a program's tensors as it is recorded, and lists them so that their memory is counted."""

    def __init__(self, device: Device, max_rows: int) -> None:
        self.device, self.max_rows = device, max_rows
        self.tensors: list[torch.Tensor] = []
        self._scratch: dict[Hashable, torch.Tensor] = {}

    def allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        self.tensors.append(self.device.zeros(*shape, dtype=dtype))
        return self.tensors[-1]

    @cached_property
    def image_table(self) -> torch.Tensor:
        """`StepImages.table`. `CudaProgram` keeps it all zeros in a step without images."""
        return self.allocate(self.max_rows, TABLE_WIDTH, dtype=torch.int32)

    def scratch(self, use: str, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns a tensor that every layer shares, for values that don't outlast their operation."""
        if (key := (use, shape, dtype)) not in self._scratch:
            self._scratch[key] = self.allocate(*shape, dtype=dtype)
        return self._scratch[key]
