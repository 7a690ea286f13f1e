"""Reads the YAML file of `--config` into command-line arguments."""

import json
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from isoserve.config.declarations import Syntax
from isoserve.config.flags import as_flag
from isoserve.errors import SetupError

_MAX_FILE_SIZE = 2**22


def _read_yaml(path: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the file's entries as YAML reads them, and the same with every value as it was typed."""
    # Most commands have no config file, and start sooner without this import.
    import yaml

    if path.suffix.lower() not in (".yaml", ".yml"):
        raise SetupError(f"--config takes a .yaml or .yml file, not {str(path)!r}.")
    try:
        # Given bytes, PyYAML reads the byte order mark.
        data = path.read_bytes()
        if _expanded_size(yaml.compose(data, yaml.BaseLoader), {}) > _MAX_FILE_SIZE:
            raise SetupError(
                f"{str(path)!r} is over {_MAX_FILE_SIZE >> 20} MiB with its aliases written out."
            )
        entries = yaml.safe_load(data)
        # Fails on a number too long to write out.
        str(entries)
        # As typed, the API key 0123 isn't 83, nor the name 3.10 the number 3.1.
        typed = yaml.load(data, yaml.BaseLoader)
    except SetupError:
        raise
    except Exception as error:
        # PyYAML lets out whatever Python raises for a value that doesn't fit its tag, and quotes the value.
        reason = str(error) if isinstance(error, OSError) else "a value is too deep, or doesn't fit its type"
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            # Its own message quotes the line, which may hold a key.
            problem = re.sub(
                r"(?s)(alias|tag|handle|anchor) ['\"].*", r"\1; quote the value", error.problem or ""
            )
            reason = f"line {error.problem_mark.line + 1}: {problem}"
        elif isinstance(error, yaml.reader.ReaderError):
            reason = f"it isn't UTF-8 text at byte {error.position}"
        raise SetupError(f"Can't read {str(path)!r} as YAML ({reason}); correct the file.") from error
    if not isinstance(entries, dict | None):
        raise SetupError(f"{str(path)!r} must hold lines of the form `flag: value`.")
    return entries or {}, typed


def read_arguments(path: Path, syntaxes: Mapping[str, Syntax]) -> list[str]:
    """Return the command line that the file stands for. `syntaxes` has that of every known flag."""
    entries, typed = _read_yaml(path)
    arguments = []
    for key, value in entries.items():
        name, dot, keys = str(key).lstrip("-").partition(".")
        name = name.replace("-", "_")
        flag = as_flag(name) + dot + keys
        if name == "config":
            raise SetupError(f"{str(path)!r} can't name another config file; merge them.")
        syntax = "json" if dot else syntaxes.get(name)
        if value is None or (value == [] and syntax != "json"):
            continue
        if syntax == "json" or isinstance(value, dict):
            arguments.append(f"{flag}={_as_text(value)}")
        elif syntax == "repeated" and isinstance(value, list):
            arguments += [f"{flag}={_as_text(item)}" for item in value]
        elif syntax == "switch" and str(value).lower() in ("true", "false"):
            arguments.append(flag if str(value).lower() == "true" else as_flag("no_" + name))
        elif isinstance(value, bool) and syntax != "values":
            arguments += [flag] if value else []
        elif isinstance(value, list):
            arguments += [flag, *map(_as_text, typed.get(key, value))]
        else:
            arguments.append(f"{flag}={typed.get(key, value)}")
    return arguments


def _expanded_size(node: Any, known: dict[int, int]) -> int:
    """Aliases of aliases can make a few lines stand for gigabytes."""
    if node is None or isinstance(node.value, str):
        return 1 + len(node.value) if node else 0
    if id(node) not in known:
        children = chain.from_iterable(node.value) if node.id == "mapping" else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


def _as_text(value: Any) -> str:
    try:
        return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)
    except (TypeError, ValueError) as error:
        raise SetupError(f"A value in the --config file isn't JSON ({error}); quote it.") from error
