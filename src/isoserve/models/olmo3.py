"""OLMo 3: each norm comes after its block, and only the full-attention layers scale RoPE."""

from typing import Annotated, Any

import msgspec

from isoserve.models import llama, mistral
from isoserve.models.base import Length, Size
from isoserve.models.layers.attention import AttentionNormedAcrossHeads
from isoserve.models.layers.decoder import DecoderLayer
from isoserve.models.layers.rope import Rope, ropes_by_layer_type
from isoserve.weights.loader import Loader


class Olmo3Config(mistral.MistralConfig):
    num_key_value_heads: Size = 0
    max_position_embeddings: Length = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0


class Olmo3(llama.Llama):
    model_type, architecture = "olmo3", "Olmo3ForCausalLM"
    config_class = Olmo3Config
    config: Olmo3Config
    attention_class = AttentionNormedAcrossHeads
    default_theta = 5e5

    def __init__(self, fields: dict[str, Any]) -> None:
        full, local = ropes_by_layer_type(fields.get("rope_parameters"))
        super().__init__(fields | {"rope_parameters": full})
        self.local_rope = Rope.from_config(
            {"rope_theta": self.rope.rope_theta, "rope_parameters": local}, self.max_length
        )
        self.identity += f" {self.local_rope.identity}"

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if self.config.slides(layer) else self.rope

    def load_layer(self, loader: Loader, name: str, layer: int) -> DecoderLayer:
        after_attention, after_mlp = (
            self.load_norm(loader, f"{name}.post_{block}_layernorm") for block in ("attention", "feedforward")
        )
        attention = self.load_attention(
            loader, name, layer, epsilon=self.config.rms_norm_eps, post_norm=after_attention
        )
        return DecoderLayer(None, attention, None, self.load_mlp(loader, name, layer, post_norm=after_mlp))
