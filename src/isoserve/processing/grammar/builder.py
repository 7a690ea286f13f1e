"""Writes the draft of a request's grammar, which `compiler.py` then checks and finishes.

A draft grammar holds the user's schemas and grammars as they were given. It has nothing to do with the
draft tokens of speculative decoding.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from isoserve.errors import RequestError, SetupError
from isoserve.nesting import deeper_than
from isoserve.processing.tokenizer.base import BaseTokenizer
from isoserve.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_LENGTH = 1_000_000
# llguidance reads JSON 128 deep, and a grammar wraps its schemas.
MAX_SCHEMA_DEPTH = 120
# This whitespace is enough to indent deep JSON, and too little for a model to spend its reply on.
_JSON_SPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,32}"
_ANY = "/(?s:.*)/"


class GrammarOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of `--structured-outputs-config`."""

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    enable_in_reasoning: bool = False
    reasoning_parser: str = ""
    # This has no effect, since llguidance is the only back end.
    backend: str = "auto"
    disable_fallback: bool = False

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "GrammarOptions":
        try:
            return msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(
                f"--structured-outputs-config is not valid ({error}); its keys are "
                f"{', '.join(cls.__struct_fields__)}."
            ) from error


class GrammarBuilder:
    """Collects the rules of one request's grammar. Formats, tool calls and reasoning all add to it.

    Most methods return a Lark expression, in which the user's text is escaped. `source` returns the draft.
    """

    def __init__(self, tokenizer: BaseTokenizer, options: GrammarOptions, param: str) -> None:
        self.tokenizer = tokenizer
        self._options = options
        self._param = param
        self._lines: list[str] = []
        self._parts: list[str] = []
        self._length = 0

    def source(self, start: str) -> str:
        main = json.dumps({"lark_grammar": "\n".join([f"start: {start}", *self._lines])})
        self._count(len(start))
        return '{"grammars": [' + ", ".join([main, *self._parts]) + "]}"

    def refuse(self, problem: str) -> RequestError:
        return RequestError(f"{self._param} {problem}.", self._param)

    def rule(self, body: str, options: str = "") -> str:
        return self._define(f"r{len(self._lines)}", options, body)

    def terminal(self, body: str) -> str:
        return self._define(f"T{len(self._lines)}", "", body)

    def either(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(choices))

    def one_of(self, texts: Sequence[str]) -> str:
        # Too many choices are refused before they are quoted, which could take seconds.
        self._count(len(texts))
        self._length -= len(texts)
        return self.either(map(quote, texts))

    def literal(self, text: str) -> str:
        """Match this text, in which the spelling of a special token stands for that token."""
        self._count(len(text))
        pieces = self.tokenizer.split_special(text)
        return (
            " ".join(f"<[{piece}]>" if isinstance(piece, int) else quote(piece) for piece in pieces) or '""'
        )

    def text(self, without: Sequence[str] = ()) -> str:
        """Match any text that has none of `without`. Only a special token or the end can follow it."""
        bans = "".join(f" & ~({_ANY} {quote(banned)} {_ANY})" for banned in without)
        return self.terminal(_ANY + bans)

    def until(self, marker: str, without: Sequence[str] = ()) -> str:
        """Match any text, up to and including the first `marker`."""
        first, *rest = self.tokenizer.split_special(marker)
        if isinstance(first, int):
            return f"{self.text([marker, *without])} {self.literal(marker)}"
        head = f"{self.text(without)} {quote(first)}"
        # Where a special token follows, that token ends the text, which may then hold `first` freely.
        return (
            f"{self.terminal(head)} {self.literal(marker[len(first) :])}"
            if rest
            else self.rule(head, "[lazy]")
        )

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        self._count(len(pattern))
        try:
            return self._part(lark_grammar=f"start: /{regex_to_lark(pattern or '(?:)', 'dw')}/")
        except UnicodeError:
            raise self.refuse("must be valid Unicode") from None

    def context_free(self, text: str) -> str:
        """Embed a Lark or GBNF grammar. Converting it may be slow, so that is left to the compiler."""
        return self._part(any_grammar=text)

    def json(self, schema: Any, given: StructuredOutputsParams | None = None) -> str:
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
            self._count(len(text))
            schema = msgspec.json.decode(text)
            if deeper_than(schema, MAX_SCHEMA_DEPTH, text):
                raise RecursionError
        except RequestError:
            raise
        except RecursionError:
            raise self.refuse(f"has a schema that nests more than {MAX_SCHEMA_DEPTH} deep") from None
        except (ValueError, TypeError) as error:
            raise self.refuse(f"has a schema that is not JSON ({str(error)[:200]})") from None
        self._length -= len(text)
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise self.refuse("has a schema that is not a JSON object")
        always_close = any(each and each.disable_additional_properties for each in (given, self._options))
        if given and given.whitespace_pattern is not None:
            layout: dict[str, Any] = {"whitespace_pattern": given.whitespace_pattern}
        elif any(each and each.disable_any_whitespace for each in (given, self._options)):
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        else:
            layout = {"whitespace_pattern": _JSON_SPACE}
        own = schema.get("x-guidance")
        return self._part(
            json_schema=schema | {"x-guidance": layout | (own if isinstance(own, dict) else {})},
            always_close=always_close,
        )

    def _define(self, name: str, options: str, body: str) -> str:
        self._count(len(body) + len(name))
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _part(self, **part: Any) -> str:
        name = f"g{len(self._parts)}"
        self._parts.append(json.dumps({"name": name, **part}))
        self._count(len(self._parts[-1]))
        return "@" + name

    def _count(self, length: int) -> None:
        self._length += length
        if self._length > MAX_GRAMMAR_LENGTH:
            raise self.refuse(f"makes a grammar of more than {MAX_GRAMMAR_LENGTH} characters; shorten it")


def quote(text: str) -> str:
    # Lark takes no DEL, which JSON leaves as it is.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
