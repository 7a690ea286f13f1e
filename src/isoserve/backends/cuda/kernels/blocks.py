"""Decodes the block formats of `backends/blocks.py` from rows that are as their file holds them."""

import triton
import triton.language as tl

from isoserve.backends.cuda.kernels.maths import from_float8


@triton.jit
def _byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def _half(at):
    return (_byte(at) | (_byte(at + 1) << 8)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _signed(byte):
    return (byte ^ 128) - 128


@triton.jit
def _nibble(at, index):
    """Sixteen bytes hold 32 inputs: the first half in the low nibbles, and the second in the high ones."""
    return (_byte(at + index % 16) >> (index % 32 // 16 * 4)) & 15


@triton.jit
def _fp4(code):
    size = ((tl.full([], 0xC8643210, tl.uint32) >> ((code & 7) * 4).to(tl.uint32)) & 15).to(tl.float32) * 0.5
    return tl.where(code >= 8, -size, size)


@triton.jit
def _iq4(code):
    low, high = tl.full([], 0xF6EADDCFBFAD9881, tl.uint64), tl.full([], 0x7159453526190D01, tl.uint64)
    return _signed(((tl.where(code < 8, low, high) >> ((code & 7) * 8).to(tl.uint64)) & 255).to(tl.int32))


@triton.jit
def decode_blocks(rows, inputs, CODE: tl.constexpr):
    """Return the weights of these inputs in float32. `rows` points to each output's first block."""
    index, group = inputs % 32, inputs % 256 // 32
    if CODE == "Q8_0":
        at = rows + inputs // 32 * 34
        weights = _signed(_byte(at + 2 + index)) * _half(at)
    elif CODE == "Q4_0" or CODE == "IQ4_NL":
        at = rows + inputs // 32 * 18
        code = _nibble(at + 2, index)
        weights = (code - 8 if CODE == "Q4_0" else _iq4(code)) * _half(at)
    elif CODE == "Q4_1":
        at = rows + inputs // 32 * 20
        weights = _nibble(at + 4, index) * _half(at) + _half(at + 2)
    elif CODE == "Q5_0" or CODE == "Q5_1":
        at = rows + inputs // 32 * (22 if CODE == "Q5_0" else 24)
        high = at + (2 if CODE == "Q5_0" else 4)
        code = _nibble(high + 4, index) | (((_byte(high + index // 8) >> (index % 8)) & 1) << 4)
        weights = (code - 16) * _half(at) if CODE == "Q5_0" else code * _half(at) + _half(at + 2)
    elif CODE == "Q4_K" or CODE == "Q5_K":
        at = rows + inputs // 256 * (144 if CODE == "Q4_K" else 176)
        first, second, last = _byte(at + 4 + group % 4), _byte(at + 8 + group % 4), _byte(at + 12 + group % 4)
        scale = tl.where(group < 4, first & 63, (last & 15) | (first >> 6 << 4))
        minimum = tl.where(group < 4, second & 63, (last >> 4) | (second >> 6 << 4))
        code = (_byte(at + (16 if CODE == "Q4_K" else 48) + group // 2 * 32 + index) >> (group % 2 * 4)) & 15
        if CODE == "Q5_K":
            code |= ((_byte(at + 16 + index) >> group) & 1) << 4
        weights = _half(at) * scale * code - _half(at + 2) * minimum
    elif CODE == "Q6_K":
        at = rows + inputs // 256 * 210
        code = (_byte(at + group // 4 * 64 + group % 2 * 32 + index) >> (group % 4 // 2 * 4)) & 15
        code |= ((_byte(at + 128 + group // 4 * 32 + index) >> (group % 4 * 2)) & 3) << 4
        weights = _half(at + 208) * _signed(_byte(at + 192 + inputs % 256 // 16)) * (code - 32)
    elif CODE == "IQ4_XS":
        at = rows + inputs // 256 * 136
        scale = (_byte(at + 4 + group // 2) >> (group % 2 * 4)) & 15
        scale |= ((_byte(at + 2 + group // 4) >> (group % 4 * 2)) & 3) << 4
        weights = _half(at) * (scale - 32) * _iq4(_nibble(at + 8 + 16 * group, index))
    elif CODE == "NVFP4_PAIRS":
        at = rows + inputs // 32 * 18
        weights = _fp4((_byte(at + 2 + index // 2) >> (index % 2 * 4)) & 15) * from_float8(
            _byte(at + index // 16)
        )
    else:
        at = rows + inputs // 32 * 17
        code = (
            _nibble(at + 1, index)
            if CODE == "MXFP4"
            else (_byte(at + 1 + index // 2) >> (index % 2 * 4)) & 15
        )
        weights = _fp4(code) * (_byte(at) << 23).to(tl.float32, bitcast=True)
    return weights
