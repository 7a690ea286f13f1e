"""What the encoder families share. An encoder reads each input whole, and returns a row for each token."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal

import msgspec

from isoserve.backends.cache_layout import LayerSpec
from isoserve.backends.operations import Activation, Operations
from isoserve.errors import SetupError
from isoserve.models.base import Length, Size, parse
from isoserve.models.pooling.head import HeadLayer
from isoserve.request import PoolingMode
from isoserve.weights.identity import config_identity
from isoserve.weights.loader import Loader

Epsilon = Annotated[float, msgspec.Meta(ge=0)]
ActivationName = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "silu", "swish"]
ACTIVATIONS: dict[ActivationName, Activation] = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "swish": "silu",
}


class EncoderConfig(msgspec.Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=2**12)]
    num_attention_heads: Size
    max_position_embeddings: Length = 512

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("num_attention_heads must divide hidden_size into heads of an even size")


class Encoder(ABC):
    """Implements `Model`, as the body of a `PoolingModel`."""

    model_type: str
    architecture: str
    config_class: type[EncoderConfig]
    # A checkpoint with a head has the encoder's tensors under this prefix.
    prefix: str
    # The heads for pretraining, which no task here uses.
    unused: tuple[str, ...]
    classifier_pooling: PoolingMode = "cls"
    num_token_types = 1

    def __init__(self, fields: dict[str, Any]) -> None:
        self.config = config = parse(fields, self.config_class)
        self.vocab_size, self.head_dim = config.vocab_size, config.hidden_size // config.num_attention_heads
        self.max_length, self.identity = (
            config.max_position_embeddings,
            config_identity(config, self.model_type),
        )
        self.row_width = 8 * config.hidden_size + 2 * config.intermediate_size

    def cache_spec(self) -> list[LayerSpec]:
        return [None] * self.config.num_hidden_layers

    def fit_context(self, max_model_len: int | None) -> None:
        if (max_model_len or 0) > self.max_length:
            raise SetupError(f"This encoder has only {self.max_length} positions; lower --max-model-len.")

    def rename(self, tensor: str) -> str | None:
        name = tensor.removeprefix(f"{self.prefix}.")
        if name.startswith(self.unused) or name.endswith((".position_ids", ".token_type_ids")):
            return None
        # These are the names of the first BERT checkpoints.
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    @abstractmethod
    def load(self, loader: Loader) -> None: ...

    @abstractmethod
    def load_classifier(self, loader: Loader, labels: int, by_token: bool) -> list[HeadLayer]:
        """Return the layers that turn a pooled row, or each token's row, into the labels' logits."""

    @abstractmethod
    def forward(self, ops: Operations) -> None: ...
