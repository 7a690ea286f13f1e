"""The `GraphBuilder` protocol, as a list of operations that each plan their launches for a step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from isoserve.backends.cache_layout import CacheShape
from isoserve.backends.cuda.attention import piece_width
from isoserve.backends.cuda.cache import Cache
from isoserve.backends.cuda.collectives import CollectivePlanner
from isoserve.backends.cuda.device import DTYPES, Launch, Work, cdiv, power_of_two
from isoserve.backends.cuda.encoder_attention import encoder_attention_operation
from isoserve.backends.cuda.indexer import indexer_operation
from isoserve.backends.cuda.kernels import matmul, rows
from isoserve.backends.cuda.matmul import ExpertRows, Matmul, inputs_per_scale
from isoserve.backends.cuda.matrix import Matrix
from isoserve.backends.cuda.recurrence import recurrence_operation
from isoserve.backends.cuda.sampler import Sampler
from isoserve.backends.cuda.step import SLICE_ROWS, Step
from isoserve.backends.cuda.tiles import TileTable
from isoserve.backends.cuda.workspace import Buffer, Operation, Workspace
from isoserve.backends.graph_builder import (
    Attention,
    Collective,
    EncoderAttention,
    Heads,
    Recurrence,
    ShardedLinear,
)
from isoserve.backends.links import GpuLink
from isoserve.backends.operations import Activation, Norm, Routing
from isoserve.backends.shards import Shard

# How many columns one program takes, in the kernels that treat each column alike.
_COLUMNS = 1024


class TritonGraphBuilder:
    """Records the forward pass that `Tracer` gives it as `operations`, which `CudaProgram` then runs.

    Activations are float32, except those that only matmuls read, which have the model's dtype.
    """

    def __init__(
        self, space: Workspace, cache: Cache | None, shard: Shard, link: GpuLink, lora_rank: int
    ) -> None:
        """`lora_rank` is the largest rank that an adapter's stacked factors may have.

        A tower has no cache.
        """
        self._space, self._cache, self._shard, self._link = space, cast(Cache, cache), shard, link
        self.device, self._lora_rank = space.device, lora_rank
        self._rows_per_program = space.device.rows_per_program
        self.operations: list[Operation] = []
        self.matmuls: list[Matmul] = []
        self.tiles = TileTable(space.device)
        self.sampler: Sampler | None = None
        self.lm_heads: list[Operation] = []
        self.result: torch.Tensor | None = None
        # Each level of the images' embeddings, by its first column in `StepImages.embeddings`.
        self.image_embeddings: dict[int, torch.Tensor] = {}

    def piece_width(self, shape: CacheShape) -> int:
        return piece_width(shape, self._shard.parts)

    def _add(self, logits_rows_only: bool, plan: Callable[[Step], Iterable[Work]]) -> None:
        self.operations.append(Operation(plan, logits_rows_only))

    def _grid(self, count: int, width: int = 1) -> tuple[int, int]:
        return cdiv(count, self._rows_per_program), cdiv(width, _COLUMNS)

    def _matmul(
        self,
        matrices: Sequence[Matrix],
        x: torch.Tensor,
        out: torch.Tensor,
        residual: torch.Tensor | None = None,
        experts: ExpertRows | None = None,
    ) -> Matmul:
        arguments = self._space, self.tiles, matrices, x, out, residual
        self.matmuls.append(Matmul(*arguments, rank=self._lora_rank, dtype=self.dtype, experts=experts))
        return self.matmuls[-1]

    def _collective(
        self, collective: Collective, source: torch.Tensor, target: torch.Tensor
    ) -> CollectivePlanner:
        return CollectivePlanner(self._space, self._link, self._shard.ranks, collective, source, target)

    def _normalize(
        self,
        x: torch.Tensor,
        norms: Sequence[Norm],
        residual: torch.Tensor | None,
        out: torch.Tensor,
        logits_rows_only: bool,
    ) -> None:
        weight = self.device.upload(np.concatenate([norm.weight for norm in norms]))
        biases = [norm.bias for norm in norms if norm.bias is not None]
        arrays = (
            x,
            x.stride(0),
            weight,
            self.device.upload(np.concatenate(biases)) if biases else None,
            residual,
            out,
        )
        size = x.shape[1] // len(norms)
        fixed = size, float(norms[0].epsilon), norms[0].centered, self._rows_per_program, power_of_two(size)
        warps = min(16, max(1, power_of_two(size) // 512))

        def plan(step: Step) -> Iterator[Work]:
            grid = self._grid(step.count)[0], len(norms)
            yield Launch(rows.normalize, grid, *arrays, step.count, *fixed, num_warps=warps)

        self._add(logits_rows_only, plan)

    def _normed(
        self, x: Buffer, norm: Norm | None, dtype: torch.dtype, logits_rows_only: bool
    ) -> torch.Tensor:
        if not norm:
            return x.values
        out = self._space.scratch("normed", *x.values.shape, dtype=dtype)
        self._normalize(x.values, [norm], None, out, logits_rows_only)
        return out

    def tensor(self, width: int, narrow: bool) -> Buffer:
        dtype = self.dtype if narrow else torch.float32
        return Buffer(self._space.allocate(self._space.max_rows, width, dtype=dtype))

    def collective(
        self, collective: Collective, source: Buffer, target: Buffer, logits_rows_only: bool
    ) -> None:
        planner = self._collective(collective, source.values, target.values)
        self._add(logits_rows_only, lambda step: planner.plan(step.count))

    def embed(
        self, table: ShardedLinear, scale: float, token_types: NDArray[np.float32] | None, out: Buffer
    ) -> None:
        # Every forward pass starts with this operation, so the later ones can rely on the dtype.
        self.dtype = DTYPES[table.dtype]
        matrix, values = table.matrix, out.values
        types = None if token_types is None else self.device.upload(token_types)

        def plan(step: Step) -> Iterator[Work]:
            if not matrix:
                yield values[: step.count].zero_
                return
            own_rows = table.rows.slices[0].start, matrix.outputs, matrix.inputs, float(scale)
            arrays = (
                matrix.codes,
                matrix.scales,
                matrix.codes.stride(0),
                matrix.group_size,
                types,
                table.outputs,
            )
            shape = matrix.code, self._rows_per_program, _COLUMNS, inputs_per_scale(matrix, _COLUMNS)
            grid = self._grid(step.count, matrix.inputs)
            yield Launch(matmul.embed, grid, step.tokens, values, step.count, *own_rows, *arrays, *shape)

        self._add(False, plan)

    def embed_positions(self, table: NDArray[np.float32], period: int, out: Buffer) -> None:
        arrays, width = (self.device.upload(table), out.values), table.shape[1]
        fixed = width, period, len(table) - 1, self._rows_per_program, _COLUMNS

        def plan(step: Step) -> Iterator[Work]:
            yield Launch(
                rows.embed_positions,
                self._grid(step.count, width),
                step.positions,
                *arrays,
                step.count,
                *fixed,
            )

        self._add(False, plan)

    def place_images(self, x: Buffer, first_column: int, adds: bool) -> None:
        width = x.values.shape[1]
        own = self.image_embeddings[first_column] = self._space.allocate(self._space.max_rows, width)
        arrays = x.values, x.values.stride(0), own, self._space.image_table
        fixed = width, adds, self._rows_per_program, _COLUMNS

        def plan(step: Step) -> Iterator[Work]:
            yield Launch(rows.place_images, self._grid(step.count, width), *arrays, step.count, *fixed)

        self._add(False, plan)

    def rope_cos_sin(
        self, frequencies: NDArray[np.float32], scale: float, axes: Sequence[int], out: Buffer
    ) -> None:
        if not len(frequencies):
            return
        shifts = (
            (self.device.upload(np.array(axes, np.int32)), self._space.image_table) if axes else (None, None)
        )
        arrays, half = (self.device.upload(frequencies), *shifts, out.values), len(frequencies)
        fixed = half, float(scale), self._rows_per_program, power_of_two(half)
        self._add(
            False,
            lambda step: [
                Launch(rows.rope_cos_sin, self._grid(step.count), step.positions, *arrays, step.count, *fixed)
            ],
        )

    def linear(
        self,
        matrix: Matrix,
        x: Buffer,
        out: Buffer,
        residual: Buffer | None,
        norm: Norm | None,
        logits_rows_only: bool,
    ) -> None:
        source = self._normed(x, norm, matrix.dtype, logits_rows_only)
        added = residual.values if residual else None
        self._add(logits_rows_only, self._matmul([matrix], source, out.values, added).plan)

    def per_head(self, matrices: list[Matrix], x: Buffer, out: Buffer, logits_rows_only: bool) -> None:
        self._add(logits_rows_only, self._matmul(matrices, x.values, out.values).plan)

    def add_normed(
        self, x: Buffer, out: Buffer, residual: Buffer, norm: Norm, logits_rows_only: bool
    ) -> None:
        self._normalize(x.values, [norm], residual.values, out.values, logits_rows_only)

    def normalize(self, x: Buffer, norms: Sequence[Norm], out: Buffer, logits_rows_only: bool) -> None:
        self._normalize(x.values, norms, None, out.values, logits_rows_only)

    def combine(
        self,
        x: Buffer,
        gate: Buffer | None,
        activation: Activation,
        scale: float,
        residual: Buffer | None,
        out: Buffer,
        logits_rows_only: bool,
    ) -> None:
        arrays = [
            part
            for each in (x, gate, residual)
            for part in ((each.values, each.values.stride(0)) if each else (None, 0))
        ]
        width = out.values.shape[1]
        fixed = (
            width,
            float(scale),
            activation,
            bool(gate and gate.values.shape[1] == 1),
            self._rows_per_program,
            _COLUMNS,
        )

        def plan(step: Step) -> Iterator[Work]:
            yield Launch(rows.combine, self._grid(step.count, width), *arrays, out.values, step.count, *fixed)

        self._add(logits_rows_only, plan)

    def recurrence(self, layer: Recurrence, x: Buffer, out: Buffer) -> None:
        self.operations.append(
            recurrence_operation(self._space, self._cache.states, layer, x.values, out.values)
        )

    def sparse_mask(self, spec: Attention, heads: Heads, head_weights: Buffer, top: int, out: Buffer) -> None:
        assert self._cache.index_keys is not None
        keys, masks = self._cache.index_keys[spec.layer], out.values.view(torch.int32)
        self.operations.append(
            indexer_operation(self._space, keys, spec, heads, head_weights.values, top, masks)
        )

    def experts(
        self,
        gate_ups: Sequence[ShardedLinear],
        downs: Sequence[ShardedLinear],
        routing: Routing,
        x: Buffer,
        logits: Buffer,
        out: Buffer,
        residual: Buffer | None,
        norm: Norm | None,
        gather: Collective | None,
        logits_rows_only: bool,
    ) -> None:
        space, num_experts, top, width = self._space, len(downs), routing.top, out.values.shape[1]
        source = self._normed(x, norm, self.dtype, logits_rows_only)
        # Each token has `top` rows in these, one for each expert that it is routed to.
        expert_rows = space.max_rows * top
        expert_ids = space.scratch("expert ids", expert_rows, dtype=torch.int32)
        weights = space.scratch("routing weights", expert_rows)
        hidden = space.scratch("expert hidden", expert_rows, downs[0].inputs, dtype=self.dtype)
        results = space.scratch("expert results", expert_rows, width)
        # By expert: which of those rows it has, and how many.
        members = space.scratch("members", num_experts, space.max_rows, dtype=torch.int32)
        counts = space.scratch("counts", num_experts, dtype=torch.int32)
        by_expert = [
            None if each is None else self.device.upload(each)
            for each in (routing.bias, routing.expert_scales)
        ]
        rules = top, routing.sigmoid, routing.normalize, routing.groups, routing.top_groups, routing.group_top
        route_tile = self._rows_per_program, power_of_two(num_experts)
        gate_up = down = None
        if gate_ups[0].matrix:
            matrices, own = [each.matrix for each in gate_ups], hidden[:, gate_ups[0].rows.slices[0]]
            gate_up = self._matmul(matrices, source, own, None, ExpertRows(members, counts, top, top))
        if downs[0].matrix:
            matrices = [each.matrix for each in downs]
            down = self._matmul(matrices, hidden, results, None, ExpertRows(members, counts, top, 1))
        all_gather = self._collective(gather, hidden, hidden) if gather else None

        def plan(step: Step) -> Iterator[Work]:
            count = step.count
            routed = logits.values, *by_expert, step.num_real_rows, expert_ids, weights
            fixed = num_experts, float(routing.scale), *rules, *route_tile
            yield Launch(rows.route, self._grid(count), *routed, count, *fixed, num_warps=1)
            listed = expert_ids, members, counts
            yield Launch(
                rows.list_expert_rows, (num_experts,), *listed, count * top, space.max_rows, _COLUMNS
            )
            yield from gate_up.plan(step) if gate_up else ()
            yield from all_gather.plan(count * top) if all_gather else ()
            yield from down.plan(step) if down else ()
            arrays = results, weights, residual and residual.values, out.values
            shape = count, width, out.values.stride(0), top, self._rows_per_program, _COLUMNS
            yield Launch(rows.add_experts, self._grid(count, width), *arrays, *shape)

        self._add(logits_rows_only, plan)

    def attention(self, spec: Attention, heads: Heads, out: Buffer, logits_rows_only: bool) -> None:
        write, queries = self._cache.write(spec, heads, self.dtype)
        masks = heads.mask and heads.mask.values.view(torch.int32)
        self.operations += write, self._cache.attend(spec, queries, masks, out.values, logits_rows_only)

    def encoder_attention(self, spec: EncoderAttention, heads: Heads, out: Buffer) -> None:
        self.operations.append(encoder_attention_operation(self._space, spec, heads, out.values))

    def return_rows(self, x: Buffer) -> None:
        self.result = x.values

    def join_pieces(self, spec: Attention, pieces: Buffer, out: Buffer, logits_rows_only: bool) -> None:
        self.operations.append(self._cache.join(spec, pieces.values, out.values, logits_rows_only))

    def select_logits_rows(self, x: Buffer, out: Buffer) -> None:
        width = x.values.shape[1]

        def plan(step: Step) -> Iterator[Work]:
            arguments = x.values, x.values.stride(0), step.source_rows, out.values, step.count, width
            yield Launch(
                rows.gather_rows, self._grid(step.count, width), *arguments, self._rows_per_program, _COLUMNS
            )

        self._add(True, plan)

    def sample(
        self, head: ShardedLinear, x: Buffer, norm: Norm, gather: Collective | None, logit_cap: float
    ) -> None:
        """Sets `lm_heads`, which has an operation for each slice of the logits rows."""
        space, source = self._space, self._normed(x, norm, self.dtype, True)
        logits = space.allocate(min(SLICE_ROWS, space.max_rows), cdiv(head.outputs, 16) * 16)
        own, gather_logits = (
            logits[:, head.rows.slices[0]],
            gather and self._collective(gather, logits, logits),
        )
        if self._shard.rank == 0:
            self.sampler = Sampler(space, logits, head.outputs)

        def slice_from(first: int) -> Operation:
            lm_head = self._matmul([head.matrix], source[first:], own) if head.matrix else None

            def plan(step: Step) -> Iterator[Work]:
                count = min(step.count - first, SLICE_ROWS)
                part = replace(step, count=count, row_adapters=step.row_adapters[first:])
                yield from lm_head.plan(part) if lm_head else ()
                yield from gather_logits.plan(count) if gather_logits else ()
                if logit_cap and self.sampler:
                    capped = logits, logits.stride(0), count, head.outputs, float(logit_cap)
                    yield Launch(
                        rows.soft_cap,
                        self._grid(count, head.outputs),
                        *capped,
                        self._rows_per_program,
                        _COLUMNS,
                    )

            return Operation(plan, True)

        self.lm_heads = [slice_from(first) for first in range(0, space.max_rows, SLICE_ROWS)]
