"""The small layers that follow pooling. They take one vector, and run on the host for every back end.

Only the operations that IEEE 754 defines to the bit appear here, in a fixed order. numpy's own `sum`, `dot`
and `exp` differ between processors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.operations import Norm
from isoserve.weights.loader import Loader

Vector = NDArray[np.floating[Any]]
HeadLayer = Callable[[Vector], Vector]

_LN_2 = 0.6931471805599453


def total(x: Vector) -> Vector:
    """Sum along the first axis, by adding the second half to the first until one entry is left."""
    count, half = len(x), (len(x) + 1) // 2
    x, rest = x[:half].copy(), x[half:]
    while count > 1:
        x[: count - half] += rest
        count, half = half, (half + 1) // 2
        rest = x[half:count]
    result: Vector = x[0]
    return result


def exp(x: Vector) -> Vector:
    """Return e to the power `x` in float64, as a power of 2 times Taylor's series for the remainder."""
    x = np.clip(x.astype(np.float64), -700, 700)
    powers = np.rint(np.nan_to_num(x) / _LN_2)
    rest, series = x - powers * _LN_2, np.ones_like(x)
    for term in range(11, 0, -1):
        series = 1 + series * rest / term
    result: Vector = np.ldexp(series, powers.astype(np.int32))
    return result


def identity(x: Vector) -> Vector:
    return x


def relu(x: Vector) -> Vector:
    return np.maximum(x, 0)


def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


def silu(x: Vector) -> Vector:
    return x * sigmoid(x)


def tanh(x: Vector) -> Vector:
    return 2 * sigmoid(2 * x) - 1


def gelu(x: Vector) -> Vector:
    """As in the kernels, formula 7.1.26 of Abramowitz and Stegun gives the normal distribution's tail."""
    x = x.astype(np.float64)
    t, series = 1 / (1 + 0.2316418883 * np.abs(x)), np.zeros_like(x)
    for coefficient in (0.5307027145, -0.7265760135, 0.7107068705, -0.142248368, 0.127414796):
        series = (series + coefficient) * t
    tail = series * exp(x * x / -2)
    result: Vector = x * np.where(x < 0, tail, 1 - tail)
    return result


def softmax(x: Vector) -> Vector:
    weights = exp(x - x.max())
    result: Vector = weights / total(weights)
    return result


def unit_length(x: Vector) -> Vector:
    x = x.astype(np.float64)
    return x / max(math.sqrt(total(x * x)), 1e-12)


@dataclass(frozen=True)
class Dense:
    """A linear layer in float32."""

    # The shape is `[inputs, outputs]`, the transpose of the checkpoint's.
    weights: Vector
    bias: Vector | None = None

    @classmethod
    def load(cls, loader: Loader, name: str, outputs: int, inputs: int, *, bias: bool = True) -> Self:
        weights = loader.vector(f"{name}.weight", outputs, inputs).reshape(-1, inputs)
        return cls(np.ascontiguousarray(weights.T), loader.vector(f"{name}.bias", outputs) if bias else None)

    def __call__(self, x: Vector) -> Vector:
        result = total(self.weights * x.astype(np.float32)[:, None])
        return result if self.bias is None else result + self.bias


@dataclass(frozen=True)
class LayerNorm:
    norm: Norm

    def __call__(self, x: Vector) -> Vector:
        x = x.astype(np.float64)
        x = x - total(x) / len(x)
        x = x / math.sqrt(total(x * x) / len(x) + self.norm.epsilon) * self.norm.weight
        return x if self.norm.bias is None else x + self.norm.bias
