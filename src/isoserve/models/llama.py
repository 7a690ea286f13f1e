"""The Llama family. The other families subclass it, and override what they do differently."""

import copy
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from isoserve.backends.cache_layout import AttentionSpec, LayerSpec, PagedSpec
from isoserve.backends.operations import Norm, Operations, Tensor
from isoserve.errors import SetupError
from isoserve.models.base import Length, Size, parse
from isoserve.models.layers.attention import Attention
from isoserve.models.layers.decoder import AttentionBlock, DecoderLayer, MlpBlock
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.layers.rope import LongRope, Rope
from isoserve.models.vision.base import ImageInputs
from isoserve.weights.identity import config_identity
from isoserve.weights.loader import Loader
from isoserve.weights.memory_estimator import MemoryEstimator, NominalBackend

# The limit on layers times experts. It is far above any real model's, and keeps `inspect` quick.
_MAX_MLPS = 2**16


class LlamaConfig(msgspec.Struct):
    """The fields of `config.json` that decide the logits, with transformers' defaults.

    Every field is covered by the fingerprint. A new field's default must behave as the code did without it.
    """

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
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_dim % 2 or not self.head_dim:
            raise ValueError("rotary positions need an even head_dim")
        experts, top_k, _ = self.moe_sizes()
        if top_k > experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")
        if self.num_hidden_layers * experts > _MAX_MLPS:
            raise ValueError(f"num_hidden_layers times the number of experts exceeds {_MAX_MLPS}")

    def moe_sizes(self) -> tuple[int, int, int]:
        """Return the number of experts in a layer, the number for each token, and their inner width."""
        return 1, 1, 0

    def window(self, layer: int) -> int:
        """Return how many positions a token sees in this layer, or 0 if it sees all earlier ones."""
        return 0

    def layer_spec(self, layer: int) -> LayerSpec:
        """Return what this layer keeps in the cache."""
        return AttentionSpec(self.num_key_value_heads, self.head_dim, self.window(layer))


class Llama:
    """A decoder with RMS norms, RoPE, grouped-query attention and gated MLPs. It implements `Model`.

    A subclass sets `model_type`, `architecture` and `config_class`, and overrides the `load_` methods
    for the blocks that differ.
    """

    model_type, architecture = "llama", "LlamaForCausalLM"
    config_class: type[LlamaConfig] = LlamaConfig
    attention_class: type[Attention] = Attention
    default_theta = 10000.0
    # The share of each head that RoPE rotates, in a family whose configs can set that.
    default_rotary_factor: float | None = None
    # This is added to each norm's weights.
    norm_offset = 0.0
    logit_cap = 0.0
    # As the body of a `PoolingModel`, it has no language head, and returns its rows.
    generates = True
    # `ModelSource` sets this if the model has a vision tower.
    images: ImageInputs | None = None

    def __init__(self, fields: dict[str, Any]) -> None:
        self.config = config = parse(fields, self.config_class)
        theta = self.default_theta if fields.get("rope_theta") is None else fields["rope_theta"]
        self.rope = Rope.from_config(
            fields | {"rope_theta": theta}, config.max_position_embeddings, self.default_rotary_factor
        )
        self.rope.rotary_size(config.head_dim)
        if not any(isinstance(spec, PagedSpec) for spec in self.cache_spec()):
            raise SetupError("A model without any attention layer isn't supported; use a hybrid model.")
        self.vocab_size, self.head_dim = config.vocab_size, config.head_dim
        self.max_length = self.context_length = self.rope.max_length(config.max_position_embeddings)
        heads, (_, top_k, inner) = config.num_attention_heads + config.num_key_value_heads, config.moe_sizes()
        self.row_width = 4 * config.hidden_size + 2 * heads * config.head_dim + 2 * config.intermediate_size
        self.row_width += 2 * top_k * (inner + config.hidden_size) if inner else 0
        self.identity = f"{config_identity(config, self.model_type)} {self.rope.identity}"

    @property
    def parameters(self) -> int:
        estimator, meta_model = MemoryEstimator(NominalBackend(), "float32", "float32"), copy.copy(self)
        meta_model.load(estimator)
        return estimator.parameters

    def fit_context(self, max_model_len: int | None) -> None:
        if isinstance(self.rope, LongRope):
            # As in vLLM, the default is the original length, since the long factors harm short prompts.
            original = self.rope.original_max_position_embeddings
            if not max_model_len:
                self.max_length = min(self.max_length, original)
            self.rope = msgspec.structs.replace(self.rope, long=(max_model_len or 0) > original)
            self.identity += f" long={self.rope.long}"
        self.context_length = max_model_len or self.max_length

    def cache_spec(self) -> list[LayerSpec]:
        specs = (self.config.layer_spec(layer) for layer in range(self.config.num_hidden_layers))
        return [
            replace(spec, sees_ahead=True)
            if isinstance(spec, AttentionSpec) and self.images and self.sees_whole_images(spec)
            else spec
            for spec in specs
        ]

    def sees_whole_images(self, spec: AttentionSpec) -> bool:
        """Return whether an image's tokens attend to the whole image in a layer of this kind."""
        return False

    def rename(self, tensor: str) -> str | None:
        return tensor

    def in_prediction_layer(self, tensor: str, count: int) -> bool:
        """Return whether a tensor is in one of the `count` prediction layers after the decoder's own."""
        layer = re.match(r"model\.layers\.(\d{1,9})\.", tensor)
        return bool(layer and 0 <= int(layer[1]) - self.config.num_hidden_layers < count)

    def rope_of(self, layer: int) -> Rope | None:
        return self.rope

    def embedding_scale(self, loader: Loader) -> float:
        return 1.0

    def load_norm(self, loader: Loader, name: str, width: int | None = None) -> Norm:
        return loader.norm(name, width or self.config.hidden_size, self.config.rms_norm_eps, self.norm_offset)

    def load_qk_norms(self, loader: Loader, attention: str) -> tuple[Norm, Norm]:
        query, key = (self.load_norm(loader, f"{attention}.{x}_norm", self.config.head_dim) for x in "qk")
        return query, key

    def attention_sizes(self) -> dict[str, Any]:
        config = self.config
        return {
            "width": config.hidden_size,
            "heads": config.num_attention_heads,
            "kv_heads": config.num_key_value_heads,
            "head_size": config.head_dim,
        }

    def load_attention(self, loader: Loader, name: str, layer: int, **options: Any) -> AttentionBlock:
        options = self.attention_sizes() | {"bias": self.config.attention_bias} | options
        return self.attention_class(loader, f"{name}.self_attn", **options)

    def load_mlp(self, loader: Loader, name: str, layer: int, **options: Any) -> MlpBlock:
        width, inner = self.config.hidden_size, self.config.intermediate_size
        return GatedMlp(loader, f"{name}.mlp", width=width, inner=inner, bias=self.config.mlp_bias, **options)

    def load_layer(self, loader: Loader, name: str, layer: int) -> DecoderLayer:
        return DecoderLayer(
            self.load_norm(loader, f"{name}.input_layernorm"),
            self.load_attention(loader, name, layer),
            self.load_norm(loader, f"{name}.post_attention_layernorm"),
            self.load_mlp(loader, name, layer),
        )

    def load_layers(self, loader: Loader) -> None:
        self.layers = [
            self.load_layer(loader, f"model.layers.{i}", i) for i in range(self.config.num_hidden_layers)
        ]

    def load(self, loader: Loader) -> None:
        config = self.config
        sizes = config.vocab_size, config.hidden_size
        if self.generates:
            self.embedding, self.head = loader.embedding_and_head(
                "model.embed_tokens", "lm_head", *sizes, tied=config.tie_word_embeddings
            )
        else:
            self.embedding = loader.embedding("model.embed_tokens", *sizes)
        self.scale = self.embedding_scale(loader)
        self.load_layers(loader)
        self.norm = self.load_norm(loader, "model.norm")

    def _cos_sin(self, ops: Operations, rope: Rope | None) -> Tensor:
        if not rope:
            return ops.rope_cos_sin(np.empty(0, np.float32))
        frequencies = rope.frequencies(self.config.head_dim)
        axes = self.images.rope_axes(len(frequencies)) if self.images else ()
        return ops.rope_cos_sin(frequencies, rope.cos_sin_scale(), axes)

    def run_layers(self, ops: Operations, x: Tensor) -> Tensor:
        """Take the embeddings through every layer, and return the logits rows."""
        ropes = [self.rope_of(index) for index in range(len(self.layers))]
        cos_sin = {rope: self._cos_sin(ops, rope) for rope in dict.fromkeys(ropes)}
        last = max(index for index, layer in enumerate(self.layers) if layer.attention)
        for index, layer in enumerate(self.layers):
            if layer.attention:
                x = layer.attention(ops, x, layer.attention_norm, cos_sin[ropes[index]], index, index == last)
            if layer.mlp:
                x = layer.mlp(ops, x, layer.mlp_norm)
            if self.images and index + 1 < self.images.num_levels:
                ops.place_images(x, index + 1)
        return x

    def forward(self, ops: Operations) -> None:
        x = ops.embed(self.embedding, self.scale)
        if self.images:
            ops.place_images(x, 0)
        x = self.run_layers(ops, x)
        if self.generates:
            ops.sample(x, self.head, norm=self.norm, logit_cap=self.logit_cap)
        else:
            ops.return_rows(ops.normalize(x, self.norm))
