"""A seeded toy of each family, and adapters for it. Nothing here needs torch.

Each config is a published one, shrunk. Sizes are no multiples of a vector, a panel or a group.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from support.newer_families import NEWER, is_newer, newer_weights, tensor_shapes
from support.newer_families import family_config as _config
from support.toys import ODD, normal_sampler, toy_config, write_toy


def _yarn(strength):
    return dict(
        type="yarn", factor=40, beta_fast=32, beta_slow=1, mscale=strength, mscale_all_dim=strength,
        original_max_position_embeddings=128,
    )  # fmt: skip


_DEEPSEEK = dict(
    num_key_value_heads=3, num_attention_heads=3, kv_lora_rank=42, qk_rope_head_dim=12,
    v_head_dim=17, first_k_dense_replace=1, num_hidden_layers=3, moe_layer_freq=1, moe_intermediate_size=21,
    num_experts_per_tok=3, rope_theta=10000, max_position_embeddings=5120, tie_word_embeddings=False,
)  # fmt: skip
FIRST_FAMILIES = {
    "llama": toy_config(ODD),
    "mistral": _config("mistral", "Mistral", head_dim=22, sliding_window=37, rms_norm_eps=1e-5),
    "mixtral": _config(
        "mixtral", "Mixtral", intermediate_size=35, num_local_experts=5, num_experts_per_tok=2,
        sliding_window=None, rms_norm_eps=1e-5,
    ),
    "qwen2": _config(
        "qwen2", "Qwen2", sliding_window=21, use_sliding_window=False, max_window_layers=1,
        tie_word_embeddings=True,
    ),
    "qwen3": _config(
        "qwen3", "Qwen3", head_dim=22, sliding_window=None, use_sliding_window=False, rope_scaling=None,
        attention_bias=False, tie_word_embeddings=True,
    ),
    "qwen3_moe": _config(
        "qwen3_moe", "Qwen3Moe", head_dim=22, num_experts=7, num_experts_per_tok=3, moe_intermediate_size=21,
        norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[], sliding_window=None,
        use_sliding_window=False,
    ),
    "gemma3": _config(
        "gemma3_text", "Gemma3", num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=1,
        head_dim=34, query_pre_attn_scalar=20, sliding_window=45, sliding_window_pattern=2,
        rope_local_base_freq=10000, rope_scaling={"rope_type": "linear", "factor": 8.0},
        hidden_activation="gelu_pytorch_tanh", attn_logit_softcapping=None, final_logit_softcapping=None,
    ),
    "deepseek_v2": _config(
        "deepseek_v2", "DeepseekV2", **_DEEPSEEK, q_lora_rank=None, qk_nope_head_dim=18,
        n_routed_experts=8, n_shared_experts=2,
        scoring_func="softmax", topk_method="greedy", n_group=1, topk_group=1, norm_topk_prob=False,
        routed_scaling_factor=1.0, rope_scaling=_yarn(0.707),
    ),
    "deepseek_v3": _config(
        "deepseek_v3", "DeepseekV3", **_DEEPSEEK, q_lora_rank=27, qk_nope_head_dim=19,
        n_routed_experts=12, n_shared_experts=1,
        scoring_func="sigmoid", topk_method="noaux_tc", n_group=4, topk_group=2, norm_topk_prob=True,
        routed_scaling_factor=2.5, rope_scaling=_yarn(1.0), num_nextn_predict_layers=1,
    ),
}  # fmt: skip
FAMILIES = FIRST_FAMILIES | NEWER


def _attention(config):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if latent := config.get("kv_lora_rank"):
        plain, rotary, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
        queries, rank = heads * (plain + rotary), config["q_lora_rank"]
        query = {"q_a_proj": (rank, width), "q_a_layernorm": (rank,), "q_b_proj": (queries, rank)}
        return (query if rank else {"q_proj": (queries, width)}) | {
            "kv_a_proj_with_mqa": (latent + rotary, width),
            "kv_a_layernorm": (latent,),
            "kv_b_proj": (heads * (plain + value), latent),
            "o_proj": (width, heads * value),
        }
    size = config.get("head_dim") or width // heads
    keys = config["num_key_value_heads"] * size, width
    shapes = {
        "q_proj": (heads * size, width),
        "k_proj": keys,
        "v_proj": keys,
        "o_proj": (width, heads * size),
    }
    normed = config["model_type"].startswith(("qwen3", "gemma3"))
    return shapes | ({"q_norm": (size,), "k_norm": (size,)} if normed else {})


def _mlp(config, layer):
    width = config["hidden_size"]

    def gated(name, inner, parts=("gate_proj", "up_proj", "down_proj")):
        shapes = (inner, width), (inner, width), (width, inner)
        return {f"{name}.{part}": shape for part, shape in zip(parts, shapes, strict=True)}

    if count := config.get("num_local_experts"):
        name, expert = "block_sparse_moe", (config["intermediate_size"], ("w1", "w3", "w2"))
    else:
        count = config.get("num_experts") or config.get("n_routed_experts")
        name, expert = "mlp", (config.get("moe_intermediate_size"),)
    if (
        not count
        or layer < config.get("first_k_dense_replace", 0)
        or layer in config.get("mlp_only_layers", ())
        or (layer + 1) % config.get("decoder_sparse_step", 1)
    ):
        return gated("mlp", config["intermediate_size"])
    shapes = {f"{name}.gate": (count, width)}
    for index in range(count):
        shapes |= gated(f"{name}.experts.{index}", *expert)
    if shared := config.get("n_shared_experts"):
        shapes |= gated("mlp.shared_experts", shared * config["moe_intermediate_size"])
    return shapes


def module_shapes(config):
    """Return the shape of each module's weight."""
    if is_newer(config):
        return {name.removesuffix(".weight"): shape for name, shape in tensor_shapes(config).items()}
    width, gemma = config["hidden_size"], config["model_type"] == "gemma3_text"
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings", gemma):
        shapes["lm_head"] = config["vocab_size"], width
    places = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if gemma else [])]
    for layer in range(config["num_hidden_layers"]):
        own = {f"{place}_layernorm": (width,) for place in places} | _mlp(config, layer)
        own |= {f"self_attn.{name}": shape for name, shape in _attention(config).items()}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes


def _has_bias(config, module):
    if config["model_type"] == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    return module.endswith("_proj") and config.get("mlp_bias" if ".mlp." in module else "attention_bias")


def family_weights(config, seed=0, dtype="bfloat16"):
    if is_newer(config):
        return newer_weights(config, seed, dtype)
    normal, weights, exact = normal_sampler(seed), {}, {}
    for module, shape in module_shapes(config).items():
        if len(shape) == 1:
            weights[f"{module}.weight"] = normal(0.2, *shape) + (config["model_type"] != "gemma3_text")
        else:
            weights[f"{module}.weight"] = normal(1.5 / np.sqrt(shape[1]), *shape)
        if _has_bias(config, module):
            weights[f"{module}.bias"] = normal(0.3, shape[0])
        if module.endswith(".gate") and config.get("topk_method") == "noaux_tc":
            # Below zero, so that a mask of zeros shows, and large, so that a rounding does.
            exact[f"{module}.e_score_correction_bias"] = normal(0.1, shape[0]) - 4
        if module.endswith("o_proj") and config.get("toy_cache_scales"):
            for scale in ("k_scale", "v_scale"):
                # So small that some keys and values saturate.
                exact[module.replace("o_proj", scale)] = np.array(0.009 + normal(0.001, 1)[0])
    return {name: value.astype(dtype) for name, value in weights.items()} | exact


def block_fp8(weights, rows, columns):
    """Quantize the projections to block FP8, as DeepSeek does. Blocks at the edges are partial."""
    result = dict(weights)
    for name, value in weights.items():
        if value.ndim == 2 and ".layers." in name and not name.endswith(".gate.weight"):
            (outputs, inputs), wide = value.shape, value.astype(np.float32)
            blocks = np.pad(abs(wide), ((0, -outputs % rows), (0, -inputs % columns)))
            scales = blocks.reshape(len(blocks) // rows, rows, -1, columns).max((1, 3)) / 448
            spread = scales.repeat(rows, 0).repeat(columns, 1)[:outputs, :inputs]
            result |= {name: (wide / spread).astype("float8_e4m3fn"), f"{name}_scale_inv": scales}
    return result


def write_family(folder, family, seed=0, *, fp8_block=None, **changes):
    """`changes` go to the config. There, `toy_cache_scales=True` stores scales for an FP8 cache."""
    config = FAMILIES[family] | changes
    weights = family_weights(config, seed)
    if fp8_block:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": fp8_block}
        weights = block_fp8(weights, *fp8_block)
    return write_toy(Path(folder), config, weights)


def adapter_factors(config, seed=0, rank=3, targets=None):
    """Return A and B by module. The default is every linear module, even routers and an untied head."""
    normal = normal_sampler(1000 + seed)
    return {
        module: (normal(1 / np.sqrt(shape[1]), rank, shape[1]), normal(0.4 / np.sqrt(rank), shape[0], rank))
        for module, shape in module_shapes(config).items()
        if len(shape) == 2 and "embed" not in module and module.endswith(tuple(targets or [""]))
    }


def write_adapter(folder, model, seed=0, rank=3, targets=None):
    """Write a PEFT adapter for the toy in the folder `model`. Its scale is 1."""
    factors = adapter_factors(json.loads((Path(model) / "config.json").read_text()), seed, rank, targets)
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(factors)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": factor
        for module, pair in factors.items()
        for half, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)
