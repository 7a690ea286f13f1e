"""Turns a model's name into a family, its dtypes and its weights."""

import glob
import hashlib
from typing import Any, cast, get_args

import msgspec

from isoserve.backends.base import Backend, Dtype, Format
from isoserve.config import Config
from isoserve.errors import SetupError, reading_model
from isoserve.models.base import Model, parse
from isoserve.models.llama import Llama
from isoserve.weights.checkpoint import INDEX, SINGLE, Checkpoint, RandomTensors, Tensors, weight_files
from isoserve.weights.loader import Loader
from isoserve.weights.locate import locate, read_json

# By `model_type`: the architecture that generates text, and its class.
FAMILIES: dict[str, tuple[str, type[Model]]] = {"llama": ("LlamaForCausalLM", Llama)}
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8.5, "int4": 4.5}


class _Common(msgspec.Struct):
    model_type: str = ""
    architectures: list[str] = []
    eos_token_id: int | list[int] = []
    dtype: str = ""
    torch_dtype: str = ""
    quantization_config: dict[str, Any] = {}


def _overridden(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = fields | overrides
    # The newer layout holds the base in a section, where it would hide an override.
    if "rope_theta" in overrides and isinstance(merged.get("rope_parameters"), dict):
        merged["rope_parameters"] = merged["rope_parameters"] | {"rope_theta": overrides["rope_theta"]}
    return merged


def _family(common: _Common) -> type[Model]:
    supported = ", ".join(architecture for architecture, _ in FAMILIES.values())
    if common.model_type not in FAMILIES:
        raise SetupError(
            f"Model type {common.model_type!r} isn't supported; use a model of type {supported}."
        )
    architecture, family = FAMILIES[common.model_type]
    if common.architectures and architecture not in common.architectures:
        raise SetupError(f"Architecture {common.architectures[0]!r} isn't supported; use {supported}.")
    if common.quantization_config:
        method = common.quantization_config.get("quant_method")
        raise SetupError(
            f"Checkpoints quantized with {method!r} aren't supported; use the original with -q int8."
        )
    return family


class ModelSource:
    """A model that has been found and checked. `load` then reads its weights."""

    @reading_model()
    def __init__(self, name: str, revision: str | None, overrides: dict[str, Any], config: Config) -> None:
        # The config comes first, so that an unsupported model is refused before its weights are fetched.
        folder = locate(name, ["config.json", INDEX], revision, config)
        if not (folder / "config.json").exists():
            raise SetupError(f"{name!r} has no config.json; name a model in the Hugging Face layout.")
        fields = _overridden(read_json(folder / "config.json"), overrides)
        common = parse(fields, _Common)
        self.model = _family(common)(fields)
        eos = common.eos_token_id
        self.eos_token_ids = (eos,) if isinstance(eos, int) else tuple(eos)

        checkpoint = None
        if config.load_format != "dummy":
            if not all((folder / file).exists() for file in weight_files(folder)):
                folder = locate(
                    name, [SINGLE, *map(glob.escape, weight_files(folder))], revision, config, progress=True
                )
            checkpoint = Checkpoint(folder)
        stored = common.dtype or common.torch_dtype or (checkpoint and checkpoint.dtype())
        automatic = "float16" if stored == "float16" else "bfloat16"
        self.dtype = cast(Dtype, config.dtype if config.dtype in get_args(Dtype) else automatic)
        self.format: Format = config.quantization or self.dtype
        cache_dtype = self.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        self.cache_shape = self.model.cache_shape(cache_dtype)
        self._tensors: Tensors = checkpoint or RandomTensors()
        # An estimate, until the weights are loaded.
        self.weight_bytes = int(self.model.parameters * _BITS[self.format] / 8)

    @reading_model()
    def load(self, backend: Backend) -> str:
        """Returns a digest of all that decides the logits, the arithmetic aside."""
        loader = Loader(self._tensors, backend, self.format)
        self.model.load(loader)
        self.weight_bytes = loader.bytes
        identity = f"{self.model.identity} {self.format} {self.cache_shape.dtype} {self._tensors.finish()}"
        return hashlib.sha256(identity.encode()).hexdigest()[:16]
