"""The block formats in numpy: random matrices, and the arithmetic of a matmul on them."""

import numpy as np

from isoserve.backends.blocks import BLOCK_SIZES
from isoserve.backends.stored import Quantized
from support.arithmetic import f32, fma, groups, inverse

# For each format: where a block has its float16 scale, and its float16 minimum if it has one.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
# What the kernels add to a level to make it a code that isn't negative.
_ZEROS = {"Q4_0": 8, "Q5_0": 16, "Q6_K": 32, "MXFP4": 12, "MXFP4_PAIRS": 12, "NVFP4_PAIRS": 12}
# Where a block's codes lie, and the bytes that give every input the level 1.
_ONES = {
    "Q4_0": {(2, 18): 0x99}, "Q4_1": {(4, 20): 0x11}, "Q5_0": {(2, 6): 255, (6, 22): 0x11},
    "Q5_1": {(4, 8): 0, (8, 24): 0x11}, "Q8_0": {(2, 34): 1}, "Q4_K": {(16, 144): 0x11},
    "Q5_K": {(16, 48): 0, (48, 176): 0x11}, "Q6_K": {(0, 128): 0x11, (128, 192): 0xAA}, "IQ4_NL": {(2,
    18): 0x88},
    "IQ4_XS": {(8, 136): 0x88}, "MXFP4": {(1, 17): 0x11}, "MXFP4_PAIRS": {(1, 17): 0x11},
    "NVFP4_PAIRS": {(2, 18): 0x11},
}  # fmt: skip


def _matrix(code, blocks, inputs, scale=1.0):
    scales = np.broadcast_to(f32(scale), (len(blocks), 1)).copy()
    return Quantized(
        code=code, codes=blocks.reshape(len(blocks), -1), inputs=inputs, group_size=inputs, scales=scales
    )


def random_blocks(code, outputs, inputs, seed=0):
    """Every bit is random, except that the scales are finite and keep the weights near 1 or below."""
    rng, size = np.random.default_rng(seed), BLOCK_SIZES[code]
    blocks = rng.integers(0, 256, (outputs, inputs // size.inputs, size.bytes), np.uint8)
    if code == "NVFP4_PAIRS":
        blocks[..., :2] %= 0x7F
        return _matrix(code, blocks, inputs, 0.0013)
    if code.startswith("MXFP4"):
        blocks[..., 0] = 120 + blocks[..., 0] % 6
    for at in () if "FP4" in code else _HALVES.get(code, (0,)):
        halves = rng.normal(0, 0.3 / size.inputs**1.3, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = halves.view(np.uint8)
    return _matrix(code, blocks, inputs)


def _parts(matrix):
    """Return each weight's level, scale and minimum, by decoding altered blocks."""
    code = matrix.code

    def decoded(changes):
        blocks = matrix.codes.reshape(len(matrix.codes), -1, BLOCK_SIZES[code].bytes).copy()
        for (start, end), byte in changes.items():
            blocks[..., start:end] = byte
        return _matrix(code, blocks, matrix.inputs).float32()

    has_minimum = len(_HALVES.get(code, ())) == 2
    no_minimum = {(2, 4): 0} if has_minimum else {}
    scales = decoded(_ONES[code] | no_minimum)
    levels = np.rint(decoded(no_minimum) / np.where(scales, scales, 1))
    return levels, scales * matrix.scales, -decoded({(0, 2): 0}) if has_minimum else np.zeros_like(scales)


def block_chain(x, matrix):
    levels, scales, minimums = _parts(matrix)
    zero, run = _ZEROS.get(matrix.code, 0), 16 if matrix.code in ("Q6_K", "NVFP4_PAIRS") else 32
    x = groups(x)
    size = np.maximum(abs(x).max(-1), abs(x[..., ::2] + x[..., 1::2]).max(-1))[..., None]
    inputs, input_scales = np.rint(x * inverse(size, 127)).reshape(len(x), -1), size * (f32(1) / f32(127))
    total = f32(0)
    for k in range(0, matrix.inputs, run):
        own, input_scale = inputs[:, k : k + run].astype(int), input_scales[:, k // 32]
        exact = own @ (levels[:, k : k + run] + zero).astype(int).T
        total = fma(exact.astype(f32), scales[:, k] * input_scale, total)
        offsets = fma(scales[:, k], f32(zero), minimums[:, k])
        total = fma(offsets, -own.sum(1, keepdims=True).astype(f32) * input_scale, total)
    return total
