"""Finds the rows of a GGUF file that make up a tensor which a model asks for by its Hugging Face name."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isoserve.weights.readers.gguf.header import Entry, Header
from isoserve.weights.readers.gguf.hyperparameters import Hyperparameters

Indices = NDArray[np.int64]

# Each module has one or more names in GGUF, of which the first that a file has counts.
_MODEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm token_embd_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
# Within a layer. The families' names for the blocks are left out first, as `_BLOCKS` says.
_LAYER = {
    "input_layernorm": "attn_norm", "operator_norm": "attn_norm", "norm": "attn_norm", "ffn_norm": "ffn_norm",
    "post_attention_layernorm": "ffn_norm post_attention_norm", "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm", "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2", "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "per_layer_input_gate": "inp_gate", "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    # Attention.
    ".q_proj": "attn_q", ".k_proj": "attn_k", ".v_proj": "attn_v", ".o_proj": "attn_output",
    ".qkv_proj": "attn_qkv",
    ".q_norm": "attn_q_norm", ".k_norm": "attn_k_norm", ".q_layernorm": "attn_q_norm",
    ".k_layernorm": "attn_k_norm",
    ".sinks": "attn_sinks.weight", ".q_a_proj": "attn_q_a", ".q_b_proj": "attn_q_b",
    ".q_a_layernorm": "attn_q_a_norm",
    ".kv_a_proj_with_mqa": "attn_kv_a_mqa", ".kv_a_layernorm": "attn_kv_a_norm", ".kv_b_proj": "attn_kv_b",
    ".k_b_proj": "attn_k_b", ".v_b_proj": "attn_v_b", ".indexer.wq_b": "indexer.attn_q_b",
    ".indexer.wk": "indexer.attn_k",
    ".indexer.k_norm": "indexer.k_norm", ".indexer.weights_proj": "indexer.proj",
    # MLPs and experts.
    ".gate_proj": "ffn_gate", ".up_proj": "ffn_up", ".down_proj": "ffn_down", ".gate_up_proj": "ffn_up",
    ".gate": "ffn_gate_inp", ".router": "ffn_gate_inp", "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale", ".gate.e_score_correction_bias": "exp_probs_b.bias",
    ".e_score_correction_bias": "exp_probs_b.bias", ".expert_bias": "exp_probs_b.bias",
    ".experts.gate_proj": "ffn_gate_exps", ".experts.up_proj": "ffn_up_exps",
    ".experts.down_proj": "ffn_down_exps",
    ".shared.gate_proj": "ffn_gate_shexp ffn_gate", ".shared.up_proj": "ffn_up_shexp ffn_up",
    ".shared.down_proj": "ffn_down_shexp ffn_down", ".shared_expert_gate": "ffn_gate_inp_shexp",
    ".fc1_latent_proj": "ffn_latent_down", ".fc2_latent_proj": "ffn_latent_up",
    # Recurrent layers.
    ".in_proj": "ssm_in shortconv.in_proj", ".out_proj": "ssm_out shortconv.out_proj attn_output",
    ".conv": "shortconv.conv",
    ".conv1d": "ssm_conv1d", ".A_log": "ssm_a", ".D": "ssm_d", ".dt_bias": "ssm_dt.bias", ".norm": "ssm_norm",
    ".in_proj_qkv": "attn_qkv", ".in_proj_z": "attn_gate", ".in_proj_a": "ssm_alpha",
    ".in_proj_b": "ssm_beta",
}  # fmt: skip
_BLOCKS = (
    (r"^(self_attn|linear_attn|mamba|mixer|conv|mlp|feed_forward|block_sparse_moe)\.", "."),
    (r"^experts\.", ".experts."),
    (r"^(\.shared_experts?|shared_mlp)\.", ".shared."),
    (r"\.w1$", ".gate_proj"),
    (r"\.w3$", ".up_proj"),
    (r"\.(w2|output_linear)$", ".down_proj"),
)
# A module may also be the first or the last rows of a tensor that fuses two.
_FUSED = {
    ".experts.gate_proj": ("ffn_gate_up_exps", True), ".experts.up_proj": ("ffn_gate_up_exps", False),
    ".in_proj_qkv": ("attn_qkv_gate", True), ".in_proj_z": ("attn_qkv_gate", False),
    ".in_proj_b": ("ssm_beta_alpha", True), ".in_proj_a": ("ssm_beta_alpha", False),
}  # fmt: skip
# In these architectures the two rows of each RoPE pair lie side by side.
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitehybrid")
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)")
_EXPERT = re.compile(r"(?<=experts)\.(\d+)")


class Place(NamedTuple):
    """Where a tensor lies: in some rows of an entry, perhaps in another order."""

    entry: Entry
    rows: range
    # For each of the model's rows, or each value of a vector, the stored one.
    row_order: Indices | None = None
    # For each stored column, the model's.
    column_order: Indices | None = None


class TensorNames:
    """Maps one file's tensors. `Hyperparameters` gives the sizes by which the converter reordered them."""

    def __init__(self, header: Header, file: Hyperparameters) -> None:
        self._entries, self._file = header.entries, file

    def find(self, name: str, count: int = 0) -> Place | None:
        """Return the place of a tensor that has `count` rows or values. With 0, only the entry is right."""
        match = _NAME.fullmatch(name)
        assert match
        layer, module, suffix = match.groups()
        if layer is None:
            entry = self._first("", _MODEL.get(module, ""), suffix)
            return Place(entry, range(entry.num_rows)) if entry else None
        expert, module = _EXPERT.search(module), _EXPERT.sub("", module)
        for pattern, replacement in _BLOCKS:
            module = re.sub(pattern, replacement, module)
        names = _LAYER.get(module, "")
        if module == "post_attention_layernorm" and self._file.architecture.startswith("gemma"):
            names = "post_attention_norm"
        fused, is_first = _FUSED.get(module, ("", False))
        prefix = f"blk.{layer}."
        if not (entry := self._first(prefix, f"{names} {fused}", suffix)):
            return self._grouped(prefix, module) if suffix == ".weight" else None
        rows = range(entry.num_rows)
        if expert:
            size = entry.num_rows // entry.shape[0]
            rows = rows[int(expert[1]) * size :][:size]
        if fused and entry.name == prefix + fused + suffix:
            rows = rows[:count] if is_first else rows[len(rows) - count :]
        return Place(entry, rows, *self._orders(module, count) if count else ())

    def _first(self, prefix: str, names: str, suffix: str) -> Entry | None:
        return next(filter(None, (self._entries.get(prefix + name + suffix) for name in names.split())), None)

    def _grouped(self, prefix: str, module: str) -> Place | None:
        """Qwen3-Next's projections are stored by key head, each head with its own rows of every part."""
        file = self._file
        if module not in (".in_proj_b", ".in_proj_a") or not (
            entry := self._entries.get(f"{prefix}ssm_ba.weight")
        ):
            return None
        if entry.num_rows != 2 * file.ssm_time_step_rank or file.ssm_time_step_rank % file.ssm_group_count:
            return None
        by_part = np.arange(entry.num_rows).reshape(file.ssm_group_count, 2, -1)
        return Place(entry, range(entry.num_rows), by_part[:, int(module == ".in_proj_a")].ravel())

    def _orders(self, module: str, count: int) -> tuple[Indices | None, Indices | None]:
        file = self._file
        if file.architecture in _INTERLEAVED and module in (".q_proj", ".k_proj"):
            return np.arange(count).reshape(-1, file.head_size // 2, 2).swapaxes(1, 2).ravel(), None
        if not file.architecture.startswith("qwen35") or file.ssm_time_step_rank == file.ssm_group_count:
            return None, None
        # Qwen3.5 has a key head's value heads side by side. The file has the first of each, then the second.
        values, keys = file.ssm_inner_size, file.ssm_group_count
        if module == ".out_proj":
            return None, np.argsort(_tiled(values, keys, file.ssm_time_step_rank))
        if module in (".in_proj_qkv", ".conv1d"):
            start = count - values
            return np.concatenate(
                [np.arange(start), start + _tiled(values, keys, file.ssm_time_step_rank)]
            ), None
        if module in (".in_proj_z", ".in_proj_a", ".in_proj_b", ".A_log", ".dt_bias"):
            return _tiled(count, keys, file.ssm_time_step_rank), None
        return None, None


def _tiled(count: int, key_heads: int, value_heads: int) -> Indices:
    """Return the stored position of each of `count` values that the value heads divide equally."""
    return np.arange(count).reshape(value_heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()
