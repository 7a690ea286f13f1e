"""The launches of a recurrent layer."""

from collections.abc import Iterator

import numpy as np
import torch

from isoserve.backends.cuda.device import Launch, cdiv, power_of_two
from isoserve.backends.cuda.kernels import recurrence as kernels
from isoserve.backends.cuda.step import Step
from isoserve.backends.cuda.workspace import Operation, Workspace
from isoserve.backends.graph_builder import Recurrence
from isoserve.backends.recurrent import SLAB_COLUMNS

# The channels that one program takes, where they don't depend on each other.
_CHANNELS = 256


def recurrence_operation(
    space: Workspace, states: torch.Tensor, layer: Recurrence, x: torch.Tensor, out: torch.Tensor
) -> Operation:
    own, spec, weights = layer.shard, layer.shard.spec, layer.weights
    columns = space.device.upload(
        np.concatenate([np.arange(x.shape[1], dtype=np.int32)[part] for part in own.columns])
    )
    taps, bias, *by_head = (
        None if each is None else space.device.upload(each)
        for each in (weights.convolution, weights.bias, weights.log_rates, weights.step_biases, weights.skips)
    )
    limits = float(weights.min_step), min(float(weights.max_step), float(np.finfo(np.float32).max))
    heads = own.history_floats, len(own.heads), len(own.key_heads), own.first_head, spec.heads_per_key
    sizes = spec.kernel_size, spec.key_size, spec.value_size, power_of_two(spec.key_size)

    def plan(step: Step) -> Iterator[Launch]:
        tables = step.positions, step.page_table_offsets, step.page_tables, layer.table
        inputs = x, x.stride(0), columns, states, states.shape[1], layer.offset, *tables, own.history_width
        results, by_channels = (
            (taps, bias, out, out.stride(0)),
            (step.count, cdiv(own.history_width, _CHANNELS)),
        )
        if spec.rule == "convolution":
            yield Launch(kernels.convolve, by_channels, *inputs, *results, spec.kernel_size, _CHANNELS)
        else:
            grid = step.count, len(own.heads), cdiv(spec.value_size, SLAB_COLUMNS)
            yield Launch(kernels.scan, grid, *inputs, *results, *by_head, *limits, *heads, *sizes)
        yield Launch(kernels.save_history, by_channels, *inputs, spec.kernel_size, _CHANNELS)

    return Operation(plan, False)
