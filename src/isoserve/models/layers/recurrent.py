"""The recurrent blocks that hybrid models use in place of attention. Each is an `AttentionBlock`."""

from collections.abc import Sequence

import numpy as np

from isoserve.backends.operations import Norm, Operations, Tensor
from isoserve.backends.recurrent import Floats, RecurrentSpec, RecurrentWeights
from isoserve.models.layers.decoder import project_and_add
from isoserve.weights.loader import Loader
from isoserve.weights.projection import Projection


def _convolution(loader: Loader, name: str, spec: RecurrentSpec) -> Floats:
    return loader.vector(f"{name}.weight", spec.channels, 1, spec.kernel_size).reshape(-1, spec.kernel_size)


def _final_rows(ops: Operations, last: bool, *tensors: Tensor) -> Sequence[Tensor]:
    return [ops.select_logits_rows(each) for each in tensors] if last else tensors


class GatedDeltaNet:
    """Linear attention by the gated delta rule, as in Qwen3-Next and Qwen3.5.

    The two families store the input projections differently, so the caller reads them. `inputs` are the
    queries, keys, values, time steps and strengths, and `gate` gates each head's normed result.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        spec: RecurrentSpec,
        *,
        inputs: Sequence[Projection],
        gate: Projection,
        width: int,
        epsilon: float,
    ) -> None:
        self.inputs, self.gate = loader.fuse(inputs), loader.fuse([gate])
        self.weights = RecurrentWeights(
            _convolution(loader, f"{name}.conv1d", spec),
            log_rates=loader.vector(f"{name}.A_log", spec.heads),
            step_biases=loader.vector(f"{name}.dt_bias", spec.heads),
        )
        self.norms = [loader.norm(f"{name}.norm", spec.value_size, epsilon)] * spec.heads
        self.out = loader.linear({f"{name}.out_proj": width}, spec.heads * spec.value_size, bias=False)

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm | None, cos_sin: Tensor, layer: int, last: bool
    ) -> Tensor:
        mixed = ops.recurrence(ops.linear(x, self.inputs, norm=norm), self.weights, layer=layer)
        x, mixed = _final_rows(ops, last, x, mixed)
        gate = ops.linear(x, self.gate, norm=norm)
        gated = ops.combine(ops.normalize(mixed, *self.norms), gate=gate, activation="silu")
        return ops.linear(gated, self.out, residual=x)


class Mamba2:
    """A selective state space layer. Its result is gated, and then normed in `norm_groups` groups."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        spec: RecurrentSpec,
        *,
        width: int,
        epsilon: float,
        norm_groups: int,
        bias: bool,
        convolution_bias: bool,
        step_limits: Sequence[float],
        residual_scale: float = 1.0,
    ) -> None:
        values, keys = spec.heads * spec.value_size, spec.key_heads * spec.key_size
        stored = loader.projection(f"{name}.in_proj", values + spec.channels + spec.heads, width, bias=bias)
        gate, value, key, query, step = stored.split(values, values, keys, keys, spec.heads)
        self.inputs, self.gate = loader.fuse([query, key, value, step]), loader.fuse([gate])

        def queries_first(channels: Floats) -> Floats:
            return np.concatenate(np.split(channels, [values, values + keys])[::-1])

        self.weights = RecurrentWeights(
            queries_first(_convolution(loader, f"{name}.conv1d", spec)),
            queries_first(loader.vector(f"{name}.conv1d.bias", spec.channels)) if convolution_bias else None,
            log_rates=loader.vector(f"{name}.A_log", spec.heads),
            step_biases=loader.vector(f"{name}.dt_bias", spec.heads),
            skips=loader.vector(f"{name}.D", spec.heads),
            min_step=step_limits[0],
            max_step=step_limits[1],
        )
        norm_weights = loader.vector(f"{name}.norm.weight", values)
        self.norms = [Norm(group, epsilon) for group in np.split(norm_weights, norm_groups)]
        self.out = loader.linear({f"{name}.out_proj": width}, values, bias=bias)
        self.residual_scale = residual_scale

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm | None, cos_sin: Tensor, layer: int, last: bool
    ) -> Tensor:
        mixed = ops.recurrence(ops.linear(x, self.inputs, norm=norm), self.weights, layer=layer)
        x, mixed = _final_rows(ops, last, x, mixed)
        gated = ops.combine(mixed, gate=ops.linear(x, self.gate, norm=norm), activation="silu")
        return project_and_add(ops, ops.normalize(gated, *self.norms), self.out, None, x, self.residual_scale)


class ShortConvolution:
    """LFM2's block: a causal convolution of a few tokens, with a gate before it and another after it."""

    def __init__(self, loader: Loader, name: str, spec: RecurrentSpec, *, bias: bool) -> None:
        width = self.width = spec.channels
        self.inputs = loader.linear({f"{name}.in_proj": 3 * width}, width, bias=bias)
        self.weights = RecurrentWeights(
            _convolution(loader, f"{name}.conv", spec),
            loader.vector(f"{name}.conv.bias", width) if bias else None,
        )
        self.out = loader.linear({f"{name}.out_proj": width}, width, bias=bias)

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm | None, cos_sin: Tensor, layer: int, last: bool
    ) -> Tensor:
        before, after, values = ops.columns(ops.linear(x, self.inputs, norm=norm), *[self.width] * 3)
        mixed = ops.recurrence(ops.combine(values, gate=before), self.weights, layer=layer)
        x, gated = _final_rows(ops, last, x, ops.combine(mixed, gate=after))
        return ops.linear(gated, self.out, residual=x)
