"""The first families' forward passes, from the operations in `arithmetic`. It reads the toys' configs."""

import numpy as np

from isoserve.backends.stored import NF4, Quantized, in_blocks, unpack_nibbles
from isoserve.models.layers.rope import Rope
from support import arithmetic as ops
from support.arithmetic import chain, f32, rounded
from support.blocks import block_chain


def stored_matmul(x, matrix, dtype):
    """Multiply by a matrix with the codes and scales that a quantized checkpoint holds."""
    if in_blocks(matrix):
        return chain(x, matrix.float32(), dtype) if dtype == "float32" else block_chain(x, matrix)
    if matrix.group_size % ops.GROUP and matrix.group_size < matrix.inputs:
        return chain(x, matrix.float32(), dtype)
    x = x if matrix.order is None else x[:, matrix.order]
    groups = np.arange(matrix.inputs) // matrix.group_size
    scales = matrix.scales[:, groups]
    if matrix.code == "float8":
        return chain(x, matrix.codes.view("float8_e4m3fn").astype(f32) * scales, "float32")
    if matrix.code == "int8":
        return ops.integer_chain(x, ops.groups(matrix.codes.view(np.int8)), ops.groups(scales)[..., :1])
    nibbles = unpack_nibbles(matrix.codes)[:, : matrix.inputs]
    if matrix.code == "table":
        return ops.table_chain(x, nibbles, scales, matrix.table, dtype)
    # A zero point takes the place of its scale's five lowest bits.
    zeros, scales = f32(matrix.zeros[:, groups]), (scales.view(np.int32) & -32).view(f32)
    if dtype == "float32":
        return chain(x, ops.fma(nibbles, scales, -zeros * scales), "float32")
    return ops.integer_chain(x, ops.groups(nibbles - zeros), ops.groups(scales)[..., :1])


def product(x, weights, format, dtype):
    """Multiply by a quantized matrix, or by float32 weights that take this format as they load."""
    if isinstance(weights, Quantized):
        return stored_matmul(x, weights, dtype)
    if format in ("int8", "int4"):
        return ops.integer_chain(x, *ops.quantize(weights, format))
    if format == "int8-hadamard":
        return ops.hadamard_chain(x, weights)
    if format == "fp8":
        return chain(x, ops.quantize_fp8(weights), "float32")
    if format in ("bitsandbytes", "nf4"):
        return ops.table_chain(x, *ops.quantize_nf4(weights, NF4), NF4, dtype)
    return chain(x, weights, format)


class Reference:
    """`factors` gives an adapter's A, and its B times the scale, by module."""

    def __init__(self, config, weights, dtype="bfloat16", quantization=None, kv_cache_dtype=None, factors=()):
        self.config, self.weights, self.factors = config, weights, dict(factors)
        self.dtype, self.format, self.cache = dtype, quantization or dtype, kv_cache_dtype or dtype
        self.gemma = config["model_type"] == "gemma3_text"

    def floats(self, name):
        value = self.weights[name]
        return value.float32() if isinstance(value, Quantized) else value.astype(f32)

    def product(self, x, name, format):
        weights = self.weights[name]
        return product(
            x, weights if isinstance(weights, Quantized) else self.floats(name), format, self.dtype
        )

    def low_rank(self, x, a, b):
        return chain(chain(x, a, self.dtype), b, self.dtype)

    def linears(self, x, *modules, format=None):
        """Run fused modules. Their LoRA factors are stacked, which decides how bfloat16 pairs their rows."""
        results, ranks = [], 0
        for module in modules:
            y = self.product(x, f"{module}.weight", format or self.format)
            if f"{module}.bias" in self.weights:
                y = y + self.floats(f"{module}.bias")
            if module in self.factors:
                a, b = self.factors[module]
                y = y + self.low_rank(x, np.pad(a, ((ranks, 0), (0, 0))), np.pad(b, ((0, 0), (ranks, 0))))
                ranks += len(a)
            results.append(y)
        return results

    def linear(self, x, module, format=None):
        return self.linears(x, module, format=format)[0]

    def norm(self, x, module, epsilon=None):
        weight = self.floats(f"{module}.weight") + f32(self.gemma)
        return ops.rms_norm(x, weight, epsilon or self.config["rms_norm_eps"])

    def window(self, layer):
        config = self.config
        if self.gemma:
            return config["sliding_window"] if (layer + 1) % config["sliding_window_pattern"] else 0
        slides = config.get("use_sliding_window", True) and layer >= config.get("max_window_layers", 0)
        return config.get("sliding_window") if slides else 0

    def rope(self, layer):
        local = self.gemma and self.window(layer)
        fields = {"rope_theta": self.config["rope_local_base_freq"]} if local else self.config
        return Rope.from_config(fields, self.config["max_position_embeddings"])

    def cache_scales(self, name):
        return [self.weights.get(f"{name}.{x}_scale", 1) for x in "kv"]

    def attention(self, x, name, layer):
        config, rope = self.config, self.rope(layer)
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        q, k, v = (y.reshape(len(x), -1, size) for y in self.linears(x, *(f"{name}.{p}_proj" for p in "qkv")))
        if f"{name}.q_norm.weight" in self.weights:
            q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        q, k = (ops.rotate(y, rope.frequencies(size), rope.cos_sin_scale()) for y in (q, k))
        scale = 1 / np.sqrt(config.get("query_pre_attn_scalar", size))
        rest = self.cache, scale, self.window(layer), self.cache_scales(name)
        heads = enumerate(np.split(q, k.shape[1], axis=1))
        return np.hstack([ops.attend(own, k[:, head], v[:, head], *rest) for head, own in heads])

    def latent_attention(self, x, name, layer):
        config, rope = self.config, self.rope(layer)
        heads, plain, latent = (
            config[k] for k in ("num_attention_heads", "qk_nope_head_dim", "kv_lora_rank")
        )
        if config["q_lora_rank"]:
            q = self.norm(self.linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm", 1e-6)
            q = self.linear(q, f"{name}.q_b_proj").reshape(len(x), heads, -1)
        else:
            q = self.linear(x, f"{name}.q_proj").reshape(len(x), heads, -1)
        k = self.linear(x, f"{name}.kv_a_proj_with_mqa")
        values = self.norm(k[:, :latent], f"{name}.kv_a_layernorm", 1e-6)
        expand = self.floats(f"{name}.kv_b_proj.weight").reshape(heads, -1, latent)
        a, b = self.factors.get(f"{name}.kv_b_proj", (None, None))

        def turn(y):
            return ops.rotate(y, rope.frequencies(y.shape[-1]), rope.cos_sin_scale(), interleaved=True)

        def into(y, head):
            added = 0 if a is None else self.low_rank(y, np.split(b, heads)[head][:plain].T, a.T)
            return chain(y, expand[head, :plain].T, self.dtype) + added

        def out_of(y, head):
            added = 0 if a is None else self.low_rank(y, a, np.split(b, heads)[head][plain:])
            return chain(y, expand[head, plain:], self.dtype) + added

        absorbed = np.stack([into(q[:, head, :plain], head) for head in range(heads)], axis=1)
        queries = np.dstack([absorbed, turn(q[..., plain:])])
        keys = np.hstack([values, turn(k[:, None, latent:])[:, 0]])
        scale, key_scale = rope.score_scale() / np.sqrt(q.shape[-1]), self.cache_scales(name)[0]
        mixed = ops.attend(queries, keys, values, self.cache, scale, 0, (key_scale, key_scale))
        return np.hstack([out_of(mixed[:, head], head) for head in range(heads)])

    def mlp(self, x, name):
        mixtral = f"{name}.w1.weight" in self.weights
        gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
        gate, up = self.linears(x, f"{name}.{gate}", f"{name}.{up}")
        return self.linear((ops.gelu if self.gemma else ops.silu)(gate) * up, f"{name}.{down}")

    def experts(self, x, name):
        config, bias = self.config, f"{name}.gate.e_score_correction_bias"
        experts, weights = ops.route(
            self.linear(x, f"{name}.gate", "float32"),
            config["num_experts_per_tok"],
            sigmoid=config.get("scoring_func") == "sigmoid",
            bias=self.weights.get(bias),
            groups=config.get("n_group", 1),
            top_groups=config.get("topk_group", 1),
            normalize=config.get("norm_topk_prob", True),
            scale=config.get("routed_scaling_factor", 1),
        )
        total = np.zeros_like(x)
        for expert in np.unique(experts):
            rows, places = np.nonzero(experts == expert)
            y = self.mlp(x[rows], f"{name}.experts.{expert}")
            total[rows] = ops.fma(weights[rows, places, None], y, total[rows])
        return total

    def layer(self, x, layer):
        name = f"model.layers.{layer}"
        attention = self.latent_attention if "kv_lora_rank" in self.config else self.attention
        mixed = attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", layer)
        y = self.linear(mixed.reshape(len(x), -1), f"{name}.self_attn.o_proj")
        if self.gemma:
            x = x + self.norm(y, f"{name}.post_attention_layernorm")
            y = self.mlp(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
            return x + self.norm(y, f"{name}.post_feedforward_layernorm")
        x = x + y
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        name += ".block_sparse_moe" if self.config["model_type"] == "mixtral" else ".mlp"
        if f"{name}.gate.weight" not in self.weights:
            return x + self.mlp(normed, name)
        if self.config.get("n_shared_experts"):
            x = x + self.mlp(normed, f"{name}.shared_experts")
        return x + self.experts(normed, name)

    def logits(self, tokens):
        format = "int8" if self.format in ("int8", "int8-hadamard", "int4") else self.dtype
        x = self.floats("model.embed_tokens.weight")[tokens]
        if format == "int8":
            x = np.multiply(*ops.quantize(x, format)).reshape(len(x), -1)[:, : x.shape[1]]
        else:
            x = rounded(x, format)
        if self.gemma:
            x = x * rounded(f32(np.sqrt(x.shape[1])), self.dtype)
        for layer in range(self.config["num_hidden_layers"]):
            x = self.layer(x, layer)
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        return self.linear(self.norm(x, "model.norm"), head, format)
