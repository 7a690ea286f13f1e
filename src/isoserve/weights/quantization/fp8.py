"""Reads FP8 with a scale for each tensor, output or block, as AutoFP8 and DeepSeek write it."""

from typing import Any, Literal

from isoserve.backends.stored import Quantized
from isoserve.weights.quantization.base import Layout
from isoserve.weights.quantization.common import (
    Count,
    QuantizationConfig,
    has_any,
    listed,
    read_float8,
    skip_activations,
    stored_as,
    unsupported,
)
from isoserve.weights.readers.safetensors import Checkpoint


def read_fp8(
    tensors: Checkpoint, module: str, outputs: int, inputs: int, block: tuple[int, int] | None
) -> Quantized | None:
    # A weight is multiplied by either kind of scale, despite the name `weight_scale_inv`.
    suffixes = ("weight_scale_inv", "weight_scale") if block else ("weight_scale", "weight_scale_inv")
    if not has_any(tensors, module, *suffixes) and not stored_as(tensors, f"{module}.weight", "F8_E4M3"):
        return None
    scale = next((suffix for suffix in suffixes if has_any(tensors, module, suffix)), suffixes[0])
    if block is None:
        per_output = tensors.entry(f"{module}.{scale}").shape[:1] == (outputs,)
        block = (1 if per_output else outputs, inputs)
    skip_activations(tensors, module)
    return read_float8(tensors, module, scale, outputs, inputs, block)


class Fp8(QuantizationConfig, frozen=True):
    """The `Scheme` of checkpoints whose `quant_method` is `fp8`."""

    names = ("fp8",)

    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    activation_scheme: Literal["static", "dynamic"] = "dynamic"
    weight_block_size: tuple[Count, Count] | None = None
    ignored_layers: tuple[str, ...] = ()
    modules_to_not_convert: tuple[str, ...] = ()

    @staticmethod
    def from_config(settings: dict[str, Any]) -> "Fp8":
        scheme = Fp8.from_fields(settings)
        if scheme.fmt not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
            raise unsupported(f"FP8 with fmt {scheme.fmt!r}", "e4m3")
        if scheme.expert_dtype != "fp8":
            raise unsupported(f"FP8 with expert_dtype {scheme.expert_dtype!r}", "FP8 experts")
        return scheme

    def layout(self, module: str) -> Layout | None:
        if listed(module, ("lm_head", *self.ignored_layers, *self.modules_to_not_convert)):
            return None
        return Layout("float8", self.weight_block_size[1] if self.weight_block_size else None)

    def read(self, tensors: Checkpoint, module: str, outputs: int, inputs: int) -> Quantized | None:
        return read_fp8(tensors, module, outputs, inputs, self.weight_block_size)
