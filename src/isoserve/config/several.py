"""Turns each value of `--with-model` into the config of a model that the server also runs."""

from typing import Any

from msgspec.structs import replace

from isoserve.config import Config, ServerConfig, served_names
from isoserve.config.flags import as_flag
from isoserve.config.resolve import parse_json, resolve
from isoserve.errors import SetupError

# A model takes these from the command line, unless it sets them itself.
_INHERITED = (
    "download_dir",
    "hf_token",
    "device",
    "threads",
    "use_tqdm_on_load",
    "allowed_media_domains",
    "allowed_local_media_path",
)
# Of the server's settings, each model has its own of these.
_OWN_SERVER_SETTINGS = ("served_model_name", "lora_modules")
# The first model's value of this is the budget of them all.
_BUDGET = "gpu_memory_utilization"


def served_configs(config: Config) -> list[Config]:
    """Return the first model's config, and then one for each `--with-model`."""
    configs = [config]
    for number, value in enumerate(config.server.with_model, 1):
        try:
            configs.append(_config_of(value, config))
        except SetupError as error:
            raise SetupError(f"In --with-model number {number}: {error}") from error
    names = [
        name
        for each in configs
        for name in {*served_names(each), *(module.name for module in each.server.lora_modules)}
    ]
    if len(configs) > 1 and (repeated := next((name for name in names if names.count(name) > 1), None)):
        raise SetupError(f"Two models are named {repeated!r}; give one another served_model_name.")
    return configs


def _config_of(value: str, first: Config) -> Config:
    given: dict[str, Any] = (
        parse_json("with_model", value) if value.lstrip().startswith("{") else {"model": value}
    )
    flags = {name.lstrip("-").replace("-", "_"): each for name, each in given.items()}
    shared = {*ServerConfig.__struct_fields__, _BUDGET} - set(_OWN_SERVER_SETTINGS)
    if misplaced := sorted(flags.keys() & shared):
        raise SetupError(f"{', '.join(map(as_flag, misplaced))} applies to the whole server; move it out.")
    own = resolve({name: getattr(first, name) for name in (*_INHERITED, _BUDGET)} | flags)
    names = {name: getattr(own.server, name) for name in _OWN_SERVER_SETTINGS}
    return replace(own, server=replace(first.server, with_model=(), **names))
