"""Turns GGUF's metadata into the fields of the `config.json` that the file was converted from.

`_common` gives the fields that every family has. Each architecture then has a function in `ARCHITECTURES`,
which adds its own fields or replaces common ones. Some settings show only in which tensors the file has.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from isoserve.errors import SetupError
from isoserve.weights.readers.gguf.header import Header
from isoserve.weights.readers.gguf.hyperparameters import Hyperparameters
from isoserve.weights.readers.gguf.vocabulary import Vocabulary

Fields = dict[str, Any]
_MAX_ROPE_FACTORS = 2**12
# These architectures are DeepSeek V3 with an indexer for sparse attention.
_SPARSE_FAMILIES = {"deepseek32": "deepseek_v32", "glm-dsa": "glm_moe_dsa"}
# Kimi and GLM-4.7-Flash have DeepSeek's architecture but other tool calls. Their tokenizers tell them apart.
_FAMILIES_BY_TOKENIZER = {"kimi-k2": "kimi_k2", "glm4": "glm4_moe_lite"}


def _has_tensor(header: Header, ending: str) -> bool:
    return any(name.endswith(ending) for name in header.entries)


def _rope_factors(header: Header, name: str) -> list[float]:
    """Return the divisors of RoPE's frequencies in the tensor `name`, or [] if the file lacks it."""
    if (entry := header.entries.get(f"{name}.weight")) is None:
        return []
    if entry.type != "F32" or len(entry.shape) != 1 or entry.shape[0] > _MAX_ROPE_FACTORS:
        raise SetupError(f"{entry.name!r} must be a short vector in F32; download the model again.")
    factors: list[float] = entry.map_rows(range(1)).view(np.float32).ravel().tolist()
    return factors


def _rope(hparams: Hyperparameters, header: Header) -> Fields:
    """Return the config's `rope_parameters`."""
    rope: Fields = {"rope_type": "default", "rope_theta": hparams.rope_freq_base}
    original_length = hparams.rope_scaling_original_context_length or hparams.context_length
    original = {"original_max_position_embeddings": original_length}
    # The converter turns Llama 3's scaling into a divisor for each frequency, which LongRoPE has too.
    if short := _rope_factors(header, "rope_factors_short") or _rope_factors(header, "rope_freqs"):
        longrope = {
            "short_factor": short,
            "long_factor": _rope_factors(header, "rope_factors_long") or short,
            "rope_type": "longrope",
            "attention_factor": hparams.rope_scaling_attn_factor or 1.0,
        }
        return rope | original | longrope
    if hparams.rope_scaling_type == "linear":
        return rope | {"rope_type": "linear", "factor": hparams.rope_scaling_factor}
    if hparams.rope_scaling_type != "yarn":
        return rope
    return rope | original | {
        "rope_type": "yarn",
        "factor": hparams.rope_scaling_factor,
        "beta_fast": hparams.rope_scaling_yarn_beta_fast,
        "beta_slow": hparams.rope_scaling_yarn_beta_slow,
        "truncate": hparams.rope_scaling_yarn_truncate,
        "attention_factor": hparams.rope_scaling_yarn_attn_factor,
    }  # fmt: skip


def _common(hparams: Hyperparameters, header: Header) -> Fields:
    if "token_embd.weight" not in header.entries:
        raise SetupError(
            "The GGUF file has no 'token_embd.weight', so it is not a whole model; name another."
        )
    kv_heads = max([0, *hparams.by_layer(hparams.attention_head_count_kv)])
    return {
        "gguf_pooling_type": (None, "MEAN", "CLS", "LAST")[hparams.pooling_type],
        "vocab_size": header.entries["token_embd.weight"].num_rows,
        "hidden_size": hparams.embedding_length,
        "intermediate_size": max([1, *hparams.by_layer(hparams.feed_forward_length)]),
        "num_hidden_layers": hparams.num_layers,
        "num_attention_heads": hparams.attention_head_count,
        "num_key_value_heads": kv_heads or hparams.attention_head_count,
        "head_dim": hparams.head_size,
        "max_position_embeddings": hparams.context_length,
        "rms_norm_eps": hparams.norm_epsilon,
        "attention_bias": _has_tensor(header, "attn_q.bias") or _has_tensor(header, "attn_kv_a_mqa.bias"),
        "mlp_bias": _has_tensor(header, "ffn_down.bias"),
        "tie_word_embeddings": "output.weight" not in header.entries,
        "sliding_window": hparams.attention_sliding_window or None,
        "rope_parameters": _rope(hparams, header),
        "num_local_experts": hparams.expert_count,
        "num_experts": hparams.expert_count or None,
        "num_experts_per_tok": hparams.expert_used_count,
        "moe_intermediate_size": hparams.expert_feed_forward_length or None,
        "eos_token_id": Vocabulary.read(header).end_token_ids(),
    }


def _partial_rope(hparams: Hyperparameters) -> Fields:
    """Give the share of each head that RoPE rotates. The file has the number of dimensions instead."""
    if hparams.rope_dimension_count in (0, hparams.head_size):
        return {"partial_rotary_factor": 1.0}
    # The model rounds the factor times the head's size down. Adding 0.5 keeps that from falling one short.
    return {"partial_rotary_factor": (hparams.rope_dimension_count + 0.5) / hparams.head_size}


def _windows(hparams: Hyperparameters) -> Fields:
    """Say which layers have a sliding window. The file has either a flag for each layer or a period."""
    pattern = hparams.attention_sliding_window_pattern
    if isinstance(pattern, list):
        return {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}
    return {"sliding_window_pattern": pattern}


def _grouped_experts(hparams: Hyperparameters) -> Fields:
    """Return the fields of DeepSeek's expert routing, which GLM and Nemotron share."""
    return {
        "n_routed_experts": hparams.expert_count or None,
        "n_shared_experts": hparams.expert_shared_count,
        "n_group": hparams.expert_group_count or 1,
        "topk_group": hparams.expert_group_used_count or 1,
        "norm_topk_prob": hparams.expert_weights_norm,
        "routed_scaling_factor": hparams.expert_weights_scale,
        "first_k_dense_replace": hparams.leading_dense_block_count,
    }


def _yarn_with(hparams: Hyperparameters, header: Header, **extra: float) -> Fields:
    """Return `rope_parameters` with these keys added, if the file uses YaRN."""
    return {"rope_parameters": _rope(hparams, header) | extra} if hparams.rope_scaling_type == "yarn" else {}


def _llama(hparams: Hyperparameters, header: Header) -> Fields:
    return {"model_type": "mixtral" if hparams.expert_count else "llama"}


def _mistral3(hparams: Hyperparameters, header: Header) -> Fields:
    if not hparams.attention_temperature_scale:
        return {"model_type": "mistral"}
    scales = {
        "mscale_all_dim": hparams.rope_scaling_yarn_log_multiplier,
        "llama_4_scaling_beta": hparams.attention_temperature_scale,
    }
    return {"model_type": "ministral3"} | _yarn_with(hparams, header, mscale=1.0, **scales)


def _smollm3(hparams: Hyperparameters, header: Header) -> Fields:
    pattern = hparams.attention_rope_pattern
    # Despite its name, `no_rope_layers` has a 1 for each layer that uses RoPE.
    return {"model_type": "smollm3", "no_rope_layers": pattern and list(map(int, pattern))}


def _qwen3_moe(hparams: Hyperparameters, header: Header) -> Fields:
    dense = [layer for layer in range(hparams.num_layers) if f"blk.{layer}.ffn_up.weight" in header.entries]
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(hparams: Hyperparameters, header: Header) -> Fields:
    """Qwen3-Next also loads as Qwen3.5, because the converter splits its projections in the same way."""
    recurrent = (f"blk.{layer}.ssm_out.weight" in header.entries for layer in range(hparams.num_layers))
    return _partial_rope(hparams) | {
        "model_type": "qwen3_5_moe_text" if hparams.expert_count else "qwen3_5_text",
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "num_experts_per_tok": hparams.expert_used_count or None,
        "shared_expert_intermediate_size": hparams.expert_shared_feed_forward_length or None,
        "linear_conv_kernel_dim": hparams.ssm_conv_kernel,
        "linear_key_head_dim": hparams.ssm_state_size,
        "linear_value_head_dim": hparams.ssm_inner_size // hparams.ssm_time_step_rank,
        "linear_num_key_heads": hparams.ssm_group_count,
        "linear_num_value_heads": hparams.ssm_time_step_rank,
    }


def _gemma3(hparams: Hyperparameters, header: Header) -> Fields:
    # The file doesn't hold the scale of the scores. Only the 27B model, with 62 layers, has one of its own.
    is_27b = hparams.num_layers == 62
    scalar = hparams.embedding_length / hparams.attention_head_count if is_27b else hparams.head_size
    return _windows(hparams) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": hparams.rope_freq_base_swa,
        "final_logit_softcapping": hparams.final_logit_softcapping,
    }


def _gemma4(hparams: Hyperparameters, header: Header) -> Fields:
    # The first layer has a sliding window, and the last has full attention.
    heads = hparams.by_layer(hparams.attention_head_count_kv) or [0]
    widths = hparams.by_layer(hparams.feed_forward_length) or [0]
    # The frequencies that RoPE uses have a divisor of 1, and those that it leaves out have huge divisors.
    divisors = _rope_factors(header, "rope_freqs") or [1.0]
    full = {
        "rope_type": "proportional",
        "partial_rotary_factor": min(1.0, (divisors.count(1.0) + 0.5) / len(divisors)),
    }
    local = {"rope_type": "default", "rope_theta": hparams.rope_freq_base_swa}
    cached = range(hparams.num_layers - hparams.attention_shared_kv_layers)
    return _windows(hparams) | {
        "model_type": "gemma4_text",
        "head_dim": hparams.attention_key_length_swa,
        "global_head_dim": hparams.attention_key_length,
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": any(f"blk.{layer}.attn_v.weight" not in header.entries for layer in cached),
        "num_kv_shared_layers": hparams.attention_shared_kv_layers,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": hparams.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": header.entries["token_embd.weight"].num_rows,
        "enable_moe_block": bool(hparams.expert_count),
        "top_k_experts": hparams.expert_used_count or None,
        "final_logit_softcapping": hparams.final_logit_softcapping,
        "rope_parameters": {
            "full_attention": full | {"rope_theta": hparams.rope_freq_base},
            "sliding_attention": local,
        },
    }


def _gpt_oss(hparams: Hyperparameters, header: Header) -> Fields:
    truncate = bool(hparams.rope_scaling_yarn_truncate)
    return {"model_type": "gpt_oss"} | _yarn_with(hparams, header, truncate=truncate)


def _deepseek(hparams: Hyperparameters, header: Header) -> Fields:
    has_routing_bias = _has_tensor(header, "exp_probs_b.bias")
    if hparams.architecture in _SPARSE_FAMILIES:
        model_type = _SPARSE_FAMILIES[hparams.architecture]
    elif has_routing_bias:
        model_type = _FAMILIES_BY_TOKENIZER.get(Vocabulary.read(header).pre, "deepseek_v3")
    else:
        model_type = "deepseek_v2"
    # The converter stores a tenth of `mscale_all_dim`, in float32.
    mscale = round(hparams.rope_scaling_yarn_log_multiplier * 10, 6)
    indexers = ["full" if each else "shared" for each in hparams.attention_indexer_types or ()]
    key_size = hparams.attention_key_length_mla or hparams.attention_key_length
    return _grouped_experts(hparams) | _yarn_with(hparams, header, mscale=mscale, mscale_all_dim=mscale) | {
        "model_type": model_type,
        "topk_method": "noaux_tc" if has_routing_bias else "group_limited_greedy",
        "num_key_value_heads": hparams.attention_head_count,
        "q_lora_rank": hparams.attention_q_lora_rank or None,
        "kv_lora_rank": hparams.attention_kv_lora_rank,
        "qk_rope_head_dim": hparams.rope_dimension_count,
        "qk_nope_head_dim": key_size - hparams.rope_dimension_count,
        "v_head_dim": hparams.attention_value_length_mla or hparams.attention_value_length,
        "index_n_heads": hparams.attention_indexer_head_count,
        "index_head_dim": hparams.attention_indexer_key_length,
        "index_topk": hparams.attention_indexer_top_k,
        "indexer_types": indexers or None,
    }  # fmt: skip


def _glm4_moe(hparams: Hyperparameters, header: Header) -> Fields:
    own = {"model_type": "glm4_moe", "use_qk_norm": _has_tensor(header, "attn_q_norm.weight")}
    return _grouped_experts(hparams) | _partial_rope(hparams) | own


def _minimax_m2(hparams: Hyperparameters, header: Header) -> Fields:
    return {"model_type": "minimax_m2", "rotary_dim": hparams.rope_dimension_count or None}


def _phi3(hparams: Hyperparameters, header: Header) -> Fields:
    return _partial_rope(hparams) | {
        "model_type": "phi3",
        "original_max_position_embeddings": hparams.rope_scaling_original_context_length,
    }


def _olmo3(hparams: Hyperparameters, header: Header) -> Fields:
    return _windows(hparams) | {"model_type": "olmo3"}


def _granite(hparams: Hyperparameters, header: Header) -> Fields:
    return {
        "model_type": "granite",
        "embedding_multiplier": hparams.embedding_scale,
        "attention_multiplier": hparams.attention_scale,
        "residual_multiplier": hparams.residual_scale,
        "logits_scaling": hparams.logit_scale,
    }


def _granite_hybrid(hparams: Hyperparameters, header: Header) -> Fields:
    return _granite(hparams, header) | {
        "model_type": "granitemoehybrid",
        "layer_types": [
            "attention" if heads else "mamba" for heads in hparams.by_layer(hparams.attention_head_count_kv)
        ],
        # The converter uses this key to say whether the model has RoPE at all.
        "position_embedding_type": "rope" if hparams.rope_scaling_finetuned else "nope",
        "shared_intermediate_size": hparams.expert_shared_feed_forward_length or hparams.feed_forward_length,
        "mamba_n_heads": hparams.ssm_time_step_rank,
        "mamba_n_groups": hparams.ssm_group_count,
        "mamba_d_state": hparams.ssm_state_size,
        "mamba_d_conv": hparams.ssm_conv_kernel,
        "mamba_expand": hparams.ssm_inner_size // hparams.embedding_length,
        "mamba_conv_bias": _has_tensor(header, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has_tensor(header, "ssm_out.bias"),
    }


def _nemotron_letter(header: Header, layer: int) -> str:
    """Return a layer's letter in `hybrid_override_pattern`: Mamba2, attention, experts, or else an MLP."""
    for tensor, letter in (("ssm_out", "M"), ("attn_q", "*"), ("ffn_gate_inp", "E")):
        if f"blk.{layer}.{tensor}.weight" in header.entries:
            return letter
    return "-"


def _nemotron_h(hparams: Hyperparameters, header: Header) -> Fields:
    pattern = (_nemotron_letter(header, layer) for layer in range(hparams.num_layers))
    return _grouped_experts(hparams) | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(pattern),
        "layer_norm_epsilon": hparams.norm_epsilon,
        "num_experts_per_tok": hparams.expert_used_count or None,
        "moe_shared_expert_intermediate_size": hparams.expert_shared_feed_forward_length or None,
        "moe_latent_size": hparams.moe_latent_size,
        "mamba_num_heads": hparams.ssm_time_step_rank,
        "mamba_head_dim": hparams.ssm_inner_size // hparams.ssm_time_step_rank,
        "n_groups": hparams.ssm_group_count,
        "ssm_state_size": hparams.ssm_state_size,
        "conv_kernel": hparams.ssm_conv_kernel,
        "use_conv_bias": _has_tensor(header, "ssm_conv1d.bias"),
        "use_bias": _has_tensor(header, "ssm_out.bias"),
    }


def _lfm2(hparams: Hyperparameters, header: Header) -> Fields:
    kv_heads = hparams.by_layer(hparams.attention_head_count_kv)
    return {
        "model_type": "lfm2_moe" if hparams.expert_count else "lfm2",
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": hparams.attention_layer_norm_rms_epsilon,
        "conv_L_cache": hparams.shortconv_l_cache,
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": hparams.leading_dense_block_count,
        "use_expert_bias": _has_tensor(header, "exp_probs_b.bias"),
    }


# This maps each value of `general.architecture` to the function that gives its own fields.
ARCHITECTURES: dict[str, Callable[[Hyperparameters, Header], Fields]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "qwen2": lambda hparams, header: {"model_type": "qwen2"},
    "qwen3": lambda hparams, header: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _qwen3_5),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa"), _deepseek),
    "glm4moe": _glm4_moe,
    "minimax-m2": _minimax_m2,
    "phi3": _phi3,
    "olmo2": _olmo3,
    "granite": _granite,
    "granitehybrid": _granite_hybrid,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron_h),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
}


def translate_config(header: Header) -> Fields:
    hparams = Hyperparameters.read(header, ARCHITECTURES)
    return _common(hparams, header) | ARCHITECTURES[hparams.architecture](hparams, header)
