"""The options of a request for a vector or a score."""

from typing import Self

import msgspec

from isoserve.request import PoolingTask


class PoolingParams(msgspec.Struct, kw_only=True):
    """Like vLLM's class of the same name. None means the model's default."""

    # Whether an embedding is scaled to a length of 1, and whether logits become probabilities.
    use_activation: bool | None = None
    # How many of an embedding's first values to keep.
    dimensions: int | None = None
    task: PoolingTask | None = None

    def clone(self) -> Self:
        return msgspec.structs.replace(self)
