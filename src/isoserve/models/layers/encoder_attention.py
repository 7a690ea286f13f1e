"""The attention block of an encoder."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.operations import Norm, Operations, Tensor
from isoserve.weights.loader import Loader


class EncoderAttention:
    """Computes `x + output(attention(qkv(norm(x))))`.

    `qkv` names three modules, or one that holds all three.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        qkv: Sequence[str],
        output: str,
        *,
        width: int,
        heads: int,
        bias: bool,
    ) -> None:
        self.qkv = loader.linear({f"{name}.{part}": 3 * width // len(qkv) for part in qkv}, width, bias=bias)
        self.output = loader.linear({f"{name}.{output}": width}, width, bias=bias)
        self.heads, self.scale = heads, 1 / math.sqrt(width // heads)

    def __call__(
        self,
        ops: Operations,
        x: Tensor,
        norm: Norm | None = None,
        *,
        cos_sin: Tensor | None = None,
        reach: int = 0,
        biases: NDArray[np.float32] | None = None,
    ) -> Tensor:
        qkv = ops.linear(x, self.qkv, norm=norm)
        mixed = ops.encoder_attention(
            qkv, cos_sin, heads=self.heads, scale=self.scale, reach=reach, biases=biases
        )
        return ops.linear(mixed, self.output, residual=x)
