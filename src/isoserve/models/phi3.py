"""Phi-3 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE."""

from typing import Annotated, Any

import msgspec

from isoserve.backends.operations import Linear
from isoserve.models import llama, mistral
from isoserve.models.base import Length, Size
from isoserve.models.layers.attention import Attention
from isoserve.models.layers.decoder import MlpBlock
from isoserve.weights.loader import Loader


class Phi3Config(mistral.MistralConfig):
    num_key_value_heads: Size = 0
    max_position_embeddings: Length = 4096
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    sliding_window: Length | None = None
    lm_head_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lm_head_bias:
            raise ValueError("lm_head_bias isn't supported")


class FusedAttention(Attention):
    """Attention whose checkpoint has the queries, keys and values in one matrix, `qkv_proj`."""

    def load_qkv(self, loader: Loader, name: str, width: int, bias: bool) -> Linear:
        stored = loader.projection(f"{name}.qkv_proj", sum(self.widths), width, bias=bias)
        return loader.fuse(stored.split(*self.widths), split=self.split)


class Phi3(llama.Llama):
    model_type, architecture = "phi3", "Phi3ForCausalLM"
    config_class = Phi3Config
    attention_class = FusedAttention
    default_rotary_factor = 1.0

    def __init__(self, fields: dict[str, Any]) -> None:
        key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        if isinstance(rope := fields.get(key), dict):
            # Early configs call LongRoPE "su" or "yarn", and all have its original length at their top level.
            kind = rope.get("rope_type") or rope.get("type")
            length_key = "original_max_position_embeddings"
            original = fields.get(length_key) or rope.get(length_key, 4096)
            if kind in ("su", "yarn", "longrope"):
                fields = fields | {key: rope | {"rope_type": "longrope", length_key: original}}
        super().__init__(fields)

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        return super().load_mlp(loader, name, layer, names=("gate_up_proj", "down_proj"))
