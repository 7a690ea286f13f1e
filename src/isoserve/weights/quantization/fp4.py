"""Reads FP4 weights: gpt-oss's MXFP4, and the MXFP4 and NVFP4 of ModelOpt and llm-compressor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.blocks import FP4_LEVELS
from isoserve.backends.stored import Quantized, float8_values
from isoserve.weights.quantization.base import Layout
from isoserve.weights.quantization.common import QuantizationConfig, damaged, listed, read_floats, unsupported
from isoserve.weights.readers.safetensors import Checkpoint

MXFP4, NVFP4 = Layout("MXFP4_PAIRS", None), Layout("NVFP4_PAIRS", None)
_BLOCK = 32


def _blocks(layout: Layout, scales: NDArray[np.uint8], pairs: NDArray[np.uint8], scale: float) -> Quantized:
    outputs, inputs = len(pairs), 2 * pairs[0].size
    parts = [each.reshape(outputs, inputs // _BLOCK, -1) for each in (scales, pairs)]
    return Quantized(
        code=layout.code,
        codes=np.concatenate(parts, axis=2).reshape(outputs, -1),
        inputs=inputs,
        group_size=inputs,
        scales=np.full((outputs, 1), scale, np.float32),
    )


def read_mxfp4(tensors: Checkpoint, codes: str, scales: str, outputs: int, inputs: int) -> Quantized:
    if inputs % _BLOCK:
        raise unsupported(f"MXFP4 with {inputs} inputs", f"a model whose widths are multiples of {_BLOCK}")
    # gpt-oss gives each block an axis of its own.
    shape = (inputs // _BLOCK, _BLOCK // 2) if len(tensors.entry(codes).shape) == 3 else (inputs // 2,)
    pairs = tensors.raw(codes, "U8", outputs, *shape)
    exponents = tensors.raw(scales, ("U8", "F8_E8M0"), outputs, inputs // _BLOCK)
    if exponents.max() == 255:
        raise damaged(tensors, scales, "holds a NaN")
    return _blocks(MXFP4, exponents, pairs, 1.0)


def read_nvfp4(
    tensors: Checkpoint, codes: str, scales: str, tensor_scale: str, outputs: int, inputs: int, divides: bool
) -> Quantized:
    """llm-compressor `divides` by the tensor's scale, where ModelOpt multiplies."""
    pairs = tensors.raw(codes, "U8", outputs, inputs // 2)
    float8s = tensors.raw(scales, "F8_E4M3", outputs, -(-inputs // 16))
    if (float8s & 127).max() == 127:
        raise damaged(tensors, scales, "holds a NaN")
    scale = read_floats(tensors, tensor_scale, *(1,) * len(tensors.entry(tensor_scale).shape)).item()
    if divides and not scale:
        raise damaged(tensors, tensor_scale, "is zero")
    scale = 1 / scale if divides else scale
    if inputs % _BLOCK == 0:
        return _blocks(NVFP4, float8s, pairs, scale)
    table, each = np.array(FP4_LEVELS, np.float32), float8_values()[float8s] * np.float32(scale)
    return Quantized(code="table", codes=pairs, inputs=inputs, group_size=16, scales=each, table=table)


class Mxfp4(QuantizationConfig, frozen=True):
    """The `Scheme` of gpt-oss, whose experts alone are quantized."""

    names = ("mxfp4", "gpt_oss_mxfp4")

    modules_to_not_convert: tuple[str, ...] = ()

    @staticmethod
    def from_config(settings: dict[str, Any]) -> "Mxfp4":
        return Mxfp4.from_fields(settings)

    def layout(self, module: str) -> Layout | None:
        return MXFP4 if ".experts." in module and not listed(module, self.modules_to_not_convert) else None

    def read(self, tensors: Checkpoint, module: str, outputs: int, inputs: int) -> Quantized | None:
        if f"{module}.blocks" not in tensors:
            return None
        return read_mxfp4(tensors, f"{module}.blocks", f"{module}.scales", outputs, inputs)
