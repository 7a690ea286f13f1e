"""Gemma 4's text model.

Its global layers have wider heads than its windowed ones, and may use their keys as values. The small models
give each layer an embedding of its own, and their later layers attend to the caches of earlier ones. The
model with experts runs them beside each dense MLP.
"""

import math
import re
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from isoserve.backends.cache_layout import AttentionSpec, LayerSpec, SharedSpec
from isoserve.backends.operations import Norm, Operations, Routing, Tensor
from isoserve.backends.stored import rounded
from isoserve.errors import SetupError
from isoserve.models import gemma3, llama
from isoserve.models.base import Count, Length, Positive, Size
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.layers.moe import load_experts
from isoserve.models.layers.rope import Rope, ropes_by_layer_type
from isoserve.weights.loader import Loader

_DEFAULT_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4TextConfig(gemma3.Gemma3TextConfig):
    vocab_size: Size = 262144
    num_hidden_layers: Size = 30
    sliding_window: Length | None = 512
    final_logit_softcapping: Positive | None = None  # type: ignore[assignment]
    use_bidirectional_attention: Literal["vision"] | None = None  # type: ignore[assignment]
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Size = 262144
    enable_moe_block: bool = False
    num_experts: Size = 1
    top_k_experts: Size = 1
    moe_intermediate_size: Size = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = [self.slides(layer) for layer in range(self.num_hidden_layers)]
        if self.first_shared_layer <= 0 or set(kinds) != set(kinds[: self.first_shared_layer]):
            raise ValueError("num_kv_shared_layers leaves a kind of layer without a cache")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must equal vocab_size")
        if self.global_head_dim % 2 or self.num_attention_heads % (self.num_global_key_value_heads or 1):
            raise ValueError("global_head_dim or num_global_key_value_heads doesn't fit the heads")

    @property
    def first_shared_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def moe_sizes(self) -> tuple[int, int, int]:
        return (
            (self.num_experts, self.top_k_experts, self.moe_intermediate_size)
            if self.enable_moe_block
            else (1, 1, 0)
        )

    def slides(self, layer: int) -> bool:
        return layer != self.num_hidden_layers - 1 and super().slides(layer)

    def attention_spec(self, layer: int) -> AttentionSpec:
        if self.slides(layer):
            return AttentionSpec(self.num_key_value_heads, self.head_dim, self.window(layer))
        own_heads = self.attention_k_eq_v and self.num_global_key_value_heads
        return AttentionSpec(own_heads or self.num_key_value_heads, self.global_head_dim)

    def layer_spec(self, layer: int) -> LayerSpec:
        if layer < self.first_shared_layer:
            return self.attention_spec(layer)
        earlier = reversed(range(self.first_shared_layer))
        return SharedSpec(next(each for each in earlier if self.slides(each) == self.slides(layer)))


def _plain_norm(width: int, epsilon: float) -> Norm:
    return Norm(np.ones(width, np.float32), epsilon)


class Gemma4Attention:
    def __init__(self, loader: Loader, name: str, config: Gemma4TextConfig, layer: int) -> None:
        spec, epsilon, self.heads = (
            config.attention_spec(layer),
            config.rms_norm_eps,
            config.num_attention_heads,
        )
        queries, keys = self.heads * spec.head_size, spec.num_kv_heads * spec.head_size
        self.caches = layer < config.first_shared_layer
        # A layer that shares a cache has only queries. A global layer may use its keys as values.
        parts = "qk" if config.attention_k_eq_v and not config.slides(layer) else "qkv"
        if not self.caches:
            parts = "q"
        modules = {f"{name}.{part}_proj": queries if part == "q" else keys for part in parts}
        self.widths = list(modules.values())
        self.qkv = loader.linear(modules, config.hidden_size, bias=config.attention_bias)
        self.query_norm = loader.norm(f"{name}.q_norm", spec.head_size, epsilon)
        self.key_norm = loader.norm(f"{name}.k_norm", spec.head_size, epsilon) if self.caches else None
        self.value_norms = [_plain_norm(spec.head_size, epsilon)] * spec.num_kv_heads
        self.out = loader.linear({f"{name}.o_proj": config.hidden_size}, queries, bias=config.attention_bias)
        self.cache_scales = loader.cache_scales(name)

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm, cos_sin: Tensor, layer: int, selects: bool
    ) -> Tensor:
        qkv = ops.columns(ops.linear(x, self.qkv, norm=norm), *self.widths)
        if self.caches:
            qkv = [*qkv[:2], ops.normalize(qkv[-1], *self.value_norms)]
        attended = ops.attention(
            qkv,
            cos_sin,
            layer=layer,
            heads=self.heads,
            scale=1.0,
            logits_rows_only=selects,
            norms=(self.query_norm, self.key_norm),
            cache_scales=self.cache_scales,
        )
        return ops.linear(attended, self.out)


class Gemma4Experts:
    """The experts of one layer. Calling it adds their normed result to the dense MLP's."""

    def __init__(self, loader: Loader, name: str, config: Gemma4TextConfig) -> None:
        (count, top_k, inner), width, epsilon = config.moe_sizes(), config.hidden_size, config.rms_norm_eps
        self.after_dense, self.before, self.after = (
            loader.norm(f"{name}.{place}", width, epsilon)
            for place in (
                "post_feedforward_layernorm_1",
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_2",
            )
        )
        self.router_norm = Norm(
            loader.vector(f"{name}.router.scale", width) / np.float32(math.sqrt(width)), epsilon
        )
        self.router = loader.router(f"{name}.router.proj", count, width)
        scales = loader.vector(f"{name}.router.per_expert_scale", count)
        self.routing = Routing(top=top_k, normalize=True, expert_scales=scales)
        self.experts = load_experts(
            loader, f"{name}.experts", width=width, inner=inner, count=count, activation="gelu"
        )

    def __call__(self, ops: Operations, x: Tensor, dense: Tensor) -> Tensor:
        logits = ops.linear(x, self.router, norm=self.router_norm)
        routed = ops.experts(x, logits, self.experts, self.routing, norm=self.before, residual=None)
        return ops.add_normed(routed, self.after, ops.normalize(dense, self.after_dense))


class Gemma4Layer:
    def __init__(self, loader: Loader, name: str, config: Gemma4TextConfig, layer: int) -> None:
        width, epsilon, own_width = (
            config.hidden_size,
            config.rms_norm_eps,
            config.hidden_size_per_layer_input,
        )
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            loader.norm(f"{name}.{place}_layernorm", width, epsilon)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.attention = Gemma4Attention(loader, f"{name}.self_attn", config, layer)
        inner = config.intermediate_size * (
            2 if config.use_double_wide_mlp and not self.attention.caches else 1
        )
        self.mlp = GatedMlp(loader, f"{name}.mlp", width=width, inner=inner, bias=False, activation="gelu")
        self.experts = Gemma4Experts(loader, name, config) if config.enable_moe_block else None
        if own_width:
            self.input_gate = loader.linear({f"{name}.per_layer_input_gate": own_width}, width, bias=False)
            self.input_projection = loader.linear(
                {f"{name}.per_layer_projection": width}, own_width, bias=False
            )
            self.after_input = loader.norm(f"{name}.post_per_layer_input_norm", width, epsilon)
        self.scale = float(loader.vector(f"{name}.layer_scalar", 1).sum())

    def __call__(
        self, ops: Operations, x: Tensor, own_input: Tensor | None, cos_sin: Tensor, layer: int, selects: bool
    ) -> Tensor:
        """If it `selects`, the layer's result has only the logits rows."""
        attended = self.attention(ops, x, self.before_attention, cos_sin, layer, selects)
        x = ops.add_normed(attended, self.after_attention, ops.select_logits_rows(x) if selects else x)
        result = ops.linear(ops.linear(x, self.mlp.gate_up, norm=self.before_mlp), self.mlp.down)
        x = ops.add_normed(self.experts(ops, x, result) if self.experts else result, self.after_mlp, x)
        if own_input:
            gated = ops.combine(own_input, gate=ops.linear(x, self.input_gate), activation="gelu")
            x = ops.add_normed(ops.linear(gated, self.input_projection), self.after_input, x)
        return ops.combine(x, scale=self.scale)


def _global_sizes(overrides: Any) -> dict[str, Any]:
    """transformers saves the sizes of the global layers for each of them, in `per_layer_config`."""
    each = list(overrides.values()) if isinstance(overrides, dict) else [overrides]
    if not all(
        isinstance(one, dict) and one == each[0] and one.keys() <= {"head_dim", "num_key_value_heads"}
        for one in each
    ):
        raise SetupError(
            "per_layer_config may only give all the global layers one head size and number of heads."
        )
    sizes = each[0] if each else {}
    return {
        "global_head_dim": sizes.get("head_dim"),
        "num_global_key_value_heads": sizes.get("num_key_value_heads"),
    }


class Gemma4(llama.Llama):
    model_type, architecture = "gemma4_text", "Gemma4ForCausalLM"
    config_class = Gemma4TextConfig
    config: Gemma4TextConfig

    def __init__(self, fields: dict[str, Any]) -> None:
        if (overrides := fields.get("per_layer_config")) is not None:
            fields = fields | _global_sizes(overrides)
            fields["global_head_dim"] = fields["global_head_dim"] or fields.get("head_dim", 256)
        full, local = ropes_by_layer_type(fields.get("rope_parameters") or _DEFAULT_ROPES)
        super().__init__(fields | {"rope_parameters": full, "hidden_act": None})
        self.local_rope = Rope.from_config({"rope_parameters": local}, self.max_length)
        self.identity += f" {self.local_rope.identity}"
        self.logit_cap = self.config.final_logit_softcapping or 0.0
        self.row_width += 4 * self.config.num_hidden_layers * self.config.hidden_size_per_layer_input

    def sees_whole_images(self, spec: AttentionSpec) -> bool:
        return self.config.use_bidirectional_attention == "vision" and spec.window > 0

    def rename(self, tensor: str) -> str | None:
        """Checkpoints may hold keys and values for the layers that use another's."""
        unused = re.match(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_(proj|norm)\b", tensor)
        return None if unused and int(unused[1]) >= self.config.first_shared_layer else tensor

    def embedding_scale(self, loader: Loader) -> float:
        return rounded(math.sqrt(self.config.hidden_size), loader.dtype)

    def load_layers(self, loader: Loader) -> None:
        config, count = self.config, self.config.num_hidden_layers
        self.blocks = [Gemma4Layer(loader, f"model.layers.{i}", config, i) for i in range(count)]
        for layer, block in enumerate(self.blocks):
            if isinstance(spec := config.layer_spec(layer), SharedSpec):
                block.attention.cache_scales = self.blocks[spec.layer].attention.cache_scales
        if width := config.hidden_size_per_layer_input:
            self.layer_embedding = loader.embedding(
                "model.embed_tokens_per_layer", config.vocab_size, count * width
            )
            self.layer_embedding_scale = rounded(math.sqrt(width), loader.dtype)
            projection = {"model.per_layer_model_projection": count * width}
            self.layer_projection = loader.linear(projection, config.hidden_size, bias=False)
            # The model divides by the root of its width before this norm, which only changes the epsilon.
            norm = self.load_norm(loader, "model.per_layer_projection_norm", width)
            self.layer_norms = [replace(norm, epsilon=norm.epsilon * config.hidden_size)] * count

    def _layer_inputs(self, ops: Operations, x: Tensor) -> Tensor:
        projected = ops.normalize(ops.linear(x, self.layer_projection), *self.layer_norms)
        embedded = ops.embed(self.layer_embedding, self.layer_embedding_scale)
        return ops.combine(ops.combine(projected, residual=embedded), scale=math.sqrt(0.5))

    def run_layers(self, ops: Operations, x: Tensor) -> Tensor:
        config, width = self.config, self.config.hidden_size_per_layer_input
        inputs = self._layer_inputs(ops, x) if width else None
        cos_sin = [
            ops.rope_cos_sin(rope.frequencies(size), rope.cos_sin_scale())
            for rope, size in ((self.rope, config.global_head_dim), (self.local_rope, config.head_dim))
        ]
        # Nothing is cached after this layer, so the rest of the pass needs only the logits rows.
        last_cached = config.first_shared_layer - 1
        for index, block in enumerate(self.blocks):
            if inputs and index == last_cached:
                inputs = ops.select_logits_rows(inputs)
            if index == last_cached + 1:
                cos_sin = [ops.select_logits_rows(each) for each in cos_sin]
            own_input = inputs and ops.columns(inputs, index * width, width)[1]
            x = block(ops, x, own_input, cos_sin[config.slides(index)], index, index >= last_cached)
        return x
