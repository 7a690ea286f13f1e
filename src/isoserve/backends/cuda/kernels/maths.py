"""Helpers that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def total(x):
    """Sum each row as a tree, far halves first. A sum of two has no order, so no layout can change it."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 1)
    return tl.reshape(x, [x.shape[0]])


@triton.jit
def inverse_rms(squares, width, epsilon):
    return 1.0 / tl.sqrt_rn(total(squares) / width + epsilon)


@triton.jit
def activate(x, NAME: tl.constexpr):
    """Apply an `Activation`. Every comparison lets a NaN through, so that it reaches the logits."""
    if NAME == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif NAME == "sigmoid":
        x = 1.0 / (1.0 + tl.exp(-x))
    elif NAME == "tanh":
        e = tl.exp(-2.0 * tl.abs(x))
        x = tl.where(x < 0, e - 1.0, 1.0 - e) / (1.0 + e)
    elif NAME == "gelu_erf":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu":
        # GELU's tanh form is a sigmoid too.
        x = x / (1.0 + tl.exp(-(1.5957691216057308 * (x + 0.044715 * x * x * x))))
    elif NAME == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif NAME != "none":
        if NAME == "clamped_silu":
            x = tl.where(x > 7.0, 7.0, x)
        x = x / (1.0 + tl.exp(-1.702 * x))
    return x


@triton.jit
def apply_gate(gate, x, NAME: tl.constexpr):
    if NAME == "clamped_silu":
        x = tl.where(x > 7.0, 7.0, tl.where(x < -7.0, -7.0, x)) + 1.0
    return activate(gate, NAME) * x


@triton.jit
def finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def block(ROWS: tl.constexpr):
    """Return the numbers of this program's rows."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)


# Triton converts e4m3 only from sm_89 on, so these two go through the bits.
@triton.jit
def from_float8(codes):
    """Decode e4m3 to float32. The code of NaN gives 480."""
    bits = codes.to(tl.uint16)
    return (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_float8(x):
    """Encode as e4m3, rounding to nearest even and clamping to 448 in magnitude."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - 960
    # The last place of 2^14 is worth a subnormal's step.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 128, 0)
    return tl.where(x == x, codes, 127).to(tl.uint8)
