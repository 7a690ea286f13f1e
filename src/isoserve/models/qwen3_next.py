"""Qwen3-Next: three layers in four are gated delta nets, and the fourth is gated attention."""

from typing import Any, Literal

from isoserve.backends.cache_layout import LayerSpec
from isoserve.backends.operations import Norm, Operations, Routing, Tensor
from isoserve.backends.recurrent import RecurrentSpec
from isoserve.models import llama
from isoserve.models.base import KernelSize, Length, Size, check_layer_list
from isoserve.models.layers.attention import GatedAttention
from isoserve.models.layers.decoder import AttentionBlock, MlpBlock
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.layers.moe import MixtureOfExperts
from isoserve.models.layers.recurrent import GatedDeltaNet
from isoserve.weights.loader import Loader
from isoserve.weights.projection import Projection


class Qwen3NextConfig(llama.LlamaConfig):
    num_key_value_heads: Size = 2
    head_dim: Size = 256
    max_position_embeddings: Length = 32768
    attn_output_gate: Literal[True] = True
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: KernelSize = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_list("layer_types", self.layer_types, self.num_hidden_layers)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")

    def moe_sizes(self) -> tuple[int, int, int]:
        return self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size

    def has_experts(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0

    def layer_spec(self, layer: int) -> LayerSpec:
        full = (layer + 1) % self.full_attention_interval == 0
        if self.layer_types:
            full = self.layer_types[layer] == "full_attention"
        if full:
            return super().layer_spec(layer)
        heads = self.linear_num_value_heads, self.linear_value_head_dim
        keys = self.linear_num_key_heads, self.linear_key_head_dim
        return RecurrentSpec("delta", self.linear_conv_kernel_dim, *heads, *keys)


class GatedSharedExpert(GatedMlp):
    """A shared expert whose result is weighed by the sigmoid of a router with one output."""

    def __init__(self, loader: Loader, name: str, width: int, inner: int) -> None:
        super().__init__(loader, name, width=width, inner=inner, bias=False)
        self.gate = loader.router(f"{name}_gate", 1, width)

    def __call__(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor:
        result = ops.linear(ops.linear(x, self.gate_up, norm=norm), self.down)
        return ops.combine(result, gate=ops.linear(x, self.gate, norm=norm), activation="sigmoid", residual=x)


class Qwen3Next(llama.Llama):
    model_type, architecture = "qwen3_next", "Qwen3NextForCausalLM"
    config_class: type[llama.LlamaConfig] = Qwen3NextConfig
    config: Qwen3NextConfig
    attention_class = GatedAttention
    default_rotary_factor = 0.25
    norm_offset = 1.0

    def rename(self, tensor: str) -> str | None:
        return None if tensor.startswith("mtp.") else tensor

    def read_delta_inputs(self, loader: Loader, name: str, spec: RecurrentSpec) -> list[Projection]:
        """Return the inputs of a gated delta net, and then its gate. They are stored by key head."""
        width, groups, per_key = self.config.hidden_size, spec.key_heads, spec.heads_per_key
        sizes = spec.key_size, spec.key_size, per_key * spec.value_size, per_key * spec.value_size
        qkvz = loader.projection(f"{name}.in_proj_qkvz", groups * sum(sizes), width)
        *qkv, gate = qkvz.split(*sizes, groups=groups)
        ba = loader.projection(f"{name}.in_proj_ba", 2 * spec.heads, width)
        strengths, steps = ba.split(per_key, per_key, groups=groups)
        return [*qkv, steps, strengths, gate]

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        config = self.config
        if not isinstance(spec := config.layer_spec(layer), RecurrentSpec):
            norms = self.load_qk_norms(loader, f"{name}.self_attn")
            return super().load_attention(loader, name, layer, qk_norms=norms)
        name += ".linear_attn"
        *inputs, gate = self.read_delta_inputs(loader, name, spec)
        return GatedDeltaNet(
            loader,
            name,
            spec,
            inputs=inputs,
            gate=gate,
            width=config.hidden_size,
            epsilon=config.rms_norm_eps,
        )

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        config, width = self.config, self.config.hidden_size
        if not config.has_experts(layer):
            return super().load_mlp(loader, name, layer)
        count, top_k, inner = config.moe_sizes()
        routing = Routing(top=top_k, normalize=config.norm_topk_prob)
        shared = GatedSharedExpert(
            loader, f"{name}.mlp.shared_expert", width, config.shared_expert_intermediate_size
        )
        return MixtureOfExperts(
            loader, f"{name}.mlp", width=width, inner=inner, count=count, routing=routing, shared=shared
        )
