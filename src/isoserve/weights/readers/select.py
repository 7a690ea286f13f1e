"""Chooses the reader for a model's files."""

from collections.abc import Callable
from typing import Any

from isoserve.config import Config
from isoserve.errors import SetupError
from isoserve.weights import sentence_transformers
from isoserve.weights.locate import ModelFiles
from isoserve.weights.quantization import SIDE_FILES
from isoserve.weights.readers.base import Reader
from isoserve.weights.readers.gguf.location import find_gguf
from isoserve.weights.readers.huggingface import CONFIG, HuggingFaceReader
from isoserve.weights.readers.mistral import CONSOLIDATED, PARAMS, MistralReader
from isoserve.weights.readers.safetensors import INDEX

# Only these small files are downloaded at first, so an unsupported model is refused before its weights are.
_CONFIG_FILES = (
    CONFIG,
    PARAMS,
    INDEX,
    f"{CONSOLIDATED}.index.json",
    *SIDE_FILES,
    *sentence_transformers.FILES,
)


def choose_reader(
    name: str,
    revision: str | None,
    config: Config,
    *,
    needs_weights: bool,
    check_config: Callable[[dict[str, Any]], object],
) -> Reader:
    """Find the model `name`, and return the reader that the flags or its files call for.

    As in vLLM, Mistral's layout is preferred where a checkpoint has both. That holds only if its weights
    are all there and `check_config`, which raises `SetupError` for an unsupported model, accepts it.
    """
    if parts := find_gguf(name, revision, config):
        if config.load_format not in ("auto", "gguf"):
            raise SetupError(f"--load-format {config.load_format} doesn't read a GGUF file; remove the flag.")
        # The gguf package is slow to import, and other layouts don't need it.
        from isoserve.weights.readers.gguf.reader import GgufReader

        return GgufReader(parts, config)
    if "gguf" in (config.load_format, config.quantization):
        raise SetupError(
            f"{name!r} names no GGUF file; give the file's path, or add its type as in {name}:Q4_K_M."
        )
    files = ModelFiles(name, revision, config, _CONFIG_FILES)
    hugging_face, mistral = HuggingFaceReader(files), MistralReader(files)
    requested = {config.load_format, config.config_format} & {"hf", "mistral"}
    if len(requested) > 1:
        raise SetupError("--load-format and --config-format name different layouts; make them agree.")
    if requested:
        return mistral if requested == {"mistral"} else hugging_face
    if not files.has(PARAMS):
        return hugging_face
    if not files.has(CONFIG):
        return mistral
    if not needs_weights:
        return hugging_face
    try:
        check_config(mistral.read_config())
    except SetupError:
        return hugging_face
    return mistral if mistral.has_weights() else hugging_face
