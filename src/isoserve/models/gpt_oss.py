"""gpt-oss: attention with sinks, and experts with biases and a clamped gate, usually in MXFP4."""

from typing import Annotated, Any

import msgspec

from isoserve.backends.operations import Norm, Operations, Routing, Tensor
from isoserve.models import llama, mistral
from isoserve.models.base import Length, Size
from isoserve.models.layers.decoder import AttentionBlock, MlpBlock
from isoserve.models.layers.moe import Expert
from isoserve.weights.loader import Loader
from isoserve.weights.projection import Projection

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(mistral.MistralConfig):
    head_dim: Size = 64
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    attention_bias: bool = True
    sliding_window: Length | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.swiglu_alpha, self.swiglu_limit) != (1.702, 7):
            raise ValueError("only a swiglu_alpha of 1.702 and a swiglu_limit of 7 are supported")

    def moe_sizes(self) -> tuple[int, int, int]:
        return self.num_local_experts, self.num_experts_per_tok, self.intermediate_size

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class GptOssExperts:
    """A layer's router and experts.

    The published checkpoints stack all the experts, and alternate the rows of the gate and the up projection.
    A GGUF file has those two projections apart.
    """

    def __init__(self, loader: Loader, name: str, config: GptOssConfig) -> None:
        (count, top_k, inner), width, tensors = config.moe_sizes(), config.hidden_size, loader.tensors
        self.router = loader.router(f"{name}.router", count, width, bias=True)
        self.routing = Routing(top=top_k, normalize=True)
        name += ".experts"
        # Unquantized stacks hold each matrix transposed.
        read = loader.transposed_projection if f"{name}.gate_up_proj" in tensors else loader.projection
        stacked = tensors.unstack(f"{name}.gate_up_proj", name + ".{}.gate_up_proj", count)
        tensors.unstack(f"{name}.down_proj", name + ".{}.down_proj", count)

        def read_gate_and_up(expert: str) -> list[Projection]:
            modules = f"{expert}.gate_proj", f"{expert}.up_proj"
            if not stacked:
                return loader.projections(dict.fromkeys(modules, inner), width, bias=True)
            halves = read(f"{expert}.gate_up_proj", 2 * inner, width, bias=True).split(1, 1, groups=inner)
            return [half.named(module) for half, module in zip(halves, modules, strict=True)]

        def load_expert(index: int) -> Expert:
            parts = read_gate_and_up(f"{name}.{index}")
            gate_up = loader.fuse(parts, gated=True, activation="clamped_silu", stack=True)
            return gate_up, loader.fuse([read(f"{name}.{index}.down_proj", width, inner, bias=True)])

        self.experts = loader.repeated(count, load_expert)

    def __call__(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor:
        logits = ops.linear(x, self.router, norm=norm)
        return ops.experts(x, logits, self.experts, self.routing, norm=norm, residual=x)


class GptOss(llama.Llama):
    model_type, architecture = "gpt_oss", "GptOssForCausalLM"
    config_class = GptOssConfig
    config: GptOssConfig
    default_theta = 150000.0

    def __init__(self, fields: dict[str, Any]) -> None:
        has_rope = fields.get("rope_parameters") or fields.get("rope_scaling")
        super().__init__(fields if has_rope else fields | {"rope_scaling": _DEFAULT_ROPE})

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        sinks = loader.vector(f"{name}.self_attn.sinks", self.config.num_attention_heads)
        return super().load_attention(loader, name, layer, sinks=sinks)

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        return GptOssExperts(loader, f"{name}.mlp", self.config)
