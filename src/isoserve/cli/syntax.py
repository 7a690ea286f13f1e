"""vLLM's flag syntax on top of argparse: underscores, dotted JSON keys and `--config` files."""

import argparse
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from isoserve.cli.config_file import read_arguments
from isoserve.config import Config
from isoserve.config.declarations import Syntax
from isoserve.config.flags import ALIASES, RARE, SUPPORTED, SYNTAX, as_flag
from isoserve.config.resolve import parse_json, parse_size, resolve
from isoserve.errors import SetupError
from isoserve.logs import start_logging
from isoserve.nesting import MAX_DEPTH, deeper_than

logger = logging.getLogger("isoserve")

# The flags that one command has beside the server's: each one's syntax and other spellings.
OwnFlags = Mapping[str, tuple[Syntax, Sequence[str]]]
# These values never leave this process, so they needn't be valid UTF-8.
_RAW = ("api_key", "uds", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
_SECRET = ("--api-key", "--hf-token")


class Parser(argparse.ArgumentParser):
    """Raises a one-line `SetupError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        # The value is left out, since it may be an API key.
        message = re.sub(r"(?s)(ambiguous option: [^=]*)=.* could match", r"\1 could match", message)
        raise SetupError(f"{message[0].upper()}{message[1:]}; see {self.prog} --help.")


class _Flags(argparse.Namespace):
    """Collects the parsed flags, and warns of one that is given twice."""

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, name) and SYNTAX.get(name) != "repeated":
            if name == "config":
                raise SetupError("--config can be given only once; merge the files.")
            logger.warning("%s is given more than once; the last one counts.", as_flag(name))
        super().__setattr__(name, value)


def parse_config(prog: str, arguments: Sequence[str]) -> Config:
    return parse_command(prog, arguments, {})[0]


def parse_command(prog: str, arguments: Sequence[str], own: OwnFlags) -> tuple[Config, dict[str, Any]]:
    """Return the config, and the values of the command's own flags."""
    flags, dotted, unknown = _parse(prog, arguments, own)
    if "config" in flags:
        in_file = read_arguments(Path(flags.pop("config")), SYNTAX | {name: own[name][0] for name in own})
        from_file, dotted_in_file, unknown_in_file = _parse(prog, in_file, own)
        flags, unknown = from_file | flags, unknown_in_file + unknown
        dotted = [entry for entry in dotted_in_file if entry[0] not in flags] + dotted
    for name, keys, text in dotted:
        flags[name] = _with_key(name, flags.get(name), keys, text) if name in SUPPORTED else text
    for name, value in flags.items():
        _check_text(name, value)
    options = {name: flags.pop(name) for name in own if name in flags}
    config = resolve(flags, unknown)
    if config.server.with_model and prog != "isoserve serve":
        raise SetupError(f"Only isoserve serve takes --with-model; run {prog} for each model.")
    if config.server.log_level:
        # The engine's processes read the variable.
        os.environ["VLLM_LOGGING_LEVEL"] = config.server.log_level
        start_logging()
    return config, options


def _check_text(name: str, value: Any) -> None:
    """Refuse a value that can't be sent to the engine and to clients as JSON in UTF-8."""
    if name not in SUPPORTED or name in _RAW:
        return
    value = parse_json(name, value) if SUPPORTED[name].syntax == "json" else value
    if deeper_than(value, MAX_DEPTH):
        raise SetupError(f"{as_flag(name)} may nest at most {MAX_DEPTH} deep.")
    try:
        msgspec.json.encode(value)
    except UnicodeError:
        raise SetupError(f"{as_flag(name)} must be text in UTF-8.") from None


def _parse(
    prog: str, arguments: Sequence[str], own: OwnFlags
) -> tuple[dict[str, Any], list[tuple[str, str, str]], list[str]]:
    """Return the plain flags, the dotted ones as (flag, keys, value), and the unknown ones."""
    parser = _parser(prog, own)
    plain, dotted, unknown = [], [], []
    rest = iter(arguments)
    for argument in rest:
        match = re.fullmatch(r"(--?[A-Za-z][\w-]*)(?:\.([^=]*))?(=.*)?", argument, re.DOTALL)
        if not match:
            plain.append(argument)
            continue
        flag, keys, value = _completed(match[1].replace("_", "-"), own), match[2], match[3] or ""
        if re.match("--(no-)?mm-", flag):
            flag = flag.replace("--no-", "--")
            parser.add_argument(flag, nargs="?", const=True)
        if keys is None:
            plain.append(flag + value)
            continue
        text = value[1:] if value else next(rest, None)
        if text is None:
            parser.error(f"{argument} needs a value")
        # Let argparse say which flag this prefix or short form means.
        names = list(vars(parser.parse_known_args([f"{flag}={{}}"])[0]))
        if not names:
            unknown.append(flag)
        elif names[0] in own or (names[0] in SUPPORTED and SYNTAX[names[0]] != "json"):
            parser.error(f"{as_flag(names[0])} takes no dotted keys")
        else:
            dotted.append((names[0], keys, text))

    namespace, extras = parser.parse_known_args(plain, _Flags())
    # A stray word may be a key: a second one after `=`, or one that starts with a dash.
    secret = any(word.partition("=")[0] in _SECRET for word in plain)
    if secret and any(re.match("-[A-Za-z].{7}", extra) for extra in extras):
        parser.error("a long word starts with one dash; if it is a key, write it as --api-key=KEY")
    unknown += [extra.partition("=")[0] for extra in extras if re.match("--?[A-Za-z]", extra)]
    flags = vars(namespace)
    # If there is an unknown flag, a stray word may be its value and not the model.
    if extras and not unknown:
        if len(extras) > 1 or "model" in flags:
            parser.error(
                f"{'a word' if secret else repr(extras[-1])} is neither the model nor a flag's value"
            )
        flags["model"] = extras[0]
    return flags, dotted, unknown


def _completed(flag: str, own: OwnFlags) -> str:
    """Complete a prefix that fits just one common flag. argparse settles the other cases."""
    if not flag.startswith("--"):
        return flag
    negation = "no_" if flag.startswith("--no-") else ""
    names = [name for name in (*SYNTAX, *own, "config") if as_flag(negation + name).startswith(flag)]
    if negation:
        names = [name for name in names if SYNTAX.get(name) == "switch"]
    common = [as_flag(negation + name) for name in names if name not in RARE]
    exact = any(as_flag(negation + name) == flag for name in names)
    aliased = any(alias.startswith(flag) for alias in ALIASES.values())
    return common[0] if len(common) == 1 and not exact and not aliased else flag


def _parser(prog: str, own: OwnFlags) -> Parser:
    parser = Parser(prog, argument_default=argparse.SUPPRESS, conflict_handler="resolve", add_help=False)
    # The prefixes are spelled out, as --config-format would make them ambiguous.
    parser.add_argument("--config", "--conf", "--confi")
    flags = {name: (syntax, [ALIASES[name]] if name in ALIASES else []) for name, syntax in SYNTAX.items()}
    for name, (syntax, aliases) in {**flags, **own}.items():
        if syntax == "switch":
            parser.add_argument(as_flag(name), *aliases, action="store_true")
            parser.add_argument(as_flag("no_" + name), dest=name, action="store_false")
        elif syntax == "repeated":
            parser.add_argument(as_flag(name), *aliases, action="append")
        elif syntax == "optional":
            parser.add_argument(as_flag(name), *aliases, nargs="?", const=True)
        else:
            parser.add_argument(as_flag(name), *aliases, nargs="+" if syntax == "values" else None)
    return parser


def _with_key(name: str, whole: Any, dotted: str, text: str) -> dict[str, Any]:
    """Return a JSON flag's value after `--name.a.b text` or `--name.a.b+ x,y`."""
    *parents, key = dotted.removesuffix("+").split(".")
    root = place = parse_json(name, whole or {})
    for parent in parents:
        place = place.setdefault(parent, {}) if isinstance(place, dict) else None
    if (
        not isinstance(place, dict)
        or not key
        or (dotted[-1] == "+" and not isinstance(place.get(key, []), list))
    ):
        raise SetupError(
            f"{as_flag(name) + '.' + dotted!r} doesn't fit the flag's other values; check its keys."
        )
    if dotted[-1] == "+":
        place[key] = [*place.get(key, []), *map(_guess_value, text.split(","))]
    else:
        place[key] = _guess_value(text)
    return dict(root)


def _guess_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return parse_size(text) or text
