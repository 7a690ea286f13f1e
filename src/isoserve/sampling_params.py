"""A request's sampling parameters, and every check on them that needs no model."""

import copy
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from isoserve.errors import RequestError

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

# Each of these costs time at every token, so each has a limit.
MAX_STOPS = 256
MAX_BAD_WORDS = 1024
MAX_STRING_LENGTH = 1024
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_PATTERN_SIZE = 1024
# Token ids in one list, which is several times any vocabulary.
MAX_LISTED = 1_000_000
MAX_SALT_LENGTH = 128
RANGES = {
    "temperature": (0, 2),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "history_penalty": (0, 4),
}


def brief(value: object) -> str:
    """A user's value, quoted and short enough for a message or a log line."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    text = repr(value[:80] if isinstance(value, str) else value)
    return text if len(text) <= 80 else text[:77] + "..."


def check_integer(name: str, value: Any, low: int, high: int = INT64_MAX) -> int:
    if not isinstance(value, (int, numbers.Integral)) or not low <= int(value) <= high:
        only_low = high == INT64_MAX and low != INT64_MIN and not (isinstance(value, int) and value > high)
        span = f"of at least {low}" if only_low else f"from {low} to {high}"
        raise RequestError(f"{name} must be an integer {span}, not {brief(value)}.", name)
    return int(value)


def _number(name: str, value: Any, low: float, high: float, span: str | None = None) -> float:
    # Written so that NaN fails.
    if not isinstance(value, (float, numbers.Real)) or not (value >= low and value <= high):  # type: ignore[operator]
        raise RequestError(f"{name} must be {span or f'from {low} to {high}'}, not {brief(value)}.", name)
    return float(value)


def _items(name: str, values: Any, most: int = INT64_MAX) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise RequestError(f"{name} must be a list, not {brief(values)}.", name)
    items = list(values)
    if len(items) > most:
        raise RequestError(f"{name} may hold at most {most} items, not {len(items)}.", name)
    return items


def _token_ids(name: str, values: Any, most: int = MAX_LISTED) -> list[int]:
    return [check_integer(name, value, 0) for value in dict.fromkeys(_items(name, values, most))]


def _strings(name: str, values: Any, most: int) -> list[str]:
    strings = _items(name, values, most)
    if not all(isinstance(string, str) and 0 < len(string) <= MAX_STRING_LENGTH for string in strings):
        raise RequestError(f"{name} must hold strings of 1 to {MAX_STRING_LENGTH} characters.", name)
    return strings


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
            self.choice = _items("choice", self.choice)
            if not self.choice or not all(isinstance(each, str) for each in self.choice):
                raise RequestError("choice must list at least one string.", "structured_outputs")
        if sum(getattr(self, name) is not None for name in (*kinds, "choice")) + bool(self.json_object) != 1:
            raise RequestError(
                "Set exactly one of json, regex, choice, grammar, json_object and structural_tag.",
                "structured_outputs",
            )


class GuidedDecodingParams(StructuredOutputsParams):
    """The old name. Its own fields chose among libraries, and we have one."""

    backend: str | None = None
    disable_fallback: bool = False

    @classmethod
    def from_optional(cls, **fields: Any) -> "GuidedDecodingParams | None":
        kinds = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
        return cls(**fields) if any(fields.get(name) is not None for name in kinds) else None


class SamplingParams(msgspec.Struct, kw_only=True, repr_omit_defaults=True):
    """How to choose, score and end a reply. A bad value raises `RequestError`, a `ValueError`."""

    n: int = 1
    seed: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    # Only for chats, since it acts on the assistant's earlier messages.
    history_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    repetition_detection: RepetitionDetectionParams | None = None

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None

    detokenize: bool = True
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None

    structured_outputs: StructuredOutputsParams | None = None
    # The old name, which moves to the field above.
    guided_decoding: GuidedDecodingParams | None = None
    thinking_token_budget: int | None = None

    # Here only to be refused by name.
    logits_processors: Any = None

    def __post_init__(self) -> None:
        if self.logits_processors not in (None, []):
            raise RequestError("logits_processors is not supported; leave it out.", "logits_processors")
        self._check_grammar()
        self._check_draw()
        self._check_masks()
        self._check_ending()
        for name in ("logprobs", "prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, check_integer(name, getattr(self, name), -1))
        if self.logprob_token_ids is not None:
            ids = _token_ids("logprob_token_ids", self.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS)
            self.logprob_token_ids = ids

    def clone(self) -> "SamplingParams":
        """A copy, checked again in case a field was assigned to."""
        other = copy.copy(self)
        other.__post_init__()
        return other

    def _check_grammar(self) -> None:
        for name in ("structured_outputs", "guided_decoding"):
            if not isinstance(getattr(self, name), StructuredOutputsParams | None):
                raise RequestError(f"{name} must be a StructuredOutputsParams.", name)
        if self.guided_decoding and self.structured_outputs:
            raise RequestError("Set structured_outputs or guided_decoding, not both.", "guided_decoding")
        if given := self.structured_outputs or self.guided_decoding:
            given.__post_init__()
        self.structured_outputs, self.guided_decoding = given, None
        if self.thinking_token_budget is not None:
            budget = check_integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget

    def _check_draw(self) -> None:
        self.n = check_integer("n", self.n, 1)
        if self.seed is not None:
            self.seed = None if self.seed == -1 else check_integer("seed", self.seed, INT64_MIN)
        for name, (low, high) in RANGES.items():
            setattr(self, name, _number(name, getattr(self, name), low, high))
        if 0 < self.temperature < 0.01:
            self.temperature = 0.01
        if self.n > 1 and self.temperature == 0:
            raise RequestError("n must be 1 at temperature 0, where every choice would be the same.", "n")
        tiny, huge = math.ulp(0), math.nextafter(math.inf, 0)
        self.top_p = _number("top_p", self.top_p, tiny, 1, "above 0 and at most 1")
        self.top_k = check_integer("top_k", self.top_k, -1)
        self.repetition_penalty = _number(
            "repetition_penalty", self.repetition_penalty, tiny, huge, "finite and above 0"
        )

    def _check_masks(self) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")
            biases = {}
            for token, given in self.logit_bias.items():
                bias = _number("logit_bias", given, -math.inf, math.inf, "a number for each token")
                biases[check_integer("logit_bias", token, 0)] = min(max(bias, -100.0), 100.0)
            self.logit_bias = biases
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
        self.bad_words = _strings("bad_words", self.bad_words or [], MAX_BAD_WORDS)

    def _check_ending(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = check_integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = check_integer("min_tokens", self.min_tokens, 0, self.max_tokens or INT64_MAX)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        self.stop = _strings("stop", stops, MAX_STOPS)
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text to match, so detokenize must be true.", "stop")
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids or [])
        if not isinstance(self.repetition_detection, RepetitionDetectionParams | None):
            raise RequestError(
                "repetition_detection must be a RepetitionDetectionParams.", "repetition_detection"
            )
