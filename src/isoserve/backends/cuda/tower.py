"""The `TowerOperations` protocol on Triton's kernels. Each operation copies its rows to the GPU and back."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import cast

import numpy as np
import torch

from isoserve.backends.cuda.device import DTYPES
from isoserve.backends.cuda.graph_builder import TritonGraphBuilder
from isoserve.backends.cuda.step import Step
from isoserve.backends.cuda.workspace import Buffer
from isoserve.backends.graph_builder import EncoderAttention, Heads, ShardedLinear
from isoserve.backends.images import Rows, Work
from isoserve.backends.operations import Activation, Linear, Norm


class _Pass:
    """A program of one operation, which its caller records with `builder` and then runs."""

    def __init__(self, builder: TritonGraphBuilder, rows: int, width: int) -> None:
        self.builder, self._device, self._rows = builder, builder.device, rows
        self.out = builder.tensor(width, narrow=False)

    def upload(self, x: Rows) -> Buffer:
        return Buffer(self._device.upload(np.ascontiguousarray(x)))

    def run(self, lengths: Sequence[int] = ()) -> Rows:
        """Positions start again at 0 after each of these `lengths`."""
        device, rows = self._device, self._rows
        nothing = device.zeros(0, dtype=torch.int64)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths or [rows]])
        step = replace(
            Step(rows, *[nothing] * (len(fields(Step)) - 1)),
            num_real_rows=device.upload(np.array([rows], np.int32)),
            positions=device.upload(positions),
            row_adapters=device.zeros(rows, dtype=torch.int64),
        )
        for operation in self.builder.operations:
            for work in operation.plan(step):
                work()
        return self.out.values.cpu().numpy()


class CudaTowerOperations:
    """`new_builder` returns a graph builder with no cache, for so many rows."""

    def __init__(self, new_builder: Callable[[int], TritonGraphBuilder]) -> None:
        self._new_builder = new_builder

    def _start(self, rows: int, width: int) -> _Pass:
        return _Pass(self._new_builder(rows), rows, width)

    def linear(
        self, x: Rows, weights: Linear, *, norm: Norm | None = None, residual: Rows | None = None
    ) -> Rows:
        packed = cast(ShardedLinear, weights)
        own = self._start(len(x), packed.outputs)
        added = None if residual is None else own.upload(residual)
        own.builder.dtype = DTYPES[packed.dtype]
        own.builder.linear(packed.matrix, own.upload(x), own.out, added, norm, False)
        return own.run()

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        own = self._start(*x.shape)
        own.builder.normalize(own.upload(x), [norm] * (x.shape[1] // len(norm.weight)), own.out, False)
        return own.run()

    def gate(self, gates: Rows, x: Rows, activation: Activation) -> Rows:
        own = self._start(*x.shape)
        own.builder.combine(own.upload(x), own.upload(gates), activation, 1.0, None, own.out, False)
        return own.run()

    def attention(
        self, qkv: Rows, cos_sin: Rows | None, heads: int, scale: float, lengths: Sequence[int]
    ) -> Work[Rows]:
        width = qkv.shape[1] // 3
        own = self._start(len(qkv), width)
        whole, angles = own.upload(qkv), None if cos_sin is None else own.upload(cos_sin)
        queries, keys, values = (whole.columns(part * width, width) for part in range(3))
        inputs = Heads(heads, queries, keys, values, None, angles)
        own.builder.encoder_attention(EncoderAttention(scale, 0, None), inputs, own.out)
        result = own.run(lengths)
        yield
        return result
