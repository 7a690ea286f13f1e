"""DeepSeek V2 and V3: latent attention, and shared and routed experts."""

import math
from typing import Any, Literal

from isoserve.backends.cache_layout import LatentAttentionSpec, LayerSpec
from isoserve.backends.operations import Norm, Operations, Routing, Tensor
from isoserve.backends.shards import ByHeads
from isoserve.models import llama
from isoserve.models.base import Count, Length, Positive, Size, check_expert_groups, check_layer_list
from isoserve.models.layers.decoder import AttentionBlock, MlpBlock
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.layers.moe import MixtureOfExperts
from isoserve.weights.loader import Loader

# The norms of the latents use this epsilon, and not the config's `rms_norm_eps`.
_LATENT_EPSILON = 1e-6


class DeepseekV2Config(llama.LlamaConfig, kw_only=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count | None = 2
    num_experts_per_tok: Size
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = False
    routed_scaling_factor: Positive = 1.0
    num_nextn_predict_layers: Count = 0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def __post_init__(self) -> None:
        self.head_dim = self.attention_head_dim()
        super().__post_init__()
        if self.topk_method == "greedy":
            self.n_group = self.topk_group = 1
        check_expert_groups(self.n_routed_experts, self.num_experts_per_tok, self.n_group, self.topk_group)
        check_layer_list("mlp_layer_types", self.mlp_layer_types, self.num_hidden_layers)

    def attention_head_dim(self) -> int:
        # RoPE applies only to this part of each head.
        return self.qk_rope_head_dim

    def layer_spec(self, layer: int) -> LayerSpec:
        return LatentAttentionSpec(self.kv_lora_rank, self.qk_rope_head_dim)

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "sparse"
        return layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0

    def moe_sizes(self) -> tuple[int, int, int]:
        return self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size


class DeepseekV3Config(DeepseekV2Config, kw_only=True):
    max_position_embeddings: Length = 4096
    first_k_dense_replace: Count = 3
    n_shared_experts: Count | None = 1
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "noaux_tc"
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: Count = 1


class LatentAttention:
    """Multi-head latent attention (MLA), in its absorbed form.

    Queries are projected into the latent space, so the cache holds one key for all heads.
    """

    def __init__(self, loader: Loader, name: str, config: DeepseekV2Config, score_scale: float) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        latent, bias = config.kv_lora_rank, config.attention_bias
        query_size = config.qk_nope_head_dim + config.qk_rope_head_dim
        self.config, self.scale = config, score_scale / math.sqrt(query_size)
        self.query_down = None
        if rank := config.q_lora_rank:
            self.query_down = loader.linear({f"{name}.q_a_proj": rank}, width, bias=bias, split="whole")
            self.query_norm = loader.norm(f"{name}.q_a_layernorm", rank, _LATENT_EPSILON)
        query = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
        self.query = loader.linear(
            {query: heads * query_size}, rank or width, bias=False, split=ByHeads(heads, 1)
        )
        self.key = loader.linear(
            {f"{name}.kv_a_proj_with_mqa": latent + config.qk_rope_head_dim}, width, bias=bias, split="whole"
        )
        self.key_norm = loader.norm(f"{name}.kv_a_layernorm", latent, _LATENT_EPSILON)
        self.into_latent, self.from_latent = loader.absorbed_projections(
            f"{name}.kv_b_proj", heads, config.qk_nope_head_dim, config.v_head_dim, latent
        )
        self.out = loader.linear({f"{name}.o_proj": width}, heads * config.v_head_dim, bias=bias)
        self.cache_scale, _ = loader.cache_scales(name)

    def mask(
        self, ops: Operations, x: Tensor, norm: Norm | None, query_latent: Tensor, cos_sin: Tensor, layer: int
    ) -> Tensor | None:
        """Return the positions that each row may see, or None if it sees all the earlier ones."""
        return None

    def __call__(
        self, ops: Operations, x: Tensor, norm: Norm | None, cos_sin: Tensor, layer: int, last: bool
    ) -> Tensor:
        mask = None
        if self.query_down:
            query_latent = ops.linear(x, self.query_down, norm=norm)
            queries = ops.linear(query_latent, self.query, norm=self.query_norm)
            mask = self.mask(ops, x, norm, query_latent, cos_sin, layer)
        else:
            queries = ops.linear(x, self.query, norm=norm)
        attended = ops.latent_attention(
            queries,
            ops.per_head(queries, self.into_latent, self.config.kv_lora_rank),
            ops.linear(x, self.key, norm=norm),
            cos_sin,
            layer=layer,
            heads=self.config.num_attention_heads,
            scale=self.scale,
            logits_rows_only=last,
            norm=self.key_norm,
            interleaved=self.config.rope_interleave,
            cache_scale=self.cache_scale,
            mask=mask,
        )
        values = ops.per_head(attended, self.from_latent, self.config.v_head_dim)
        return ops.linear(values, self.out, residual=ops.select_logits_rows(x) if last else x)


class DeepseekV2(llama.Llama):
    """Llama with latent attention in every layer, and experts in most."""

    model_type, architecture = "deepseek_v2", "DeepseekV2ForCausalLM"
    config_class: type[DeepseekV2Config] = DeepseekV2Config
    config: DeepseekV2Config

    def __init__(self, fields: dict[str, Any]) -> None:
        # transformers reads `mlp_layer_types` only in the families that derive from V3.
        if type(self) in (DeepseekV2, DeepseekV3):
            fields = fields | {"mlp_layer_types": None}
        super().__init__(fields)
        self.row_width += 3 * self.config.num_attention_heads * self.config.kv_lora_rank

    def rename(self, tensor: str) -> str | None:
        return None if self.in_prediction_layer(tensor, self.config.num_nextn_predict_layers) else tensor

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        return LatentAttention(loader, f"{name}.self_attn", self.config, self.rope.score_scale())

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        config, width = self.config, self.config.hidden_size
        if not config.has_experts(layer):
            return super().load_mlp(loader, name, layer)
        (count, top_k, inner), biased = config.moe_sizes(), config.topk_method == "noaux_tc"
        routing = Routing(
            top=top_k,
            sigmoid=config.scoring_func == "sigmoid",
            bias=loader.vector(f"{name}.mlp.gate.e_score_correction_bias", count) if biased else None,
            groups=config.n_group,
            top_groups=config.topk_group,
            group_top=min(2, count // config.n_group) if biased else 1,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        shared = None
        if config.n_shared_experts:
            wide = inner * config.n_shared_experts
            shared = GatedMlp(
                loader, f"{name}.mlp.shared_experts", width=width, inner=wide, bias=config.mlp_bias
            )
        return MixtureOfExperts(
            loader, f"{name}.mlp", width=width, inner=inner, count=count, routing=routing, shared=shared
        )


class DeepseekV3(DeepseekV2):
    """V3 has the same layers as V2, and differs only in its config's defaults."""

    model_type, architecture = "deepseek_v3", "DeepseekV3ForCausalLM"
    config_class: type[DeepseekV2Config] = DeepseekV3Config
