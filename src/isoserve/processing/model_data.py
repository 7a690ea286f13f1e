"""The front end's view of a checkpoint: its small files, or the metadata of its GGUF file."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from isoserve.config import Config
from isoserve.weights.locate import locate, read_json
from isoserve.weights.readers.gguf.location import find_gguf

if TYPE_CHECKING:
    from isoserve.weights.readers.gguf.header import Header

# The generation config's name for each of GGUF's sampling defaults.
_GGUF_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class ModelData:
    """Finds a model, and downloads the files that match `patterns`. A GGUF file needs nothing beside it."""

    def __init__(self, name: str, revision: str | None, config: Config, patterns: Sequence[str]) -> None:
        self.gguf: Header | None = None
        if parts := find_gguf(name, revision, config):
            # The gguf package is slow to import, and other layouts don't need it.
            from isoserve.weights.readers.gguf.header import read_header

            self.gguf = read_header(parts)
        self.folder = parts[0].parent if parts else locate(name, patterns, revision, config)

    @cached_property
    def model_type(self) -> str:
        """The model's family, or "" if its files don't say."""
        if self.gguf:
            from isoserve.weights.readers.gguf.config import translate_config

            return str(translate_config(self.gguf)["model_type"])
        if (self.folder / "config.json").is_file():
            return str(read_json(self.folder / "config.json").get("model_type", ""))
        return "mistral" if (self.folder / "params.json").is_file() else ""

    def generation_config(self) -> dict[str, Any]:
        if not self.gguf:
            file = self.folder / "generation_config.json"
            return read_json(file) if file.is_file() else {}
        values = {
            name: self.gguf.metadata.get(f"general.sampling.{key}") for name, key in _GGUF_SAMPLING.items()
        }
        # The file has float32, in which 0.6 is 0.6000000238.
        return {
            name: round(value, 6) if isinstance(value, float) else value for name, value in values.items()
        }
