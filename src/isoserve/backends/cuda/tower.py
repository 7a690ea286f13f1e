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


class _EagerProgram:
    """A program of one operation, which its caller records with `builder` and then runs."""

    def __init__(self, builder: TritonGraphBuilder, rows: int, width: int) -> None:
        self.builder, self._device, self._rows = builder, builder.device, rows
        self.out = builder.tensor(width, narrow=False)

    def upload(self, x: Rows) -> Buffer:
        return Buffer(self._device.upload(np.ascontiguousarray(x)))

    def run(self, lengths: Sequence[int] = ()) -> Rows:
        """Run the operation and return its output. Positions restart at 0 after each of `lengths`."""
        device, rows = self._device, self._rows
        # A tower's operations read only the fields of the step that are replaced below.
        unused = device.zeros(0, dtype=torch.int64)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths or [rows]])
        step = replace(
            Step(rows, *[unused] * (len(fields(Step)) - 1)),
            num_real_rows=device.upload(np.array([rows], np.int32)),
            positions=device.upload(positions),
            row_adapters=device.zeros(rows, dtype=torch.int64),
        )
        for operation in self.builder.operations:
            for work in operation.plan(step):
                work()
        return self.out.values.cpu().numpy()


class CudaTowerOperations:
    """Runs a tower on the GPU. `new_builder(rows)` must return a graph builder that has no KV cache."""

    def __init__(self, new_builder: Callable[[int], TritonGraphBuilder]) -> None:
        self._new_builder = new_builder

    def _start(self, rows: int, width: int) -> _EagerProgram:
        return _EagerProgram(self._new_builder(rows), rows, width)

    def linear(
        self, x: Rows, weights: Linear, *, norm: Norm | None = None, residual: Rows | None = None
    ) -> Rows:
        packed = cast(ShardedLinear, weights)
        program = self._start(len(x), packed.outputs)
        added = None if residual is None else program.upload(residual)
        program.builder.dtype = DTYPES[packed.dtype]
        program.builder.linear(packed.matrix, program.upload(x), program.out, added, norm, False)
        return program.run()

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        program = self._start(*x.shape)
        program.builder.normalize(
            program.upload(x), [norm] * (x.shape[1] // len(norm.weight)), program.out, False
        )
        return program.run()

    def gate(self, gates: Rows, x: Rows, activation: Activation) -> Rows:
        program = self._start(*x.shape)
        program.builder.combine(
            program.upload(x), program.upload(gates), activation, 1.0, None, program.out, False
        )
        return program.run()

    def attention(
        self, qkv: Rows, cos_sin: Rows | None, heads: int, scale: float, lengths: Sequence[int]
    ) -> Work[Rows]:
        width = qkv.shape[1] // 3
        program = self._start(len(qkv), width)
        uploaded_qkv = program.upload(qkv)
        uploaded_cos_sin = None if cos_sin is None else program.upload(cos_sin)
        queries, keys, values = (uploaded_qkv.columns(part * width, width) for part in range(3))
        inputs = Heads(heads, queries, keys, values, None, uploaded_cos_sin)
        program.builder.encoder_attention(EncoderAttention(scale, 0, None), inputs, program.out)
        result = program.run(lengths)
        yield
        return result
