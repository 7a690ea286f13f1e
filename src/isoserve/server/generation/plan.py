"""Turns a validated request into the replies that the engine will fill, within the limits on one request."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from isoserve.client.job import MAX_LOGPROBS, TOO_MANY_LOGPROBS, Job
from isoserve.errors import RequestError, naming_prompt
from isoserve.processing.parsers.reply_parser import OutputFormat
from isoserve.processing.processor import Prompt, PromptSource
from isoserve.processing.reply import Reply
from isoserve.processing.templates.budget import RenderBudget
from isoserve.processing.templates.messages import texts_beside_images
from isoserve.request import Sampling
from isoserve.sampling_params import MAX_LISTED
from isoserve.server.admission import ReplySize
from isoserve.server.generation.request import Chat, GenerationRequest
from isoserve.server.service import Service, template_variables

logger = logging.getLogger("isoserve")

# The prompt tokens and prompt logprobs that a request holds or returns cost memory and no compute.
MAX_PROMPT_VALUES = 4_000_000
MAX_GRAMMAR_COPIES = 32_000_000
MAX_IMAGE_COPIES = 2**28
# The bytes that the HTTP process holds for each of these. A position is a token that has logprobs.
_CHOICE_BYTES, _PROMPT_TOKEN_BYTES, _TOKEN_BYTES, _POSITION_BYTES, _LOGPROB_BYTES = 4096, 40, 176, 80, 20


@dataclass(slots=True, kw_only=True)
class Plan:
    """A request that is ready to run. `make_plan` builds it, `EventStream` runs it, a formatter reads it."""

    request: GenerationRequest
    # None for a completion.
    chat: Chat | None
    # The prompts before they were tokenized and truncated. For a chat, this is what its template rendered.
    sources: Sequence[PromptSource]
    prompts: list[Prompt]
    # Each prompt has `n` replies in a row. They are empty until the plan runs.
    replies: list[Reply]
    # What a chat's replies are parsed for.
    output_format: OutputFormat | None
    prompt_tokens: int
    size: ReplySize
    # It is set when the plan runs.
    job: Job | None = None

    @property
    def fingerprint(self) -> str:
        """The reply's `system_fingerprint`, which is known once the job has been submitted."""
        return self.job.fingerprint if self.job else ""


def make_plan(service: Service, request: GenerationRequest, budget: RenderBudget) -> Plan:
    """Renders and tokenizes the prompts, and creates the replies. Their grammars are not compiled yet."""
    processor, server, body, params = service.processor, service.config.server, request.body, request.params
    processor.require_generation()
    sources: Sequence[PromptSource]
    if isinstance(request.inputs, Chat):
        chat, sources = request.inputs, [service.render(request.inputs.conversation, budget)]
    else:
        chat, sources = None, request.inputs
    if len(sources) > server.max_prompts:
        raise RequestError(f"A request may have at most {server.max_prompts} prompts.", "prompt")
    if len(sources) * params.n > server.max_choices:
        raise RequestError(f"n times the number of prompts may be at most {server.max_choices}.", "n")

    sampling = processor.sampling(params)
    if request.prompt_only:
        sampling = replace(sampling, max_tokens=0)
    # The engine holds a copy of the masks, the grammar and the prompt for each choice that it runs at once.
    at_once = service.config.max_num_seqs
    _check_masks(sampling, min(len(sources) * params.n, at_once))
    if chat:
        messages, continued = chat.conversation.messages, chat.conversation.continue_final_message
        sampling = processor.with_history_penalty(sampling, params, messages, continued)
    copies = params.n if body.echo or request.options.return_token_ids else min(params.n, at_once)
    if sampling.prompt_logprobs is not None:
        copies = params.n * (sampling.prompt_logprobs + 1)

    prompts: list[Prompt] = []
    replies: list[Reply] = []
    prompt_tokens, output_format = 0, None
    for index, source in enumerate(sources):
        with naming_prompt(index, len(sources)):
            prompt = processor.prompt(source, params, request.add_special_tokens, body.truncation_side)
        prompt_tokens += len(prompt.token_ids)
        if prompt_tokens * copies > MAX_PROMPT_VALUES:
            raise RequestError(
                f"A request may hold or return at most {MAX_PROMPT_VALUES} prompt tokens and prompt "
                "logprobs; split it.",
                "prompt",
            )
        output_format = _output_format(service, chat, prompt) if chat else None
        prompts.append(prompt)
        with naming_prompt(index, len(sources)):
            replies += processor.replies(
                prompt,
                params,
                sampling,
                body.priority,
                body.cache_salt,
                output_format,
                request.grammar_param,
                compiled=False,
            )
    _check_grammars(replies[:at_once])
    if _image_bytes(replies[0]) * min(params.n, at_once) > MAX_IMAGE_COPIES:
        raise RequestError(
            f"n times the bytes of the resized images may be at most {MAX_IMAGE_COPIES}; split the request.",
            "n",
        )
    # This refuses a request that is certain to exceed the limit. The job counts the others as they grow.
    if _certain_tokens(replies, bool(params.stop)) * replies[0].logprobs_per_token > MAX_LOGPROBS:
        raise RequestError(TOO_MANY_LOGPROBS, "logprobs")
    if server.enable_log_requests:
        shown = [(prompt.text or prompt.token_ids)[: server.max_log_len] for prompt in prompts]
        logger.info("Request %r: %r, prompts %r.", request.options.id, params, shown)
    return Plan(
        request=request,
        chat=chat,
        sources=sources,
        prompts=prompts,
        replies=replies,
        output_format=output_format,
        prompt_tokens=prompt_tokens,
        size=_size(request, replies, prompt_tokens),
    )


def _output_format(service: Service, chat: Chat, prompt: Prompt) -> OutputFormat:
    processor, conversation = service.processor, chat.conversation
    continued = ""
    if conversation.continue_final_message:
        continued = "\n".join(texts_beside_images(conversation.messages[-1].get("content")))
    reasoning = processor.guided_decoding.reasoning_after(
        processor.tokenizer, prompt.token_ids, template_variables(conversation), continued
    )
    earlier_calls = sum(len(message.get("tool_calls") or ()) for message in conversation.messages)
    return OutputFormat(
        reasoning, chat.tools and dataclasses.replace(chat.tools, earlier_calls=earlier_calls)
    )


def _check_masks(sampling: Sampling, copies: int) -> None:
    masks = (sampling.logit_bias, sampling.allowed_token_ids or (), sampling.stop_token_ids)
    if sum(map(len, (*masks, *sampling.bad_words))) * copies > MAX_LISTED:
        raise RequestError(
            "n times the prompts times the tokens in logit_bias, allowed_token_ids, stop_token_ids "
            f"and bad_words may be at most {MAX_LISTED}; split the request.",
            "n",
        )


def _check_grammars(replies: Sequence[Reply]) -> None:
    if sum(len(reply.request.sampling.grammar or "") for reply in replies) > MAX_GRAMMAR_COPIES:
        raise RequestError(
            f"n times the prompts times the grammar's length may be at most {MAX_GRAMMAR_COPIES}; "
            "split the request.",
            "n",
        )


def _image_bytes(reply: Reply) -> int:
    return sum(len(image.pixels) for image in reply.request.images)


def _certain_tokens(replies: Sequence[Reply], has_stop_strings: bool) -> int:
    limits = (reply.request.sampling for reply in replies)
    return sum(
        each.min_tokens if each.stop_token_ids or has_stop_strings else each.max_tokens for each in limits
    )


def _size(request: GenerationRequest, replies: Sequence[Reply], prompt_tokens: int) -> ReplySize:
    """A prompt's tokens, offsets and logprobs count once, since its choices share them."""
    params, sampling = request.params, replies[0].request.sampling
    per_prompt_token = _PROMPT_TOKEN_BYTES * (2 if request.body.echo else 1)
    per_prompt_token += _position_bytes(sampling.prompt_logprobs)
    return ReplySize(
        fixed_bytes=len(replies) * _CHOICE_BYTES
        + prompt_tokens * per_prompt_token
        + _image_bytes(replies[0]),
        token_bytes=_TOKEN_BYTES + _position_bytes(sampling.logprobs),
        certain_tokens=_certain_tokens(replies, bool(params.stop)),
    )


def _position_bytes(other_logprobs: int | None) -> int:
    return 0 if other_logprobs is None else _POSITION_BYTES + _LOGPROB_BYTES * (1 + other_logprobs)
