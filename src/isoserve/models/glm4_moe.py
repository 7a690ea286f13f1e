"""GLM-4.5 to 4.7: DeepSeek V3's experts, behind attention with partial RoPE or latent attention."""

from typing import Annotated, Any

import msgspec

from isoserve.backends.cache_layout import AttentionSpec, LayerSpec
from isoserve.models import deepseek, llama
from isoserve.models.base import Count, Length, Positive, Size
from isoserve.models.layers.decoder import AttentionBlock
from isoserve.weights.loader import Loader


class Glm4MoeLiteConfig(deepseek.DeepseekV3Config, kw_only=True):
    max_position_embeddings: Length = 202752
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    first_k_dense_replace: Count = 1
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.8


class Glm4MoeConfig(Glm4MoeLiteConfig, kw_only=True):
    """GLM-4.5 has grouped-query attention, so it ignores the inherited fields of latent attention."""

    num_key_value_heads: Size = 8
    max_position_embeddings: Length = 131072
    routed_scaling_factor: Positive = 1.0
    use_qk_norm: bool = False

    def attention_head_dim(self) -> int:
        return self.head_dim

    def layer_spec(self, layer: int) -> LayerSpec:
        return AttentionSpec(self.num_key_value_heads, self.head_dim)


class Glm4MoeLite(deepseek.DeepseekV3):
    model_type, architecture = "glm4_moe_lite", "Glm4MoeLiteForCausalLM"
    config_class = Glm4MoeLiteConfig


class Glm4Moe(deepseek.DeepseekV3):
    model_type, architecture = "glm4_moe", "Glm4MoeForCausalLM"
    config_class = Glm4MoeConfig
    config: Glm4MoeConfig
    default_rotary_factor = 0.5

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        norms = self.load_qk_norms(loader, f"{name}.self_attn") if self.config.use_qk_norm else None
        # This skips DeepSeek's latent attention, and loads Llama's.
        return llama.Llama.load_attention(
            self, loader, name, layer, bias=False, qkv_bias=self.config.attention_bias, qk_norms=norms
        )
