"""Turns GGUF's metadata into the fields of the `config.json` that the file was converted from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from isoserve.errors import SetupError
from isoserve.weights.readers.gguf.header import Header
from isoserve.weights.readers.gguf.hyperparameters import Hyperparameters
from isoserve.weights.readers.gguf.vocabulary import Vocabulary

Fields = dict[str, Any]
_MAX_ROPE_FACTORS = 2**12


def _has(header: Header, ending: str) -> bool:
    return any(name.endswith(ending) for name in header.entries)


def _rope_factors(header: Header, name: str) -> list[float]:
    if (entry := header.entries.get(f"{name}.weight")) is None:
        return []
    if entry.type != "F32" or len(entry.shape) != 1 or entry.shape[0] > _MAX_ROPE_FACTORS:
        raise SetupError(f"{entry.name!r} must be a short vector in F32; download the model again.")
    factors: list[float] = entry.map_rows(range(1)).view(np.float32).ravel().tolist()
    return factors


def _rope(file: Hyperparameters, header: Header) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": file.rope_freq_base}
    original = {
        "original_max_position_embeddings": file.rope_scaling_original_context_length or file.context_length
    }
    # The converter turns Llama 3's scaling into a divisor for each frequency, which LongRoPE has too.
    if short := _rope_factors(header, "rope_factors_short") or _rope_factors(header, "rope_freqs"):
        factors = {"short_factor": short, "long_factor": _rope_factors(header, "rope_factors_long") or short}
        return (
            rope
            | original
            | factors
            | {"rope_type": "longrope", "attention_factor": file.rope_scaling_attn_factor or 1.0}
        )
    if file.rope_scaling_type == "linear":
        return rope | {"rope_type": "linear", "factor": file.rope_scaling_factor}
    if file.rope_scaling_type != "yarn":
        return rope
    return rope | original | {
        "rope_type": "yarn",
        "factor": file.rope_scaling_factor,
        "beta_fast": file.rope_scaling_yarn_beta_fast,
        "beta_slow": file.rope_scaling_yarn_beta_slow,
        "truncate": file.rope_scaling_yarn_truncate,
        "attention_factor": file.rope_scaling_yarn_attn_factor,
    }  # fmt: skip


def _common(file: Hyperparameters, header: Header) -> Fields:
    if "token_embd.weight" not in header.entries:
        raise SetupError(
            "The GGUF file has no 'token_embd.weight', so it is not a whole model; name another."
        )
    return {
        "vocab_size": header.entries["token_embd.weight"].num_rows,
        "hidden_size": file.embedding_length,
        "intermediate_size": max([1, *file.by_layer(file.feed_forward_length)]),
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": file.attention_head_count,
        "num_key_value_heads": max([0, *file.by_layer(file.attention_head_count_kv)])
        or file.attention_head_count,
        "head_dim": file.head_size,
        "max_position_embeddings": file.context_length,
        "rms_norm_eps": file.attention_layer_norm_rms_epsilon or file.attention_layer_norm_epsilon,
        "attention_bias": _has(header, "attn_q.bias") or _has(header, "attn_kv_a_mqa.bias"),
        "mlp_bias": _has(header, "ffn_down.bias"),
        "tie_word_embeddings": "output.weight" not in header.entries,
        "sliding_window": file.attention_sliding_window or None,
        "rope_parameters": _rope(file, header),
        "num_local_experts": file.expert_count,
        "num_experts": file.expert_count or None,
        "num_experts_per_tok": file.expert_used_count,
        "moe_intermediate_size": file.expert_feed_forward_length or None,
        "eos_token_id": Vocabulary.read(header).end_token_ids(),
    }


def _partial_rope(file: Hyperparameters) -> Fields:
    # The half keeps the product with the head's size from falling just short of a whole number.
    whole = file.rope_dimension_count in (0, file.head_size)
    return {"partial_rotary_factor": 1.0 if whole else (file.rope_dimension_count + 0.5) / file.head_size}


def _windows(file: Hyperparameters) -> Fields:
    pattern = file.attention_sliding_window_pattern
    if isinstance(pattern, list):
        return {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}
    return {"sliding_window_pattern": pattern}


def _grouped_experts(file: Hyperparameters) -> Fields:
    return {
        "n_routed_experts": file.expert_count or None,
        "n_shared_experts": file.expert_shared_count,
        "n_group": file.expert_group_count or 1,
        "topk_group": file.expert_group_used_count or 1,
        "norm_topk_prob": file.expert_weights_norm,
        "routed_scaling_factor": file.expert_weights_scale,
        "first_k_dense_replace": file.leading_dense_block_count,
    }


def _yarn_with(file: Hyperparameters, header: Header, **scales: float) -> Fields:
    return {"rope_parameters": _rope(file, header) | scales} if file.rope_scaling_type == "yarn" else {}


def _llama(file: Hyperparameters, header: Header) -> Fields:
    return {"model_type": "mixtral" if file.expert_count else "llama"}


def _mistral3(file: Hyperparameters, header: Header) -> Fields:
    if not file.attention_temperature_scale:
        return {"model_type": "mistral"}
    scales = {
        "mscale_all_dim": file.rope_scaling_yarn_log_multiplier,
        "llama_4_scaling_beta": file.attention_temperature_scale,
    }
    return {"model_type": "ministral3"} | _yarn_with(file, header, mscale=1.0, **scales)


def _smollm3(file: Hyperparameters, header: Header) -> Fields:
    pattern = file.attention_rope_pattern
    return {"model_type": "smollm3", "no_rope_layers": pattern and list(map(int, pattern))}


def _qwen3_moe(file: Hyperparameters, header: Header) -> Fields:
    dense = [layer for layer in range(file.num_layers) if f"blk.{layer}.ffn_up.weight" in header.entries]
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(file: Hyperparameters, header: Header) -> Fields:
    """The converter also gives Qwen3-Next the separate projections of Qwen3.5."""
    recurrent = (f"blk.{layer}.ssm_out.weight" in header.entries for layer in range(file.num_layers))
    return _partial_rope(file) | {
        "model_type": "qwen3_5_moe_text" if file.expert_count else "qwen3_5_text",
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "num_experts_per_tok": file.expert_used_count or None,
        "shared_expert_intermediate_size": file.expert_shared_feed_forward_length or None,
        "linear_conv_kernel_dim": file.ssm_conv_kernel,
        "linear_key_head_dim": file.ssm_state_size,
        "linear_value_head_dim": file.ssm_inner_size // file.ssm_time_step_rank,
        "linear_num_key_heads": file.ssm_group_count,
        "linear_num_value_heads": file.ssm_time_step_rank,
    }


def _gemma3(file: Hyperparameters, header: Header) -> Fields:
    # The file doesn't hold the scale of the scores. Only the 27B model, with 62 layers, has one of its own.
    scalar = file.embedding_length / file.attention_head_count if file.num_layers == 62 else file.head_size
    return _windows(file) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": file.rope_freq_base_swa,
        "final_logit_softcapping": file.final_logit_softcapping,
    }


def _gemma4(file: Hyperparameters, header: Header) -> Fields:
    heads = file.by_layer(file.attention_head_count_kv) or [0]
    widths = file.by_layer(file.feed_forward_length) or [0]
    # The frequencies that RoPE leaves out have huge divisors.
    divisors = _rope_factors(header, "rope_freqs") or [1.0]
    full = {
        "rope_type": "proportional",
        "partial_rotary_factor": min(1.0, (divisors.count(1.0) + 0.5) / len(divisors)),
    }
    local = {"rope_type": "default", "rope_theta": file.rope_freq_base_swa}
    cached = range(file.num_layers - file.attention_shared_kv_layers)
    return _windows(file) | {
        "model_type": "gemma4_text",
        "head_dim": file.attention_key_length_swa,
        "global_head_dim": file.attention_key_length,
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": any(f"blk.{layer}.attn_v.weight" not in header.entries for layer in cached),
        "num_kv_shared_layers": file.attention_shared_kv_layers,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": file.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": header.entries["token_embd.weight"].num_rows,
        "enable_moe_block": bool(file.expert_count),
        "top_k_experts": file.expert_used_count or None,
        "final_logit_softcapping": file.final_logit_softcapping,
        "rope_parameters": {
            "full_attention": full | {"rope_theta": file.rope_freq_base},
            "sliding_attention": local,
        },
    }


def _gpt_oss(file: Hyperparameters, header: Header) -> Fields:
    truncate = bool(file.rope_scaling_yarn_truncate)
    return {"model_type": "gpt_oss"} | _yarn_with(file, header, truncate=truncate)


def _deepseek(file: Hyperparameters, header: Header) -> Fields:
    biased, strength = _has(header, "exp_probs_b.bias"), round(file.rope_scaling_yarn_log_multiplier * 10, 6)
    # Kimi and GLM-4.7-Flash have DeepSeek's architecture, and other tool calls.
    by_tokenizer = {"kimi-k2": "kimi_k2", "glm4": "glm4_moe_lite"}.get(Vocabulary.read(header).pre)
    sparse = {"deepseek32": "deepseek_v32", "glm-dsa": "glm_moe_dsa"}.get(file.architecture)
    indexers = ["full" if each else "shared" for each in file.attention_indexer_types or ()]
    key_size = file.attention_key_length_mla or file.attention_key_length
    return _grouped_experts(file) | _yarn_with(file, header, mscale=strength, mscale_all_dim=strength) | {
        "model_type": sparse or ((by_tokenizer or "deepseek_v3") if biased else "deepseek_v2"),
        "topk_method": "noaux_tc" if biased else "group_limited_greedy",
        "num_key_value_heads": file.attention_head_count,
        "q_lora_rank": file.attention_q_lora_rank or None,
        "kv_lora_rank": file.attention_kv_lora_rank,
        "qk_rope_head_dim": file.rope_dimension_count,
        "qk_nope_head_dim": key_size - file.rope_dimension_count,
        "v_head_dim": file.attention_value_length_mla or file.attention_value_length,
        "index_n_heads": file.attention_indexer_head_count,
        "index_head_dim": file.attention_indexer_key_length,
        "index_topk": file.attention_indexer_top_k,
        "indexer_types": indexers or None,
    }  # fmt: skip


def _glm4_moe(file: Hyperparameters, header: Header) -> Fields:
    own = {"model_type": "glm4_moe", "use_qk_norm": _has(header, "attn_q_norm.weight")}
    return _grouped_experts(file) | _partial_rope(file) | own


def _olmo3(file: Hyperparameters, header: Header) -> Fields:
    return _windows(file) | {"model_type": "olmo3"}


def _granite(file: Hyperparameters, header: Header) -> Fields:
    return {
        "model_type": "granite",
        "embedding_multiplier": file.embedding_scale,
        "attention_multiplier": file.attention_scale,
        "residual_multiplier": file.residual_scale,
        "logits_scaling": file.logit_scale,
    }


def _granite_hybrid(file: Hyperparameters, header: Header) -> Fields:
    return _granite(file, header) | {
        "model_type": "granitemoehybrid",
        "layer_types": [
            "attention" if heads else "mamba" for heads in file.by_layer(file.attention_head_count_kv)
        ],
        "position_embedding_type": "rope" if file.rope_scaling_finetuned else "nope",
        "shared_intermediate_size": file.expert_shared_feed_forward_length or file.feed_forward_length,
        "mamba_n_heads": file.ssm_time_step_rank,
        "mamba_n_groups": file.ssm_group_count,
        "mamba_d_state": file.ssm_state_size,
        "mamba_d_conv": file.ssm_conv_kernel,
        "mamba_expand": file.ssm_inner_size // file.embedding_length,
        "mamba_conv_bias": _has(header, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has(header, "ssm_out.bias"),
    }


def _nemotron_h(file: Hyperparameters, header: Header) -> Fields:
    letters = {"ssm_out": "M", "attn_q": "*", "ffn_gate_inp": "E"}
    pattern = (
        next(
            (letter for name, letter in letters.items() if f"blk.{layer}.{name}.weight" in header.entries),
            "-",
        )
        for layer in range(file.num_layers)
    )
    return _grouped_experts(file) | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(pattern),
        "layer_norm_epsilon": file.attention_layer_norm_rms_epsilon or file.attention_layer_norm_epsilon,
        "num_experts_per_tok": file.expert_used_count or None,
        "moe_shared_expert_intermediate_size": file.expert_shared_feed_forward_length or None,
        "moe_latent_size": file.moe_latent_size,
        "mamba_num_heads": file.ssm_time_step_rank,
        "mamba_head_dim": file.ssm_inner_size // file.ssm_time_step_rank,
        "n_groups": file.ssm_group_count,
        "ssm_state_size": file.ssm_state_size,
        "conv_kernel": file.ssm_conv_kernel,
        "use_conv_bias": _has(header, "ssm_conv1d.bias"),
        "use_bias": _has(header, "ssm_out.bias"),
    }


def _lfm2(file: Hyperparameters, header: Header) -> Fields:
    return {
        "model_type": "lfm2_moe" if file.expert_count else "lfm2",
        "layer_types": [
            "full_attention" if heads else "conv" for heads in file.by_layer(file.attention_head_count_kv)
        ],
        "norm_eps": file.attention_layer_norm_rms_epsilon,
        "conv_L_cache": file.shortconv_l_cache,
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": file.leading_dense_block_count,
        "use_expert_bias": _has(header, "exp_probs_b.bias"),
    }


# By GGUF's name for each architecture, the fields that it adds to the common ones.
ARCHITECTURES: dict[str, Callable[[Hyperparameters, Header], Fields]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "qwen2": lambda file, header: {"model_type": "qwen2"},
    "qwen3": lambda file, header: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _qwen3_5),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa"), _deepseek),
    "glm4moe": _glm4_moe,
    "minimax-m2": lambda file, header: {"model_type": "minimax_m2",
    "rotary_dim": file.rope_dimension_count or None},
    "phi3": lambda file, header: _partial_rope(file) | {
        "model_type": "phi3", "original_max_position_embeddings": file.rope_scaling_original_context_length
    },
    "olmo2": _olmo3,
    "granite": _granite,
    "granitehybrid": _granite_hybrid,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron_h),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
}  # fmt: skip


def translate_config(header: Header) -> Fields:
    file = Hyperparameters.read(header, ARCHITECTURES)
    return _common(file, header) | ARCHITECTURES[file.architecture](file, header)
