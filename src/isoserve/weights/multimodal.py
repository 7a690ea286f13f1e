"""Finds the text model inside the checkpoint of a multimodal model."""

import re
from typing import Any

import msgspec

from isoserve.errors import SetupError
from isoserve.weights.fields import parse

# By the multimodal model's `model_type`: its architecture, and the default `model_type` of its text part.
WRAPPERS = {
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "idefics3": ("Idefics3ForConditionalGeneration", "llama"),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text"),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "kimi_k25": ("KimiK25ForConditionalGeneration", "kimi_k2"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
# For these fields, the outer config overrides its `text_config`.
_OUTER_FIELDS = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
_OTHER_PARTS = re.compile(
    r"(model\.)?((vision|audio)_tower|(multi_modal|mm)_projector|visual|embed_(vision|audio)|vision_model|connector)\."
)


class ModelKind(msgspec.Struct):
    """The fields of a config that say which model it describes."""

    model_type: str = ""
    architectures: list[str] = []
    text_config: dict[str, Any] = {}

    def check_architecture(self, supported: str) -> None:
        if self.architectures and supported not in self.architectures:
            raise SetupError(f"Architecture {self.architectures[0]!r} isn't supported; use {supported}.")


def text_config(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return the config of the text model inside a multimodal config, or None for any other config."""
    kind = parse(fields, ModelKind)
    if kind.model_type not in WRAPPERS:
        return None
    architecture, default_type = WRAPPERS[kind.model_type]
    kind.check_architecture(architecture)
    outer = {key: fields[key] for key in _OUTER_FIELDS if fields.get(key) is not None}
    if kind.model_type in ("idefics3", "qwen2_5_vl"):
        # SmolVLM's text model names a class that doesn't exist. Qwen2.5-VL's fields may be in the outer
        # config.
        return (kind.text_config or fields) | outer | {"model_type": default_type, "architectures": []}
    return {"model_type": default_type} | kind.text_config | outer


def text_name(name: str) -> str | None:
    """Return a tensor's or module's name in the text model, or None if it processes images or audio."""
    if _OTHER_PARTS.match(name):
        return None
    return re.sub(r"^model\.(language|text)_model\.(model\.)?", "model.", name).removeprefix(
        "language_model."
    )
