"""What the engine asks of a model family."""

from collections.abc import Sized
from typing import Annotated, Any, Protocol

import msgspec

from isoserve.backends.cache_layout import LayerSpec
from isoserve.backends.operations import Operations
from isoserve.backends.recurrent import MAX_KERNEL_SIZE
from isoserve.weights.fields import parse as parse
from isoserve.weights.loader import Loader

# Types for the fields of a config, with bounds that no real model reaches.
Size = Annotated[int, msgspec.Meta(gt=0, le=2**20)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**20)]
Length = Annotated[int, msgspec.Meta(gt=0, le=2**24)]
Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e30)]
KernelSize = Annotated[int, msgspec.Meta(gt=0, le=MAX_KERNEL_SIZE)]


def check_layer_list(name: str, entries: Sized | None, num_layers: int) -> None:
    if entries is not None and len(entries) < num_layers:
        raise ValueError(f"{name} needs an entry for each layer")


def check_expert_groups(experts: int, top: int, groups: int, top_groups: int) -> None:
    size, uneven = divmod(experts, groups)
    if uneven or top_groups > groups or top_groups * size < top:
        raise ValueError("n_group and topk_group don't fit n_routed_experts and num_experts_per_tok")


def step_limits(fields: dict[str, Any]) -> Any:
    """Return a config's `time_step_limit`. transformers 5 saves an infinity as an object, to keep to JSON."""
    if not isinstance(limits := fields.get("time_step_limit"), list):
        return limits
    return [float("inf") if each == {"__float__": "Infinity"} else each for each in limits]


class Model(Protocol):
    """A model family. It is made from the config alone, so sizes can be checked before weights are read.

    `ModelSource` makes it and calls `load`. A back end then calls `forward` once, to record the pass.
    The registry finds any class in this package that sets `model_type` and `architecture` as in
    `config.json`.
    """

    vocab_size: int
    head_dim: int
    max_length: int
    # Roughly how many activations a step holds for each of its rows, for estimating memory.
    row_width: int

    @property
    def identity(self) -> str:
        """The text that stands for the config in the fingerprint. See `weights/identity.py`."""

    def cache_spec(self) -> list[LayerSpec]:
        """Return what each layer keeps in the KV cache."""

    def fit_context(self, max_model_len: int | None) -> None:
        """Fix what depends on the context length, such as LongRoPE. None asks for the model's default."""

    def rename(self, tensor: str) -> str | None:
        """Return the name by which the model asks for a stored tensor, or None if it has no use for it."""

    def load(self, loader: Loader) -> None:
        """Ask the loader for every weight. It may run on meta tensors, so it must not look at values."""

    def forward(self, ops: Operations) -> None:
        """Describe the forward pass by calling `ops`."""
