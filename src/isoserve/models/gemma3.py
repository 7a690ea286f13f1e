"""Gemma 3's text model: norms on both sides of each block, and mostly local attention with its own RoPE."""

import math
from typing import Any, Literal

from isoserve.backends.cache_layout import AttentionSpec
from isoserve.backends.stored import rounded
from isoserve.models import llama, mistral
from isoserve.models.base import Positive, Size
from isoserve.models.layers.decoder import DecoderLayer
from isoserve.models.layers.rope import Rope, ropes_by_layer_type
from isoserve.weights.loader import Loader


class Gemma3TextConfig(mistral.MistralConfig):
    """Every size has a default, because the larger models' configs leave out the fields that equal it."""

    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 6
    rope_local_base_freq: Positive = 10000
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0


class Gemma3(llama.Llama):
    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    config_class = Gemma3TextConfig
    config: Gemma3TextConfig
    default_theta = 1e6
    norm_offset = 1.0

    def __init__(self, fields: dict[str, Any]) -> None:
        # transformers never reads Gemma's `hidden_act`.
        full, local = ropes_by_layer_type(fields.get("rope_parameters"))
        super().__init__(fields | {"rope_parameters": full, "hidden_act": None})
        self.max_length = self.config.max_position_embeddings
        self.local_rope = Rope.from_config(
            {"rope_theta": self.config.rope_local_base_freq, "rope_parameters": local}, self.max_length
        )
        self.identity += f" {self.local_rope.identity}"

    def sees_whole_images(self, spec: AttentionSpec) -> bool:
        return True

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if self.config.slides(layer) else self.rope

    def embedding_scale(self, loader: Loader) -> float:
        return rounded(math.sqrt(self.config.hidden_size), loader.dtype)

    def load_layer(self, loader: Loader, name: str, layer: int) -> DecoderLayer:
        before_attention, after_attention, before_mlp, after_mlp = (
            self.load_norm(loader, f"{name}.{place}_layernorm")
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        attention = self.load_attention(
            loader,
            name,
            layer,
            scale=1 / math.sqrt(self.config.query_pre_attn_scalar),
            qk_norms=self.load_qk_norms(loader, f"{name}.self_attn"),
            post_norm=after_attention,
        )
        mlp = self.load_mlp(loader, name, layer, activation="gelu", post_norm=after_mlp)
        return DecoderLayer(before_attention, attention, before_mlp, mlp)
