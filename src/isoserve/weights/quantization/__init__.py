"""Reads quantized checkpoints. Each format has a module with its `Scheme`, which `find_scheme` picks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from isoserve.errors import SetupError
from isoserve.weights.locate import read_json
from isoserve.weights.quantization.awq import Awq
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.quantization.bitsandbytes import Bitsandbytes
from isoserve.weights.quantization.compressed_tensors import CompressedTensors
from isoserve.weights.quantization.fp4 import Mxfp4
from isoserve.weights.quantization.fp8 import Fp8
from isoserve.weights.quantization.gptq import Gptq
from isoserve.weights.quantization.modelopt import ModelOpt

_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "fp8": Fp8.from_config,
    "modelopt": ModelOpt.from_config,
    "mxfp4": Mxfp4.from_config,
    "compressed-tensors": CompressedTensors.from_config,
    "bitsandbytes": Bitsandbytes.from_config,
    "gptq": Gptq.from_config,
    "awq": Awq.from_config,
}
# ModelOpt, and early AutoGPTQ and AutoAWQ, write their settings to these files and not to config.json.
_SIDE_METHODS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
SIDE_FILES = tuple(_SIDE_METHODS)


def find_scheme(fields: dict[str, Any], folder: Path) -> Scheme | None:
    """Return the quantization that config.json's `fields` or a file in `folder` declares, if any."""
    text = fields.get("text_config")
    for section in (fields, text if isinstance(text, dict) else {}):
        for key in ("quantization_config", "compression_config"):
            if settings := section.get(key):
                if not isinstance(settings, dict):
                    raise SetupError(f"The model's {key} must be an object; repair config.json.")
                return _scheme(settings, _implied_method(settings))
    for name, method in _SIDE_METHODS.items():
        if (folder / name).exists():
            return _scheme(read_json(folder / name), method)
    return None


def _implied_method(settings: dict[str, Any]) -> str | None:
    """Recognize early bitsandbytes and ModelOpt configs, which have no `quant_method`."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else None


def _scheme(settings: dict[str, Any], implied: str | None) -> Scheme:
    method = settings.get("quant_method") or implied
    if (make := _METHODS.get(str(method).lower())) is None:
        what = repr(method) if method else "no quant_method"
        raise SetupError(
            f"Checkpoints quantized with {what} aren't supported; "
            f"use one in {', '.join(_METHODS)}, or the original with --quantization."
        )
    return make(settings)
