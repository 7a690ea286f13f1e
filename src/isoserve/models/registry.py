"""Finds the model family for a config. Any module in this package may define one."""

import functools
from importlib import import_module
from os.path import dirname
from pkgutil import iter_modules
from typing import Any

from isoserve.errors import SetupError
from isoserve.models.base import parse
from isoserve.models.encoder import Encoder
from isoserve.models.llama import Llama
from isoserve.models.pooling.settings import split_architecture
from isoserve.weights.multimodal import WRAPPERS, ModelKind


@functools.cache
def families() -> dict[str, tuple[str, type[Llama | Encoder]]]:
    """Return the architecture and the class of each supported `model_type`."""
    found = {}
    for file in iter_modules([dirname(__file__)]):
        for each in vars(import_module(f"{__package__}.{file.name}")).values():
            if isinstance(each, type) and "architecture" in (attributes := vars(each)):
                found[attributes["model_type"]] = attributes["architecture"], each
    return dict(sorted(found.items()))


def build_model(fields: dict[str, Any]) -> Llama | Encoder:
    """Return the model that a config describes, without weights, or raise `SetupError`."""
    kind = parse(fields, ModelKind)
    if kind.model_type not in families():
        supported = ", ".join([*families(), *WRAPPERS])
        raise SetupError(f"Model type {kind.model_type!r} isn't supported; use one of {supported}.")
    architecture, family = families()[kind.model_type]
    own = split_architecture(architecture)[0]
    if not any(suffix and prefix == own for prefix, suffix in map(split_architecture, kind.architectures)):
        kind.check_architecture(architecture)
    return family(fields)
