"""The annotations that tie a setting to its flag and its environment variable."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

# How a flag is written: alone, with one value, with or without one, with several, once for each of
# several, as `4k`, or as JSON.
Syntax = Literal["switch", "value", "optional", "values", "repeated", "size", "json"]


@dataclass(frozen=True, eq=False)
class Flag:
    """Makes a setting a flag of the command line and a keyword of `LLM`.

    It annotates a field in `settings.py`, which gives the flag its name, type and default:

        port: Annotated[int, Flag("listening", "the port ({default})", minimum=0, maximum=65535)] = 8000

    The parser, `--help` and `resolve` all read this one declaration.
    """

    # The heading that the flag has in `--help`.
    group: str
    help: str
    _: KW_ONLY
    # By default the syntax follows from the field's type.
    syntax: Syntax | None = None
    alias: str | None = None
    # Other spellings of a value, and what each stands for.
    synonyms: Mapping[str, Any] = field(default_factory=dict)
    # If the value may be typed in upper or lower case, this converts it to the case that the field has.
    case: Callable[[str], str] | None = None
    # The range of a number.
    minimum: float = 1
    maximum: float | None = None
    # Whether a plain `--help` shows the flag.
    common: bool = False
    # A rare flag is completed from a prefix only if no other flag fits, so it makes no prefix ambiguous.
    rare: bool = False


@dataclass(frozen=True)
class Variable:
    """Makes an environment variable set a field that is a switch or a whole number."""

    name: str
