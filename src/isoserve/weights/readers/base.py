"""What every checkpoint reader supplies: a config and tensors, both with Hugging Face's names.

`select.choose_reader` picks the `Reader` for a model's files. `ModelSource` asks it for the config and
for the `Tensors`, which `Loader` reads. Neither of them knows the file layout, so a new layout needs
only a `Reader` and a place in `choose_reader`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.stored import Array, Dtype, MetaTensor, Stored
from isoserve.weights.locate import ModelFiles

if TYPE_CHECKING:
    # The quantization formats import the readers.
    from isoserve.weights.quantization.base import Scheme

Rename = Callable[[str], str | None]
"""Maps a stored tensor's name to the name that the model asks for, or to None if the model ignores it."""


class Tensors(ABC):
    """A model's tensors by name, for `Loader` to read.

    The methods that are not abstract suit a source with no files behind it.
    """

    @abstractmethod
    def read(self, name: str, *shape: int) -> Array | MetaTensor:
        """Return an unquantized tensor, which must have this shape."""

    @abstractmethod
    def read_matrix(
        self, module: str, outputs: int, inputs: int, scheme: "Scheme | None"
    ) -> Stored | MetaTensor:
        """Return a linear module's weights, which may be quantized with `scheme`."""

    def read_router(
        self, module: str, experts: int, inputs: int, scheme: "Scheme | None"
    ) -> Stored | MetaTensor:
        """Return a router's weights.

        Routers are seldom quantized, even where the config doesn't exempt them. A source that has only
        the config to go by therefore gives unquantized weights.
        """
        return self.read(f"{module}.weight", experts, inputs)

    def read_embedding(
        self, module: str, vocabulary: int, width: int, scheme: "Scheme | None"
    ) -> Stored | MetaTensor:
        return self.read(f"{module}.weight", vocabulary, width)

    def read_vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return cast(Array, self.read(name, *shape)).float32().ravel()

    def read_optional(self, name: str) -> list[float]:
        """Return the numbers of a small tensor of any shape, or none if it isn't stored."""
        return []

    def unstack(self, name: str, module: str, count: int) -> bool:
        """Return whether one tensor, `name`, holds a matrix for each of `count` experts.

        If so, each expert's part can then be read as the module `module.format(expert)`. The tensors that go
        with it, such as `{name}_bias`, are cut likewise.
        """
        return False

    def __contains__(self, name: str) -> bool:
        """Return whether a file holds this tensor. The loader asks only about optional tensors."""
        return False

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """Return a tensor's shape, if a file holds it."""
        return None

    def skip(self, name: str) -> None:  # noqa: B027
        """Declare that the model has no use for this tensor, so that `finish` accepts it unread."""

    def dtype(self) -> Dtype | None:
        """Return the type in which the unquantized weights are stored, if that is known."""
        return None

    def loading(self, *, first_rank: bool, progress_bar: bool) -> AbstractContextManager[None]:
        """Enclose the loading of a model. Only the first rank shows progress and hashes every byte."""
        return nullcontext()

    def unread(self) -> "Tensors":
        """Return the same tensors with none of them read yet, for loading the model again."""
        return self

    def partial_digest(self) -> str:
        """Return a cheap digest of the tensors read, which ranks compare to check that they agree."""
        return ""

    @abstractmethod
    def finish(self) -> str:
        """Check that no tensor was overlooked, and return the weights' digest for the fingerprint."""


class Reader(ABC):
    """Reads one file layout for `ModelSource`."""

    # Whether the config may describe only the text part of a multimodal model without saying so.
    # Adapters for such a model use the module names of the whole.
    hides_multimodal_wrapper = False

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    @abstractmethod
    def read_config(self) -> dict[str, Any]:
        """Return the model's config, with the fields of a `config.json`."""

    def multimodal_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a config that describes any vision tower too.

        `fields` is from `read_config`, after overrides.
        """
        return fields

    @abstractmethod
    def scheme(self, fields: dict[str, Any]) -> "Scheme | None":
        """Return how the weights are quantized, if they are. `fields` is the config, after overrides."""

    @abstractmethod
    def open_tensors(self, rename: Rename, head_dim: int) -> Tensors:
        """Download the weights if necessary, and open them. `head_dim` is the model's, after overrides."""
