"""Computes the frequencies of rotary position embeddings (RoPE) from a model's config."""

import functools
import logging
import math
from decimal import Context, Decimal
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from isoserve.errors import SetupError
from isoserve.models.base import Length, Positive, parse
from isoserve.weights.identity import config_identity

logger = logging.getLogger("isoserve")

# The supported types, and the fields that each needs.
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
# The keys that any type may have. Multimodal RoPE's sections make no difference to text.
_COMMON_KEYS = (
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings",
    "max_position_embeddings", "factor", "mrope_section", "mrope_interleaved",
)  # fmt: skip
# `decimal` gives the same bits on every machine, which the C library's `pow` and `log` don't.
_EXACT = Context(prec=30)


def exact_log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))


@functools.cache
def _warn_of_unused_key(key: str, rope_type: str) -> None:
    logger.warning(
        "The config's RoPE setting %.100r has no meaning for the type %r, so it isn't used.", key, rope_type
    )


def ropes_by_layer_type(parameters: Any) -> tuple[Any, Any]:
    """Return `rope_parameters` for the full-attention layers, and for the windowed ones."""
    if not isinstance(parameters, dict):
        return parameters, parameters
    full, local = parameters.get("full_attention"), parameters.get("sliding_attention")
    return full or (None if local else parameters), local


class Rope(msgspec.Struct, frozen=True):
    """The RoPE settings of a layer. A family's `forward` passes their frequencies to `ops.rope_cos_sin`."""

    rope_type: str
    original_max_position_embeddings: Length
    rope_theta: Annotated[float, msgspec.Meta(ge=1, le=1e30)] = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0

    @staticmethod
    def from_config(
        fields: dict[str, Any], trained_length: int, rotary_factor: float | None = None
    ) -> "Rope":
        """Read the settings from `rope_parameters`, or from the older `rope_theta` with `rope_scaling`.

        `rotary_factor` is the default `partial_rotary_factor`, or None if the family always rotates whole
        heads.
        """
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
        merged["trained_length"], merged["long"] = trained_length, None
        merged["partial_rotary_factor"] = merged["partial_rotary_factor"] or rotary_factor
        classes: dict[str, type[Rope]] = {"yarn": Yarn, "longrope": LongRope}
        rope = parse(merged, classes.get(str(merged["rope_type"]), Rope))
        if rope.rope_type == "dynamic":
            raise SetupError(
                "RoPE type 'dynamic' would make a token's value depend on the length of its "
                f"sequence; use a model with one of {', '.join(_REQUIRED)}."
            )
        if rope.rope_type not in _REQUIRED:
            raise SetupError(
                f"RoPE type {rope.rope_type!r} isn't supported; use one of {', '.join(_REQUIRED)}."
            )
        if missing := [key for key in _REQUIRED[rope.rope_type] if merged.get(key) is None]:
            raise SetupError(f"RoPE type {rope.rope_type!r} needs {missing[0]}; add it to config.json.")
        if rope.rope_type == "default" and rope.factor != 1:
            raise SetupError("A RoPE factor needs a type; set rope_type to linear, llama3 or yarn beside it.")
        if rope.high_freq_factor <= rope.low_freq_factor:
            raise SetupError("RoPE's high_freq_factor must exceed its low_freq_factor; repair config.json.")
        if rope.partial_rotary_factor != 1 and rotary_factor is None and rope.rope_type != "proportional":
            raise SetupError(
                "This family doesn't support a partial_rotary_factor other than 1; use another model."
            )
        used = {
            *_COMMON_KEYS,
            *_REQUIRED[rope.rope_type],
            *rope.__struct_fields__[len(Rope.__struct_fields__) :],
        }
        for key in sorted(
            key for key, value in merged.items() if key not in used | {"trained_length"} and value is not None
        ):
            _warn_of_unused_key(key, rope.rope_type)
        return rope

    @property
    def identity(self) -> str:
        """The text that stands for these settings in the model's fingerprint."""
        return config_identity(self, f"rope.{self.rope_type}")

    def rotary_size(self, head_size: int) -> int:
        """Return how many of a head's dimensions take RoPE, or raise `SetupError`."""
        if not 0 < self.partial_rotary_factor <= 1:
            raise SetupError("partial_rotary_factor must be above 0 and at most 1; repair config.json.")
        size = head_size if self.rope_type == "proportional" else int(head_size * self.partial_rotary_factor)
        if size % 2:
            raise SetupError(
                "partial_rotary_factor must leave an even number of dimensions; repair config.json."
            )
        return size

    def max_length(self, trained_length: int) -> int:
        return min(int(trained_length * self.factor), 2**24) if self.rope_type == "linear" else trained_length

    def cos_sin_scale(self) -> float:
        """Return the factor for the cosines and sines."""
        return 1.0

    def score_scale(self) -> float:
        """Return the factor that DeepSeek applies to attention scores."""
        return 1.0

    def _periods(self, head_size: int) -> NDArray[np.float32]:
        size = self.rotary_size(head_size)
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        base = Decimal(float(np.float32(self.rope_theta)))
        return np.array([float(_EXACT.power(base, Decimal(float(x)))) for x in exponents], np.float32)

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """Return the angle per position of each pair of a head's dimensions.

        Each step rounds to float32, as in training, because the last bit matters far into a sequence.
        """
        plain = 1 / self._periods(head_size)
        if self.rope_type == "linear":
            plain /= self.factor
        elif self.rope_type == "proportional":
            plain /= self.factor
            plain[int(self.partial_rotary_factor * head_size // 2) :] = 0
        elif self.rope_type == "llama3":
            turns = self.original_max_position_embeddings / (2 * math.pi / plain)
            blend = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            blend = np.clip(blend, 0, 1)
            plain = (1 - blend) * plain / self.factor + blend * plain
        return plain.astype(np.float32)


class Yarn(Rope, frozen=True):
    """YaRN, which scales the low frequencies, keeps the high ones, and blends those between."""

    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0

    def _mscale(self, strength: float) -> float:
        return 0.1 * strength * exact_log(max(self.factor, 1)) + 1

    def cos_sin_scale(self) -> float:
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self._mscale(self.mscale) / self._mscale(self.mscale_all_dim)
        return self.attention_factor or self._mscale(1)

    def score_scale(self) -> float:
        gain = self._mscale(self.mscale_all_dim)
        return gain * gain

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        # Find the pairs that make `beta_fast` and `beta_slow` full turns within the original length.
        size = self.rotary_size(head_size)
        low, high = (
            size
            * exact_log(self.original_max_position_embeddings / (turns * 2 * math.pi))
            / (2 * exact_log(self.rope_theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        periods = self._periods(head_size)
        kept = 1 - np.clip((np.arange(len(periods), dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
        return np.asarray(1 / (self.factor * periods) * (1 - kept) + 1 / periods * kept, np.float32)


class LongRope(Rope, frozen=True):
    """LongRoPE, which divides each frequency by a factor of its own.

    transformers switches from the short factors to the long ones as a sequence grows. Here, as in vLLM, the
    context length decides once, so that no token's value depends on what follows it.
    """

    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    attention_factor: Positive | None = None
    # These two come from the model and its context length, and not from RoPE's own settings.
    trained_length: Length = 1
    long: bool = False

    def rotary_size(self, head_size: int) -> int:
        size = super().rotary_size(head_size)
        if (
            not len(self.short_factor) == len(self.long_factor) == size // 2
            or self.original_max_position_embeddings < 2
        ):
            raise SetupError(
                f"LongRoPE needs {size // 2} short and long factors, and an original length; repair "
                "config.json."
            )
        return size

    def cos_sin_scale(self) -> float:
        original = self.original_max_position_embeddings
        growth = self.trained_length / original if self.factor == 1 else self.factor
        return self.attention_factor or math.sqrt(1 + exact_log(max(growth, 1)) / exact_log(original))

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        factors = np.array(self.long_factor if self.long else self.short_factor, np.float32)
        return np.asarray(1 / (factors * self._periods(head_size)), np.float32)
