"""DeepSeek V3.2 and GLM-5: DeepSeek V3 with an indexer, which picks the positions that attention sees."""

from typing import Annotated, Any, Literal

import msgspec

from isoserve.backends.cache_layout import LatentAttentionSpec, LayerSpec
from isoserve.backends.operations import Norm, Operations, Tensor
from isoserve.models import deepseek
from isoserve.models.base import Count, Length, Size, check_layer_list
from isoserve.models.layers.decoder import AttentionBlock
from isoserve.weights.loader import Loader

_KEY_EPSILON = 1e-6


class DeepseekV32Config(deepseek.DeepseekV3Config, kw_only=True):
    max_position_embeddings: Length = 163840
    q_lora_rank: Size = 1536
    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64
    indexer_rope_interleave: bool = False
    # A layer whose indexer is "shared" reuses the positions that the last indexer picked.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, msgspec.Meta(pattern=r"^[FS]+\Z")] | None = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_list(
            "indexer_types", self.indexer_types or self.index_topk_pattern, self.num_hidden_layers
        )
        if self.index_head_dim % 2 or self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be even, and at least qk_rope_head_dim")
        if not self.has_indexer(0):
            raise ValueError("the first layer needs an indexer of its own")

    def has_indexer(self, layer: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("full", "F")
        # The first `index_skip_topk_offset` layers have one, and then every `index_topk_freq`-th layer does.
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def layer_spec(self, layer: int) -> LayerSpec:
        return LatentAttentionSpec(self.kv_lora_rank, self.qk_rope_head_dim, self.index_head_dim)


class GlmMoeDsaConfig(DeepseekV32Config, kw_only=True):
    max_position_embeddings: Length = 202752
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size = 1
    topk_group: Size = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True


class Indexer:
    """The weights that score earlier positions, of which attention sees the best `index_topk`.

    The original model also scales the scores by positive constants. Those don't change the ranking, so they
    are left out.
    """

    def __init__(self, loader: Loader, name: str, config: DeepseekV32Config, max_length: int) -> None:
        width, heads, size = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.config, self.max_length = config, max_length
        self.query = loader.linear({f"{name}.wq_b": heads * size}, config.q_lora_rank, bias=False)
        self.key = loader.linear({f"{name}.wk": size}, width, bias=False, split="whole")
        self.key_norm = loader.layer_norm(f"{name}.k_norm", size, _KEY_EPSILON)
        self.head_weights = loader.router(f"{name}.weights_proj", heads, width)


class SparseAttention(deepseek.LatentAttention):
    """Latent attention over the positions that an indexer picked.

    All layers share the list `latest_mask`. A layer with an indexer puts its mask there, and a layer without
    one reuses that mask.
    """

    indexer: Indexer | None
    latest_mask: list[Tensor]

    def mask(
        self, ops: Operations, x: Tensor, norm: Norm | None, query_latent: Tensor, cos_sin: Tensor, layer: int
    ) -> Tensor:
        if indexer := self.indexer:
            self.latest_mask[:] = [
                ops.sparse_mask(
                    ops.linear(query_latent, indexer.query, norm=self.query_norm),
                    ops.linear(x, indexer.key, norm=norm),
                    ops.linear(x, indexer.head_weights, norm=norm),
                    cos_sin,
                    layer=layer,
                    top=indexer.config.index_topk,
                    norm=indexer.key_norm,
                    interleaved=indexer.config.indexer_rope_interleave,
                    max_length=indexer.max_length,
                )
            ]
        return self.latest_mask[0]


class DeepseekV32(deepseek.DeepseekV3):
    model_type, architecture = "deepseek_v32", "DeepseekV32ForCausalLM"
    config_class: type[deepseek.DeepseekV2Config] = DeepseekV32Config
    config: DeepseekV32Config

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        attention = SparseAttention(loader, f"{name}.self_attn", self.config, self.rope.score_scale())
        attention.indexer, attention.latest_mask = None, self.latest_mask
        if self.config.has_indexer(layer):
            attention.indexer = Indexer(loader, f"{name}.self_attn.indexer", self.config, self.context_length)
        return attention

    def load(self, loader: Loader) -> None:
        self.latest_mask: list[Tensor] = []
        super().load(loader)


class GlmMoeDsa(DeepseekV32):
    model_type, architecture = "glm_moe_dsa", "GlmMoeDsaForCausalLM"
    config_class = GlmMoeDsaConfig
