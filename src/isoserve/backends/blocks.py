"""The block formats, in which each row is a run of small blocks that hold their own scales.

All but the last two are GGUF's types, under GGUF's names. Those two hold FP4 (E2M1) as safetensors files do,
with neighbouring inputs in one byte, low nibble first. A block of `MXFP4_PAIRS` is an exponent and 16 such
bytes. A block of `NVFP4_PAIRS` is an FP8 scale for each half, and 16 such bytes.
"""

from typing import Literal, NamedTuple

BlockCode = Literal[
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4",
    "MXFP4_PAIRS", "NVFP4_PAIRS",
]  # fmt: skip

FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


class BlockSize(NamedTuple):
    inputs: int
    bytes: int
    # What a weight takes in the CPU's panels.
    packed_bits: float


BLOCK_SIZES: dict[str, BlockSize] = {
    "Q4_0": BlockSize(32, 18, 4.5),
    "Q4_1": BlockSize(32, 20, 5),
    "Q5_0": BlockSize(32, 22, 5.5),
    "Q5_1": BlockSize(32, 24, 6),
    "Q8_0": BlockSize(32, 34, 8.5),
    "Q4_K": BlockSize(256, 144, 4.75),
    "Q5_K": BlockSize(256, 176, 5.75),
    "Q6_K": BlockSize(256, 210, 6.625),
    "IQ4_NL": BlockSize(32, 18, 4.5),
    "IQ4_XS": BlockSize(256, 136, 4.625),
    "MXFP4": BlockSize(32, 17, 4.5),
    "MXFP4_PAIRS": BlockSize(32, 17, 4.5),
    "NVFP4_PAIRS": BlockSize(32, 18, 4.625),
}


def block_row_bytes(code: str, inputs: int) -> int:
    return inputs // BLOCK_SIZES[code].inputs * BLOCK_SIZES[code].bytes
