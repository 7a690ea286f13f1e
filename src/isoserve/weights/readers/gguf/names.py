"""Finds the rows of a GGUF file that make up a tensor which a model asks for by its Hugging Face name.

For example, `model.layers.3.mlp.experts.5.w1.weight` is looked up in these steps:

1. The layer's number, the expert's number and the suffix are taken out, which leaves `mlp.experts.w1`.
2. `_REWRITES` removes the differences between families, which gives `.experts.gate_proj`.
3. `_LAYER` gives GGUF's name, so the tensor is expert 5's rows of `blk.3.ffn_gate_exps.weight`.
"""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isoserve.weights.readers.gguf.header import Entry, Header
from isoserve.weights.readers.gguf.hyperparameters import Hyperparameters

Indices = NDArray[np.int64]

# These tables map a module to its names in GGUF, with spaces between them. The first one that the file has is
# used. `_MODEL` has the modules outside the layers.
_MODEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm token_embd_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
# A key that starts with a dot is inside a block, such as `self_attn` or `mlp`, whatever a family calls it.
_LAYER = {
    # Norms, and Gemma 4's other modules at the top of a layer.
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "post_attention_layernorm": "ffn_norm post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    # Attention.
    ".q_proj": "attn_q",
    ".k_proj": "attn_k",
    ".v_proj": "attn_v",
    ".o_proj": "attn_output",
    ".qkv_proj": "attn_qkv",
    ".q_norm": "attn_q_norm",
    ".k_norm": "attn_k_norm",
    ".q_layernorm": "attn_q_norm",
    ".k_layernorm": "attn_k_norm",
    ".sinks": "attn_sinks.weight",
    ".q_a_proj": "attn_q_a",
    ".q_b_proj": "attn_q_b",
    ".q_a_layernorm": "attn_q_a_norm",
    ".kv_a_proj_with_mqa": "attn_kv_a_mqa",
    ".kv_a_layernorm": "attn_kv_a_norm",
    ".kv_b_proj": "attn_kv_b",
    ".k_b_proj": "attn_k_b",
    ".v_b_proj": "attn_v_b",
    ".indexer.wq_b": "indexer.attn_q_b",
    ".indexer.wk": "indexer.attn_k",
    ".indexer.k_norm": "indexer.k_norm",
    ".indexer.weights_proj": "indexer.proj",
    # MLPs and experts.
    ".gate_proj": "ffn_gate",
    ".up_proj": "ffn_up",
    ".down_proj": "ffn_down",
    ".gate_up_proj": "ffn_up",
    ".gate": "ffn_gate_inp",
    ".router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    ".gate.e_score_correction_bias": "exp_probs_b.bias",
    ".e_score_correction_bias": "exp_probs_b.bias",
    ".expert_bias": "exp_probs_b.bias",
    ".experts.gate_proj": "ffn_gate_exps",
    ".experts.up_proj": "ffn_up_exps",
    ".experts.down_proj": "ffn_down_exps",
    ".shared.gate_proj": "ffn_gate_shexp ffn_gate",
    ".shared.up_proj": "ffn_up_shexp ffn_up",
    ".shared.down_proj": "ffn_down_shexp ffn_down",
    ".shared_expert_gate": "ffn_gate_inp_shexp",
    ".fc1_latent_proj": "ffn_latent_down",
    ".fc2_latent_proj": "ffn_latent_up",
    # Recurrent layers.
    ".in_proj": "ssm_in shortconv.in_proj",
    ".out_proj": "ssm_out shortconv.out_proj attn_output",
    ".conv": "shortconv.conv",
    ".conv1d": "ssm_conv1d",
    ".A_log": "ssm_a",
    ".D": "ssm_d",
    ".dt_bias": "ssm_dt.bias",
    ".norm": "ssm_norm",
    ".in_proj_qkv": "attn_qkv",
    ".in_proj_z": "attn_gate",
    ".in_proj_a": "ssm_alpha",
    ".in_proj_b": "ssm_beta",
}
# These substitutions, in order, turn each family's name for a module into a key of `_LAYER`.
_REWRITES = (
    (r"^(self_attn|linear_attn|mamba|mixer|conv|mlp|feed_forward|block_sparse_moe)\.", "."),
    (r"^experts\.", ".experts."),
    (r"^(\.shared_experts?|shared_mlp)\.", ".shared."),
    (r"\.w1$", ".gate_proj"),
    (r"\.w3$", ".up_proj"),
    (r"\.(w2|output_linear)$", ".down_proj"),
)
# A module may also be one end of a tensor that fuses two. The flag says whether it has the first rows.
_FUSED = {
    ".experts.gate_proj": ("ffn_gate_up_exps", True),
    ".experts.up_proj": ("ffn_gate_up_exps", False),
    ".in_proj_qkv": ("attn_qkv_gate", True),
    ".in_proj_z": ("attn_qkv_gate", False),
    ".in_proj_b": ("ssm_beta_alpha", True),
    ".in_proj_a": ("ssm_beta_alpha", False),
}
# In these architectures the converter permutes q and k, so that the two rows of each RoPE pair are adjacent.
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitehybrid")
# This splits any tensor's name into its layer, its module and its suffix.
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)")
_EXPERT = re.compile(r"(?<=experts)\.(\d+)")


class Place(NamedTuple):
    """Where a tensor lies: in some rows of an entry, perhaps in another order."""

    entry: Entry
    rows: range
    # The model's row `i`, or value `i` of a vector, is stored at `row_order[i]`.
    row_order: Indices | None = None
    # Stored column `j` is the model's column `column_order[j]`.
    column_order: Indices | None = None


class TensorNames:
    """Looks up a file's tensors by their Hugging Face names, for `GgufTensors` and the memory estimate."""

    def __init__(self, header: Header, hparams: Hyperparameters) -> None:
        self._entries, self._hparams = header.entries, hparams

    def find(self, name: str, count: int = 0) -> Place | None:
        """Return the place of a tensor that has `count` rows or values, or None if the file lacks it.

        A caller that needs only the place's `entry` may leave out `count`.
        """
        match = _NAME.fullmatch(name)
        assert match
        layer, module, suffix = match.groups()
        if layer is None:
            entry = self._first_present("", _MODEL.get(module, ""), suffix)
            return Place(entry, range(entry.num_rows)) if entry else None
        expert, module = _EXPERT.search(module), _EXPERT.sub("", module)
        for pattern, replacement in _REWRITES:
            module = re.sub(pattern, replacement, module)
        names = _LAYER.get(module, "")
        if module == "post_attention_layernorm" and self._hparams.architecture.startswith("gemma"):
            names = "post_attention_norm"
        fused, is_first = _FUSED.get(module, ("", False))
        prefix = f"blk.{layer}."
        if not (entry := self._first_present(prefix, f"{names} {fused}", suffix)):
            return self._in_grouped_projection(prefix, module) if suffix == ".weight" else None
        rows = range(entry.num_rows)
        if expert:
            size = entry.num_rows // entry.shape[0]
            rows = rows[int(expert[1]) * size :][:size]
        if fused and entry.name == prefix + fused + suffix:
            rows = rows[:count] if is_first else rows[len(rows) - count :]
        return Place(entry, rows, *self._orders(module, count) if count else ())

    def _first_present(self, prefix: str, names: str, suffix: str) -> Entry | None:
        return next(filter(None, (self._entries.get(prefix + name + suffix) for name in names.split())), None)

    def _in_grouped_projection(self, prefix: str, module: str) -> Place | None:
        """Find `in_proj_b` or `in_proj_a` in Qwen3-Next's `ssm_ba`, which has both for each key head."""
        key_heads, value_heads = self._hparams.ssm_group_count, self._hparams.ssm_time_step_rank
        entry = self._entries.get(f"{prefix}ssm_ba.weight")
        if module not in (".in_proj_b", ".in_proj_a") or not entry:
            return None
        if entry.num_rows != 2 * value_heads or value_heads % key_heads:
            return None
        by_part = np.arange(entry.num_rows).reshape(key_heads, 2, -1)
        return Place(entry, range(entry.num_rows), by_part[:, int(module == ".in_proj_a")].ravel())

    def _orders(self, module: str, count: int) -> tuple[Indices | None, Indices | None]:
        """Return the `row_order` and `column_order` that undo the converter's permutation of a module."""
        hparams = self._hparams
        if hparams.architecture in _INTERLEAVED and module in (".q_proj", ".k_proj"):
            return np.arange(count).reshape(-1, hparams.head_size // 2, 2).swapaxes(1, 2).ravel(), None
        key_heads, value_heads = hparams.ssm_group_count, hparams.ssm_time_step_rank
        if not hparams.architecture.startswith("qwen35") or value_heads == key_heads:
            return None, None
        num_values = hparams.ssm_inner_size
        if module == ".out_proj":
            return None, np.argsort(_value_head_order(num_values, key_heads, value_heads))
        if module in (".in_proj_qkv", ".conv1d"):
            # The queries and keys come first, and keep their order.
            start = count - num_values
            values = start + _value_head_order(num_values, key_heads, value_heads)
            return np.concatenate([np.arange(start), values]), None
        if module in (".in_proj_z", ".in_proj_a", ".in_proj_b", ".A_log", ".dt_bias"):
            return _value_head_order(count, key_heads, value_heads), None
        return None, None


def _value_head_order(count: int, key_heads: int, value_heads: int) -> Indices:
    """Return the stored position of each of `count` values that Qwen3.5's value heads divide equally.

    The model keeps the value heads of one key head together. The file has the first value head of every key
    head, then the second of every key head, and so on.
    """
    return np.arange(count).reshape(value_heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()
