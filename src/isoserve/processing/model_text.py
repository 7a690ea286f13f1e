"""Loads the parts of a checkpoint that the front end needs."""

import os
from pathlib import Path
from typing import Any

import msgspec

from isoserve.config import Config
from isoserve.errors import SetupError
from isoserve.processing.grammar.guided_decoding import GuidedDecoding
from isoserve.processing.model_data import ModelData
from isoserve.processing.templates.chat import ChatFormat
from isoserve.processing.tokenizer.base import BaseTokenizer
from isoserve.processing.tokenizer.loading import FILES, load_text
from isoserve.sampling_params import SamplingParams
from isoserve.weights.locate import read_json

_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "history_penalty",
    "max_new_tokens",
)


class ModelText:
    """A model's tokenizer, chat template, parsers and generation config.

    The server and `LLM` build this while the engine loads the weights, and then pass it to `Processor`.
    """

    def __init__(self, config: Config) -> None:
        model = ModelData(config.model, config.revision, config, [*FILES, "generation_config.json"])
        self.tokenizer: BaseTokenizer | None = None
        self.template: ChatFormat | None = None
        if not config.text.skip_tokenizer_init:
            self.tokenizer, self.template = load_text(config, model)
        source = self.template.source if self.template else None
        self.guided_decoding = GuidedDecoding(config.text, model.model_type, _joined(source))

        from_model = model.generation_config()
        from_user = _user_generation_config(config)
        values = (from_model if config.text.generation_config == "auto" else {}) | from_user
        defaults = {
            name.replace("max_new_tokens", "max_tokens"): values[name]
            for name in _SAMPLING_KEYS
            if values.get(name) is not None
        }
        try:
            checked = msgspec.convert(defaults, SamplingParams, strict=False)
            eos = msgspec.convert((from_model | from_user).get("eos_token_id"), int | list[int] | None)
        except msgspec.ValidationError as error:
            raise SetupError(
                f"The generation config has a bad value ({str(error).rstrip('.')}); "
                "correct it with --override-generation-config."
            ) from error
        self.defaults: dict[str, Any] = {name: getattr(checked, name) for name in defaults}
        """The values of `SamplingParams` for requests that leave them out."""
        self.max_tokens_cap: int | None = checked.max_tokens if from_user.get("max_new_tokens") else None
        self.eos_token_ids: list[int] | None = [eos] if isinstance(eos, int) else eos


def _joined(templates: str | dict[str, str] | None) -> str:
    return "".join(templates.values()) if isinstance(templates, dict) else templates or ""


def _user_generation_config(config: Config) -> dict[str, Any]:
    """Return the values from `--generation-config` and `--override-generation-config`."""
    overrides, source = config.text.override_generation_config, config.text.generation_config
    if unknown := overrides.keys() - {*_SAMPLING_KEYS, "eos_token_id"}:
        raise SetupError(
            f"--override-generation-config can't set {', '.join(map(repr, sorted(unknown)))}; "
            f"its keys are {', '.join(_SAMPLING_KEYS)} and eos_token_id."
        )
    if source in ("auto", "vllm"):
        return overrides
    if not os.path.isfile(file := Path(source, "generation_config.json")):
        raise SetupError(
            f"--generation-config must be auto, vllm or a folder with generation_config.json, not {source!r}."
        )
    return read_json(file) | overrides
