"""The metadata that describes a model's tokenizer."""

from typing import Self

import msgspec

from isoserve.weights.fields import parse
from isoserve.weights.readers.gguf.header import Header

_PREFIX = "tokenizer.ggml."
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4
"""Tokens with these values of `token_type` are matched whole, before the text is split."""

# A file names only one or two of the tokens that end a reply, so as in llama.cpp these count too.
_ENDS = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>",
    "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
}  # fmt: skip


class Vocabulary(msgspec.Struct, kw_only=True):
    """The checked values of the keys that start with `tokenizer.ggml.`. A field is the rest of its key."""

    model: str = "none"
    # The name of the rule that splits text into words.
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None

    @classmethod
    def read(cls, header: Header) -> Self:
        fields = {
            key.removeprefix(_PREFIX): value
            for key, value in header.metadata.items()
            if key.startswith(_PREFIX)
        }
        return parse(fields, cls, "GGUF file's tokenizer", "download it again")

    def spelling(self, token: int | None) -> str | None:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else None

    def end_token_ids(self) -> list[int]:
        """Return the tokens that end a reply, starting with those that the file names."""
        kinds = enumerate(zip(self.tokens, self.token_type, strict=False))
        added = {text: token for token, (text, kind) in kinds if kind in (CONTROL, USER_DEFINED)}
        names = set(_ENDS)
        if "<|return|>" in added:
            # In gpt-oss's harmony format, `<|end|>` ends a message and not the reply.
            names.remove("<|end|>")
        if "<|observation|>" in added:
            # GLM ends a reply by starting the next turn.
            names |= {"<|user|>", "<|observation|>"}
        named = (
            token for token in (self.eos_token_id, self.eot_token_id, self.eom_token_id) if token is not None
        )
        return list(dict.fromkeys([*named, *sorted(added[name] for name in names & added.keys())]))
