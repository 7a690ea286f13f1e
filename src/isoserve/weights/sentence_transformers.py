"""Reads what a sentence-transformers folder says about the steps around its model."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from isoserve.errors import SetupError
from isoserve.request import PoolingMode
from isoserve.weights.fields import parse
from isoserve.weights.locate import ModelFiles, read_json

logger = logging.getLogger("isoserve")

_MODULES, _ENCODER, _OPTIONS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_TOKENIZER = "tokenizer_config.json"
FILES = (_MODULES, _ENCODER, _OPTIONS, "[0-9]_*/config.json")

# Older folders have a switch for each mode, and newer ones name the mode.
_MODES: dict[str, PoolingMode] = {
    "cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "max": "max",
    "max_tokens": "max",
    "lasttoken": "last", "mean_sqrt_len_tokens": "mean_sqrt_len",
}  # fmt: skip
_Width = Annotated[int, msgspec.Meta(gt=0, le=2**16)]


class _Module(msgspec.Struct):
    type: str
    path: Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*)?$")] = ""


class DenseModule(msgspec.Struct):
    """A linear layer after pooling, whose weights are in the folder `path`."""

    path: str
    in_features: _Width
    out_features: _Width
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


class _EncoderOptions(msgspec.Struct):
    max_seq_length: Annotated[int, msgspec.Meta(gt=0)] | None = None
    do_lower_case: bool = False


@dataclass
class Pipeline:
    """The steps of one folder. A folder that has no `modules.json` gives the defaults."""

    mode: PoolingMode | None = None
    dense: list[DenseModule] = field(default_factory=list)
    normalizes: bool = False
    max_length: int | None = None
    lowercases: bool = False
    # The class name of a cross-encoder's activation.
    activation: str | None = None


def has_pooling(files: ModelFiles) -> bool:
    return any(module.type.endswith(".Pooling") for module in _read_modules(files))


def read_pipeline(files: ModelFiles) -> Pipeline:
    encoder, options = (files.read_config(name) if files.has(name) else {} for name in (_ENCODER, _OPTIONS))
    known = parse(encoder, _EncoderOptions, _ENCODER, "repair it")
    pipeline = Pipeline(max_length=known.max_seq_length, lowercases=known.do_lower_case)
    pipeline.activation = options.get("activation_fn")
    for name in ("default_prompt_name", "truncate_dim"):
        if options.get(name):
            logger.warning(
                "As in vLLM, %s in %s isn't applied; a request must do that itself.", name, _OPTIONS
            )
    if files.has(_MODULES) and not pipeline.max_length:
        # Newer folders keep the length only with the tokenizer.
        file = files.download([_TOKENIZER]) / _TOKENIZER
        length = read_json(file).get("model_max_length") if file.is_file() else None
        pipeline.max_length = length if isinstance(length, int) and length > 0 else None
    for index, module in enumerate(_read_modules(files)):
        kind, file = module.type.rpartition(".")[2], files.folder / module.path / "config.json"
        after_pooling = pipeline.mode and not pipeline.normalizes
        if kind == "Pooling" and index == 1:
            pipeline.mode = _pooling_mode(read_json(file), file)
        elif kind == "Dense" and after_pooling:
            fields = read_json(file) | {"path": module.path}
            pipeline.dense.append(parse(fields, DenseModule, f"config in {module.path}", "repair it"))
        elif kind == "Normalize" and after_pooling:
            pipeline.normalizes = True
        elif (kind, index, module.path) != ("Transformer", 0, ""):
            raise SetupError(
                f"Module {index} of {_MODULES}, {module.type!r:.200}, isn't supported; the modules must be a "
                "Transformer, Pooling, any number of Dense, and perhaps Normalize."
            )
    return pipeline


def _read_modules(files: ModelFiles) -> list[_Module]:
    path = files.folder / _MODULES
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Module]) if path.exists() else []
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise SetupError(f"Can't read {path} ({error}); repair it or download the model again.") from error


def _pooling_mode(fields: dict[str, Any], file: Path) -> PoolingMode:
    switched = [
        key.removeprefix("pooling_mode_") for key in fields if key.startswith("pooling_mode_") and fields[key]
    ]
    named = fields.get("pooling_mode") or switched
    names = named if isinstance(named, list) else [named]
    if len(names) != 1 or (mode := _MODES.get(str(names[0]).lower())) is None:
        raise SetupError(
            f"{file} asks for the pooling {names!r:.200}; one of cls, mean, max, lasttoken and "
            "mean_sqrt_len_tokens is supported."
        )
    return mode
