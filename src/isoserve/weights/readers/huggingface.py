"""Reads the Hugging Face layout: `config.json`, and `model.safetensors` or its shards."""

from typing import Any

from isoserve.weights.quantization import find_scheme
from isoserve.weights.quantization.base import Scheme
from isoserve.weights.readers.base import Reader, Rename, Tensors
from isoserve.weights.readers.safetensors import SINGLE, Checkpoint, fetch_weights

CONFIG = "config.json"


class HuggingFaceReader(Reader):
    """The default `Reader`. Its files already use the names that models ask for."""

    def read_config(self) -> dict[str, Any]:
        return self.files.read_config(CONFIG)

    def scheme(self, fields: dict[str, Any]) -> Scheme | None:
        return find_scheme(fields, self.files.folder)

    def open_tensors(self, rename: Rename, head_dim: int) -> Tensors:
        return Checkpoint(fetch_weights(self.files, SINGLE), rename=rename)
