"""What surrounds the choices in the Completions and Chat Completions APIs: ids, usage and stream chunks."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import UNSET, Struct, UnsetType

from isoserve.server import protocol
from isoserve.server.errors import ApiError, error_body
from isoserve.server.generation import sse
from isoserve.server.generation.events import Delta, TokenUsage
from isoserve.server.generation.pieces import json_pieces
from isoserve.server.generation.plan import Plan

FinishReason = Annotated[str, protocol.listed("stop", "length", "repetition", "tool_calls", "abort")]

DONE = b"data: [DONE]\n\n"


class PromptTokensDetails(Struct):
    cached_tokens: int
    created_cache_tokens: None = None
    multimodal_tokens: None = None


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int
    # The running usage in a stream's chunks leaves these out.
    prompt_tokens_details: PromptTokensDetails | UnsetType | None = UNSET
    completion_tokens_details: CompletionTokensDetails | UnsetType | None = UNSET


class _Head(Struct):
    id: str
    object: str
    created: int
    model: str


# msgspec writes keyword-only fields last, so a subclass's fields come between the head and these.
class Envelope(_Head, kw_only=True):
    system_fingerprint: str
    usage: Usage
    service_tier: None = None
    kv_transfer_params: None = None
    ec_transfer_params: None = None
    metrics: None = None


class Chunk(_Head, gc=False):
    choices: list[Any]
    # Only the first chunk of a chat's choice has these two.
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_text: str | UnsetType | None = UNSET
    usage: Usage | UnsetType = UNSET
    system_fingerprint: str | UnsetType = UNSET


def format_usage(usage: TokenUsage) -> Usage:
    cached, reasoning = usage.cached_tokens, usage.reasoning_tokens
    return Usage(
        usage.prompt_tokens,
        usage.prompt_tokens + usage.completion_tokens,
        usage.completion_tokens,
        None if cached is None else PromptTokensDetails(cached),
        None if reasoning is None else CompletionTokensDetails(reasoning),
    )


class ChunkWriter:
    """Wraps a formatter's choices in the chunks of a stream, and ends the stream."""

    def __init__(self, plan: Plan, object_name: str) -> None:
        self._plan, self._options = plan, plan.request.options
        self._head = self._options.id, object_name, self._options.created, self._options.model
        # Most chunks differ only in their choice, so the bytes around it are encoded once.
        before, _, after = b"".join(sse.data_event(Chunk(*self._head, []))).rpartition(b"[]")
        self._before, self._after = before + b"[", b"]" + after

    def opening(self, index: int, choice: object, **prompt_fields: Any) -> Iterable[bytes]:
        """Writes a chunk that comes before a choice's first token."""
        chunk = Chunk(*self._head, [choice], **prompt_fields)
        if self._options.continuous_usage:
            chunk.usage = self._usage_so_far(index, 0)
        return sse.data_event(chunk)

    def write(self, delta: Delta, choice: object, last: bool) -> Iterable[bytes]:
        """Writes one of a delta's chunks. `last` is true for the chunk that ends the choice."""
        if not last and not self._options.continuous_usage:
            return json_pieces(choice, self._before, self._after)
        chunk = Chunk(*self._head, [choice])
        if self._options.continuous_usage:
            chunk.usage = self._usage_so_far(delta.index, delta.start + len(delta.token_ids))
        if last and not self._options.include_usage:
            chunk.system_fingerprint = self._plan.fingerprint
        return sse.data_event(chunk)

    def end(self, usage: TokenUsage) -> Iterable[bytes]:
        if not self._options.include_usage:
            return [DONE]
        chunk = Chunk(*self._head, [], usage=format_usage(usage), system_fingerprint=self._plan.fingerprint)
        return [*sse.data_event(chunk), DONE]

    def error(self, error: ApiError) -> Iterable[bytes]:
        return [b"data: " + error_body(error) + b"\n\n", DONE]

    def _usage_so_far(self, index: int, completion_tokens: int) -> Usage:
        prompt_tokens = len(self._plan.replies[index].request.prompt)
        return Usage(prompt_tokens, prompt_tokens + completion_tokens, completion_tokens)
