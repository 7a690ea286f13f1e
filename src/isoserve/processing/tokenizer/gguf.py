"""Builds a tokenizer from a GGUF file's metadata, to give the ids that llama.cpp gives."""

import json
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

from isoserve.errors import SetupError
from isoserve.processing.tokenizer.tiktoken import KIMI_PATTERN
from isoserve.weights.readers.gguf.header import Header
from isoserve.weights.readers.gguf.vocabulary import CONTROL, UNKNOWN, USER_DEFINED, Vocabulary

# A file only names the patterns that split its text into words, so they are defined here.
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# DeepSeek V3 splits off digits, then Chinese and Japanese text, and then words.
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+|"
    rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
# SentencePiece writes this character for a space.
_SPACE_MARK = "\u2581"


def _gpt4_pattern(digits: str, letters: str = r"\p{L}") -> str:
    """Return GPT-4's pattern. `digits` is the quantifier for a run of digits, or "" for single digits."""
    words = rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    return rf"{words}|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _gpt4o_pattern(digits: str, ending: str = "") -> str:
    """Return the pattern of GPT-4o, in which a capital starts a new word."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Rule(NamedTuple):
    """How a byte-level tokenizer splits text. Each pattern splits what the one before it has left."""

    patterns: tuple[str, ...]
    # Whether a word that is a token is taken whole, without merges.
    ignores_merges: bool = False
    # Whether a text starts with the BOS token, if the file doesn't say.
    adds_bos: bool = False


def _named(names: str, *patterns: str, **options: bool) -> dict[str, _Rule]:
    """Return the same rule under each of `names`, which have spaces between them."""
    return dict.fromkeys(names.split(), _Rule(patterns, **options))


# This maps each known value of `tokenizer.ggml.pre` to its rule.
RULES = {
    **_named(
        "llama3 llama-v3 llama-bpe falcon3 lfm2", _gpt4_pattern("{1,3}"), ignores_merges=True, adds_bos=True
    ),
    **_named("dbrx smaug-bpe chatglm-bpe", _gpt4_pattern("{1,3}")),
    **_named("glm4 glm5", _gpt4_pattern("{1,3}"), ignores_merges=True),
    **_named("qwen2 deepseek-r1-qwen", _gpt4_pattern("")),
    **_named("qwen35", _gpt4_pattern("", r"\p{L}\p{M}")),
    **_named("gpt-2 mpt olmo granite-docling", _GPT2),
    **_named("smollm starcoder refact command-r", r"\p{N}", _GPT2),
    **_named("tekken pixtral", _gpt4o_pattern(""), ignores_merges=True, adds_bos=True),
    **_named("gpt-4o llama4 minimax-m2", _gpt4o_pattern("{1,3}", f"{_CONTRACTIONS}?")),
    **_named("deepseek-v3", *_DEEPSEEK),
    **_named("kimi-k2", KIMI_PATTERN),
}


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    # A merge is two tokens with a space between them. The first token may itself be a space.
    return [(merge[: merge.index(" ", 1)], merge[merge.index(" ", 1) + 1 :]) for merge in vocabulary.merges]


def _scored_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Derive merges from scores. SentencePiece joins the neighbours that make the highest-scoring token."""
    # No real token has over 256 characters, and trying each split of a token takes quadratic time.
    tokens = sorted(
        (text for text in ids if len(text) <= 256), key=lambda text: -vocabulary.scores[ids[text]]
    )
    return [
        (text[:cut], text[cut:])
        for text in tokens
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in ids and text[cut:] in ids
    ]


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """Return a byte-level BPE tokenizer, and whether it adds the BOS token by default."""
    if (rule := RULES.get(vocabulary.pre)) is None:
        raise SetupError(
            f"The GGUF file splits text by the rule {vocabulary.pre!r:.100}, which isn't known here; "
            "set --tokenizer to the model that it was converted from."
        )
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, _listed_merges(vocabulary), ignore_merges=rule.ignores_merges)
    )
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend, rule.adds_bos


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """Return a tokenizer in SentencePiece's style, and whether it adds the BOS token by default."""
    is_scored = vocabulary.model == "llama"
    merges = _scored_merges(vocabulary, ids) if is_scored else _listed_merges(vocabulary)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    steps: list[Any] = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    marks: list[Any] = [normalizers.Replace(" ", _SPACE_MARK)]
    adds_space = is_scored if vocabulary.add_space_prefix is None else vocabulary.add_space_prefix
    if adds_space:
        marks.append(normalizers.Prepend(_SPACE_MARK))
        steps.append(decoders.Strip(" ", 1, 0))
    backend.normalizer, backend.decoder = normalizers.Sequence(marks), decoders.Sequence(steps)
    return backend, True


def _build(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}
    backend, adds_bos = (_byte_level if vocabulary.model == "gpt2" else _sentencepiece)(vocabulary, ids)
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, normalized=False, special=kind != USER_DEFINED)
            for text, kind in zip(vocabulary.tokens, vocabulary.token_type, strict=False)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    adds_bos = adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    around_text = (
        ("start", adds_bos, vocabulary.bos_token_id),
        ("end", vocabulary.add_eos_token, vocabulary.eos_token_id),
    )
    added = {
        name: token
        for name, adds, token in around_text
        if adds and token is not None and vocabulary.spelling(token)
    }
    # In the library's templates, `$A` is a text and `$B` is the second text of a pair.
    single = [name for name in ("start", "$A", "end") if name == "$A" or name in added]
    backend.post_processor = processors.TemplateProcessing(single, [*single, "$B"], list(added.items()))
    return backend


def describe(header: Header) -> str:
    """Serialize the tokenizer for the cache: its settings on the first line, then its definition."""
    vocabulary = Vocabulary.read(header)
    if vocabulary.model not in ("gpt2", "llama", "gemma4") or not vocabulary.tokens:
        raise SetupError(
            f"The GGUF file's tokenizer, {vocabulary.model!r:.100}, isn't supported; "
            "pass --tokenizer or --skip-tokenizer-init."
        )
    try:
        backend = _build(vocabulary)
    except SetupError:
        raise
    except Exception as error:
        # The library raises plain exceptions.
        raise SetupError(
            f"The GGUF file's tokenizer is broken ({error!s:.200}); download it again or pass --tokenizer."
        ) from error
    named = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    settings: dict[str, Any] = {
        name: text for name, token in named.items() if (text := vocabulary.spelling(token))
    }
    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": source
        for key, source in header.metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(source, str)
    }
    settings["chat_template"] = templates["default"] if templates.keys() == {"default"} else templates or None
    return json.dumps(settings) + "\n" + backend.to_str()
