"""OpenAI's Chat Completions API: `/v1/chat/completions`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, to_builtins

from isoserve.processing.images.prompt import ImagePrompt
from isoserve.processing.parsers.tool_calls import Part
from isoserve.processing.templates.messages import texts_beside_images
from isoserve.server.api.envelope import ChunkWriter, Envelope, FinishReason, format_usage
from isoserve.server.api.logprobs import PromptLogprobs, TokenLogprob, TokenLogprobWriter, prompt_logprobs
from isoserve.server.errors import ApiError
from isoserve.server.generation.events import Delta, EventStream, Finish, TokenUsage
from isoserve.server.generation.pieces import BATCH_VALUES, lazy_list
from isoserve.server.generation.plan import Plan, make_plan
from isoserve.server.generation.request import CHAT_STRUCTS, parse_chat
from isoserve.server.generation.response import Formatter, GenerationResponse
from isoserve.server.protocol import BodySpec, Json
from isoserve.server.service import RequestContext, Service

BODY = BodySpec(CHAT_STRUCTS)


class ReplyFunction(Struct):
    name: str
    arguments: str


class ReplyToolCall(Struct):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class ReplyMessage(Struct, kw_only=True):
    role: str
    content: str | None
    tool_calls: list[ReplyToolCall]
    refusal: None = None
    annotations: None = None
    audio: None = None
    function_call: None = None
    # Clients know the reasoning by either name.
    reasoning: str | None
    reasoning_content: str | None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatChoice(Struct, kw_only=True):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    stop_reason: int | str | None
    token_ids: list[int] | None
    routed_experts: None = None
    seed: int
    repeats_message: int | UnsetType = UNSET


class ChatChunkChoice(Struct):
    index: int
    delta: Json
    logprobs: ChatLogprobs | None = None
    finish_reason: FinishReason | None = None
    token_ids: list[int] | None = None
    # Only a choice's last chunk can have these.
    repeats_message: int | UnsetType = UNSET
    stop_reason: int | str | UnsetType | None = UNSET
    seed: int | UnsetType = UNSET


class ChatCompletion(Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs | None
    prompt_token_ids: list[int] | None
    prompt_text: str | None


def create_chat_completion(
    service: Service, fields: Mapping[str, Any], context: RequestContext
) -> GenerationResponse:
    plan = make_plan(service, parse_chat(service, fields, "chatcmpl-", context.header_id), context.budget)
    return GenerationResponse(EventStream(service, plan), ChatFormatter(service, plan))


class ChatFormatter(Formatter):
    """Formats a delta's parts as one chunk each, or adds them up into a message."""

    def __init__(self, service: Service, plan: Plan) -> None:
        assert plan.chat
        body, conversation = plan.chat.body, plan.chat.conversation
        self._plan, self._options = plan, plan.request.options
        self._tools = plan.output_format.tools if plan.output_format else None
        self._chunks = ChunkWriter(plan, "chat.completion.chunk")
        self._logprobs = TokenLogprobWriter(service, plan) if body.logprobs else None
        self._streamed_calls = [0] * len(plan.replies)

        self._prompt_ids = plan.prompts[0].token_ids if self._options.return_token_ids else None
        self._prompt_text = None
        if body.return_prompt_text:
            source, tokenizer = plan.sources[0], service.processor.require_tokenizer("messages")
            source = source.source if isinstance(source, ImagePrompt) else source
            self._prompt_text = source if isinstance(source, str) else tokenizer.decode(source)
        last = conversation.messages[-1]
        new_turn = not conversation.continue_final_message and conversation.add_generation_prompt is not False
        self._role = service.config.server.response_role if new_turn else last["role"]
        echoes = body.echo and last["role"] == self._role
        self._echo = "\n".join(texts_beside_images(last.get("content"))) if echoes else ""

    def stream_delta(self, delta: Delta) -> Iterable[bytes]:
        index, finish = delta.index, delta.finish
        if not delta.start:
            yield from self._opening(index)
        changes = [self._change(index, part) for part in delta.parts]
        if not changes and not (finish or self._logprobs or self._options.return_token_ids):
            return
        # The last chunk carries everything about the tokens, even if they made no part.
        last = ChatChunkChoice(index, changes.pop() if changes else {})
        for change in changes:
            yield from self._chunks.write(delta, ChatChunkChoice(index, change), False)
        if self._logprobs:
            last.logprobs = ChatLogprobs(self._logprobs.write(delta.logprobs))
        if self._options.return_token_ids:
            last.token_ids = delta.token_ids
        if finish:
            last.finish_reason, last.repeats_message = self._finish_reason(finish), _repeats_message(finish)
            last.stop_reason, last.seed = finish.stop_reason, finish.seed
        yield from self._chunks.write(delta, last, finish is not None)

    def stream_end(self, usage: TokenUsage) -> Iterable[bytes]:
        return self._chunks.end(usage)

    def stream_error(self, error: ApiError) -> Iterable[bytes]:
        return self._chunks.error(error)

    def collect(self, deltas: list[Delta], usage: TokenUsage) -> ChatCompletion:
        options, scored = self._options, self._plan.request.params.prompt_logprobs is not None
        return ChatCompletion(
            id=options.id,
            object="chat.completion",
            created=options.created,
            model=options.model,
            choices=lazy_list(deltas, self._choice, BATCH_VALUES),
            prompt_logprobs=prompt_logprobs(deltas[0].prompt_logprobs or (), options.token_label)
            if scored
            else None,
            prompt_token_ids=self._prompt_ids,
            prompt_text=self._prompt_text,
            system_fingerprint=self._plan.fingerprint,
            usage=format_usage(usage),
        )

    def _opening(self, index: int) -> Iterable[bytes]:
        """Writes the chunks that start a choice: its role, and any echoed message."""
        rest = {"index": index, "logprobs": None, "finish_reason": None}
        yield from self._chunks.opening(
            index,
            {"delta": {"role": self._role, "content": ""}} | rest,
            prompt_token_ids=self._prompt_ids,
            prompt_text=self._prompt_text,
        )
        if self._echo:
            yield from self._chunks.opening(index, {"delta": {"content": self._echo}} | rest)

    def _change(self, index: int, part: Part) -> Json:
        """Returns the `delta` object of a chunk."""
        if part.kind == "content":
            return {"content": part.text}
        if part.kind == "reasoning":
            return {"reasoning": part.text, "reasoning_content": part.text}
        call = {"function": {"arguments": part.text}}
        if part.kind == "call":
            call = to_builtins(self._new_call(part.text, self._streamed_calls[index]))
            self._streamed_calls[index] += 1
        return {"tool_calls": [{"index": self._streamed_calls[index] - 1} | call]}

    def _choice(self, delta: Delta) -> ChatChoice:
        assert delta.finish
        return ChatChoice(
            index=delta.index,
            message=self._message(delta.parts),
            logprobs=ChatLogprobs(self._logprobs.write(delta.logprobs)) if self._logprobs else None,
            finish_reason=self._finish_reason(delta.finish),
            stop_reason=delta.finish.stop_reason,
            token_ids=delta.token_ids if self._options.return_token_ids else None,
            seed=delta.finish.seed,
            repeats_message=_repeats_message(delta.finish),
        )

    def _message(self, parts: list[Part]) -> ReplyMessage:
        texts, calls = {"content": self._echo, "reasoning": ""}, list[ReplyToolCall]()
        for kind, text in parts:
            if kind == "call":
                calls.append(self._new_call(text, len(calls)))
            elif kind == "arguments":
                calls[-1].function.arguments += text
            else:
                texts[kind] += text
        # Empty content is null beside reasoning or calls, unless the request forced a call.
        reasons = self._plan.output_format and self._plan.output_format.reasoning
        null_if_empty = (calls or reasons) and not (self._tools and self._tools.forced)
        return ReplyMessage(
            role=self._role,
            content=texts["content"] or (None if null_if_empty else ""),
            tool_calls=calls,
            reasoning=texts["reasoning"] or None,
            reasoning_content=texts["reasoning"] or None,
        )

    def _new_call(self, name: str, index: int) -> ReplyToolCall:
        assert self._tools
        return ReplyToolCall(self._tools.call_id(name, index), "function", ReplyFunction(name, ""))

    def _finish_reason(self, finish: Finish) -> str:
        chose_tools = finish.called_tools and self._tools and self._tools.choice != "named"
        return "tool_calls" if chose_tools else finish.reason


def _repeats_message(finish: Finish) -> int | UnsetType:
    return UNSET if finish.repeats_message is None else finish.repeats_message
