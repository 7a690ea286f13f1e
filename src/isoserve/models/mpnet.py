"""MPNet, which is RoBERTa with T5's bias by distance and without token types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.models import bert
from isoserve.weights.loader import Loader

_NUM_BUCKETS, _MAX_DISTANCE = 32, 128


def _bucket(distance: int) -> int:
    """Each direction has a bucket for each distance below 8, and then one for each doubling of its square."""
    size = abs(distance)
    bucket = size if size < 8 else min(15, 7 + (size * size // 64).bit_length())
    return bucket + (_NUM_BUCKETS // 2 if distance > 0 else 0)


class MpNet(bert.Roberta):
    model_type, architecture = "mpnet", "MPNetModel"
    prefix = "mpnet"
    names = bert.LayerNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def __init__(self, fields: dict[str, Any]) -> None:
        # transformers takes the padding token to be 1, whatever the config says.
        super().__init__(fields | {"type_vocab_size": 0, "pad_token_id": 1})

    def load_biases(self, loader: Loader) -> NDArray[np.float32]:
        shape = _NUM_BUCKETS, self.config.num_attention_heads
        # The memory estimator gives no values, for which `resize` puts zeros.
        by_bucket = np.resize(loader.vector("encoder.relative_attention_bias.weight", *shape), shape)
        buckets = [_bucket(distance) for distance in range(-_MAX_DISTANCE, _MAX_DISTANCE + 1)]
        return np.ascontiguousarray(by_bucket[buckets].T)
