"""The tokenizer interface, and its implementation for Hugging Face tokenizers."""

import json
import re
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Literal, NamedTuple

import tokenizers

from isoserve.errors import RequestError

Side = Literal["left", "right"]

# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_LETTERS = frozenset(_BYTE_OF)
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
NOT_UNICODE = "The text can't be tokenized; check that it is valid Unicode."
_CHUNK_CHARACTERS = 2**16


class Slot(NamedTuple):
    """A place in an input: for the first or the second `text`, or else for one special `token`."""

    text: int | None
    token: int = 0
    token_type: int = 0


def longest_text(tokens: int) -> int:
    """Return the most characters accepted for so many tokens. Real text has about 4 for each token."""
    return max(16 * tokens, 2**20)


class BaseTokenizer(ABC):
    """What the front end needs from a tokenizer: to encode text, and to know each token's bytes.

    The detokenizer, logprobs and guided decoding all work from `bytes_of`, so they agree with each other.
    """

    settings: dict[str, Any]
    eos_token_id: int | None
    added_ids: frozenset[int]
    special_ids: frozenset[int]
    # Whether `encode` turns the spelling of a special token into that token.
    reads_special_tokens = True
    drops_first_space: bool
    """Whether decoding removes a space at the start of the text, as SentencePiece does."""

    def __init__(self) -> None:
        self._bytes: dict[int, bytes] = {}

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def spelling(self, token: int) -> str:
        """Return the token as the vocabulary writes it, or "" for an id that it does not define."""

    @abstractmethod
    def _find_bytes(self, token: int) -> bytes: ...

    def frame(self, num_texts: int, add_special_tokens: bool) -> list[Slot]:
        """Return the layout of an input of one text or two, with any special tokens around them."""
        start = self.encode("", add_special_tokens)
        return [*(Slot(None, token) for token in start), *map(Slot, range(num_texts))]

    def exceeds(self, text: str, limit: int) -> bool:
        """Return whether `text` is clearly longer than `limit` tokens.

        The text is tokenized in chunks, because tokenizing it whole takes about 100 times its size in memory.
        """
        count = 0
        for start in range(
            0, len(text) if len(text) > max(limit, 4 * _CHUNK_CHARACTERS) else 0, _CHUNK_CHARACTERS
        ):
            # The margin allows for a word that is split between two chunks.
            count += len(self.encode(text[start : start + _CHUNK_CHARACTERS], False)) - 64
            if count > limit + 1024:
                return True
        return False

    def encode_enough(
        self, text: str, add_special_tokens: bool, limit: int, truncation_side: Side
    ) -> list[int]:
        """Like `encode`, but skip the end of a very long text that truncation would drop anyway."""
        size = max(16 * limit, 2**16)
        while size < len(text):
            ids = self.encode(text[-size:] if truncation_side == "left" else text[:size], add_special_tokens)
            # The margin keeps a word that was split by the slice far from the tokens that are kept.
            if len(ids) > limit + 1024:
                return ids
            size *= 2
        return self.encode(text, add_special_tokens)

    def bytes_of(self, token: int) -> bytes:
        """Return the bytes that the token adds in the middle of a text. They may be part of a character."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._find_bytes(token)
        return data

    def token_of(self, spelling: str) -> int | None:
        """Return the id of the added or special token with this spelling, or None."""
        return self._added.get(spelling)

    def split_special(self, text: str) -> list[str | int]:
        """Split `text` into the ids of its special tokens and the strings between them."""
        pieces = self._special.split(text)
        return [self._added[piece] if index % 2 else piece for index, piece in enumerate(pieces) if piece]

    @cached_property
    def _added(self) -> dict[str, int]:
        return {self.spelling(token): token for token in sorted(self.added_ids)}

    @cached_property
    def _special(self) -> re.Pattern[str]:
        names = [name for name, token in self._added.items() if name and token in self.special_ids]
        return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")

    def all_bytes(self) -> list[bytes]:
        """Return `bytes_of` for every token, without caching the results."""
        return list(map(self._find_bytes, range(self.size)))

    def label(self, token: int) -> str:
        """Return the token's name in logprobs. Partial characters are escaped to keep names distinct."""
        data = self.bytes_of(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Tokenizer(BaseTokenizer):
    """A tokenizer of the `tokenizers` library, as `tokenizer.json` defines it."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        super().__init__()
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self.backend = backend
        self._frames: dict[tuple[int, bool], list[Slot]] = {}
        self.settings = settings
        """`tokenizer_config.json`, with the chat template and the named tokens resolved."""
        self.named_tokens = {
            name: token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str)
        }
        eos = self.named_tokens.get("eos_token")
        self.eos_token_id = backend.token_to_id(eos) if eos else None
        added = backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)

        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        self.drops_first_space = not self._byte_level and self._join(["▁a"]) != " a"

    @property
    def size(self) -> int:
        size: int = self.backend.get_vocab_size()
        # There may be a gap before the added tokens.
        return max(size, max(self.added_ids, default=0) + 1)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, this releases the GIL and skips the offsets.
            (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:
            raise RequestError(NOT_UNICODE) from error
        ids: list[int] = encoding.ids
        return ids

    def frame(self, num_texts: int, add_special_tokens: bool) -> list[Slot]:
        if (key := (num_texts, add_special_tokens)) not in self._frames:
            sample = self.backend.encode(
                "a", "a" if num_texts == 2 else None, add_special_tokens=add_special_tokens
            )
            places = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
            slots = [Slot(text, token if text is None else 0, kind) for text, token, kind in places]
            # The sample text may be several tokens, which get one slot.
            self._frames[key] = [
                slot for at, slot in enumerate(slots) if slot.text is None or slot not in slots[:at]
            ]
        return self._frames[key]

    def decode(self, ids: list[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=False)
        return text

    def spelling(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    def _find_bytes(self, token: int) -> bytes:
        spelling = self.spelling(token)
        if self._byte_level:
            if token not in self.added_ids and _LETTERS.issuperset(spelling):
                return bytes(map(_BYTE_OF.__getitem__, spelling))
            return spelling.encode()
        if self._byte_fallback and (match := BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token differently, so put another token before this one.
        return self._join(["a", spelling])[1:].encode() if spelling else b""

    def _join(self, spellings: list[str]) -> str:
        decoder = self.backend.decoder
        return str(decoder.decode(spellings)) if decoder else " ".join(spellings)
