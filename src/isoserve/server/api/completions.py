"""OpenAI's Completions API: `/v1/completions`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from isoserve.errors import RequestError
from isoserve.processing.packed_logprobs import PackedLogprobs
from isoserve.processing.reply import logprob_entries
from isoserve.processing.tokenizer.detokenizer import echo
from isoserve.request import Logprobs
from isoserve.server import protocol
from isoserve.server.api.envelope import ChunkWriter, Envelope, FinishReason, format_usage
from isoserve.server.api.logprobs import LOGPROB_FLOOR, PromptLogprobs, prompt_logprobs, width_of
from isoserve.server.errors import ApiError
from isoserve.server.generation.events import Delta, EventStream, TokenUsage
from isoserve.server.generation.pieces import BATCH_VALUES, lazy_list
from isoserve.server.generation.plan import Plan, make_plan
from isoserve.server.generation.request import (
    SAMPLING_STRUCTS,
    GenerationRequest,
    check_max_tokens,
    parse_options,
    parse_sampling,
)
from isoserve.server.generation.response import Formatter, GenerationResponse
from isoserve.server.service import RequestContext, Service


class CompletionBody(protocol.GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    # Some clients send the chat API's boolean.
    logprobs: int | bool | None = None
    add_special_tokens: bool = True


BODY = protocol.BodySpec((*SAMPLING_STRUCTS, CompletionBody), without=["history_penalty"])


class CompletionLogprobs(Struct):
    text_offset: list[int]
    # The first token of an echoed prompt has no logprobs.
    token_logprobs: list[float | None]
    tokens: list[str]
    top_logprobs: list[dict[str, float] | None]


class _Choice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    prompt_token_ids: list[int] | None
    token_ids: list[int] | None


class CompletionChunkChoice(_Choice, gc=False):
    # Only a choice's last chunk has this.
    seed: int | UnsetType = UNSET


class CompletionChoice(_Choice):
    finish_reason: FinishReason
    routed_experts: None
    seed: int
    prompt_logprobs: PromptLogprobs | None


class Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


def create_completion(
    service: Service, fields: Mapping[str, Any], context: RequestContext
) -> GenerationResponse:
    plan = make_plan(service, parse_completion(service, fields, context.header_id), context.budget)
    return GenerationResponse(EventStream(service, plan), CompletionFormatter(service, plan))


def parse_completion(
    service: Service, fields: Mapping[str, Any], header_id: str | None, id_prefix: str = "cmpl-"
) -> GenerationRequest:
    body = protocol.convert(fields, CompletionBody)
    protocol.check_fields(fields, CompletionBody)
    options = parse_options(service, body, id_prefix, header_id)
    check_max_tokens(service, "max_tokens", body.max_tokens, least=0 if body.echo else 1)
    params, grammar_param = parse_sampling(
        service,
        fields,
        body.stream,
        # `SamplingParams` refuses 0, so `prompt_only` carries that case.
        max_tokens=16 if body.max_tokens is None else body.max_tokens or 1,
        logprobs=None if body.logprobs is None or body.logprobs is False else int(body.logprobs),
    )
    if params.history_penalty and "history_penalty" in fields:
        raise RequestError("history_penalty needs messages; use /v1/chat/completions.", "history_penalty")
    if params.logprob_token_ids and body.max_tokens == 0:
        raise RequestError("logprob_token_ids needs max_tokens of at least 1.", "logprob_token_ids")
    if body.echo and params.prompt_logprobs is None:
        params.prompt_logprobs = params.logprobs
    return GenerationRequest(
        body=body,
        options=options,
        params=params,
        inputs=_prompts(body.prompt),
        add_special_tokens=body.add_special_tokens,
        grammar_param=grammar_param,
        prompt_only=body.max_tokens == 0,
    )


def _prompts(prompt: Any) -> list[str | list[int]]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt must be a string, a list of token ids, or a list of those.", "prompt")
    return list(prompt)


class CompletionFormatter(Formatter):
    """Formats each delta as one choice, which is a chunk of a stream or an item of a whole reply."""

    def __init__(self, service: Service, plan: Plan) -> None:
        self._plan, self._options, self._params = plan, plan.request.options, plan.request.params
        self._chunks = ChunkWriter(plan, "text_completion")
        tokenizer = service.processor.tokenizer
        # With `echo`, this has each prompt's text and the offsets of its tokens.
        self._echoes = [
            echo(tokenizer, prompt.token_ids, prompt.text) if tokenizer else ("", [0] * len(prompt.token_ids))
            for prompt in (plan.prompts if plan.request.body.echo else ())
        ]

    def stream_delta(self, delta: Delta) -> Iterable[bytes]:
        return self._chunks.write(delta, self._chunk_choice(delta), delta.finish is not None)

    def stream_end(self, usage: TokenUsage) -> Iterable[bytes]:
        return self._chunks.end(usage)

    def stream_error(self, error: ApiError) -> Iterable[bytes]:
        return self._chunks.error(error)

    def collect(self, deltas: list[Delta], usage: TokenUsage) -> Completion:
        options = self._options
        return Completion(
            id=options.id,
            object="text_completion",
            created=options.created,
            model=options.model,
            choices=lazy_list(deltas, self._choice, BATCH_VALUES),
            system_fingerprint=self._plan.fingerprint,
            usage=format_usage(usage),
        )

    def _choice(self, delta: Delta) -> CompletionChoice:
        scores = None
        if self._params.prompt_logprobs is not None:
            scores = prompt_logprobs(delta.prompt_logprobs or (), self._options.token_label)
        return CompletionChoice(
            **asdict(self._chunk_choice(delta)), routed_experts=None, prompt_logprobs=scores
        )

    def _chunk_choice(self, delta: Delta) -> CompletionChunkChoice:
        logprobs = None if self._params.logprobs is None else self._logprobs(delta)
        choice = CompletionChunkChoice(delta.index, delta.text, logprobs, None, None, None, None)
        if self._echoes and not delta.start:
            choice.text = self._echoes[delta.index // self._params.n][0] + delta.text
        if self._options.return_token_ids:
            choice.token_ids = delta.token_ids
            choice.prompt_token_ids = None if delta.start else self._prompt_ids(delta)
        if finish := delta.finish:
            choice.finish_reason, choice.stop_reason = finish.reason, finish.stop_reason
            choice.seed = finish.seed
        return choice

    def _prompt_ids(self, delta: Delta) -> list[int]:
        return self._plan.prompts[delta.index // self._params.n].token_ids

    def _logprobs(self, delta: Delta) -> CompletionLogprobs:
        prompt_text, prompt_offsets = (
            self._echoes[delta.index // self._params.n] if self._echoes else ("", [])
        )
        tokens, offsets = delta.token_ids, [len(prompt_text) + offset for offset in delta.offsets]
        positions = delta.logprobs
        unscored: list[Any] = []
        if self._echoes and not delta.start:
            tokens, offsets = self._prompt_ids(delta) + tokens, prompt_offsets + offsets
            positions, unscored = PackedLogprobs(delta.prompt_logprobs or ()), [None]
            positions.extend(delta.logprobs)
        width = max(width_of(positions), width_of(delta.logprobs))
        return CompletionLogprobs(
            offsets,
            lazy_list(positions, lambda each: max(each.values[0], LOGPROB_FLOOR), width, unscored),
            lazy_list(tokens, self._options.token_label),
            lazy_list(positions, self._top_logprobs, width, unscored),
        )

    def _top_logprobs(self, position: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        label = self._options.token_label
        for token, value, _ in logprob_entries(position):
            # Two tokens may spell the same text, as a byte token and a letter do.
            name = label(token)
            top[f"token_id:{token}" if name in top else name] = max(value, LOGPROB_FLOOR)
        return top
