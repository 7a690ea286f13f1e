"""The launches of a matmul, and of the LoRA matmuls that come before it."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import triton.language as tl

from isoserve.backends.cuda.device import REGISTERS, Launch, cdiv, power_of_two
from isoserve.backends.cuda.kernels import matmul as kernels
from isoserve.backends.cuda.matrix import Matrix
from isoserve.backends.cuda.step import Step
from isoserve.backends.cuda.tiles import (
    BATCH_BUCKETS,
    SPLIT_K_ROWS,
    MatmulShape,
    Tile,
    TileTable,
    batch_bucket,
)
from isoserve.backends.cuda.workspace import Workspace
from isoserve.errors import SetupError

_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
# The outputs that one program of `add_splits` takes.
_ADD_SPLITS_OUTPUTS = 512


def inputs_per_scale(matrix: Matrix, depth: int) -> int:
    """Return how many neighbouring inputs of a tile of this depth are sure to share their scale."""
    return depth if matrix.group_size == matrix.inputs else math.gcd(matrix.group_size, depth)


@dataclass(frozen=True)
class ExpertRows:
    """The rows of an experts' matmul. Each token has `top` of them, one for each expert that it picked."""

    # By expert: the numbers of its rows, and how many it has.
    members: torch.Tensor
    counts: torch.Tensor
    top: int
    # How many consecutive rows read the same row of the input.
    rows_per_input: int


class Matmul:
    """A matmul between fixed buffers. The graph builder makes it, and asks for its launches for each step.

    It has one matrix, one for each head, or with `experts` one for each expert. `rank` is the largest rank
    that an adapter's stacked factors may have, and `dtype` is the type of those factors.
    """

    def __init__(
        self,
        space: Workspace,
        tiles: TileTable,
        matrices: Sequence[Matrix],
        x: torch.Tensor,
        out: torch.Tensor,
        residual: torch.Tensor | None = None,
        *,
        rank: int,
        dtype: torch.dtype,
        experts: ExpertRows | None = None,
    ) -> None:
        if len({matrix.kind for matrix in matrices}) > 1:
            raise SetupError("The experts of one layer differ in format, which needs --device cpu.")
        self.device, self.tiles, self.experts = space.device, tiles, experts
        self.x, self.out, self.residual = x, out, residual
        self.num_matrices, self.heads = len(matrices), 1 if experts else len(matrices)
        self._set_matrices(matrices)
        # Matmuls with equal keys run the same compiled kernels, on different addresses.
        self.key = self.matrix.kind, len(matrices), residual is None, x.dtype, x.stride(0), out.stride(0)
        self.max_rows = len(out) // experts.top if experts else min(len(x), len(out))
        self._low_rank = self._delta = self._partial_sums = None
        if rank:
            self._low_rank = space.scratch("low rank", len(out), self.heads * rank, dtype=dtype)
            self._delta = space.scratch("delta", len(out), self.heads * len(self.matrix.codes))
        if self.matrix.splits > 1 and self._records is None:
            self._partial_sums = space.scratch(
                "partial sums", self.matrix.splits, min(SPLIT_K_ROWS, space.max_rows), self.matrix.outputs
            )

    def _set_matrices(self, matrices: Sequence[Matrix]) -> None:
        self.matrix, self._records = matrices[0], None
        if len(matrices) > 1 or self.experts:
            records = [
                [0 if x is None else x.data_ptr() for x in (*m.arrays, m.bias)] + [m.number] for m in matrices
            ]
            self._records = self.device.upload(np.array(records, np.int64))

    def with_matrices(self, matrices: Sequence[Matrix]) -> Self:
        """Return this matmul with other weights. The caller keeps them alive. They may have fewer outputs."""
        other = copy.copy(self)
        other._set_matrices(matrices)
        return other

    @property
    def buckets(self) -> tuple[int, ...]:
        """The batch buckets that a step can give this matmul."""
        return BATCH_BUCKETS[: BATCH_BUCKETS.index(batch_bucket(self.max_rows)) + 1]

    def shape(self, rows: int) -> MatmulShape:
        matrix, rows, groups = self.matrix, batch_bucket(rows), self.heads
        if self.experts:
            picked = rows * self.experts.top
            groups, rows = (
                min(self.num_matrices, picked),
                min(128, rows, cdiv(2 * picked, self.num_matrices)),
            )
        return MatmulShape(
            matrix.code,
            matrix.dtype,
            matrix.outputs,
            matrix.inputs,
            gated=bool(matrix.gate),
            converts_inputs=matrix.order is not None or self.x.dtype != matrix.dtype,
            splits=matrix.splits,
            grouped=self._records is not None,
            groups=groups,
            rows=rows,
        )

    def plan(self, step: Step) -> Iterator[Launch]:
        if len(step.adapters):
            yield from self._lora_launches(step.count, step.row_adapters, step.adapters)
        yield from self.launches(step.count, self.tiles.choose(self.shape(step.count)), step.row_adapters)

    def launches(self, rows: int, tile: Tile, row_adapters: torch.Tensor) -> Iterator[Launch]:
        """Yield the launches for the model's own weights. `row_adapters` is as in `Step`."""
        matrix, out, delta = self.matrix, self.out, self._delta
        yield self._launch(rows, tile, row_adapters, matrix, self.x, out, matrix.outputs)
        if tile.split_k:
            yield Launch(
                kernels.add_splits,
                (cdiv(rows, self.device.rows_per_program), cdiv(matrix.outputs, _ADD_SPLITS_OUTPUTS)),
                *(self._partial_sums, out, out.stride(0), *self._columns(self.residual)[:2]),
                *(rows, matrix.outputs, matrix.number, matrix.bias),
                *(None if delta is None else row_adapters, *self._columns(delta)[:2]),
                ACTIVATION=matrix.activation,
                SPLITS=matrix.splits,
                BLOCK_N=_ADD_SPLITS_OUTPUTS,
                BLOCK_M=self.device.rows_per_program,
            )

    def _lora_launches(
        self, rows: int, row_adapters: torch.Tensor, adapters: torch.Tensor
    ) -> Iterator[Launch]:
        """Multiply by each adapter's A and then its B. Each has one tile, whatever the batch."""
        low_rank, delta = self._low_rank, self._delta
        if low_rank is None or delta is None:
            return
        a_tile = Tile(16, 16, 32 if low_rank.dtype == torch.float32 else 128, 2, 4)
        b_tile = Tile(64, 16, 16, 4, 1)
        for factor, x, out, tile, inputs in (
            ("a", self.x, low_rank, a_tile, self.matrix.inputs),
            ("b", low_rank, delta, b_tile, b_tile.inputs),
        ):
            # The kernel looks up the real factor, and takes only the type from this matrix.
            typed = Matrix("plain", low_rank.dtype, inputs, inputs, low_rank)
            yield self._launch(
                rows, tile, row_adapters, typed, x, out, out.shape[1] // self.heads, factor, adapters
            )

    def _columns(self, tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, int, int]:
        """Return the tensor with its strides between rows and between heads."""
        return (None, 0, 0) if tensor is None else (tensor, tensor.stride(0), tensor.shape[1] // self.heads)

    def _launch(
        self,
        rows: int,
        tile: Tile,
        row_adapters: torch.Tensor,
        matrix: Matrix,
        x: torch.Tensor,
        out: torch.Tensor,
        outputs: int,
        factor: str = "",
        adapters: torch.Tensor | None = None,
    ) -> Launch:
        experts, row_tiles = self.experts, cdiv(rows, tile.rows)
        routing: tuple[Any, ...] = None, None, 0, 0
        if experts:
            # Every expert that is picked may end in a partial tile.
            picked = rows * experts.top
            row_tiles = min(picked, self.num_matrices + picked // tile.rows)
            routing = experts.members, experts.counts, self.num_matrices, experts.members.stride(0)
        residual, delta = (None, None) if factor else (self.residual, self._delta)
        depth = len(adapters) if adapters is not None else matrix.splits if tile.split_k else 1
        return Launch(
            kernels.matmul,
            (row_tiles * cdiv(outputs, tile.outputs), self.heads, depth),
            *(*self._columns(x), *self._columns(out), *self._columns(residual)[:2]),
            *(rows, outputs, matrix.inputs, *matrix.arrays, self.matrix.number, matrix.bias),
            *(
                matrix.inputs if factor else matrix.codes.stride(0),
                matrix.group_size,
                self._records,
                *routing,
            ),
            *(None if self._delta is None else row_adapters, adapters, *self._columns(delta)),
            self._partial_sums if tile.split_k else None,
            DTYPE=_TYPES[matrix.dtype],
            CODE=matrix.code,
            GATE=matrix.gate,
            ACTIVATION=matrix.activation,
            FACTOR=factor,
            TOP=experts.top if experts else 1,
            ROWS_PER_INPUT=experts.rows_per_input if experts and factor != "b" else 1,
            EXPERTS=power_of_two(self.num_matrices) if experts else 0,
            BLOCK_N=tile.outputs,
            BLOCK_M=tile.rows,
            BLOCK_K=tile.inputs,
            PER_SCALE=inputs_per_scale(matrix, tile.inputs),
            EVEN_K=matrix.inputs % tile.inputs == 0,
            SPLIT_SIZE=matrix.split_size,
            WAIT_FOR_DOT=self.device.has_wgmma_bug and matrix.code != "plain",
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=REGISTERS,
        )
