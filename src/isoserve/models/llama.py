"""The Llama family."""

from typing import Annotated, Any, Literal

import msgspec

from isoserve.backends.base import CacheShape, Dtype, Operations
from isoserve.errors import SetupError
from isoserve.models.base import Length, Size, parse
from isoserve.models.blocks import Attention, GatedMlp
from isoserve.models.rope import Rope
from isoserve.weights.loader import Loader


class Shape(msgspec.Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size = 0
    head_dim: Size = 0
    max_position_embeddings: Length = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads


class Layer:
    def __init__(self, loader: Loader, name: str, shape: Shape) -> None:
        width = shape.hidden_size
        self.attention_norm = loader.norm(f"{name}.input_layernorm", width, shape.rms_norm_eps)
        self.attention = Attention(
            loader,
            f"{name}.self_attn",
            width=width,
            heads=shape.num_attention_heads,
            kv_heads=shape.num_key_value_heads,
            head_size=shape.head_dim,
            bias=shape.attention_bias,
        )
        self.mlp_norm = loader.norm(f"{name}.post_attention_layernorm", width, shape.rms_norm_eps)
        self.mlp = GatedMlp(
            loader, f"{name}.mlp", width=width, inner=shape.intermediate_size, bias=shape.mlp_bias
        )


class Llama:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.shape = shape = parse(fields, Shape)
        if shape.num_attention_heads % shape.num_key_value_heads:
            raise SetupError("num_key_value_heads must divide num_attention_heads; repair config.json.")
        if shape.head_dim % 2 or not shape.head_dim:
            raise SetupError("Rotary positions need an even head_dim; repair config.json.")
        self.rope = Rope.of(fields, shape.max_position_embeddings)
        self.vocab_size = shape.vocab_size
        self.max_length = self.rope.max_length(shape.max_position_embeddings)
        heads = shape.num_attention_heads + shape.num_key_value_heads
        layer = 2 * heads * shape.head_dim + 3 * shape.intermediate_size
        tables = 1 if shape.tie_word_embeddings else 2
        self.parameters = shape.hidden_size * (shape.num_hidden_layers * layer + tables * shape.vocab_size)
        self.row_width = 4 * shape.hidden_size + 2 * heads * shape.head_dim + 2 * shape.intermediate_size
        self.identity = f"{shape} {self.rope}"

    def cache_shape(self, dtype: Dtype) -> CacheShape:
        return CacheShape(
            self.shape.num_hidden_layers, self.shape.num_key_value_heads, self.shape.head_dim, dtype
        )

    def load(self, loader: Loader) -> None:
        shape = self.shape
        self.embedding, self.head = loader.embedding_and_head(
            "model.embed_tokens",
            "lm_head",
            shape.vocab_size,
            shape.hidden_size,
            tied=shape.tie_word_embeddings,
        )
        self.layers = [Layer(loader, f"model.layers.{i}", shape) for i in range(shape.num_hidden_layers)]
        self.norm = loader.norm("model.norm", shape.hidden_size, shape.rms_norm_eps)

    def forward(self, ops: Operations) -> None:
        x = ops.embed(self.embedding)
        angles = ops.angles(self.rope.frequencies(self.shape.head_dim))
        for index, layer in enumerate(self.layers):
            x = layer.attention(ops, x, layer.attention_norm, angles, index, last=layer is self.layers[-1])
            x = layer.mlp(ops, x, layer.mlp_norm)
        ops.sample(x, self.head, norm=self.norm)
