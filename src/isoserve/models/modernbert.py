"""ModernBERT: an encoder with RoPE, gated MLPs, norms before each block, and a window in most layers."""

from typing import Annotated, Any, Literal

import msgspec

from isoserve.backends.operations import Norm, Operations
from isoserve.models.base import Size, check_layer_list
from isoserve.models.encoder import ACTIVATIONS, ActivationName, Encoder, EncoderConfig, Epsilon
from isoserve.models.layers.encoder_attention import EncoderAttention
from isoserve.models.layers.mlp import GatedMlp
from isoserve.models.layers.rope import Rope, ropes_by_layer_type
from isoserve.models.pooling import head
from isoserve.weights.loader import Loader


class ModernBertConfig(EncoderConfig, kw_only=True):
    hidden_activation: ActivationName = "gelu"
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Annotated[int, msgspec.Meta(ge=2, le=2**24)] = 128
    global_attn_every_n_layers: Size = 3
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "silu"] = "gelu"
    classifier_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layer_list("layer_types", self.layer_types, self.num_hidden_layers)

    def is_local(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return layer % self.global_attn_every_n_layers != 0


class ModernBert(Encoder):
    model_type, architecture = "modernbert", "ModernBertModel"
    config_class = ModernBertConfig
    config: ModernBertConfig
    prefix, unused = "model", ("decoder.",)

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.classifier_pooling = self.config.classifier_pooling
        thetas = fields.get("global_rope_theta") or 160000.0, fields.get("local_rope_theta") or 10000.0
        # For the global layers, and then for the local ones.
        self.ropes = [
            Rope.from_config(
                {"rope_theta": theta, "rope_parameters": own, "rope_scaling": fields.get("rope_scaling")},
                self.max_length,
            )
            for theta, own in zip(thetas, ropes_by_layer_type(fields.get("rope_parameters")), strict=True)
        ]
        self.identity += "".join(f" {rope.identity}" for rope in self.ropes)

    def _load_norm(self, loader: Loader, name: str) -> Norm:
        return loader.layer_norm(name, self.config.hidden_size, self.config.norm_eps, self.config.norm_bias)

    def load(self, loader: Loader) -> None:
        config, width = self.config, self.config.hidden_size
        self.embedding = loader.embedding("embeddings.tok_embeddings", config.vocab_size, width)
        self.first_norm, self.layers = self._load_norm(loader, "embeddings.norm"), []
        for index in range(config.num_hidden_layers):
            name, heads, inner = f"layers.{index}", config.num_attention_heads, config.intermediate_size
            attention_norm = self._load_norm(loader, f"{name}.attn_norm") if index else None
            attention = EncoderAttention(
                loader, f"{name}.attn", ["Wqkv"], "Wo", width=width, heads=heads, bias=config.attention_bias
            )
            activation = ACTIVATIONS[config.hidden_activation]
            mlp = GatedMlp(
                loader,
                f"{name}.mlp",
                width=width,
                inner=inner,
                bias=config.mlp_bias,
                activation=activation,
                names=("Wi", "Wo"),
            )
            self.layers.append((attention_norm, attention, self._load_norm(loader, f"{name}.mlp_norm"), mlp))
        self.last_norm = self._load_norm(loader, "final_norm")
        # A checkpoint for masked words has the classifier's hidden layer too.
        for name in ("dense.weight", "dense.bias", "norm.weight", "norm.bias"):
            loader.tensors.skip(f"head.{name}")

    def load_classifier(self, loader: Loader, labels: int, by_token: bool) -> list[head.HeadLayer]:
        config, width = self.config, self.config.hidden_size
        return [
            head.Dense.load(loader, "head.dense", width, width, bias=config.classifier_bias),
            head.gelu if config.classifier_activation == "gelu" else head.silu,
            head.LayerNorm(self._load_norm(loader, "head.norm")),
            head.Dense.load(loader, "classifier", labels, width),
        ]

    def forward(self, ops: Operations) -> None:
        x = ops.normalize(ops.embed(self.embedding), self.first_norm)
        angles = [
            ops.rope_cos_sin(rope.frequencies(self.head_dim), rope.cos_sin_scale()) for rope in self.ropes
        ]
        for index, (attention_norm, attention, mlp_norm, mlp) in enumerate(self.layers):
            local = self.config.is_local(index)
            reach = self.config.local_attention // 2 if local else 0
            x = mlp(ops, attention(ops, x, attention_norm, cos_sin=angles[local], reach=reach), mlp_norm)
        ops.return_rows(ops.normalize(x, self.last_norm))
