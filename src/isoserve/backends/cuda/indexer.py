"""The launches of a sparse indexer."""

from collections.abc import Iterator

import torch

from isoserve.backends.cuda.device import Launch, cdiv, power_of_two
from isoserve.backends.cuda.kernels import indexer as kernels
from isoserve.backends.cuda.step import Step
from isoserve.backends.cuda.workspace import Operation, Workspace
from isoserve.backends.graph_builder import Attention, Heads

# This many rows are scored at once. Each needs scratch memory for a score at every position.
_PROGRAMS = 128
# The positions that a program takes at a time as it scores them, and as it searches their scores.
_KEYS, _SEARCH = 32, 512


def indexer_operation(
    space: Workspace,
    cache: torch.Tensor,
    spec: Attention,
    heads: Heads,
    head_weights: torch.Tensor,
    top: int,
    masks: torch.Tensor,
) -> Operation:
    """`cache` is the layer's, and `masks` has the type int32."""
    assert spec.key_norm and spec.key_norm.bias is not None
    queries, keys, cos_sin, device = (
        heads.queries.values,
        heads.keys.values,
        heads.cos_sin.values,
        space.device,
    )
    norm = (
        device.upload(spec.key_norm.weight),
        device.upload(spec.key_norm.bias),
        float(spec.key_norm.epsilon),
    )
    scratch = space.scratch("index scores", _PROGRAMS, 32 * masks.shape[1], dtype=torch.int32)
    size, rows = spec.shape.head_size, device.rows_per_program
    half = power_of_two(size // 2, 16)

    def plan(step: Step) -> Iterator[Launch]:
        tables = (
            cos_sin,
            cos_sin.shape[1] // 2,
            step.positions,
            step.page_table_offsets,
            step.page_tables,
            spec.table,
            cache,
        )
        yield Launch(
            kernels.store_keys,
            (cdiv(step.count, rows),),
            *(keys, keys.stride(0), *norm, *tables, step.count, size, spec.interleaved, rows, half),
        )
        yield Launch(
            kernels.select,
            (min(step.count, _PROGRAMS),),
            *(queries, queries.stride(0), head_weights, head_weights.stride(0), *tables),
            *(scratch, scratch.stride(0), masks, masks.stride(0), step.count, heads.count, top),
            *(size, spec.interleaved, power_of_two(heads.count, 16), half, _KEYS, _SEARCH),
        )

    return Operation(plan, False)
