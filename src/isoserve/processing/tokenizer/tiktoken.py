"""Converts Kimi's `tiktoken.model` for the `tokenizers` library, so that none of its code has to run."""

import base64
import importlib
from pathlib import Path
from typing import Any

import tokenizers

from isoserve.weights.locate import read_json

FILE = "tiktoken.model"
_NUM_RESERVED = 256
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""How Kimi splits text into words. Only the checkpoint's code has this, and none of its data files."""


def is_kimi(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    if not ((folder / FILE).is_file() and settings.is_file()) or (folder / "tokenizer.json").exists():
        return False
    return read_json(settings).get("tokenizer_class") == "TikTokenTokenizer"


def _read_ranks(path: str) -> dict[bytes, int]:
    """Each line has a token's bytes in base64, and then its rank."""
    words = Path(path).read_text(encoding="utf-8-sig").split()
    return dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))


def load_kimi(folder: Path) -> Any:
    """Return the tokenizer as an object of transformers."""
    transformers = importlib.import_module("transformers")
    conversion = importlib.import_module("transformers.convert_slow_tokenizer")

    converter = conversion.TikTokenConverter(str(folder / FILE), KIMI_PATTERN)
    # Its own reader needs the tiktoken package.
    converter.load_tiktoken_bpe = _read_ranks
    backend = converter.converted()
    settings, first = read_json(folder / "tokenizer_config.json"), backend.get_vocab_size()
    added = []
    for token in range(first, first + _NUM_RESERVED):
        entry = settings.get("added_tokens_decoder", {}).get(str(token), {})
        content = entry.get("content", f"<|reserved_token_{token}|>")
        added.append(tokenizers.AddedToken(content, normalized=False, special=entry.get("special", True)))
    backend.add_tokens(added)
    template = folder / "chat_template.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text(encoding="utf-8")
        if template.is_file()
        else settings.get("chat_template"),
        **{name: settings[name] for name in ("bos_token", "eos_token", "pad_token") if name in settings},
    )
