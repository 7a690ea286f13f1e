"""Reads llm-compressor's FP8, W8A8, W4A16, NVFP4 and MXFP4, which may differ from module to module."""

from typing import Any

import msgspec
import numpy as np

from isoserve.backends.stored import Code, Quantized, unpack_nibbles
from isoserve.errors import SetupError
from isoserve.weights.fields import matches
from isoserve.weights.quantization.base import Layout
from isoserve.weights.quantization.common import (
    Count,
    QuantizationConfig,
    damaged,
    has_any,
    module_aliases,
    read_float8,
    read_scales,
    read_words,
    row_bytes,
    skip_activations,
    stored_as,
    transposed,
    unsupported,
)
from isoserve.weights.quantization.fp4 import MXFP4, NVFP4, read_mxfp4, read_nvfp4
from isoserve.weights.readers.safetensors import Checkpoint

# For each type and width: the kind of code, and the strategies and formats that are supported.
_KINDS: dict[tuple[str, int], tuple[Code, tuple[str, ...], tuple[str, ...]]] = {
    ("float", 8): ("float8", ("tensor", "channel", "block"), ("float-quantized", "naive-quantized")),
    ("int", 8): ("int8", ("tensor", "channel"), ("int-quantized", "naive-quantized")),
    ("int", 4): ("int4", ("group", "channel"), ("pack-quantized",)),
    ("float", 4): (
        "NVFP4_PAIRS",
        ("tensor_group", "group"),
        ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    ),
}


class _Weights(msgspec.Struct, frozen=True):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None

    @property
    def code(self) -> Code:
        code = _KINDS[self.type, self.num_bits][0]
        return MXFP4.code if code == NVFP4.code and self.effective_strategy == "group" else code

    @property
    def effective_strategy(self) -> str:
        """The strategy, which the library infers from `group_size` if there is none."""
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def inputs_per_scale(self) -> int | None:
        if self.effective_strategy == "block" and self.block_structure:
            return self.block_structure[1]
        return self.group_size if self.effective_strategy == "group" else None

    def outputs_per_scale(self, outputs: int) -> int:
        """Return how many consecutive outputs share their scales."""
        if self.effective_strategy == "block" and self.block_structure:
            return self.block_structure[0]
        return outputs if self.effective_strategy == "tensor" else 1

    def check(self, format: str) -> None:
        what = f"compressed-tensors with {self.num_bits}-bit {self.type} weights"
        if (self.type, self.num_bits) not in _KINDS:
            raise unsupported(what, "FP8, W8A8, W4A16, NVFP4 or MXFP4")
        code, strategies, formats = _KINDS[self.type, self.num_bits]
        # Where groups differ and don't name their formats, the tensors' types and names decide.
        if format not in (*formats, "mixed-precision"):
            raise unsupported(f"{what} in format {format!r}", formats[0])
        if self.effective_strategy not in strategies:
            raise unsupported(f"{what} and strategy {self.effective_strategy!r}", " or ".join(strategies))
        if code == NVFP4.code and self.group_size != (size := 32 if self.code == MXFP4.code else 16):
            raise unsupported(f"{what} and a group_size of {self.group_size}", f"groups of {size}")
        if not self.symmetric and code != "int4":
            raise unsupported(f"{what} and zero points", "symmetric weights")
        if self.actorder not in (None, False, "weight", "static"):
            raise unsupported(f"{what} and actorder {self.actorder!r}", "actorder 'weight'")
        if self.effective_strategy in ("group", "block") and not 0 < (self.inputs_per_scale or 0) <= 2**24:
            key = "group_size" if self.effective_strategy == "group" else "block_structure"
            raise SetupError(
                f"Strategy {self.effective_strategy!r} needs a positive {key}; repair config.json."
            )


class _Group(msgspec.Struct, frozen=True):
    targets: tuple[str, ...]
    weights: _Weights | None = None
    format: str | None = None


def _matches(module: str, target: str) -> bool:
    if target.startswith("re:"):
        return any(matches(target[3:], name) for name in module_aliases(module))
    return target == "Linear" or target in module_aliases(module)


class CompressedTensors(QuantizationConfig, frozen=True):
    """The `Scheme` of llm-compressor's checkpoints. Each config group gives the settings of its targets."""

    names = ("compressed-tensors",)

    config_groups: dict[str, _Group] = msgspec.field(default_factory=dict)
    format: str = "fakequant"
    ignore: tuple[str, ...] = ()
    sparsity_config: dict[str, Any] = msgspec.field(default_factory=dict)
    transform_config: dict[str, Any] = msgspec.field(default_factory=dict)

    @staticmethod
    def from_config(settings: dict[str, Any]) -> "CompressedTensors":
        scheme = CompressedTensors.from_fields(settings)
        # A dense sparsity_config only records how many weights are zero.
        if scheme.sparsity_config and (stored := scheme.sparsity_config.get("format")) != "dense":
            raise unsupported(f"A sparsity_config of format {stored!r}", "a dense checkpoint")
        if scheme.transform_config:
            raise unsupported("A transform_config", "a checkpoint without rotations")
        targets = [target for group in scheme.config_groups.values() for target in group.targets]
        if "Embedding" in targets:
            raise unsupported("A quantized Embedding", "a checkpoint that quantizes only Linear")
        for target in (*targets, *scheme.ignore):
            _matches("", target)
        for group in scheme.config_groups.values():
            if group.weights:
                group.weights.check(group.format or scheme.format)
        return scheme

    def _weights(self, module: str) -> _Weights | None:
        """Return a module's settings. As in the library, a name beats a pattern, which beats a class."""
        weights = {target: group.weights for group in self.config_groups.values() for target in group.targets}
        found = (target for target in weights if _matches(module, target))
        best = min(found, key=lambda each: (each == "Linear", each.startswith("re:"), each), default=None)
        return None if best is None else weights[best]

    def layout(self, module: str) -> Layout | None:
        weights = self._weights(module)
        if weights is None or any(_matches(module, target) for target in self.ignore):
            return None
        return Layout(weights.code, None if weights.code == MXFP4.code else weights.inputs_per_scale)

    def read(self, tensors: Checkpoint, module: str, outputs: int, inputs: int) -> Quantized | None:
        skip_activations(tensors, module)
        name, scale = f"{module}.weight", f"{module}.weight_scale"
        coded = has_any(tensors, module, "weight_packed") or stored_as(tensors, name, "F8_E4M3", "I8")
        if not coded and scale not in tensors:
            return None
        found = tensors.entry(scale).name
        if (weights := self._weights(module)) is None:
            raise SetupError(f"No config group targets {found!r}; check that the config belongs to it.")
        zero_point = f"{module}.weight_zero_point"
        # Early releases saved zero points even for symmetric weights.
        if weights.symmetric and zero_point in tensors:
            shape = tensors.entry(zero_point).shape
            if tensors.raw(zero_point, ("I8", "F8_E4M3", "BF16", "F16", "F32"), *shape).any():
                raise damaged(tensors, zero_point, "isn't zero, though the config says symmetric")
        if weights.code == MXFP4.code:
            return read_mxfp4(tensors, f"{name}_packed", scale, outputs, inputs)
        if weights.code == NVFP4.code:
            return read_nvfp4(
                tensors, f"{name}_packed", scale, f"{name}_global_scale", outputs, inputs, divides=True
            )
        rows, group_size = weights.outputs_per_scale(outputs), min(weights.inputs_per_scale or inputs, inputs)
        if weights.code == "float8":
            return read_float8(tensors, module, "weight_scale", outputs, inputs, (rows, group_size))
        num_groups = -(-inputs // group_size)
        scales = read_scales(tensors, scale, outputs, rows, num_groups)
        if weights.code == "int8":
            codes = tensors.raw(name, "I8", outputs, inputs).view(np.uint8)
            return Quantized(code="int8", codes=codes, inputs=inputs, group_size=group_size, scales=scales)
        if (size := tensors.raw(f"{name}_shape", ("I64", "I32"), 2).tolist()) != [outputs, inputs]:
            raise damaged(tensors, f"{name}_shape", f"says {size} where the config gives {[outputs, inputs]}")
        # Weights and zero points are both stored 8 too high, which cancels.
        codes = row_bytes(read_words(tensors, f"{name}_packed", outputs, -(-inputs // 8)), inputs)
        if weights.symmetric:
            zeros = np.full((outputs, num_groups), 8, np.uint8)
        else:
            words = transposed(read_words(tensors, zero_point, -(-outputs // 8), num_groups))
            zeros = transposed(unpack_nibbles(words.view(np.uint8))[:, :outputs])
        return Quantized(
            code="int4", codes=codes, inputs=inputs, group_size=group_size, scales=scales, zeros=zeros
        )
