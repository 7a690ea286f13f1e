"""Nemotron-H and Nemotron 3: each layer is one block of Mamba2, attention without RoPE, an MLP or experts."""

import re
from typing import Annotated, Any, Literal

import msgspec

from isoserve.backends.cache_layout import LayerSpec
from isoserve.backends.operations import Norm, Operations, Routing, Tensor
from isoserve.backends.recurrent import RecurrentSpec
from isoserve.models import llama
from isoserve.models.base import KernelSize, Length, Positive, Size, check_expert_groups, step_limits
from isoserve.models.layers.attention import Attention
from isoserve.models.layers.decoder import DecoderLayer, MlpBlock
from isoserve.models.layers.mlp import MLP_NAMES, Mlp
from isoserve.models.layers.moe import load_experts
from isoserve.models.layers.recurrent import Mamba2
from isoserve.weights.loader import Loader

# `hybrid_override_pattern` has one of these letters for each layer. `layers_block_type` has the names.
_BLOCK_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
# This maps the names in older configs to today's.
_OLD_FIELDS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
    "attention_head_dim": "head_dim",
}


class NemotronHConfig(llama.LlamaConfig, kw_only=True):
    hybrid_override_pattern: Annotated[str, msgspec.Meta(pattern=r"^[M*E-]+\Z")]
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    max_position_embeddings: Length = 4096
    sliding_window: None = None
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: KernelSize = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[float, float] = (0.0, float("inf"))
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_expert_groups(self.n_routed_experts, self.num_experts_per_tok, self.n_group, self.topk_group)
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("n_groups must divide mamba_num_heads")

    def moe_sizes(self) -> tuple[int, int, int]:
        return self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size

    def layer_spec(self, layer: int) -> LayerSpec:
        letter = self.hybrid_override_pattern[layer]
        if letter == "*":
            return super().layer_spec(layer)
        if letter != "M":
            # An MLP or a layer of experts keeps nothing in the cache.
            return None
        heads = self.mamba_num_heads, self.mamba_head_dim
        return RecurrentSpec("mamba", self.conv_kernel, *heads, self.n_groups, self.ssm_state_size)


class NemotronExperts:
    """Routed and shared experts that have no gate projection.

    In the larger models, the routed experts work in a narrower, latent space.
    """

    def __init__(self, loader: Loader, name: str, config: NemotronHConfig) -> None:
        (count, top_k, inner), width, latent = config.moe_sizes(), config.hidden_size, config.moe_latent_size
        self.router = loader.router(f"{name}.gate", count, width)
        self.routing = Routing(
            top=top_k,
            sigmoid=True,
            bias=loader.vector(f"{name}.gate.e_score_correction_bias", count),
            groups=config.n_group,
            top_groups=config.topk_group,
            group_top=min(2, count // config.n_group),
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        self.experts = load_experts(
            loader,
            f"{name}.experts",
            width=latent or width,
            inner=inner,
            count=count,
            names=MLP_NAMES[1:],
            activation="relu2",
        )
        wide, bias = config.moe_shared_expert_intermediate_size, config.mlp_bias
        self.shared = Mlp(
            loader, f"{name}.shared_experts", width=width, inner=wide, bias=bias, activation="relu2"
        )
        self.into_latent = None
        if latent:
            self.into_latent = loader.linear({f"{name}.fc1_latent_proj": latent}, width, bias=bias)
            self.from_latent = loader.linear({f"{name}.fc2_latent_proj": width}, latent, bias=bias)

    def __call__(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor:
        residual, logits = self.shared(ops, x, norm), ops.linear(x, self.router, norm=norm)
        if not self.into_latent:
            return ops.experts(x, logits, self.experts, self.routing, norm=norm, residual=residual)
        latent = ops.linear(x, self.into_latent, norm=norm)
        routed = ops.experts(latent, logits, self.experts, self.routing, norm=None, residual=None)
        return ops.linear(routed, self.from_latent, residual=residual)


class NemotronH(llama.Llama):
    model_type, architecture = "nemotron_h", "NemotronHForCausalLM"
    config_class = NemotronHConfig
    config: NemotronHConfig

    def __init__(self, fields: dict[str, Any]) -> None:
        fields = fields | {
            new: fields[old] for old, new in _OLD_FIELDS.items() if fields.get(old) is not None
        }
        if isinstance(blocks := fields.get("layers_block_type"), list):
            fields["hybrid_override_pattern"] = "".join(_BLOCK_LETTERS.get(str(each), "?") for each in blocks)
        fields["num_hidden_layers"] = len(str(fields.get("hybrid_override_pattern")))
        fields["rms_norm_eps"] = fields.get("layer_norm_epsilon", 1e-5)
        # No layer has RoPE, so the config's `partial_rotary_factor` is ignored.
        super().__init__(fields | {"time_step_limit": step_limits(fields), "partial_rotary_factor": None})

    def rename(self, tensor: str) -> str | None:
        name = re.sub(r"^(backbone|model)\.embeddings?\b", "model.embed_tokens", tensor)
        name = re.sub(r"^backbone\.", "model.", name).replace("model.norm_f.", "model.norm.")
        return None if name.startswith("mtp.") else name

    def rope_of(self, layer: int) -> None:
        return None

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        config = self.config
        if config.hybrid_override_pattern[layer] == "E":
            return NemotronExperts(loader, name, config)
        width, inner = config.hidden_size, config.intermediate_size
        return Mlp(loader, name, width=width, inner=inner, bias=config.mlp_bias, activation="relu2")

    def load_layer(self, loader: Loader, name: str, layer: int) -> DecoderLayer:
        config, spec = self.config, self.config.layer_spec(layer)
        norm, name = self.load_norm(loader, f"{name}.norm"), f"{name}.mixer"
        if spec is None:
            return DecoderLayer(None, None, norm, self.load_mlp(loader, name, layer))
        if not isinstance(spec, RecurrentSpec):
            return DecoderLayer(
                norm, Attention(loader, name, **self.attention_sizes(), bias=False), None, None
            )
        mamba = Mamba2(
            loader,
            name,
            spec,
            width=config.hidden_size,
            epsilon=config.rms_norm_eps,
            norm_groups=config.n_groups,
            bias=config.use_bias,
            convolution_bias=config.use_conv_bias,
            step_limits=config.time_step_limit,
        )
        return DecoderLayer(norm, mamba, None, None)
