"""Mistral: Llama with a sliding window."""

from typing import Literal

from isoserve.models import llama
from isoserve.models.base import Length, Size, check_layer_list


class MistralConfig(llama.LlamaConfig):
    num_key_value_heads: Size = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_list("layer_types", self.layer_types, self.num_hidden_layers)

    def slides_by_default(self, layer: int) -> bool:
        """Return whether this layer has a sliding window, when the config has no `layer_types`."""
        return True

    def slides(self, layer: int) -> bool:
        return (
            self.layer_types[layer] == "sliding_attention"
            if self.layer_types
            else self.slides_by_default(layer)
        )

    def window(self, layer: int) -> int:
        return (self.sliding_window or 0) if self.slides(layer) else 0


class Mistral(llama.Llama):
    model_type, architecture = "mistral", "MistralForCausalLM"
    config_class = MistralConfig
