"""The attention block that most families use, and its variants."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.operations import Linear, Norm, Operations, Tensor
from isoserve.backends.shards import ByHeads, Split
from isoserve.models.layers.decoder import project_and_add
from isoserve.weights.loader import Loader


class Attention:
    """Grouped-query attention with RoPE, which a family's `load_attention` makes.

    `qk_norms` apply to each query and key before RoPE, and `post_norm` and `residual_scale` apply to the
    block's result. A sliding window is not set here, but in the family's `cache_spec`. A variant overrides
    `load_qkv`, `project` or `finish`.
    """

    # A variant whose `project` works on whole rows needs the columns of every rank.
    divides_by_heads = True

    def __init__(
        self,
        loader: Loader,
        name: str,
        *,
        width: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        bias: bool,
        qkv_bias: bool = False,
        scale: float | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
        post_norm: Norm | None = None,
        residual_scale: float = 1.0,
        sinks: NDArray[np.float32] | None = None,
        out_name: str = "o_proj",
    ) -> None:
        self.heads, self.scale, self.sinks = heads, scale or 1 / math.sqrt(head_size), sinks
        self.qk_norms, self.post_norm, self.residual_scale = qk_norms, post_norm, residual_scale
        self.widths = heads * head_size, kv_heads * head_size, kv_heads * head_size
        self.split: Split = ByHeads(heads, kv_heads) if self.divides_by_heads else "columns"
        self.qkv = self.load_qkv(loader, name, width, bias or qkv_bias)
        self.out = loader.linear({f"{name}.{out_name}": width}, self.widths[0], bias=bias)
        self.cache_scales = loader.cache_scales(name)

    def load_qkv(self, loader: Loader, name: str, width: int, bias: bool) -> Linear:
        parts = {f"{name}.{part}_proj": size for part, size in zip("qkv", self.widths, strict=True)}
        return loader.linear(parts, width, bias=bias, split=self.split)

    def project(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor | list[Tensor]:
        return ops.linear(x, self.qkv, norm=norm)

    def finish(self, ops: Operations, attended: Tensor, x: Tensor, norm: Norm | None) -> Tensor:
        return project_and_add(ops, attended, self.out, self.post_norm, x, self.residual_scale)

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm | None, cos_sin: Tensor, layer: int, last: bool
    ) -> Tensor:
        attended = ops.attention(
            self.project(ops, x, norm),
            cos_sin,
            layer=layer,
            heads=self.heads,
            scale=self.scale,
            logits_rows_only=last,
            norms=self.qk_norms,
            cache_scales=self.cache_scales,
            sinks=self.sinks,
        )
        return self.finish(ops, attended, ops.select_logits_rows(x) if last else x, norm)


class AttentionNormedAcrossHeads(Attention):
    """One norm covers all the heads' queries, and another all their keys."""

    divides_by_heads = False

    def __init__(self, loader: Loader, name: str, *, epsilon: float, **options: Any) -> None:
        super().__init__(loader, name, **options)
        self.query_norm = loader.norm(f"{name}.q_norm", self.widths[0], epsilon)
        self.key_norm = loader.norm(f"{name}.k_norm", self.widths[1], epsilon)

    def project(self, ops: Operations, x: Tensor, norm: Norm | None) -> list[Tensor]:
        queries, keys, values = ops.columns(ops.linear(x, self.qkv, norm=norm), *self.widths)
        return [ops.normalize(queries, self.query_norm), ops.normalize(keys, self.key_norm), values]


class GatedAttention(Attention):
    """A sigmoid gates the attended values. `q_proj` holds each head's query, followed by that head's gate."""

    def load_qkv(self, loader: Loader, name: str, width: int, bias: bool) -> Linear:
        queries, keys, _ = self.widths
        modules = {f"{name}.q_proj": 2 * queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        both, *keys_and_values = loader.projections(modules, width, bias=bias)
        query, gate = both.split(queries // self.heads, queries // self.heads, groups=self.heads)
        self.gate = loader.fuse([gate])
        return loader.fuse([query, *keys_and_values], split=self.split)

    def finish(self, ops: Operations, attended: Tensor, x: Tensor, norm: Norm | None) -> Tensor:
        gated = ops.combine(attended, gate=ops.linear(x, self.gate, norm=norm), activation="sigmoid")
        return super().finish(ops, gated, x, norm)
