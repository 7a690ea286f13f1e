"""Finds the GGUF files that a model's name stands for."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from isoserve.config import Config
from isoserve.errors import SetupError, reading_model
from isoserve.weights.locate import locate

# This matches the number and the count in the name of a part, as in `model-00001-of-00003.gguf`.
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# This matches a folder or a hub id with a type, as in `unsloth/Qwen3-0.6B-GGUF:Q4_K_M`.
_TYPED = re.compile(r"(.+):(\w[\w.-]*)")
_MAX_LISTED = 12


@reading_model()
def find_gguf(name: str, revision: str | None, config: Config) -> list[Path]:
    """Return the parts of the GGUF model `name` in order, or nothing if it has another layout.

    The name may be a file, a folder, or a folder or hub id with a type after a colon.
    """
    if os.path.isfile(name):
        return _with_other_parts(Path(name))
    if os.path.isdir(name):
        if any(Path(name, file).exists() for file in ("config.json", "params.json")):
            return []
        files = _files_in(Path(name))
        return _with_other_parts(Path(name, _choose(files, name, None))) if files else []
    if not (typed := _TYPED.fullmatch(name)):
        return []
    source, kind = typed.groups()
    if os.path.isfile(source):
        raise SetupError(f"{source!r} is a file, so it has only one type; remove :{kind}.")
    # After a restart, the engine reuses the folder that it first found, so it serves the same commit.
    known = Path(os.fsdecode(config.folders.get(name, source)))
    if known.is_dir():
        return _with_other_parts(known / _choose(_files_in(known), source, kind))
    chosen = _choose(_files_on_hub(source, revision, config), source, kind)
    pattern = _PART.sub(r"-*-of-\2", glob.escape(chosen))
    return _with_other_parts(locate(source, [pattern], revision, config, missing=True) / chosen)


def _models_among(names: Iterable[str]) -> list[str]:
    """Leave out other files, vision towers, and every part of a split file but the first."""
    found = (name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    return sorted(name for name in found if not (part := _PART.search(name)) or int(part[1]) == 1)


def _files_in(folder: Path) -> list[str]:
    return _models_among(
        str(file.relative_to(folder)) for depth in ("*", "*/*") for file in folder.glob(depth)
    )


def _files_on_hub(repository: str, revision: str | None, config: Config) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return _models_among(list_repo_files(repository, revision=revision, token=config.hf_token))
    except Exception:
        # If the hub can't be used, list the cached files. If there are none, `locate` reports the reason.
        return _files_in(locate(repository, [], revision, config))


def _choose(files: list[str], source: str, kind: str | None) -> str:
    """Return the one file of the type `kind`, or without a type the only file. Errors name `source`."""
    matching = files
    if kind:
        ending = re.compile(rf"(^|[-._/]){re.escape(kind)}\.gguf$", re.IGNORECASE)
        stems = {
            file: whole[: match.start()]
            for file in files
            if (match := ending.search(whole := _PART.sub("", file)))
        }
        # `m-UD-Q4_K_M` is a variant of `m-Q4_K_M`, so the type alone names the second.
        plain = set(stems.values())
        matching = [file for file, stem in stems.items() if stem.rpartition("-")[0] not in plain - {""}]
    if len(matching) == 1:
        return matching[0]
    if not files:
        raise SetupError(f"{source!r} has no GGUF file; name it without a type after a colon.")
    problem = f"has no GGUF file of the type {kind}" if not matching else "has several GGUF models"
    listed = ", ".join(map(repr, files[:_MAX_LISTED])) + (" and others" if files[_MAX_LISTED:] else "")
    raise SetupError(
        f"{source!r} {problem}; name one by its path, or by its type after a colon. It has {listed}."
    )


def _with_other_parts(file: Path) -> list[Path]:
    if not (part := _PART.search(file.name)):
        return [file]
    count = max(1, int(part[2]))
    return [file.with_name(_PART.sub(rf"-{number:05}-of-\2", file.name)) for number in range(1, count + 1)]
