"""SmolLM3: Llama with no RoPE in every fourth layer."""

from isoserve.models import llama, mistral
from isoserve.models.base import Length, Size, check_layer_list
from isoserve.models.layers.rope import Rope


class SmolLM3Config(mistral.MistralConfig):
    num_key_value_heads: Size = 4
    max_position_embeddings: Length = 32768
    tie_word_embeddings: bool = True
    sliding_window: Length | None = None
    use_sliding_window: bool = False
    # Despite its name, this has a 1 for each layer that does use RoPE.
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: Size = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_list("no_rope_layers", self.no_rope_layers, self.num_hidden_layers)

    def has_rope(self, layer: int) -> bool:
        return bool(
            self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        )

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.has_rope(layer)


class SmolLM3(llama.Llama):
    model_type, architecture = "smollm3", "SmolLM3ForCausalLM"
    config_class = SmolLM3Config
    config: SmolLM3Config
    default_theta = 2e6

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope if self.config.has_rope(layer) else None
