"""Toys of the families whose tensors aren't listed by hand, but are those that the family itself asks for.

transformers loads each toy without a missing or an unexpected tensor, which checks those names and shapes.
"""

import re

import numpy as np

from isoserve.models.registry import build_model
from isoserve.weights.memory_estimator import MemoryEstimator, NominalBackend
from isoserve.weights.readers.synthetic import MetaTensors
from support.toys import normal_sampler


def family_config(model_type, architecture, **fields):
    return dict(
        model_type=model_type, architectures=[f"{architecture}ForCausalLM"], vocab_size=203, hidden_size=60,
        intermediate_size=75, num_hidden_layers=2, num_attention_heads=6, num_key_value_heads=2,
        max_position_embeddings=1024, rms_norm_eps=1e-6, rope_theta=1000000.0, bos_token_id=1, eos_token_id=2,
        torch_dtype="bfloat16",
    ) | fields  # fmt: skip


def _toy(model_type, architecture, **fields):
    return family_config(model_type, architecture, **{"pad_token_id": 0} | fields)


_DELTA = dict(
    num_hidden_layers=3, full_attention_interval=2, head_dim=24, partial_rotary_factor=0.25,
    linear_conv_kernel_dim=4, linear_key_head_dim=14, linear_value_head_dim=37, linear_num_key_heads=2,
    linear_num_value_heads=6, rope_theta=100.0,
)  # fmt: skip
_QWEN_EXPERTS = dict(
    num_experts=7, num_experts_per_tok=3, moe_intermediate_size=21, shared_expert_intermediate_size=26
)
_ROUTED = dict(
    n_routed_experts=8, n_shared_experts=1, num_experts_per_tok=3, moe_intermediate_size=21, n_group=2,
    topk_group=1, norm_topk_prob=True, routed_scaling_factor=1.8, first_k_dense_replace=1,
)  # fmt: skip
_LATENT = _ROUTED | dict(
    num_attention_heads=3, num_key_value_heads=3, kv_lora_rank=42, q_lora_rank=27, qk_rope_head_dim=12,
    qk_nope_head_dim=19, v_head_dim=17, rope_theta=10000.0,
)  # fmt: skip
_SPARSE = _LATENT | dict(index_topk=24, index_head_dim=22, index_n_heads=29)
_MULTIPLIERS = dict(
    embedding_multiplier=3, attention_multiplier=0.5, residual_multiplier=0.4, logits_scaling=0.7
)
_LFM2 = dict(
    num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"], norm_eps=1e-5, conv_L_cache=3
)
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_GEMMA4 = dict(
    head_dim=14,
    global_head_dim=24,
    sliding_window=21,
    final_logit_softcapping=3.0,
    vocab_size_per_layer_input=203,
)
HYBRIDS = {
    "qwen3_next": _toy("qwen3_next", "Qwen3Next", **_DELTA, **_QWEN_EXPERTS, mlp_only_layers=[1]),
    "qwen3_5": _toy("qwen3_5_text", "Qwen3_5", **_DELTA | {"num_hidden_layers": 2}, tie_word_embeddings=True),
    "qwen3_5_moe": _toy("qwen3_5_moe_text", "Qwen3_5Moe", **_DELTA, **_QWEN_EXPERTS),
    "nemotron_h": _toy(
        "nemotron_h", "NemotronH", **_ROUTED, hybrid_override_pattern="ME*M-", num_hidden_layers=5,
        head_dim=22, mamba_num_heads=6, mamba_head_dim=11, n_groups=2, ssm_state_size=13, conv_kernel=4,
        chunk_size=16, moe_shared_expert_intermediate_size=26, layer_norm_epsilon=1e-5,
    ),
    "granitemoehybrid": _toy(
        "granitemoehybrid", "GraniteMoeHybrid", **_MULTIPLIERS, num_hidden_layers=3, intermediate_size=21,
        layer_types=["mamba", "attention", "mamba"], position_embedding_type="nope", num_local_experts=5,
        num_experts_per_tok=2, shared_intermediate_size=26, mamba_n_heads=3, mamba_d_head=40,
        mamba_n_groups=1, mamba_d_state=13, mamba_d_conv=4, mamba_expand=2, mamba_chunk_size=16,
        tie_word_embeddings=True,
    ),
    "lfm2": _toy(
        "lfm2", "Lfm2", **_LFM2, block_ff_dim=100, block_multiple_of=7, block_ffn_dim_multiplier=1.0
    ),
    "lfm2_moe": _toy(
        "lfm2_moe", "Lfm2Moe", **_LFM2, num_dense_layers=1, num_experts=5, num_experts_per_tok=2,
        moe_intermediate_size=21,
    ),
}  # fmt: skip
NEWER = HYBRIDS | {
    "smollm3": _toy("smollm3", "SmolLM3", no_rope_layers=[1, 0]),
    "gpt_oss": _toy(
        "gpt_oss", "GptOss", head_dim=22, intermediate_size=35, num_local_experts=5, num_experts_per_tok=2,
        sliding_window=21, rope_scaling=_YARN | {"truncate": False}, rope_theta=150000,
    ),
    "gemma4": _toy(
        "gemma4_text", "Gemma4", **_GEMMA4, num_hidden_layers=5, num_kv_shared_layers=2,
        num_key_value_heads=1,
        layer_types=["sliding_attention", "full_attention"] + 2 * ["sliding_attention"] + ["full_attention"],
        hidden_size_per_layer_input=9, use_double_wide_mlp=True,
    ),
    "gemma4_moe": _toy(
        "gemma4_text", "Gemma4", **_GEMMA4, layer_types=["sliding_attention", "full_attention"],
        hidden_size_per_layer_input=0, attention_k_eq_v=True, num_key_value_heads=3,
        num_global_key_value_heads=1, enable_moe_block=True, num_experts=5, top_k_experts=2,
        moe_intermediate_size=21,
    ),
    "glm4_moe": _toy(
        "glm4_moe", "Glm4Moe", **_ROUTED, head_dim=24, partial_rotary_factor=0.5, attention_bias=True,
        use_qk_norm=True, rope_theta=100.0,
    ),
    "glm4_moe_lite": _toy("glm4_moe_lite", "Glm4MoeLite", **_LATENT),
    "minimax_m2": _toy(
        "minimax_m2", "MiniMaxM2", head_dim=24, rotary_dim=12, intermediate_size=21, num_local_experts=5,
        num_experts_per_tok=2, rope_theta=100.0,
    ),
    "ministral": _toy(
        "ministral", "Ministral", head_dim=22, sliding_window=21,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "ministral3": _toy(
        "ministral3", "Ministral3", head_dim=22,
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
    ),
    "kimi_k2": _toy("kimi_k2", "DeepseekV3", **_LATENT, num_nextn_predict_layers=0),
    "deepseek_v32": _toy("deepseek_v32", "DeepseekV32", **_SPARSE),
    "glm_moe_dsa": _toy(
        "glm_moe_dsa", "GlmMoeDsa", **_SPARSE, num_hidden_layers=3, indexer_types=["full", "shared", "full"]
    ),
    "phi3": _toy(
        "phi3", "Phi3", num_attention_heads=3, num_key_value_heads=1, partial_rotary_factor=0.6,
        rope_theta=100.0, max_position_embeddings=4096, original_max_position_embeddings=1024,
        rope_scaling={
            "type": "longrope", "short_factor": [1, 1, 2, 2, 3, 3], "long_factor": [1, 2, 3, 5, 8, 9],
        },
    ),
    "granite": _toy("granite", "Granite", **_MULTIPLIERS),
    "olmo3": _toy(
        "olmo3", "Olmo3", sliding_window=21, layer_types=["sliding_attention", "full_attention"],
        rope_scaling=_YARN, rope_theta=500000,
    ),
}  # fmt: skip


def is_newer(config):
    return any(config["model_type"] == each["model_type"] for each in NEWER.values())


def tensor_shapes(config):
    """Return the shape of each tensor, by the name that the family asks for."""
    shapes = {}

    class Recorder(MetaTensors):
        def read(self, name, *shape):
            shapes[name] = shape
            return super().read(name, *shape)

        def read_vector(self, name, size):
            shapes[name] = (size,)
            return super().read_vector(name, size)

    loader = MemoryEstimator(NominalBackend(), "float32", "float32")
    loader.tensors, loader.repeated = Recorder(), lambda count, load: [load(index) for index in range(count)]
    build_model(config).load(loader)
    return dict(sorted(shapes.items()))


def _draw(normal, name, shape, config):
    if len(shape) > 1:
        # gpt-oss clamps its gates at 7, which these must reach.
        gain = 5 if config["model_type"] == "gpt_oss" and re.search("(gate|up)_proj", name) else 1.5
        return normal(gain / np.sqrt(shape[-1]), *shape)
    if name.endswith(("A_log", "dt_bias")):
        return normal(1, *shape) - 1
    if name.endswith(("bias", "sinks")):
        return normal(2 if name.endswith("sinks") else 0.3, *shape)
    zero_centred = config["model_type"].startswith("qwen3") and not name.endswith("linear_attn.norm.weight")
    # Gemma 4 has no softmax scale, so its queries' norms are small.
    small = config["model_type"] == "gemma4_text" and "q_norm" in name
    return (normal(0.2, *shape) + (not zero_centred)) * (0.3 if small else 1)


def stack_experts(weights, interleave=False):
    """Return the weights with each layer's experts in stacks. gpt-oss's are interleaved and transposed."""
    result = {name: value for name, value in weights.items() if not re.search(r"\.experts\.\d", name)}
    for name in weights:
        if not (found := re.fullmatch(r"(.*\.experts)\.0\.down_proj\.(weight|bias)", name)):
            continue
        count = sum(bool(re.fullmatch(rf"{found[1]}\.\d+\.down_proj\.weight", each)) for each in weights)
        gate, up, down = (
            np.stack([weights[f"{found[1]}.{expert}.{part}_proj.{found[2]}"] for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        both = np.stack([gate, up], 2 if interleave else 1).reshape(count, -1, *gate.shape[2:])
        for part, stack in (("gate_up", both), ("down", down)):
            stack = np.ascontiguousarray(stack.swapaxes(1, -1)) if interleave else stack
            result[f"{found[1]}.{part}_proj{'_bias' * (found[2] == 'bias')}"] = stack
    return result


_PUBLISHED_NAMES = {
    "nemotron_h": {
        "model.embed_tokens": "model.embeddings",
        "model.norm.": "model.norm_f.",
        "model.": "backbone.",
    },
    "lfm2": {"model.norm.": "model.embedding_norm."},
    "lfm2_moe": {"model.norm.": "model.embedding_norm."},
    "granitemoehybrid": {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.": "router.layer.",
    },
}


def newer_weights(config, seed=0, dtype="bfloat16"):
    """Return a toy's tensors, named and stacked as the family's published files have them."""
    normal, kind = normal_sampler(seed), config["model_type"]
    shapes = tensor_shapes({key: value for key, value in config.items() if key != "quantization_config"})
    weights = {name: _draw(normal, name, shape, config).astype(dtype) for name, shape in shapes.items()}
    if kind in ("qwen3_5_moe_text", "granitemoehybrid", "gemma4_text", "gpt_oss"):
        weights = stack_experts(weights, interleave=kind == "gpt_oss")
    for old, new in _PUBLISHED_NAMES.get(kind, {}).items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    return weights
