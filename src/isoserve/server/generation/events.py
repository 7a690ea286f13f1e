"""The stream of events that every API formats: a `Delta` for each piece of output, then the `TokenUsage`."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from msgspec import Struct
from starlette.types import Receive

from isoserve.client.job import Choice, Job
from isoserve.processing.parsers.reply_parser import ReplyParser
from isoserve.processing.parsers.tool_calls import Part
from isoserve.processing.repeats import Repeats
from isoserve.request import Logprobs
from isoserve.server.generation.plan import Plan
from isoserve.server.service import Service

# `take_all` gives other tasks a turn after this many tokens. A choice costs as much as 50 do.
_TOKENS_PER_TURN = 10_000


class Finish(Struct):
    """How a choice ended."""

    reason: str
    stop_reason: int | str | None
    seed: int
    # Whether the model ended the reply itself, after complete tool calls.
    called_tools: bool = False
    # The index of an earlier message that a chat's reply nearly copies.
    repeats_message: int | None = None


class Delta(Struct, gc=False):
    """The output of one choice since its last delta. It is a copy, so later tokens don't change it."""

    index: int
    # The number of tokens in the choice's earlier deltas.
    start: int
    token_ids: list[int]
    # Where each token starts in the choice's whole text.
    offsets: list[int]
    # Empty unless the request asked for logprobs.
    logprobs: Sequence[Logprobs]
    text: str
    # For a chat, the text parsed into reasoning, content and tool calls. A parser may hold some text back.
    parts: list[Part]
    # Only a choice's first delta has the prompt's logprobs, and only its last has `finish`.
    prompt_logprobs: Sequence[Logprobs] | None
    finish: Finish | None = None


class TokenUsage(Struct):
    """The token counts of a whole request. A count is None if the server's flags leave it out."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    reasoning_tokens: int | None


class EventStream:
    """Runs a plan on the engine client, and reads its replies as deltas, for `GenerationResponse`.

    A streamed reply calls `take` as its job advances. An unstreamed one calls `take_all` at the end, which
    gives the same events with one delta for each choice.
    """

    def __init__(self, service: Service, plan: Plan) -> None:
        self.plan = plan
        self.service = service
        self._chat = plan.chat
        self._parsers: list[ReplyParser] = []
        if plan.output_format and plan.output_format.markers:
            self._parsers = [ReplyParser(plan.output_format) for _ in plan.replies]
        if plan.chat:
            conversation = plan.chat.conversation
            self._repeats = Repeats(conversation.messages, conversation.continue_final_message)
            self._contents: list[list[str]] = [[] for _ in plan.replies]

    @asynccontextmanager
    async def running(self, receive: Receive) -> AsyncIterator[Job]:
        """Admits the request, compiles its grammars and submits it. Leaving aborts what has not finished."""
        service, plan, request = self.service, self.plan, self.plan.request
        plan.job = job = Job(plan.replies, request.params.n, request.options.stream_interval)
        with service.queue.holding(job), service.queue.replies.holding(job, plan.size):
            try:
                await service.grammars.prepare(plan.replies, request.grammar_param, receive)
                # The name is looked up again, since it may have moved to another adapter meanwhile.
                adapter = service.check_model(request.body)
                service.client.submit(job, adapter)
                yield job
            finally:
                service.client.release(job)

    async def take(self, changes: Mapping[Choice, int]) -> list[Delta]:
        """Returns a delta for each choice that `Job.changes` gave, and marks its tokens as sent."""
        deltas = []
        for choice, end in changes.items():
            deltas.append(self._delta(choice, end))
            choice.sent = end
        for delta in deltas:
            if delta.finish and self._chat:
                delta.finish.repeats_message = await self._repeated_message(delta.index)
        return deltas

    async def take_all(self, job: Job) -> list[Delta]:
        """Returns each choice as one delta. Every choice must have finished."""
        deltas, room = [], _TOKENS_PER_TURN
        for choice in job.choices:
            if room <= 0:
                room = _TOKENS_PER_TURN
                await self.service.turns.wait()
            room -= 50 + len(choice.reply.token_ids)
            deltas += await self.take({choice: len(choice.reply.token_ids)})
        return deltas

    def usage(self) -> TokenUsage:
        """Counts the request's tokens, once all of its deltas have been taken."""
        service, replies = self.service, self.plan.replies
        cached = reasoning = None
        if service.config.server.enable_prompt_tokens_details:
            cached = sum(reply.cached_tokens for reply in replies[:: self.plan.request.params.n])
        if self._chat and service.processor.guided_decoding.reasoning_parser:
            pairs = zip(self._parsers, replies, strict=False)
            reasoning = sum(parser.reasoning_tokens(reply.offsets) for parser, reply in pairs)
        completion = sum(len(reply.token_ids) for reply in replies)
        return TokenUsage(self.plan.prompt_tokens, completion, cached, reasoning)

    def _delta(self, choice: Choice, end: int) -> Delta:
        """Reads a choice's unsent tokens, up to `end`. The parsers have state, so each token is read once."""
        index, start, reply = choice.index, choice.sent, choice.reply
        reason = reply.finish_reason if end == len(reply.token_ids) else None
        # A reply can end with a piece of text that belongs to no token.
        text = "".join(reply.pieces[start:] if reason else reply.pieces[start:end])
        delta = Delta(
            index,
            start,
            reply.token_ids[start:end],
            reply.offsets[start:end],
            reply.logprobs[start:end] if reply.logprobs_per_token else (),
            text,
            self._parse(index, text, reason is not None) if self._chat else [],
            None if start else choice.job.prompt_logprobs(choice),
        )
        if reason:
            delta.finish = finish = Finish(reason, reply.stop_reason, reply.request.sampling.seed)
            if self._chat:
                finish.called_tools = reason == "stop" and bool(self._parsers) and self._parsers[index].called
        return delta

    async def _repeated_message(self, index: int) -> int | None:
        if not self._repeats.possible:
            return None
        text = "".join(self._contents[index])
        if self._repeats.is_quick(text):
            await self.service.turns.wait()
            found = self._repeats.find(text)
        else:
            found = await asyncio.to_thread(self._repeats.find, text)
        if found is not None:
            self.service.metrics.repeated(self.plan.request.options.id)
        return found

    def _parse(self, index: int, text: str, last: bool) -> list[Part]:
        if not self._parsers:
            self._contents[index].append(text)
            return [Part("content", text)]
        parts = self._parsers[index].feed(text, last)
        self._contents[index] += [part.text for part in parts if part.kind == "content"]
        if self._chat and not self._chat.body.include_reasoning:
            return [part for part in parts if part.kind != "reasoning"]
        return parts
