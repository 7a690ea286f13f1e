"""BERT, and RoBERTa and XLM-RoBERTa, which number their positions from after the padding token."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.operations import Operations, Tensor
from isoserve.errors import SetupError
from isoserve.models.base import Count
from isoserve.models.encoder import ACTIVATIONS, ActivationName, Encoder, EncoderConfig, Epsilon
from isoserve.models.layers.encoder_attention import EncoderAttention
from isoserve.models.layers.mlp import Mlp
from isoserve.models.pooling import head
from isoserve.weights.loader import Loader


class BertConfig(EncoderConfig, kw_only=True):
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class LayerNames(NamedTuple):
    """A checkpoint's names for the list of layers, and for the modules in each."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    mlp_norm: str = "output.LayerNorm"


class BertLayer:
    """A layer whose norms come after each residual is added."""

    def __init__(self, loader: Loader, name: str, config: BertConfig, names: LayerNames) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.attention = EncoderAttention(
            loader, name, names.qkv, names.output, width=width, heads=config.num_attention_heads, bias=True
        )
        activation = ACTIVATIONS[config.hidden_act]
        self.mlp = Mlp(
            loader, name, width=width, inner=inner, bias=True, activation=activation, names=names.mlp
        )
        self.attention_norm, self.mlp_norm = (
            loader.layer_norm(f"{name}.{norm}", width, config.layer_norm_eps)
            for norm in (names.attention_norm, names.mlp_norm)
        )

    def __call__(self, ops: Operations, x: Tensor, biases: NDArray[np.float32] | None) -> Tensor:
        x = ops.normalize(self.attention(ops, x, biases=biases), self.attention_norm)
        return ops.normalize(self.mlp(ops, x, None), self.mlp_norm)


class Bert(Encoder):
    model_type, architecture = "bert", "BertModel"
    config_class: type[BertConfig] = BertConfig
    config: BertConfig
    prefix = "bert"
    unused: tuple[str, ...] = ("cls.", "lm_head.")
    names = LayerNames()
    # The classifier's hidden layer, its activation and its output layer.
    classifier: tuple[str, head.HeadLayer, str] = "pooler.dense", head.tanh, "classifier"

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self.num_token_types = max(1, self.config.type_vocab_size)
        self.max_length -= self.first_position()
        if self.max_length < 1:
            raise SetupError("max_position_embeddings leaves no position for a token; repair config.json.")

    def first_position(self) -> int:
        return 0

    def load_biases(self, loader: Loader) -> NDArray[np.float32] | None:
        """Return the biases by distance that every layer's attention adds to its scores."""
        return None

    def load(self, loader: Loader) -> None:
        config, width = self.config, self.config.hidden_size

        def table(name: str, rows: int) -> NDArray[np.float32]:
            return loader.vector(f"embeddings.{name}_embeddings.weight", rows, width).reshape(-1, width)

        self.embedding = loader.embedding("embeddings.word_embeddings", config.vocab_size, width)
        self.positions = table("position", config.max_position_embeddings)[self.first_position() :]
        self.token_types = table("token_type", config.type_vocab_size) if config.type_vocab_size else None
        self.norm = loader.layer_norm("embeddings.LayerNorm", width, config.layer_norm_eps)
        self.biases = self.load_biases(loader)
        self.layers = [
            BertLayer(loader, f"{self.names.layers}.{index}", config, self.names)
            for index in range(config.num_hidden_layers)
        ]
        # Only BERT's classifier reads the pooler, but most checkpoints have one.
        loader.tensors.skip("pooler.dense.weight")
        loader.tensors.skip("pooler.dense.bias")

    def load_classifier(self, loader: Loader, labels: int, by_token: bool) -> list[head.HeadLayer]:
        (hidden, activation, output), width = self.classifier, self.config.hidden_size
        if by_token:
            return [head.Dense.load(loader, "classifier", labels, width)]
        return [
            head.Dense.load(loader, hidden, width, width),
            activation,
            head.Dense.load(loader, output, labels, width),
        ]

    def forward(self, ops: Operations) -> None:
        words = ops.embed(self.embedding, token_types=self.token_types)
        x = ops.normalize(ops.combine(words, residual=ops.embed_positions(self.positions)), self.norm)
        for layer in self.layers:
            x = layer(ops, x, self.biases)
        ops.return_rows(x)


class RobertaConfig(BertConfig, kw_only=True):
    pad_token_id: Count = 1


class Roberta(Bert):
    model_type, architecture = "roberta", "RobertaModel"
    config_class = RobertaConfig
    config: RobertaConfig
    prefix = "roberta"
    classifier = "classifier.dense", head.tanh, "classifier.out_proj"

    def first_position(self) -> int:
        return self.config.pad_token_id + 1


class XlmRoberta(Roberta):
    model_type, architecture = "xlm-roberta", "XLMRobertaModel"
