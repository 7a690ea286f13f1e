"""LFM2: most layers have a short convolution in place of attention."""

from typing import Any, Literal

from isoserve.backends.cache_layout import LayerSpec
from isoserve.backends.operations import Routing
from isoserve.backends.recurrent import RecurrentSpec
from isoserve.models import llama
from isoserve.models.base import Count, KernelSize, Length, Positive, Size, check_layer_list
from isoserve.models.layers.decoder import AttentionBlock, DecoderLayer, MlpBlock
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.layers.moe import MixtureOfExperts
from isoserve.models.layers.recurrent import ShortConvolution
from isoserve.weights.loader import Loader

# These are the gate, up and down projections.
_MLP_NAMES = "w1", "w3", "w2"
# This maps the names in older configs to today's.
_OLD_FIELDS = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}


class Lfm2Config(llama.LlamaConfig):
    num_key_value_heads: Size = 8
    max_position_embeddings: Length = 128000
    tie_word_embeddings: bool = True
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None
    conv_L_cache: KernelSize = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_list("layer_types", self.layer_types, self.num_hidden_layers)
        if not 0 < self.mlp_width() <= 2**20:
            raise ValueError("the MLP's width is out of range")

    def mlp_width(self) -> int:
        """Return the MLP's inner width. By default it is two thirds of the config's, rounded up."""
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width, multiple = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // multiple) * multiple

    def layer_spec(self, layer: int) -> LayerSpec:
        if self.layer_types:
            has_attention = self.layer_types[layer] == "full_attention"
        else:
            has_attention = self.full_attn_idxs is None or layer in self.full_attn_idxs
        if has_attention:
            return super().layer_spec(layer)
        return RecurrentSpec("convolution", self.conv_L_cache, self.hidden_size)


class Lfm2MoeConfig(Lfm2Config):
    num_dense_layers: Count = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def mlp_width(self) -> int:
        return self.intermediate_size

    def moe_sizes(self) -> tuple[int, int, int]:
        return self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size


class Lfm2(llama.Llama):
    model_type, architecture = "lfm2", "Lfm2ForCausalLM"
    config_class: type[Lfm2Config] = Lfm2Config
    config: Lfm2Config
    default_theta = 1e6

    def __init__(self, fields: dict[str, Any]) -> None:
        renamed = {new: fields[old] for old, new in _OLD_FIELDS.items() if old in fields}
        super().__init__(fields | renamed | {"rms_norm_eps": fields.get("norm_eps", 1e-5)})

    def rename(self, tensor: str) -> str | None:
        return tensor.replace("model.embedding_norm.", "model.norm.")

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        config = self.config
        if isinstance(spec := config.layer_spec(layer), RecurrentSpec):
            return ShortConvolution(loader, f"{name}.conv", spec, bias=config.conv_bias)
        norms = tuple(
            self.load_norm(loader, f"{name}.self_attn.{x}_layernorm", config.head_dim) for x in "qk"
        )
        return super().load_attention(loader, name, layer, bias=False, qk_norms=norms, out_name="out_proj")

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        width, inner = self.config.hidden_size, self.config.mlp_width()
        return GatedMlp(
            loader, f"{name}.feed_forward", width=width, inner=inner, bias=False, names=_MLP_NAMES
        )

    def load_layer(self, loader: Loader, name: str, layer: int) -> DecoderLayer:
        return DecoderLayer(
            self.load_norm(loader, f"{name}.operator_norm"),
            self.load_attention(loader, name, layer),
            self.load_norm(loader, f"{name}.ffn_norm"),
            self.load_mlp(loader, name, layer),
        )


class Lfm2Moe(Lfm2):
    model_type, architecture = "lfm2_moe", "Lfm2MoeForCausalLM"
    config_class = Lfm2MoeConfig
    config: Lfm2MoeConfig

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        config = self.config
        if layer < config.num_dense_layers:
            return super().load_mlp(loader, name, layer)
        (count, top_k, inner), name = config.moe_sizes(), f"{name}.feed_forward"
        routing = Routing(
            top=top_k,
            sigmoid=True,
            bias=loader.vector(f"{name}.expert_bias", count) if config.use_expert_bias else None,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        return MixtureOfExperts(
            loader,
            name,
            width=config.hidden_size,
            inner=inner,
            count=count,
            routing=routing,
            names=_MLP_NAMES,
        )
