"""Runs any family's own forward pass on the operations in `arithmetic`, for one whole prompt.

It states what each operation computes, bit for bit. That the families call the right ones is for
transformers to check.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isoserve.backends.cache_layout import SharedSpec
from isoserve.backends.operations import Concatenated
from isoserve.backends.shards import ALONE
from isoserve.backends.stored import Quantized
from isoserve.config import Config
from isoserve.models.source import ModelSource
from isoserve.weights.lora import LowRank
from support import arithmetic as ops
from support.arithmetic import chain, f32, fma, rounded
from support.reference import product


@dataclass(eq=False)
class _Matrix:
    parts: list
    format: str
    dtype: str
    bias: np.ndarray | None
    gated: bool
    activation: str
    factors: tuple = ()
    bytes = 0

    def __call__(self, x):
        parts = (part if isinstance(part, Quantized) else part.float32() for part in self.parts)
        y = np.hstack([product(x, part, self.format, self.dtype) for part in parts])
        y = y if self.bias is None else y + self.bias
        if self.factors:
            y = y + chain(chain(x, self.factors[0], self.dtype), self.factors[1], self.dtype)
        return (
            ops.gated(self.activation, *np.hsplit(y, 2))
            if self.gated
            else ops.ACTIVATIONS[self.activation](y)
        )


class _Backend:
    shard, arithmetic = ALONE, "numpy"

    def linear(self, parts, format, *, bias, gated, activation, split, exact, dtype):
        return _Matrix(list(parts), format, dtype, bias, gated, activation)

    def adapter(self, factors, dtype):
        for matrix, a, b in factors:
            matrix.factors = a.values, b.values


class Rows(np.ndarray):
    """An array that models can use as a `Tensor`."""

    width = property(lambda self: self.shape[1])

    def __bool__(self):
        return True


def _normed(x, norm):
    if norm is None:
        return x
    x = x - ops.row_sum(x, 1) / f32(x.shape[-1]) if norm.centered else x
    x = ops.rms_norm(x, norm.weight, norm.epsilon)
    return x if norm.bias is None else x + norm.bias


def _rotated(x, cos_sin, interleaved=False):
    """x is [position, head, dimension]. The rotated part moves to the end."""
    (cos, sin), size = np.split(cos_sin[:, None], 2, -1), cos_sin.shape[1]
    a, b = (x[..., :size:2], x[..., 1:size:2]) if interleaved else np.split(x[..., :size], 2, -1)
    return np.concatenate([x[..., size:], a * cos - b * sin, b * cos + a * sin], -1)


def _added(x, residual):
    return x if residual is None else x + residual


class _Operations:
    def __init__(self, tokens, layout):
        self.tokens, self.layout, self.cached = tokens, layout, {}

    def embed(self, table, scale=1.0):
        [part] = table.parts
        x = part.float32()[self.tokens]
        if table.format == "int8":
            x = np.multiply(*ops.quantize(x, "int8")).reshape(len(x), -1)[:, : x.shape[1]]
        elif not isinstance(part, Quantized):
            x = rounded(x, table.format)
        return x * f32(scale)

    def embed_positions(self, table, period=1):
        return table[np.minimum(np.arange(len(self.tokens)) // period, len(table) - 1)]

    def rope_cos_sin(self, frequencies, scale=1.0, axes=()):
        return np.hstack(ops.cos_sin(np.arange(len(self.tokens), dtype=f32)[:, None] * frequencies)) * f32(
            scale
        )

    def linear(self, x, weights, *, norm=None, residual=None):
        if not isinstance(weights, Concatenated):
            return _added(weights(_normed(x, norm)), residual)
        y = np.hstack([part(_normed(x, norm)) for part in weights.parts])
        return ops.gated(weights.gate, *np.hsplit(y, 2)) if weights.gate else y

    def per_head(self, x, weights, size):
        slices = zip(np.hsplit(x, len(weights)), weights, strict=True)
        return np.hstack([matrix(own[:, : matrix.parts[0].shape[1]]) for own, matrix in slices])

    def add_normed(self, x, norm, residual):
        return _normed(x, norm) + residual

    def columns(self, x, *widths):
        return np.hsplit(x, list(itertools.accumulate(widths)))[:-1]

    def normalize(self, x, *norms):
        return np.hstack(list(map(_normed, np.hsplit(x, len(norms)), norms)))

    def combine(self, x, *, gate=None, activation="none", scale=1.0, residual=None):
        return _added((x if gate is None else ops.gated(activation, gate, x)) * f32(scale), residual)

    def recurrence(self, x, weights, *, layer):
        spec = self.layout.recurrent[layer]
        mixed = ops.convolve(x[:, : spec.channels], weights.convolution, weights.bias)
        if spec.rule == "convolution":
            return mixed
        keys_width, delta = spec.key_heads * spec.key_size, spec.rule == "delta"
        queries, keys, values = np.hsplit(ops.silu(mixed), [keys_width, 2 * keys_width])
        queries, keys = (
            y.reshape(len(x), spec.key_heads, -1).repeat(spec.heads_per_key, 1) for y in (queries, keys)
        )
        values, gates = values.reshape(len(x), spec.heads, -1), x[:, spec.channels :]
        gains = ops.softplus(gates[:, : spec.heads] + weights.step_biases).clip(
            weights.min_step, weights.max_step
        )
        decays = ops.exp(-ops.exp(weights.log_rates) * gains)
        if delta:
            query_scale, key_scale = (1 / np.sqrt(ops.row_sum(y, y) + f32(1e-6)) for y in (queries, keys))
            queries, keys = queries * (query_scale / np.sqrt(f32(spec.key_size))), keys * key_scale
            gains = 1 / ops.inverse_sigmoid(gates[:, spec.heads : 2 * spec.heads])
        results = ops.scan(queries, keys, values, decays[..., None], gains[..., None], delta)
        return (results if delta else fma(weights.skips[:, None], values, results)).reshape(len(x), -1)

    def experts(self, x, logits, experts, routing, *, norm, residual):
        rules = {
            name: getattr(routing, name) for name in ("sigmoid", "bias", "groups", "top_groups", "normalize")
        }
        chosen, weights = ops.route(logits, routing.top, scale=routing.scale, **rules)
        weights = weights if routing.expert_scales is None else weights * routing.expert_scales[chosen]
        x, total = _normed(x, norm), np.zeros((len(x), experts[0][1].parts[0].shape[0]), f32)
        for expert in np.unique(chosen):
            (rows, places), (up, down) = np.nonzero(chosen == expert), experts[expert]
            total[rows] = fma(weights[rows, places, None], down(up(x[rows])), total[rows])
        return _added(total, residual)

    def attention(
        self, qkv, cos_sin, *, layer, heads, scale, norms=None, cache_scales=(1, 1), sinks=None, **_
    ):
        spec, (query_norm, key_norm) = self.layout.group_of[layer].spec, norms or (None, None)
        count, size = spec.num_kv_heads, spec.head_size
        parts = qkv if isinstance(qkv, list) else self.columns(qkv, heads * size, count * size, count * size)
        queries, *own = (part.reshape(len(part), -1, size) for part in parts)
        if isinstance(shared := self.layout.specs[layer], SharedSpec):
            self.cached[layer] = self.cached[shared.layer]
        else:
            self.cached[layer] = _rotated(_normed(own[0], key_norm), cos_sin), own[1]
        (keys, values), rest = self.cached[layer], (self.layout.dtype, scale, spec.window, cache_scales)
        groups = np.split(_rotated(_normed(queries, query_norm), cos_sin), count, 1)
        sinks = [None] * count if sinks is None else np.split(sinks, count)
        results = [ops.attend(groups[i], keys[:, i], values[:, i], *rest, sinks[i]) for i in range(count)]
        return np.hstack(results).reshape(len(queries), -1)

    def latent_attention(
        self, queries, absorbed, keys, cos_sin, *, heads, scale, norm, interleaved, cache_scale, mask, **_
    ):
        queries, absorbed = (x.reshape(len(x), heads, -1) for x in (queries, absorbed))
        latent, size = absorbed.shape[2], cos_sin.shape[1]
        values = _normed(keys[:, :latent], norm)
        keys = np.hstack([values, _rotated(keys[:, None, latent:], cos_sin, interleaved)[:, 0]])
        queries = np.dstack([absorbed, _rotated(queries[..., -size:], cos_sin, interleaved)])
        mixed = ops.attend(queries, keys, values, self.layout.dtype, scale, 0, (cache_scale,) * 2, None, mask)
        return mixed.reshape(len(keys), -1)

    def sparse_mask(self, queries, keys, head_weights, cos_sin, *, layer, top, norm, interleaved, **_):
        queries = _rotated(queries.reshape(len(keys), -1, keys.shape[1]), cos_sin, interleaved)
        keys = _rotated(_normed(keys, norm)[:, None], cos_sin, interleaved)[:, 0]
        scores, totals = chain(queries, keys, self.layout.page_shapes[0].index_shape.dtype), f32(0)
        for head in range(queries.shape[1]):
            totals = fma(head_weights[:, head, None], np.maximum(scores[:, head], 0), totals)
        mask = np.zeros(totals.shape, bool)
        np.put_along_axis(mask, ops.best(np.where(np.tri(len(keys)), totals, -np.inf), top), True, 1)
        return mask

    def select_logits_rows(self, x):
        return x

    def sample(self, x, head, *, norm, logit_cap=0.0):
        logits = head(_normed(x, norm))
        self.logits = ops.tanh(logits / f32(logit_cap)) * f32(logit_cap) if logit_cap else logits


def _viewed(value, kind):
    if isinstance(value, list):
        return [_viewed(each, kind) for each in value]
    return value.view(kind) if isinstance(value, np.ndarray) else value


class _WithRows:
    """Gives the model `Rows`, and the operations plain arrays."""

    def __init__(self, operations):
        self._operations = operations

    def __getattr__(self, name):
        def call(*arguments, **named):
            named = {key: _viewed(value, np.ndarray) for key, value in named.items()}
            return _viewed(
                getattr(self._operations, name)(*_viewed(list(arguments), np.ndarray), **named), Rows
            )

        return call


class NumpyModel:
    """Like `Reference`, for the model in a folder. `factors` gives an adapter's A and B by module."""

    def __init__(self, folder, factors=None, **settings):
        self._source = ModelSource(str(Path(folder)), None, {}, Config(model=str(folder), **settings))
        self._source.load(_Backend())
        if factors:
            self._source.attach({module: LowRank(*pair) for module, pair in factors.items()})

    def logits(self, tokens):
        operations = _Operations(tokens, self._source.cache_layout)
        self._source.model.forward(_WithRows(operations))
        return operations.logits
