"""Finds where two answers to one request diverge, and whether rounding could explain it."""

import re
import statistics
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from isoserve.cli.verify.answers import Answer, Token

# The tolerance is in nats. It is a few steps of a bfloat16 logit between 16 and 32, which are 0.125 each.
TOLERANCE = 0.5
# Each server has its own name for a reply's end, and for part of a character.
_UNSPELLED = re.compile("^$|^bytes:|\ufffd")


class Verdict(Enum):
    """The outcomes of a comparison from best to worst, each with its exit status and its description."""

    IDENTICAL = 0, "identical"
    LOGPROBS = 2, "only logprobs differ"
    NUMBERS = 2, "numbers differ a little"
    DRIFT = 3, "tokens differ at a near tie"
    UNEXPLAINED = 4, "replies differ"
    PROMPTS = 4, "prompts differ"
    FAILED = 4, "request failed"
    TOO_LARGE = 5, "too large for rounding"
    FOREIGN = 5, "another request's answer"

    def __init__(self, status: int, words: str) -> None:
        self.status, self.words = status, words


class Finding(NamedTuple):
    """The result of comparing two answers."""

    verdict: Verdict = Verdict.IDENTICAL
    detail: str = ""
    # The most that the logprob of a token in both answers moved.
    shift: float = 0.0

    @property
    def severity(self) -> tuple[int, float]:
        return list(Verdict).index(self.verdict), self.shift


def compare(
    a: Answer, b: Answer, tolerance: float, others: Mapping[str, Answer] | None = None, *, strict: bool = True
) -> Finding:
    """Compares `b` with `a`. `others` has the answers to other requests by name, and `b` must not be one.

    `strict` is for two answers of one server, which must report the same logprobs and spell tokens alike.
    """
    if (a.output, a.tokens, a.prompt_logprobs, a.prompt_ids) == (
        b.output,
        b.tokens,
        b.prompt_logprobs,
        b.prompt_ids,
    ):
        return _compare_prompts(a, b) or Finding()
    finding = _compare_replies(a, b, tolerance)
    if (
        strict
        and finding.verdict is Verdict.IDENTICAL
        and (a.tokens, a.prompt_logprobs) != (b.tokens, b.prompt_logprobs)
    ):
        finding = Finding(Verdict.UNEXPLAINED, "some logprobs are missing, or belong to other tokens")
    # Similar questions may get the same words, so those count only if they are wrong from the start.
    text = b.output["text"]
    suspect = finding.verdict.status > Verdict.DRIFT.status
    suspect &= 4 * _first_change(a.output["text"], text) < len(text)
    for name, other in (others or {}).items():
        if is_copy(b, other) or (suspect and b.output == other.output):
            return Finding(Verdict.FOREIGN, f"it is the answer to {name}; {finding.detail}")
    return _compare_prompts(a, b) or finding


def is_copy(a: Answer, b: Answer) -> bool:
    """Whether two answers have the same tokens and logprobs, which different prompts never do by chance."""
    return any(token.logprob for token in a.tokens) and a.tokens == b.tokens


def _first_change(a: Sequence[object], b: Sequence[object]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _compare_prompts(a: Answer, b: Answer) -> Finding | None:
    ending = f"; the replies {'are the same' if a.output == b.output else 'differ too'}"
    if a.prompt_ids and b.prompt_ids and a.prompt_ids != b.prompt_ids:
        at = _first_change(a.prompt_ids, b.prompt_ids)
        ids = f"{a.prompt_ids[at : at + 4]} against {b.prompt_ids[at : at + 4]}"
        return Finding(Verdict.PROMPTS, f"from prompt token {at} the ids are {ids}{ending}")
    if a.prompt_tokens and b.prompt_tokens and a.prompt_tokens != b.prompt_tokens:
        return Finding(Verdict.PROMPTS, f"{a.prompt_tokens} prompt tokens against {b.prompt_tokens}{ending}")
    return None


def _compare_replies(a: Answer, b: Answer, tolerance: float) -> Finding:
    prompt_tokens = _common_prefix(a.prompt_logprobs, b.prompt_logprobs)
    tokens = _common_prefix(a.tokens, b.tokens)
    reply_shifts, prompt_shifts = _shifts(tokens), _shifts(prompt_tokens)
    shift = max(reply_shifts + prompt_shifts, default=0.0)
    first = _first_shift("prompt", 1, prompt_tokens) or _first_shift("reply", 0, tokens)

    def found(verdict: Verdict, detail: str = "") -> Finding:
        return Finding(verdict, "; then ".join(filter(None, (first, detail))), shift)

    if (
        a.prompt_logprobs
        and b.prompt_logprobs
        and len(prompt_tokens) < max(len(a.prompt_logprobs), len(b.prompt_logprobs))
    ):
        return found(
            Verdict.TOO_LARGE, f"from prompt token {len(prompt_tokens) + 1} the logprobs are of other tokens"
        )
    verdict, detail = Verdict.LOGPROBS if first else Verdict.IDENTICAL, ""
    if (at := len(tokens)) < min(len(a.tokens), len(b.tokens)):
        verdict, why = _judge_divergence(a.tokens[at], b.tokens[at], tolerance)
        if verdict is not Verdict.DRIFT and a.output == b.output and a.output["text"]:
            verdict, why = Verdict.LOGPROBS, "the text is the same"
        detail = f"reply token {at} is {a.tokens[at]} against {b.tokens[at]} ({why})"
    elif a.output != b.output:
        verdict, detail = Verdict.UNEXPLAINED, _describe_outputs(a, b)
    # Rounding moves an unlikely token in a prompt far more than a chosen one, so those count on average.
    if max([*reply_shifts, statistics.fmean(prompt_shifts or [0])]) > tolerance:
        verdict = Verdict.TOO_LARGE
    return found(verdict, detail)


def _common_prefix(a: Sequence[Token], b: Sequence[Token]) -> list[tuple[Token, Token]]:
    pairs = list(zip(a, b, strict=False))
    return pairs[: next((i for i, (x, y) in enumerate(pairs) if not x.is_same(y)), None)]


def _shifts(pairs: Sequence[tuple[Token, Token]]) -> list[float]:
    return [abs(x.logprob - y.logprob) for x, y in pairs if x.logprob is not None and y.logprob is not None]


def _first_shift(part: str, start: int, pairs: Sequence[tuple[Token, Token]]) -> str:
    for at, (x, y) in enumerate(pairs, start):
        if None not in (x.logprob, y.logprob) and x.logprob != y.logprob:
            return f"{part} token {at} is {x} against {y}"
        # Alternatives are compared by rank, since servers name them differently and list more or fewer.
        ranked = (sorted(token.top.values(), reverse=True) for token in (x, y))
        for p, q in zip(*ranked, strict=False):
            if p != q:
                return f"{part} token {at} is {x} in both, but an alternative has {p!r} against {q!r}"
    return ""


def _margin(chosen: Token, rival: Token) -> float | None:
    """Returns how far an answer put its token above the rival, or a lower bound if that isn't listed."""
    if chosen.logprob is None or len(chosen.top) < 2 or rival.text is None:
        return None
    return chosen.logprob - chosen.top.get(rival.text, min(chosen.top.values()))


def _judge_divergence(a: Token, b: Token, tolerance: float) -> tuple[Verdict, str]:
    margins = [margin for margin in (_margin(a, b), _margin(b, a)) if margin is not None]
    if not margins:
        return Verdict.UNEXPLAINED, "no logprobs show whether it was a near tie"
    widest = max(map(abs, margins))
    listed = all(y.text in x.top for x, y in ((a, b), (b, a)) if x.top)
    if a.text == b.text or (not listed and any(_UNSPELLED.search(t.text or "") for t in (a, b))):
        return Verdict.UNEXPLAINED, "their spelling doesn't find them among the alternatives"
    if any(t.logprob is not None and t.top and t.logprob < max(t.top.values()) for t in (a, b)):
        # Processed logits, which no reply shows, chose the token. The margins cancel if the raw ones agree.
        if len(margins) < 2 or not listed or abs(sum(margins)) <= 2 * tolerance:
            return Verdict.UNEXPLAINED, "a penalty, grammar or draw passed over the likeliest token"
        return Verdict.TOO_LARGE, f"the gap between them moved by {abs(sum(margins)):.2g}"
    if widest > tolerance:
        return Verdict.TOO_LARGE, f"they are at least {widest:.2g} apart"
    if not listed:
        return Verdict.UNEXPLAINED, "too few alternatives are listed to show whether it was a near tie"
    return Verdict.DRIFT, f"they are {widest:.2g} apart"


def _describe_outputs(a: Answer, b: Answer) -> str:
    name = next(name for name in a.output if a.output[name] != b.output[name])
    x, y = str(a.output[name]), str(b.output[name])
    at = _first_change(x, y) if name in ("text", "reasoning") else 0
    if not (a.tokens and b.tokens):
        why = "no logprobs show why"
    elif len(a.tokens) == len(b.tokens):
        why = "the tokens are the same"
    else:
        why = f"they end after {len(a.tokens)} and {len(b.tokens)} tokens"
    place = f" from character {at}" if at else ""
    return f"{name}{place}: {x[at : at + 120]!r} against {y[at : at + 120]!r} ({why})"
