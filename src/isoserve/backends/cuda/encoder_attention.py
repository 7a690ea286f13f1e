"""Plans the launch of an encoder's attention."""

from collections.abc import Iterator

import torch

from isoserve.backends.cuda.device import Launch, power_of_two
from isoserve.backends.cuda.kernels import encoder_attention as kernels
from isoserve.backends.cuda.step import Step
from isoserve.backends.cuda.workspace import Operation, Workspace
from isoserve.backends.graph_builder import EncoderAttention, Heads

_TILE = 32
_WHOLE_INPUT = 2**30


def encoder_attention_operation(
    space: Workspace, spec: EncoderAttention, heads: Heads, out: torch.Tensor
) -> Operation:
    queries, keys, values = (each.values for each in (heads.queries, heads.keys, heads.values))
    cos_sin, size = heads.cos_sin and heads.cos_sin.values, out.shape[1] // heads.count
    biases = None if spec.biases is None else space.device.upload(spec.biases)

    def plan(step: Step) -> Iterator[Launch]:
        yield Launch(
            kernels.attend,
            (step.count, heads.count),
            *(queries, keys, values, queries.stride(0), cos_sin, step.positions, step.num_real_rows, biases),
            *(out, out.stride(0), float(spec.scale), spec.reach or _WHOLE_INPUT),
            BIASES=0 if biases is None else biases.shape[1],
            SIZE=size,
            PADDED=max(16, power_of_two(size)),
            TILE=_TILE,
        )

    return Operation(plan, False)
