"""Mistral's own tokenizers and chat format, through the mistral-common library."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import mistral
from mistral_common.tokens.tokenizers.image import ImageEncoding
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from isoserve.config import TextConfig
from isoserve.errors import RequestError, SetupError
from isoserve.processing.templates.budget import RenderBudget
from isoserve.processing.templates.chat import Chat, ChatFormat, Rendered
from isoserve.processing.templates.messages import (
    INSTRUCTION_ROLES,
    ContentPart,
    Message,
    clean_message,
    join_instructions,
)
from isoserve.processing.tokenizer.base import BYTE_TOKEN, NOT_UNICODE, BaseTokenizer

# A chat is tokenized whole, before it can be truncated. This is far beyond any Mistral model's context.
MAX_CHAT_LENGTH = 4_000_000
# The models were trained on tool call ids of this length, and mistral-common takes no other.
_ID_LENGTH = 9
_VALID_ID = re.compile("[a-zA-Z0-9]{9}")
# Before this version of the tokenizer, an assistant message has either text or calls.
_VERSION_WITH_TEXT_BESIDE_CALLS = 7
_UNREAD_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
_NO_TEMPLATE = "Mistral's tokenizer has no chat template"


class MistralTokenizer(BaseTokenizer):
    """A Tekken or SentencePiece tokenizer. Text that spells a control token is encoded as plain text."""

    reads_special_tokens = False

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.chat_encoder: Any = mistral.MistralTokenizer.from_file(file)
        inner: Any = self.chat_encoder.instruct_tokenizer.tokenizer
        self._inner = inner
        self._tekken = isinstance(inner, Tekkenizer)
        self._size = inner.n_words
        self.eos_token_id = inner.eos_id
        self.added_ids = self.special_ids = frozenset({*inner.special_ids, inner.unk_id})
        self.drops_first_space = not self._tekken
        self.settings = {
            "tokenizer_class": "MistralCommonBackend",
            "bos_token": self.spelling(inner.bos_id),
            "eos_token": self.spelling(inner.eos_id),
        }

    @property
    def size(self) -> int:
        return int(self._size)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # tiktoken would silently replace a lone surrogate.
            text.encode()
            ids: list[int] = self._inner.encode(text, bos=add_special_tokens, eos=False)
        except Exception as error:
            raise RequestError(NOT_UNICODE) from error
        return ids

    def decode(self, ids: list[int]) -> str:
        data = b"".join(map(self.bytes_of, ids))
        return (data.removeprefix(b" ") if self.drops_first_space else data).decode(errors="replace")

    def spelling(self, token: int) -> str:
        if token >= self._size:
            return ""
        # Tekken's vocabulary is bytes, and has no way to write part of a character.
        return self.label(token) if self._tekken else str(self._inner.id_to_piece(token))

    def _find_bytes(self, token: int) -> bytes:
        if token >= self._size:
            return b""
        if self._tekken and token not in self.special_ids:
            return bytes(self._inner.id_to_byte_piece(token))
        piece = str(self._inner.id_to_piece(token))
        match = BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(match[1]) if match else piece.replace("▁", " ").encode()


class MistralChat(ChatFormat):
    """Builds a chat's token ids with mistral-common, which takes the place of a chat template."""

    def __init__(self, tokenizer: MistralTokenizer, config: TextConfig) -> None:
        if config.chat_template is not None:
            raise SetupError(f"{_NO_TEMPLATE}; remove --chat-template, or add --tokenizer-mode hf.")
        super().__init__(config)
        self._encoder = tokenizer.chat_encoder
        if (
            marker := tokenizer.token_of("[IMG]")
        ) is not None and self._encoder.instruct_tokenizer.image_encoder:
            # mistral-common writes only a marker for each image, which `ImageProcessor` expands.
            self._encoder.instruct_tokenizer.image_encoder = lambda _: ImageEncoding([marker], np.empty(0))
        self._supports_thinking = getattr(self._encoder.instruct_tokenizer, "BEGIN_THINK", None) is not None
        self._version = int(self._encoder.instruct_tokenizer.tokenizer.version.value.removeprefix("v"))
        self._takes_effort = self._encoder.instruct_tokenizer.tokenizer.model_settings_builder is not None
        try:
            self._effort(config.default_chat_template_kwargs)
        except RequestError as error:
            raise SetupError(f"--default-chat-template-kwargs is not valid: {error}") from error

    def _render(self, chat: Chat, budget: RenderBudget) -> Rendered:
        # A user turn already ends where the reply begins, so there is no generation prompt.
        if chat.source is not None:
            raise RequestError(f"{_NO_TEMPLATE}; leave out chat_template.", "chat_template")
        if len(str((chat.messages, chat.tools))) > MAX_CHAT_LENGTH:
            raise RequestError(f"A chat may have at most {MAX_CHAT_LENGTH} characters.", "messages")
        effort = self._effort(chat.variables)
        try:
            messages = self._arrange(chat.messages)
            request = ChatCompletionRequest.from_openai(
                self._convert_all(messages),
                list(chat.tools) if chat.tools else None,
                chat.continue_final_message,
                reasoning_effort=effort,
            )
            ids: list[int] = self._encoder.encode_chat_completion(request).tokens
        except RequestError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:500]
            raise RequestError(f"Mistral's tokenizer refused the chat: {reason}", "messages") from error
        numbers = (part.image for message in messages for part in message["content"])
        return ids, [chat.images[number] for number in numbers if number is not None]

    def _effort(self, variables: Mapping[str, Any]) -> Any:
        """Return the `reasoning_effort` for mistral-common, and refuse any other template variable.

        Older tokenizers have no setting for it. They ignore it, as does a template that never reads it.
        """
        effort = variables.get("reasoning_effort")
        # The server derives `enable_thinking` from `reasoning_effort`.
        known = {"reasoning_effort", "enable_thinking"} if effort else set()
        if others := sorted(variables.keys() - known):
            param = "documents" if others[0] == "documents" else "chat_template_kwargs"
            raise RequestError(f"{_NO_TEMPLATE} to read {others[0]!r:.60}; leave it out.", param)
        return effort if self._takes_effort else None

    def _arrange(self, given: Sequence[Any]) -> list[Message]:
        messages = [clean_message(message) for message in given]
        # mistral-common refuses a system message that follows the assistant's or a tool's.
        if any(
            message["role"] in INSTRUCTION_ROLES and previous["role"] in ("assistant", "tool")
            for previous, message in pairwise(messages)
        ):
            messages = join_instructions(messages)
        return messages

    def _convert_all(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages as mistral-common accepts them, whatever an earlier reply contained."""
        *earlier, last = map(self._convert, messages)
        # It refuses an empty reply.
        return [
            message
            for message in earlier
            if message["role"] != "assistant" or message["content"] or "tool_calls" in message
        ] + [last]

    def _convert(self, message: Message) -> Message:
        result = {
            key: value for key, value in message.items() if key not in ("reasoning", "reasoning_content")
        }
        if result["role"] == "developer":
            result["role"] = "system"
        parts = self._content(message)
        # This fails on a lone surrogate, as `encode` does.
        "".join(part.text for part in parts).encode()
        if len(parts) > 1 or any(part.is_thinking or part.image is not None for part in parts):
            result["content"] = [part.as_dict() if part.image is None else _UNREAD_IMAGE for part in parts]
        else:
            result["content"] = parts[0].text if parts else None if "tool_calls" in result else ""
        if "tool_calls" in result:
            result["tool_calls"] = [
                call | {"id": _valid_id(call["id"]), "function": _with_valid_name(call["function"])}
                if "id" in call
                else call
                for call in result["tool_calls"]
            ]
        if "tool_call_id" in result:
            result["tool_call_id"] = _valid_id(result["tool_call_id"])
        return _with_valid_name(result)

    def _content(self, message: Message) -> list[ContentPart]:
        """Return the parts of a message that this version of the tokenizer can encode."""
        parts: list[ContentPart] = message["content"]
        if message["role"] != "assistant":
            # Magistral's system prompt has a thinking part, which only version 13 can encode.
            keeps_thinking = (
                self._supports_thinking and self._version == 13 and message["role"] in INSTRUCTION_ROLES
            )
            return parts if keeps_thinking else [part._replace(is_thinking=False) for part in parts]
        if "tool_calls" in message and self._version < _VERSION_WITH_TEXT_BESIDE_CALLS:
            return []
        texts = [part for part in parts if not part.is_thinking]
        thoughts = message.get("reasoning") or "\n".join(part.text for part in parts if part.is_thinking)
        return [ContentPart(thoughts, True), *texts] if thoughts and self._supports_thinking else texts


def _valid_id(call_id: str) -> str:
    """Return the last nine characters of an id, as vLLM does, or a digest if they are not a valid id."""
    if _VALID_ID.fullmatch(tail := call_id[-_ID_LENGTH:]):
        return tail
    return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]


def _with_valid_name(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace what mistral-common refuses in a tool's name, since a model can call a name that it made up."""
    if not fields.get("name"):
        return fields
    return fields | {"name": re.sub("[^a-zA-Z0-9_-]", "_", fields["name"][:64])}
