"""Qwen3.5 and Qwen3.6: Qwen3-Next with separate input projections, dense or with experts."""

from typing import Any

from isoserve.backends.recurrent import RecurrentSpec
from isoserve.models import llama, qwen3_next
from isoserve.models.base import Size
from isoserve.weights.loader import Loader
from isoserve.weights.multimodal import text_name
from isoserve.weights.projection import Projection


class Qwen35Config(qwen3_next.Qwen3NextConfig):
    num_key_value_heads: Size = 4

    def moe_sizes(self) -> tuple[int, int, int]:
        return 1, 1, 0

    def has_experts(self, layer: int) -> bool:
        return False


class Qwen35MoeConfig(qwen3_next.Qwen3NextConfig):
    num_experts: Size = 256
    num_experts_per_tok: Size = 8


class Qwen35(qwen3_next.Qwen3Next):
    model_type, architecture = "qwen3_5_text", "Qwen3_5ForCausalLM"
    config_class: type[llama.LlamaConfig] = Qwen35Config

    def rename(self, tensor: str) -> str | None:
        # transformers saves the text model by itself under the names that it has inside the whole.
        name = text_name(tensor)
        return name and super().rename(name)

    def read_delta_inputs(self, loader: Loader, name: str, spec: RecurrentSpec) -> list[Projection]:
        sizes = {"qkv": spec.channels, "a": spec.heads, "b": spec.heads, "z": spec.heads * spec.value_size}
        modules = {f"{name}.in_proj_{part}": size for part, size in sizes.items()}
        return loader.projections(modules, self.config.hidden_size)


class Qwen35Moe(Qwen35):
    model_type, architecture = "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"
    config_class = Qwen35MoeConfig

    def __init__(self, fields: dict[str, Any]) -> None:
        # Every layer has experts, whose weights are always normalized, whatever the config says.
        fixed = {
            "mlp_only_layers": (),
            "decoder_sparse_step": 1,
            "norm_topk_prob": True,
            "intermediate_size": 1,
        }
        super().__init__(fields | fixed)
