"""The frequencies of rotary position embeddings."""

import math
from decimal import Context, Decimal
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from isoserve.errors import SetupError
from isoserve.models.base import Length, Positive, parse

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class Rope(msgspec.Struct, frozen=True):
    rope_type: str
    original_max_position_embeddings: Length
    rope_theta: Annotated[float, msgspec.Meta(ge=1, le=1e30)] = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0

    @staticmethod
    def of(fields: dict[str, Any], trained_length: int) -> "Rope":
        """Reads both layouts: `rope_parameters`, and the older `rope_theta` with `rope_scaling`."""
        merged = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        merged["original_max_position_embeddings"] = trained_length
        for key in ("rope_parameters", "rope_scaling"):
            section = fields.get(key) or {}
            if not isinstance(section, dict):
                raise SetupError(f"The model's {key} must be an object; repair config.json.")
            if section:
                merged |= section | {
                    "rope_type": section.get("rope_type") or section.get("type") or merged.get("rope_type")
                }
        merged["rope_type"] = merged.get("rope_type") or "default"
        rope = parse(merged, Rope)
        if rope.rope_type in ("dynamic", "longrope"):
            raise SetupError(
                f"RoPE type {rope.rope_type!r} would make a token's value depend on the length of its "
                f"sequence; use a model with one of {', '.join(_REQUIRED)}."
            )
        if rope.rope_type not in _REQUIRED:
            raise SetupError(
                f"RoPE type {rope.rope_type!r} isn't supported; use one of {', '.join(_REQUIRED)}."
            )
        if missing := [key for key in _REQUIRED[rope.rope_type] if merged.get(key) is None]:
            raise SetupError(f"RoPE type {rope.rope_type!r} needs {missing[0]}; add it to config.json.")
        if rope.rope_type == "default" and rope.factor != 1:
            raise SetupError("A RoPE factor needs a type; set rope_type to linear or llama3 beside it.")
        if rope.high_freq_factor <= rope.low_freq_factor:
            raise SetupError("RoPE's high_freq_factor must exceed its low_freq_factor; repair config.json.")
        if rope.partial_rotary_factor != 1:
            raise SetupError("A partial_rotary_factor other than 1 isn't supported; use another model.")
        return rope

    def max_length(self, trained_length: int) -> int:
        return min(int(trained_length * self.factor), 2**24) if self.rope_type == "linear" else trained_length

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """Rounded to float32 at each step, as in training: far into a sequence the last bit shows."""
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        # `decimal` is the same everywhere, and `pow` isn't.
        context, base = Context(prec=30), Decimal(float(np.float32(self.rope_theta)))
        powers = [float(context.power(base, Decimal(float(exponent)))) for exponent in exponents]
        plain = 1 / np.array(powers, np.float32)
        if self.rope_type == "linear":
            plain /= self.factor
        elif self.rope_type == "llama3":
            turns = self.original_max_position_embeddings / (2 * math.pi / plain)
            blend = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            blend = np.clip(blend, 0, 1)
            plain = (1 - blend) * plain / self.factor + blend * plain
        return plain.astype(np.float32)
