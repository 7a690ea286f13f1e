"""Reads Mistral's layout, `params.json` and `consolidated.safetensors`, under Hugging Face's names."""

import re
from pathlib import Path
from typing import Any

from isoserve.backends.stored import Array
from isoserve.errors import SetupError
from isoserve.weights.multimodal import text_config
from isoserve.weights.quantization import find_scheme
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.readers.base import Reader, Rename, Tensors
from isoserve.weights.readers.huggingface import CONFIG
from isoserve.weights.readers.safetensors import Checkpoint, fetch_weights, weight_files

PARAMS, CONSOLIDATED = "params.json", "consolidated.safetensors"
# vLLM assumes this context length where the files give none.
_DEFAULT_LENGTH = 128_000

# The name in config.json of each field in params.json.
_FIELDS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    "vocab_size": "vocab_size",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
}
_YARN_FIELDS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta": "beta_fast",
    "alpha": "beta_slow",
}
# These fields don't affect the text model. Any other unknown field is refused.
_IGNORED_FIELDS = {"vision_encoder", "model_type", "max_batch_size"}
_VISION_PREFIXES = {
    "vision_encoder.": "vision_tower.",
    "vision_language_adapter.w_in.": "multi_modal_projector.linear_1.",
    "vision_language_adapter.w_out.": "multi_modal_projector.linear_2.",
    "vision_language_adapter.": "multi_modal_projector.",
    "patch_merger.": "multi_modal_projector.patch_merger.",
    "pre_mm_projector_norm.": "multi_modal_projector.norm.",
}
_VISION_MODULES = {
    "wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj",
    "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj",
}  # fmt: skip
_TENSOR_NAMES = {
    r"\.attention\.([qkv])_fake_quantizer\.qscale_act$": r".self_attn.\1_scale",
    r"\.qscale_weight$": ".weight_scale",
    r"\.qscale_act$": ".input_scale",
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^norm\.": "model.norm.",
    r"^output\.": "lm_head.",
    r"^layers\.": "model.layers.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.(gate|experts)\.": r".block_sparse_moe.\1.",
}


def _translate_params(params: dict[str, Any], default_length: Any) -> dict[str, Any]:
    """Return the fields of `params.json` as those of a `config.json`."""
    fields = {
        "model_type": "mistral",
        "sliding_window": None,
        "max_position_embeddings": default_length,
        "rope_theta": 1e6,
    }
    for key, value in params.items():
        if value is None or key in _IGNORED_FIELDS:
            continue
        if key == "sliding_window" and not isinstance(value, int):
            raise SetupError(
                f"A sliding_window for each layer in {PARAMS} isn't supported; try --config-format hf."
            )
        if key in _FIELDS:
            fields[_FIELDS[key]] = value
        elif (
            key == "moe"
            and isinstance(value, dict)
            and value.keys() == {"num_experts", "num_experts_per_tok"}
        ):
            fields |= {"model_type": "mixtral", "num_local_experts": value["num_experts"], **value}
        elif key == "yarn" and isinstance(value, dict) and value.keys() <= {*_YARN_FIELDS, "apply_scale"}:
            rope = {new: value[old] for old, new in _YARN_FIELDS.items() if old in value}
            scale = {} if value.get("apply_scale", True) else {"attention_factor": 1.0}
            fields["rope_scaling"] = {"rope_type": "yarn", **rope, **scale}
        elif key == "quantization" and isinstance(value, dict) and value.get("qformat_weight") == "fp8_e4m3":
            fields["quantization_config"] = {"quant_method": "fp8"}
        elif key != "llama_4_scaling":
            raise _unsupported(key)
    return (
        fields | _query_scaling(params["llama_4_scaling"], fields)
        if params.get("llama_4_scaling")
        else fields
    )


def _query_scaling(scaling: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that make the model a Ministral 3, whose queries grow with each of YaRN's periods."""
    rope, period = fields.get("rope_scaling", {}), "original_max_position_embeddings"
    if (
        not (isinstance(scaling, dict) and period in rope and scaling.get(period) == rope[period])
        or "num_local_experts" in fields
    ):
        raise _unsupported("llama_4_scaling")
    return {"model_type": "ministral3", "rope_scaling": rope | {"llama_4_scaling_beta": scaling.get("beta")}}


def _unsupported(key: str) -> SetupError:
    return SetupError(f"{key!r} in {PARAMS} isn't supported; try --config-format hf.")


def _translate_name(name: str, rename: Rename) -> str | None:
    if prefix := next(filter(name.startswith, _VISION_PREFIXES), None):
        parts = (_VISION_MODULES.get(part, part) for part in name.removeprefix(prefix).split("."))
        return rename(_VISION_PREFIXES[prefix] + ".".join(parts))
    for pattern, replacement in _TENSOR_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return rename(name)


class _ConsolidatedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, rename: Rename, head_dim: int) -> None:
        files = weight_files(folder, CONSOLIDATED)
        super().__init__(folder, files, lambda name: _translate_name(name, rename))
        self._head_dim = head_dim

    def read(self, name: str, *shape: int) -> Array:
        stored = super().read(name, *shape)
        # A quantized matrix may have a scale for each row.
        if not re.search(r"\.[qk]_proj\.weight(_scale)?$", name) or stored.values.size == 1:
            return stored
        # Mistral stores the two rows of a RoPE pair side by side. Hugging Face has them half a head apart.
        pairs = stored.values.reshape(-1, self._head_dim // 2, 2, *shape[1:])
        return Array(stored.dtype, pairs.swapaxes(1, 2).reshape(shape))


class MistralReader(Reader):
    """The `Reader` for Mistral's own releases. It translates their config and their tensors' names."""

    hides_multimodal_wrapper = True

    def read_config(self) -> dict[str, Any]:
        params = self.files.read_config(PARAMS)
        # params.json often leaves out the context length, which a config.json beside it has.
        fields = self.files.read_config(CONFIG) if self.files.has(CONFIG) else {}
        length = (text_config(fields) or fields).get("max_position_embeddings")
        return _translate_params(params, length or _DEFAULT_LENGTH)

    def multimodal_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        vision = self.files.read_config(PARAMS).get("vision_encoder")
        if not isinstance(vision, dict):
            return fields
        if vision.get("mm_projector_id") != "patch_merge" or not vision.get(
            "add_pre_mm_projector_layer_norm"
        ):
            raise SetupError(f"Of the towers in {PARAMS}, only Mistral Small 3's is supported.")
        return {
            "model_type": "mistral3",
            "vision_config": vision | {"hidden_act": "silu"},
            "spatial_merge_size": vision.get("spatial_merge_size", 1),
            "multimodal_projector_bias": vision.get("adapter_bias", True),
        }

    def has_weights(self) -> bool:
        """Download the weights if necessary, and return whether every file of them exists."""
        folder = fetch_weights(self.files, CONSOLIDATED)
        return all((folder / file).exists() for file in weight_files(self.files.folder, CONSOLIDATED))

    def scheme(self, fields: dict[str, Any]) -> Scheme | None:
        return find_scheme(fields, self.files.folder)

    def open_tensors(self, rename: Rename, head_dim: int) -> Tensors:
        return _ConsolidatedCheckpoint(fetch_weights(self.files, CONSOLIDATED), rename, head_dim)
