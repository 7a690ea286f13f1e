"""The `Reader` for GGUF files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from isoserve.backends.blocks import BLOCK_SIZES, BlockCode
from isoserve.config import Config
from isoserve.weights.locate import ModelFiles
from isoserve.weights.quantization.base import Layout, Scheme
from isoserve.weights.readers.base import Reader, Rename, Tensors
from isoserve.weights.readers.gguf.config import ARCHITECTURES, translate_config
from isoserve.weights.readers.gguf.header import read_header
from isoserve.weights.readers.gguf.hyperparameters import Hyperparameters
from isoserve.weights.readers.gguf.names import TensorNames
from isoserve.weights.readers.gguf.tensors import PLAIN_TYPES, GgufTensors
from isoserve.weights.readers.safetensors import Checkpoint


class _GgufScheme:
    """Implements `Scheme`. The file's header gives each module's type."""

    names: tuple[str, ...] = ("gguf",)
    identity = "gguf"

    def __init__(self, tensors: TensorNames) -> None:
        self._tensors = tensors

    def layout(self, module: str) -> Layout | None:
        place = self._tensors.find(f"{module}.weight")
        if place and place.entry.type in BLOCK_SIZES:
            return Layout(cast(BlockCode, place.entry.type), None)
        return None

    def read(self, tensors: Checkpoint, module: str, outputs: int, inputs: int) -> None:
        """This does nothing, because `GgufTensors` reads quantized matrices itself."""


class GgufReader(Reader):
    """Reads a model from `parts`, which are one GGUF file or the parts of a split one."""

    def __init__(self, parts: Sequence[Path], config: Config) -> None:
        super().__init__(ModelFiles(str(parts[0].parent), None, config, ()))
        self._header = read_header(parts)
        self._hparams = Hyperparameters.read(self._header, ARCHITECTURES)

    def read_config(self) -> dict[str, Any]:
        fields = translate_config(self._header)
        return fields | {"dtype": GgufTensors(self._header, self._hparams).dtype()}

    def scheme(self, fields: dict[str, Any]) -> Scheme | None:
        is_plain = all(entry.type in PLAIN_TYPES for entry in self._header.entries.values())
        return None if is_plain else _GgufScheme(TensorNames(self._header, self._hparams))

    def open_tensors(self, rename: Rename, head_dim: int) -> Tensors:
        return GgufTensors(self._header, self._hparams)
