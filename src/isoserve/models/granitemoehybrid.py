"""Granite 4.0-H: Granite with mostly Mamba2 layers, and a shared MLP beside any experts."""

from typing import Any, Literal

from isoserve.backends.cache_layout import LayerSpec
from isoserve.backends.operations import Routing
from isoserve.backends.recurrent import RecurrentSpec
from isoserve.models import granite
from isoserve.models.base import Count, KernelSize, Size, check_layer_list, step_limits
from isoserve.models.layers.decoder import AttentionBlock, MlpBlock
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.layers.moe import MixtureOfExperts
from isoserve.models.layers.recurrent import Mamba2
from isoserve.models.layers.rope import Rope
from isoserve.weights.loader import Loader

# This maps the tensor names in published files to those that transformers and the other families use.
_NAMES = {
    "block_sparse_moe.input_linear.": "block_sparse_moe.experts.gate_up_proj.",
    "block_sparse_moe.output_linear.": "block_sparse_moe.experts.down_proj.",
    "block_sparse_moe.router.layer": "block_sparse_moe.router",
}


class GraniteHybridConfig(granite.GraniteConfig, kw_only=True):
    layer_types: list[Literal["mamba", "linear_attention", "attention", "full_attention"]]
    position_embedding_type: Literal["rope", "nope"] | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Size = 1024
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: KernelSize = 4
    mamba_expand: Size = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] = (0.0, float("inf"))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_list("layer_types", self.layer_types, self.num_hidden_layers)
        mamba_width = self.mamba_expand * self.hidden_size
        if mamba_width % self.mamba_n_heads or self.mamba_n_heads % self.mamba_n_groups:
            raise ValueError("mamba_n_heads doesn't fit mamba_expand or mamba_n_groups")
        if self.num_local_experts and not self.num_experts_per_tok:
            raise ValueError("experts need a num_experts_per_tok")

    def moe_sizes(self) -> tuple[int, int, int]:
        if not self.num_local_experts:
            return super().moe_sizes()
        return self.num_local_experts, self.num_experts_per_tok, self.intermediate_size

    def layer_spec(self, layer: int) -> LayerSpec:
        if self.layer_types[layer] in ("attention", "full_attention"):
            return super().layer_spec(layer)
        heads = self.mamba_n_heads, self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return RecurrentSpec("mamba", self.mamba_d_conv, *heads, self.mamba_n_groups, self.mamba_d_state)


class GraniteHybrid(granite.Granite):
    model_type, architecture = "granitemoehybrid", "GraniteMoeHybridForCausalLM"
    config_class = GraniteHybridConfig
    config: GraniteHybridConfig

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields | {"time_step_limit": step_limits(fields)})

    def rename(self, tensor: str) -> str | None:
        return next((tensor.replace(old, new) for old, new in _NAMES.items() if old in tensor), tensor)

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope if self.config.position_embedding_type == "rope" else None

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        config = self.config
        if not isinstance(spec := config.layer_spec(layer), RecurrentSpec):
            return super().load_attention(loader, name, layer)
        return Mamba2(
            loader,
            f"{name}.mamba",
            spec,
            width=config.hidden_size,
            epsilon=config.rms_norm_eps,
            norm_groups=config.mamba_n_groups,
            bias=config.mamba_proj_bias,
            convolution_bias=config.mamba_conv_bias,
            step_limits=config.time_step_limit,
            residual_scale=config.residual_multiplier,
        )

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        config, width, scale = self.config, self.config.hidden_size, self.config.residual_multiplier
        shared = GatedMlp(
            loader,
            f"{name}.shared_mlp",
            width=width,
            inner=config.shared_intermediate_size,
            bias=False,
            names=("input_linear", "output_linear"),
            residual_scale=scale,
        )
        if not config.num_local_experts:
            return shared
        count, top_k, inner = config.moe_sizes()
        return MixtureOfExperts(
            loader,
            f"{name}.block_sparse_moe",
            width=width,
            inner=inner,
            count=count,
            routing=Routing(top=top_k, normalize=True, scale=scale),
            router="router",
            shared=shared,
        )
