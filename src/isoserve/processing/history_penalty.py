"""Implements `history_penalty`, which steers a reply away from the assistant's earlier replies.

Text that quotes the other roles is exempt. The penalty has two parts: one for continuing a run of tokens from
an earlier reply, and one for each token that earlier replies used. The first alone would only make a stuck
model reword its answer. The second must stay mild, because every sentence needs the common tokens. The
constants were chosen with `benchmarks/repetition.py`.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from isoserve.processing.repeats import earlier_replies
from isoserve.processing.templates.messages import texts_beside_images
from isoserve.processing.tokenizer.base import BaseTokenizer
from isoserve.request import Sampling

# The penalties are in logits, at strength 1. The first applies for each token of a repeated run, and the
# second for each earlier reply that contains the token.
_RUN_PENALTY, _LONGEST_RUN = 1.0, 8
_TOKEN_PENALTY, _MAX_COUNTED_REPLIES = 0.4, 4
# The sampler scans the whole history at every step, so its length is bounded.
MAX_TOKENS = 4096
MAX_QUOTABLE_CHARACTERS = 100_000
# Matches codes, URLs, paths and identifiers. They have no synonyms, so they are exempt.
_IDENTIFIER = re.compile(r"[\d_]|\w[^\w']+\w|[A-Z]{2}")


def penalise_history(
    sampling: Sampling,
    strength: float,
    messages: Sequence[Mapping[str, Any]],
    continued: bool,
    tokenizer: BaseTokenizer,
    vocab_size: int,
) -> Sampling:
    """Return `sampling` with the penalty added. The chat template must have accepted `messages`."""
    replies = _latest_tokens(messages, continued, tokenizer, vocab_size) if strength else []
    if not replies:
        return sampling

    @cache
    def key(token: int) -> bytes:
        # A quote may differ from its source in case, and in the space before it.
        return tokenizer.bytes_of(token).strip().lower()

    @cache
    def is_word(token: int) -> bool:
        # Punctuation and control tokens are exempt, so that a reply keeps its formatting and can end.
        letters = key(token).decode(errors="replace")
        return token not in tokenizer.added_ids and any(c.isalnum() or c == "\ufffd" for c in letters)

    def keys(text: str) -> list[bytes]:
        return list(map(key, tokenizer.encode(text, False)))

    other_texts = [
        "\n".join(texts_beside_images(message.get("content")))
        for message in messages
        if message["role"] != "assistant"
    ]
    quotable = _head_and_tail("\n ".join(other_texts))
    quoted = set(pairwise(keys(quotable)))
    history: list[int] = []
    weights: list[float] = []
    for reply in replies:
        reply_weights = [float(is_word(token)) for token in reply]
        for index, pair in enumerate(pairwise(map(key, reply))):
            if pair in quoted:
                reply_weights[index] = reply_weights[index + 1] = 0.0
        history += [-1, *reply]
        weights += [0.0, *reply_weights]

    identifiers = [word for word in dict.fromkeys(quotable.split()) if _IDENTIFIER.search(word)]
    # A word's tokens depend on whether a space comes before it.
    exempt = {
        *keys("\n".join(identifiers)),
        *keys(" ".join(["", *identifiers])),
        *keys(_head_and_tail("".join(other_texts[-1:]))),
    }
    bias = dict(sampling.logit_bias)
    for token, count in Counter(token for reply in replies for token in set(reply)).items():
        if is_word(token) and key(token) not in exempt:
            bias[token] = bias.get(token, 0.0) - strength * _TOKEN_PENALTY * min(count, _MAX_COUNTED_REPLIES)
    return replace(
        sampling,
        logit_bias=bias,
        history=tuple(history),
        history_weights=tuple(weights),
        history_curve=tuple(strength * _RUN_PENALTY * run for run in range(1, _LONGEST_RUN + 1)),
    )


def _latest_tokens(
    messages: Sequence[Mapping[str, Any]], continued: bool, tokenizer: BaseTokenizer, vocab_size: int
) -> list[list[int]]:
    """Tokenize the earlier replies, latest first, up to `MAX_TOKENS` in all."""
    replies, remaining = [], MAX_TOKENS
    for _, text in earlier_replies(messages, continued):
        # A truncated prompt may have lost a token that is outside the model's vocabulary.
        tokens = [
            token
            for token in tokenizer.encode(text[: 16 * remaining], False)[:remaining]
            if token < vocab_size
        ]
        replies.append(tokens)
        remaining -= len(tokens) + 1
        if remaining <= 0:
            break
    return replies


def _head_and_tail(text: str) -> str:
    """Drop the middle of a long text, since the system prompt and the latest turns matter most."""
    half = MAX_QUOTABLE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n{text[-half:]}"
