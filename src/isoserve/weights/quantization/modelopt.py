"""Reads the checkpoints of NVIDIA's Model Optimizer: FP8, NVFP4, and a mix of the two."""

from typing import Any

import msgspec

from isoserve.backends.stored import Quantized
from isoserve.weights.quantization.base import Layout
from isoserve.weights.quantization.common import (
    QuantizationConfig,
    has_any,
    listed,
    module_aliases,
    skip_activations,
    unsupported,
)
from isoserve.weights.quantization.fp4 import NVFP4, read_nvfp4
from isoserve.weights.quantization.fp8 import read_fp8
from isoserve.weights.readers.safetensors import Checkpoint

_LAYOUTS = {"FP8": Layout("float8", None), "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
_MIXED = "MIXED_PRECISION"


class _QuantizedLayer(msgspec.Struct, frozen=True):
    quant_algo: str


class ModelOpt(QuantizationConfig, frozen=True):
    """The `Scheme` of ModelOpt's checkpoints."""

    names = ("modelopt", "fp8", "modelopt_fp4", "modelopt_mixed")

    quant_algo: str | None = None
    # The unquantized modules are `exclude_modules` in hf_quant_config.json, and `ignore` in config.json.
    exclude_modules: tuple[str, ...] = ("lm_head",)
    ignore: tuple[str, ...] = ()
    # In a mixed checkpoint, the algorithm of each quantized module, or of all of a layer's experts.
    quantized_layers: dict[str, _QuantizedLayer] = msgspec.field(default_factory=dict)

    @staticmethod
    def from_config(settings: dict[str, Any]) -> "ModelOpt":
        inner = settings.get("quantization")
        scheme = ModelOpt.from_fields(inner if isinstance(inner, dict) else settings)
        mixed = [layer.quant_algo for layer in scheme.quantized_layers.values()]
        for algorithm in mixed if scheme.quant_algo == _MIXED else [scheme.quant_algo]:
            if algorithm not in _LAYOUTS:
                raise unsupported(f"ModelOpt's quant_algo {algorithm!r}", "its FP8 or NVFP4")
        return scheme

    def layout(self, module: str) -> Layout | None:
        if self.quant_algo != _MIXED:
            excluded = listed(module, self.exclude_modules + self.ignore)
            return None if excluded else _LAYOUTS[str(self.quant_algo)]
        before, experts, _ = module.partition(".experts.")
        names = module_aliases(module) + (module_aliases(f"{before}.experts") if experts else ())
        layer = next(filter(None, map(self.quantized_layers.get, names)), None)
        return _LAYOUTS[layer.quant_algo] if layer else None

    def read(self, tensors: Checkpoint, module: str, outputs: int, inputs: int) -> Quantized | None:
        if not has_any(tensors, module, "weight_scale_2"):
            return read_fp8(tensors, module, outputs, inputs, None)
        skip_activations(tensors, module)
        name = f"{module}.weight"
        return read_nvfp4(tensors, name, f"{name}_scale", f"{name}_scale_2", outputs, inputs, divides=False)
