"""The blocks that families share. Each adds its result to the residual stream."""

import math

from isoserve.backends.base import Norm, Operations, Tensor
from isoserve.weights.loader import Loader


class Attention:
    """Grouped-query attention with rotary positions."""

    def __init__(
        self, loader: Loader, name: str, *, width: int, heads: int, kv_heads: int, head_size: int, bias: bool
    ) -> None:
        self.heads, self.scale = heads, 1 / math.sqrt(head_size)
        queries, keys = heads * head_size, kv_heads * head_size
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = loader.linear(parts, width, bias=bias)
        self.out = loader.linear({f"{name}.o_proj": width}, queries, bias=bias)

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm, angles: Tensor, layer: int, last: bool
    ) -> Tensor:
        """Past the last layer's keys and values, only rows that need logits matter."""
        qkv = ops.linear(x, self.qkv, norm=norm)
        mixed = ops.attention(qkv, angles, layer=layer, heads=self.heads, scale=self.scale, wanted_only=last)
        return ops.linear(mixed, self.out, residual=ops.wanted(x) if last else x)


class GatedMlp:
    """down(silu(gate x) * up x)."""

    def __init__(self, loader: Loader, name: str, *, width: int, inner: int, bias: bool) -> None:
        parts = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = loader.linear(parts, width, bias=bias, gated=True)
        self.down = loader.linear({f"{name}.down_proj": width}, inner, bias=bias)

    def __call__(self, ops: Operations, x: Tensor, norm: Norm) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up, norm=norm), self.down, residual=x)
