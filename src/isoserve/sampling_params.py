"""A request's sampling parameters, and every check on them that needs no model."""

import copy
import enum
import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from isoserve.bounds import (
    INT64_MAX,
    INT64_MIN,
    Integer,
    Number,
    Positive,
    Strings,
    TokenIds,
    bounds_of,
    brief,
    check_integer,
    check_list,
    check_number,
)
from isoserve.errors import RequestError

# Each of these costs time at every token, so each has a limit.
MAX_STOPS = 256
MAX_BAD_WORDS = 1024
MAX_STRING_LENGTH = 1024
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_PATTERN_SIZE = 1024
# The most token ids in one list. It is several times the size of any vocabulary.
MAX_LISTED = 1_000_000
MAX_SALT_LENGTH = 128


class RequestOutputKind(enum.Enum):
    """What each result of `AsyncLLM.generate` holds."""

    # The whole reply so far.
    CUMULATIVE = 0
    # What is new since the last result.
    DELTA = 1
    # There is only one result, at the end.
    FINAL_ONLY = 2


class RepetitionDetectionParams(msgspec.Struct, frozen=True):
    """Ends a reply once a pattern of tokens has come `min_count` times in a row."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        check_integer("max_pattern_size", self.max_pattern_size, 0, MAX_PATTERN_SIZE)
        check_integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        check_integer("min_count", self.min_count, 2 if self.max_pattern_size else 0)


class StructuredOutputsParams(msgspec.Struct):
    """What a reply's text must be. Set one of the first five fields, or `structural_tag`."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    # Lark or GBNF.
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()  # type: ignore[union-attr]
        kinds = {"json": str | dict, "regex": str, "grammar": str, "structural_tag": str | dict}
        for name, kind in (kinds | {"whitespace_pattern": str}).items():
            if not isinstance(getattr(self, name), kind | None):
                raise RequestError(f"{name} can't be {brief(getattr(self, name))}.", "structured_outputs")
        if self.choice is not None:
            self.choice = check_list("choice", self.choice)
            if not self.choice or not all(isinstance(each, str) for each in self.choice):
                raise RequestError("choice must list at least one string.", "structured_outputs")
        if sum(getattr(self, name) is not None for name in (*kinds, "choice")) + bool(self.json_object) != 1:
            raise RequestError(
                "Set exactly one of json, regex, choice, grammar, json_object and structural_tag.",
                "structured_outputs",
            )


class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's older name for `StructuredOutputsParams`. Its two further fields have no effect."""

    backend: str | None = None
    disable_fallback: bool = False

    @classmethod
    def from_optional(cls, **fields: Any) -> "GuidedDecodingParams | None":
        kinds = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
        return cls(**fields) if any(fields.get(name) is not None for name in kinds) else None


class SamplingParams(msgspec.Struct, kw_only=True, repr_omit_defaults=True):
    """How to choose, score and end a reply. A bad value raises `RequestError`, a `ValueError`."""

    n: Annotated[int, Integer(1)] = 1
    seed: Annotated[int | None, Integer(INT64_MIN)] = None
    temperature: Annotated[float, Number(0, 2)] = 1.0
    top_p: Annotated[float, Positive(1)] = 1.0
    top_k: Annotated[int, Integer(-1)] = 0
    min_p: Annotated[float, Number(0, 1)] = 0.0
    presence_penalty: Annotated[float, Number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, Number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, Positive()] = 1.0
    # Only for chats, since it acts on the assistant's earlier messages.
    history_penalty: Annotated[float, Number(0, 4)] = 0.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: Annotated[list[int] | None, TokenIds(MAX_LISTED, may_be_empty=False)] = None
    bad_words: Annotated[list[str] | None, Strings(MAX_BAD_WORDS, MAX_STRING_LENGTH)] = None

    max_tokens: Annotated[int | None, Integer(1)] = 16
    min_tokens: int = 0
    stop: Annotated[str | list[str] | None, Strings(MAX_STOPS, MAX_STRING_LENGTH)] = None
    stop_token_ids: Annotated[list[int] | None, TokenIds(MAX_LISTED)] = None
    ignore_eos: bool = False
    repetition_detection: RepetitionDetectionParams | None = None

    logprobs: Annotated[int | None, Integer(-1)] = None
    prompt_logprobs: Annotated[int | None, Integer(-1)] = None
    logprob_token_ids: Annotated[list[int] | None, TokenIds(MAX_LOGPROB_TOKEN_IDS)] = None

    detokenize: bool = True
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int | None, Integer(-1)] = None

    structured_outputs: StructuredOutputsParams | None = None
    # vLLM's older name. Its value is moved to `structured_outputs`.
    guided_decoding: GuidedDecodingParams | None = None
    thinking_token_budget: Annotated[int | None, Integer(-1)] = None

    # Scripts for vLLM pass these. None of them can change a reply, and `best_of` may only equal `n`.
    best_of: int | None = None
    flat_logprobs: bool = False
    skip_reading_prefix_cache: bool | None = None
    extra_args: dict[str, Any] | None = None
    # This field exists only so that it can be refused by name.
    logits_processors: Any = None
    # Only `AsyncLLM` reads this.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        if not isinstance(self.output_kind, RequestOutputKind):
            raise RequestError("output_kind must be a RequestOutputKind.", "output_kind")
        if self.logits_processors not in (None, []):
            raise RequestError("logits_processors is not supported; leave it out.", "logits_processors")
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is supported only where it equals n; leave it out.", "best_of")
        self._check_grammar()
        self._check_sampling()
        self._check_masks()
        self._check_ending()
        self._check_if_set("logprobs", "prompt_logprobs", "truncate_prompt_tokens", "logprob_token_ids")

    @staticmethod
    def from_optional(**fields: Any) -> "SamplingParams":
        """Build the parameters, with the default in place of each None. Only `max_tokens` keeps a None."""
        return SamplingParams(
            **{name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
        )

    def clone(self) -> "SamplingParams":
        """A copy, checked again in case a field was assigned to."""
        other = copy.copy(self)
        other.__post_init__()
        return other

    def _check(self, *names: str) -> None:
        """Checks each of these fields against the bound in its annotation."""
        for name in names:
            setattr(self, name, _BOUNDS[name].check(name, getattr(self, name)))

    def _check_if_set(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                self._check(name)

    def _check_grammar(self) -> None:
        for name in ("structured_outputs", "guided_decoding"):
            if not isinstance(getattr(self, name), StructuredOutputsParams | None):
                raise RequestError(f"{name} must be a StructuredOutputsParams.", name)
        if self.guided_decoding and self.structured_outputs:
            raise RequestError("Set structured_outputs or guided_decoding, not both.", "guided_decoding")
        if given := self.structured_outputs or self.guided_decoding:
            given.__post_init__()
        self.structured_outputs, self.guided_decoding = given, None
        self._check_if_set("thinking_token_budget")
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None

    def _check_sampling(self) -> None:
        if self.seed == -1:
            self.seed = None
        self._check("n")
        self._check_if_set("seed")
        self._check("temperature", "min_p", "presence_penalty", "frequency_penalty", "history_penalty")
        if 0 < self.temperature < 0.01:
            self.temperature = 0.01
        if self.n > 1 and self.temperature == 0:
            raise RequestError("n must be 1 at temperature 0, where every choice would be the same.", "n")
        self._check("top_p", "top_k", "repetition_penalty")

    def _check_masks(self) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")
            biases = {}
            for token, given in self.logit_bias.items():
                bias = check_number("logit_bias", given, -math.inf, math.inf, "a number for each token")
                biases[check_integer("logit_bias", token, 0)] = min(max(bias, -100.0), 100.0)
            self.logit_bias = biases
        self._check_if_set("allowed_token_ids")
        self.bad_words = self.bad_words or []
        self._check("bad_words")

    def _check_ending(self) -> None:
        self._check_if_set("max_tokens")
        self.min_tokens = check_integer("min_tokens", self.min_tokens, 0, self.max_tokens or INT64_MAX)
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self._check("stop")
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text to match, so detokenize must be true.", "stop")
        self.stop_token_ids = self.stop_token_ids or []
        self._check("stop_token_ids")
        if not isinstance(self.repetition_detection, RepetitionDetectionParams | None):
            raise RequestError(
                "repetition_detection must be a RepetitionDetectionParams.", "repetition_detection"
            )


_BOUNDS = bounds_of(SamplingParams)
