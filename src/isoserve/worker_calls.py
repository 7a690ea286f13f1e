"""The ways in which trainers reach into vLLM's workers to change the weights."""

import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from isoserve.bounds import brief
from isoserve.config import Config
from isoserve.errors import RequestError
from isoserve.request import EngineInfo


class Reload(NamedTuple):
    """The arguments of the worker method `reload_weights`. With neither source, it reads the model again."""

    weights_iterator: Any = None
    weights_path: str | None = None
    is_checkpoint_format: bool = True


def parse_reload(method: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Reload:
    """Check a call of `collective_rpc`. No code of the caller's runs in a worker, so it has one method."""
    if method != "reload_weights":
        raise RequestError(
            f"collective_rpc has only the method reload_weights, not {brief(method)}.", "method"
        )
    try:
        reload = Reload(*args, **kwargs or {})
    except TypeError:
        raise RequestError(f"reload_weights takes only {', '.join(Reload._fields)}.", "kwargs") from None
    if reload.is_checkpoint_format is not True:
        raise RequestError("Weights must be as a checkpoint has them.", "is_checkpoint_format")
    if isinstance(reload.weights_path, os.PathLike):
        reload = reload._replace(weights_path=os.fspath(reload.weights_path))
    if not isinstance(reload.weights_path, str | None) or reload.weights_path == "":
        raise RequestError("weights_path must be a string that names a folder.", "weights_path")
    if reload.weights_path and reload.weights_iterator is not None:
        raise RequestError("Pass weights_iterator or weights_path, not both.", "weights_path")
    return reload


def reload_folder(reload: Reload, config: Config, info: EngineInfo) -> str:
    """Return the folder to read. An engine in another process can't be given tensors."""
    if reload.weights_iterator is not None:
        raise RequestError("Save the tensors, and pass their folder as weights_path.", "weights_iterator")
    return reload.weights_path or os.fsdecode(info.folders[config.model])


def model_executor(llm: Any) -> SimpleNamespace:
    """Return an object with the `driver_worker.model_runner` through which TRL sends an `LLM` its weights.

    `llm` should be a weak proxy, so that dropping the `LLM` frees its memory at once.
    """

    def load_weights(weights: Any) -> None:
        llm.load_weights(weights)

    def reload_weights(*args: Any, **kwargs: Any) -> None:
        llm.collective_rpc("reload_weights", args=args, kwargs=kwargs)

    runner = SimpleNamespace(model=SimpleNamespace(load_weights=load_weights), reload_weights=reload_weights)
    return SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
