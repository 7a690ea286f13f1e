"""vLLM's API for token ids in and out: `/inference/v1/generate`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from isoserve.errors import RequestError
from isoserve.processing.reply import logprob_entries
from isoserve.request import Logprobs
from isoserve.server import protocol
from isoserve.server.api.completions import parse_completion
from isoserve.server.api.envelope import DONE, FinishReason, Usage, format_usage
from isoserve.server.api.logprobs import LOGPROB_FLOOR, PromptLogprobs, prompt_logprobs, width_of
from isoserve.server.errors import ApiError, error_body
from isoserve.server.generation import sse
from isoserve.server.generation.events import Delta, EventStream, TokenUsage
from isoserve.server.generation.pieces import BATCH_VALUES, lazy_list
from isoserve.server.generation.plan import Plan, make_plan
from isoserve.server.generation.response import Formatter, GenerationResponse
from isoserve.server.service import RequestContext, Service

# Each of these would change the reply.
_REFUSED = ("features", "content_parts", "reasoning_ended", "reasoning_parser_kwargs")
# Clients send these with the rest of a `SamplingParams`. They change no token.
_UNUSED_PARAMS = ("detokenize", "output_kind", "flat_logprobs", "skip_clone", "skip_reading_prefix_cache")


class GenerateBody(protocol.Body, kw_only=True):
    token_ids: list[int]
    # The sampling fields of a completion.
    sampling_params: protocol.Json
    output_mode: Literal["tokens"] = "tokens"
    stream: bool = False
    stream_options: protocol.StreamOptions | None = None
    return_token_ids: bool = False
    request_id: str | None = None
    priority: int = 0
    cache_salt: str | None = None


class RankedToken(Struct, gc=False):
    token_id: int
    logprob: float
    rank: int


class ChosenToken(RankedToken, gc=False):
    top_logprobs: list[RankedToken]


class GenerateLogprobs(Struct):
    content: list[ChosenToken]


class GenerateChoice(Struct):
    index: int
    token_ids: list[int]
    logprobs: GenerateLogprobs | None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    # Only a finished choice has this.
    seed: int | UnsetType = UNSET


class Generated(Struct):
    """A whole reply, or one chunk of a stream."""

    request_id: str
    model: str
    created: int
    output_mode: Literal["tokens"]
    choices: list[GenerateChoice]
    system_fingerprint: str
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


def generate(service: Service, fields: Mapping[str, Any], context: RequestContext) -> GenerationResponse:
    body = protocol.convert(fields, GenerateBody)
    if refused := [name for name in _REFUSED if name in fields]:
        raise RequestError(f"Leave out what this server doesn't support: {', '.join(refused)}.", refused[0])
    params = {name: value for name, value in body.sampling_params.items() if value is not None}
    if "echo" in params:
        raise RequestError("echo is for /v1/completions; here, ask for prompt_logprobs.", "echo")
    completion = {
        name: value
        for name, value in (params | dict(fields) | {"prompt": body.token_ids}).items()
        if name not in ("token_ids", "sampling_params", "output_mode", *_UNUSED_PARAMS)
    }
    request = parse_completion(service, completion, context.header_id, id_prefix="generate-tokens-")
    if "max_tokens" not in params:
        # Unlike a completion, this reply may fill the context.
        request.params.max_tokens = service.processor.defaults.get("max_tokens")
    plan = make_plan(service, request, context.budget)
    return GenerationResponse(EventStream(service, plan), GenerateFormatter(plan))


class GenerateFormatter(Formatter):
    """Formats each delta as one choice, which is a chunk of a stream or an item of a whole reply."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._options, self._params = plan, plan.request.options, plan.request.params

    def stream_delta(self, delta: Delta) -> Iterable[bytes]:
        chunk = self._envelope([self._choice(delta)], None if delta.start else delta)
        if self._options.continuous_usage:
            prompt, generated = self._plan.prompt_tokens, delta.start + len(delta.token_ids)
            chunk.usage = Usage(prompt, prompt + generated, generated)
        return sse.data_event(chunk)

    def stream_end(self, usage: TokenUsage) -> Iterable[bytes]:
        if not self._options.include_usage:
            return [DONE]
        return [*sse.data_event(self._envelope([], None, usage)), DONE]

    def stream_error(self, error: ApiError) -> Iterable[bytes]:
        return [b"data: " + error_body(error) + b"\n\n", DONE]

    def collect(self, deltas: list[Delta], usage: TokenUsage) -> Generated:
        return self._envelope(lazy_list(deltas, self._choice, BATCH_VALUES), deltas[0], usage)

    def _envelope(
        self, choices: list[GenerateChoice], first: Delta | None, usage: TokenUsage | None = None
    ) -> Generated:
        """The fields about the prompt go with the `first` delta of a choice."""
        options = self._options
        reply = Generated(
            options.id, options.model, options.created, "tokens", choices, self._plan.fingerprint
        )
        reply.usage = format_usage(usage) if usage else None
        if first and self._plan.request.body.return_token_ids:
            reply.prompt_token_ids = self._plan.prompts[0].token_ids
        if first and self._params.prompt_logprobs is not None:
            reply.prompt_logprobs = prompt_logprobs(first.prompt_logprobs or (), options.token_label)
        return reply

    def _choice(self, delta: Delta) -> GenerateChoice:
        choice = GenerateChoice(delta.index, delta.token_ids, None)
        if self._params.logprobs is not None:
            choice.logprobs = GenerateLogprobs(lazy_list(delta.logprobs, _position, width_of(delta.logprobs)))
        if finish := delta.finish:
            choice.finish_reason, choice.stop_reason = finish.reason, finish.stop_reason
            choice.seed = finish.seed
        return choice


def _position(position: Logprobs) -> ChosenToken:
    top = [
        RankedToken(token, max(value, LOGPROB_FLOOR), rank)
        for token, value, rank in logprob_entries(position)
    ]
    return ChosenToken(top[0].token_id, top[0].logprob, top[0].rank, top)
