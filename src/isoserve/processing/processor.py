"""Validates prompts and sampling parameters against the model, and turns them into engine requests."""

import logging
import operator
import random
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from isoserve.bounds import INT64_MIN, brief, check_integer
from isoserve.config import Config
from isoserve.errors import RequestError, SetupError
from isoserve.processing.grammar.compiler import Compiler
from isoserve.processing.history_penalty import penalise_history
from isoserve.processing.images.prompt import ImagePrompt, images_within
from isoserve.processing.model_text import ModelText
from isoserve.processing.parsers.reasoning import ReasoningParser
from isoserve.processing.parsers.reply_parser import OutputFormat
from isoserve.processing.reply import Reply
from isoserve.processing.templates.budget import UNLIMITED, HasImages, RenderBudget
from isoserve.processing.templates.chat import ChatFormat
from isoserve.processing.templates.image_parts import has_images, take_out_images
from isoserve.processing.tokenizer.base import BaseTokenizer, Side, longest_text
from isoserve.request import EngineInfo, PromptImage, Request, Sampling, Vocabulary
from isoserve.sampling_params import MAX_SALT_LENGTH, SamplingParams

if TYPE_CHECKING:
    from isoserve.processing.images.processor import ImageProcessor

logger = logging.getLogger("isoserve")


class Prompt(NamedTuple):
    """A tokenized prompt that fits the model."""

    token_ids: list[int]
    # The text is None if the prompt was given as token ids or was truncated.
    text: str | None
    images: tuple[PromptImage, ...] = ()


PromptSource = str | list[int] | ImagePrompt
"""A prompt before it is tokenized."""


def check_cache_salt(salt: Any) -> None:
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_LENGTH):
        raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters.", "cache_salt")


def _image_processor(
    config: Config, info: EngineInfo, tokenizer: BaseTokenizer | None
) -> "ImageProcessor | None":
    if not (info.vision and tokenizer):
        return None
    # Pillow is slow to import, and most models don't need it.
    from isoserve.processing.images.processor import ImageProcessor

    try:
        images = ImageProcessor(config, info.vision, tokenizer)
    except SetupError as error:
        logger.warning("The model will read only text, since its images can't be prepared. %s", error)
        return None
    images.set_defaults(config.mm_processor_kwargs)
    return images


class Processor:
    """The one place where requests are validated. The server and `LLM` each have one.

    A caller gets a `Prompt` from `prompt` and a `Sampling` from `sampling`, and passes both to `replies`. The
    engine trusts the resulting requests and does not check them again.
    """

    def __init__(self, config: Config, model: ModelText, info: EngineInfo) -> None:
        self.info = info
        self.tokenizer = model.tokenizer
        self.defaults = model.defaults
        self._model = model
        self.images = _image_processor(config, info, model.tokenizer)
        self._images_are_off = not config.max_images
        self.has_own_template = config.text.chat_template is not None
        limit = config.text.max_logprobs
        self.max_logprobs = info.vocab_size if limit == -1 else min(limit, info.vocab_size)
        self._seeds = random.SystemRandom() if config.text.seed is None else random.Random(config.text.seed)
        token_ids = list(info.eos_token_ids if model.eos_token_ids is None else model.eos_token_ids)
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            token_ids.insert(0, self.tokenizer.eos_token_id)
        if self.tokenizer:
            others = map(self.tokenizer.token_of, model.guided_decoding.end_tokens)
            token_ids += [token for token in others if token is not None]
        self._eos_token_ids = [token for token in token_ids if 0 <= token < info.vocab_size]
        self.guided_decoding = model.guided_decoding
        self.compiler = Compiler(info.vocab_size)
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        # The prompts of one request share a `SamplingParams`, so the latest one's grammars are cached.
        self._grammar_cache: tuple[SamplingParams | None, dict[ReasoningParser | None, dict[str, Any]]] = (
            None,
            {},
        )

    def require_images(self) -> "ImageProcessor":
        if self.images is None:
            flags = (
                ", because of --language-model-only or --limit-mm-per-prompt" if self._images_are_off else ""
            )
            raise RequestError(f"This model reads only text{flags}; leave out the image.", "messages")
        return self.images

    def render(
        self,
        messages: Sequence[Any],
        image_options: Mapping[str, Any] | None,
        budget: RenderBudget = UNLIMITED,
        **options: Any,
    ) -> PromptSource:
        """Render a conversation that may have images.

        `options` are those of `ChatFormat.render_with_images`.
        """
        if not has_images(messages):
            return self.template.render(messages, budget=budget, **options)
        processor = self.require_images()
        if not budget.takes_images:
            raise HasImages
        messages, images = take_out_images(messages, processor.settings.placeholder)
        processor.check_count(len(images))
        rendered = self.template.render_with_images(messages, images, budget=budget, **options)
        return ImagePrompt(*rendered, image_options or {})

    def require_generation(self) -> None:
        if pooling := self.info.pooling:
            raise RequestError(
                f"This model doesn't generate text; its tasks are {' and '.join(pooling.tasks)}.", "model"
            )

    def require_tokenizer(self, param: str) -> BaseTokenizer:
        """Return the tokenizer, or refuse the request field `param` if the server has none."""
        if self.tokenizer is None:
            raise RequestError(f"{param} needs the tokenizer, which --skip-tokenizer-init turned off.", param)
        return self.tokenizer

    @property
    def template(self) -> ChatFormat:
        self.require_tokenizer("messages")
        assert self._model.template
        return self._model.template

    def vocabulary(self) -> Vocabulary:
        """Return the vocabulary that the engine needs for guided decoding. The first call is slow."""
        with self._vocabulary_lock:
            if self._vocabulary is None:
                tokenizer = self.require_tokenizer("structured_outputs")
                self._vocabulary = Vocabulary(
                    tokens=tokenizer.all_bytes(),
                    special_ids=sorted(tokenizer.special_ids),
                    eos_ids=list(dict.fromkeys(self._eos_token_ids)),
                )
            return self._vocabulary

    def compile(self, draft: str, param: str) -> str:
        """Check that a draft grammar compiles, and return the engine's source. This may take seconds."""
        try:
            return self.compiler.compile(draft, self.vocabulary())
        except ValueError as error:
            reason = " ".join(str(error)[:400].split()).rstrip(".")
            raise RequestError(f"{param} can't be compiled: {reason}.", param) from None

    def prompt(
        self,
        source: str | Iterable[int] | ImagePrompt,
        params: SamplingParams,
        add_special_tokens: bool,
        truncation_side: Side = "left",
    ) -> Prompt:
        """Tokenize and validate a prompt. It is truncated only if `params` asks for that."""
        context, keep = self.info.max_model_len, params.truncate_prompt_tokens
        if keep == -1:
            keep = max(context - (params.max_tokens or 1), 1)
        images: tuple[PromptImage, ...] = ()
        text: str | None
        if isinstance(source, ImagePrompt):
            text = source.source if isinstance(source.source, str) else None
            # Images are decoded before truncation, so even a prompt that will be truncated has a limit.
            limit = context if keep is None else 4 * context
            ids, images = self.require_images().tokenize(source, add_special_tokens, limit)
        elif isinstance(source, str):
            text = source
            tokenizer = self.require_tokenizer("prompt")
            if keep is None or keep > context:
                if len(source) > longest_text(context):
                    raise self._too_long(f"more than {longest_text(context)} characters")
                if tokenizer.exceeds(source, context):
                    raise self._too_long(f"at least {context}")
            ids = tokenizer.encode_enough(source, add_special_tokens, context, truncation_side)
        else:
            try:
                # Unlike `map`, a loop lets other threads take the GIL during a list of millions.
                text, ids = None, [operator.index(token) for token in source]
            except TypeError:
                raise RequestError("A prompt must be a string or a list of token ids.", "prompt") from None
        if keep is not None and len(ids) > keep:
            start = len(ids) - keep if truncation_side == "left" else 0
            text, ids, images = None, ids[start : start + keep], images_within(images, start, start + keep)
        if not ids:
            raise RequestError("The prompt has no tokens; send at least one.", "prompt")
        if len(ids) > context:
            raise self._too_long(f"at least {len(ids)}")
        self.check_tokens("prompt", ids)
        return Prompt(ids, text, images)

    def check_tokens(self, param: str, ids: Sequence[int]) -> None:
        size = self.info.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            bad = next(token for token in ids if not 0 <= token < size)
            raise RequestError(f"{param} has the token id {brief(bad)}; ids run from 0 to {size - 1}.", param)

    def sampling(self, params: SamplingParams) -> Sampling:
        """Validate the parameters that do not depend on the prompt, and convert them for the engine."""
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            self.check_tokens(name, list(getattr(params, name) or ()))
        if params.stop:
            self.require_tokenizer("stop")
        stops = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos_token_ids)}
        token_ids = tuple(params.logprob_token_ids or ())
        sampling = Sampling(
            max_tokens=min(params.max_tokens or 2**62, self._model.max_tokens_cap or 2**62),
            min_tokens=params.min_tokens,
            temperature=params.temperature,
            # The engine works in float32. Past these bounds nothing changes but the risk of overflow.
            top_p=max(params.top_p, 1e-30),
            repetition_penalty=min(max(params.repetition_penalty, 1e-30), 1e30),
            top_k=params.top_k if 0 < params.top_k < self.info.vocab_size else 0,
            min_p=params.min_p,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=params.logit_bias or {},
            stop_token_ids=tuple(sorted(stops)),
            ignored_eos_token_ids=tuple(self._eos_token_ids) if params.ignore_eos else (),
            allowed_token_ids=tuple(params.allowed_token_ids) if params.allowed_token_ids else None,
            bad_words=self._bad_words(params.bad_words or ()),
            logprobs=len(token_ids) or self._logprob_count("logprobs", params.logprobs),
            prompt_logprobs=self._logprob_count("prompt_logprobs", params.prompt_logprobs),
            logprob_token_ids=token_ids,
        )
        self._check_masks(sampling)
        return sampling

    def with_history_penalty(
        self,
        sampling: Sampling,
        params: SamplingParams,
        messages: Sequence[Mapping[str, Any]],
        continued: bool,
    ) -> Sampling:
        """Add `history_penalty` to `sampling`. The chat template must have accepted `messages`."""
        tokenizer, size = self.require_tokenizer("messages"), self.info.vocab_size
        return penalise_history(sampling, params.history_penalty, messages, continued, tokenizer, size)

    def replies(
        self,
        prompt: Prompt,
        params: SamplingParams,
        sampling: Sampling,
        priority: int = 0,
        cache_salt: Any = None,
        output_format: OutputFormat | None = None,
        param: str = "structured_outputs",
        compiled: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> list[Reply]:
        """Create the `n` empty replies to one prompt. `sampling` comes from `self.sampling(params)`.

        `output_format` is given for replies that will be parsed. Without it, the chat template's `variables`
        help to decide whether a reply begins with reasoning. `param` is the request field that a grammar
        error names. If `compiled` is false, each reply's grammar is a draft, which the caller must pass
        through `compile`.
        """
        priority = check_integer("priority", priority, INT64_MIN)
        check_cache_salt(cache_salt)
        room = self.info.max_model_len - len(prompt.token_ids)
        if room == 0 and sampling.max_tokens:
            raise self._too_long(f"at least {len(prompt.token_ids)}")
        max_tokens = min(sampling.max_tokens, room)
        if sampling.min_tokens > max_tokens:
            raise RequestError(
                f"min_tokens is {sampling.min_tokens}, but this reply can have only {max_tokens} tokens.",
                "min_tokens",
            )
        kept_special_ids: frozenset[int] = frozenset()
        if output_format and self.tokenizer:
            kept_special_ids = frozenset(
                token for token in map(self.tokenizer.token_of, output_format.markers) if token is not None
            )
        if fields := self._grammar_fields(prompt, params, output_format, param, variables):
            sampling = replace(sampling, **fields)
            if compiled:
                sampling = replace(sampling, grammar=self.compile(fields["grammar"], param))
        # Even with `n` added, a seed stays below 2**53, so JavaScript can read it and send it back.
        seed = self._seeds.randrange(2**52) if params.seed is None else params.seed
        eos = self._eos_token_ids[0] if self._eos_token_ids and not params.ignore_eos else None
        replies = []
        for index in range(params.n):
            wrapped = (seed + index - INT64_MIN) % 2**64 + INT64_MIN
            request = Request(
                id=0,
                prompt=prompt.token_ids,
                sampling=replace(sampling, max_tokens=max_tokens, seed=wrapped),
                priority=priority,
                cache_salt=cache_salt,
                images=prompt.images,
            )
            replies.append(Reply(request, params, self.tokenizer, eos, kept_special_ids))
        return replies

    def _grammar_fields(
        self,
        prompt: Prompt,
        params: SamplingParams,
        output_format: OutputFormat | None,
        param: str,
        variables: Mapping[str, Any] | None,
    ) -> dict[str, Any]:
        """Return the fields of `Sampling` that hold the grammar, or no fields if there is none."""
        if output_format is None:
            if params.structured_outputs is None and params.thinking_token_budget is None:
                return {}
            output_format = OutputFormat(
                self.guided_decoding.reasoning_after(self.tokenizer, prompt.token_ids, variables)
            )
        if not self.guided_decoding.constrains(params, output_format):
            return {}
        if not self._eos_token_ids:
            raise RequestError(f"{param} needs a model with an EOS token, to end the reply with.", param)
        cached_params, by_reasoning = self._grammar_cache
        if cached_params is not params:
            by_reasoning = {}
        reasoning = output_format.reasoning
        if reasoning not in by_reasoning:
            tokenizer, context = self.require_tokenizer(param), self.info.max_model_len
            source, after = self.guided_decoding.grammar(
                tokenizer, params, output_format, self._eos_token_ids, context, param
            )
            by_reasoning[reasoning] = {"grammar": source, "grammar_after": after}
            self._grammar_cache = params, by_reasoning
        return by_reasoning[reasoning]

    def _too_long(self, length: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.info.max_model_len} tokens. The prompt has "
            f"{length}, which leaves no room for a reply; shorten it or set truncate_prompt_tokens.",
            "prompt",
        )

    def _logprob_count(self, param: str, count: int | None) -> int | None:
        if count is None:
            return None
        requested, limit = self.info.vocab_size if count == -1 else count, self.max_logprobs
        if requested > limit:
            raise RequestError(
                f"{param} asks for {requested} tokens a position, and the most is {limit} (--max-logprobs).",
                param,
            )
        return requested

    def _bad_words(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        spellings = dict.fromkeys(
            space + word.lstrip() for word in words if word.strip() for space in ("", " ")
        )
        spellings |= dict.fromkeys(word for word in words if not word.strip())
        encoded = (tuple(self.require_tokenizer("bad_words").encode(text, False)) for text in spellings)
        # A word with tokens outside the model's vocabulary cannot be generated, so it needs no ban.
        return tuple(ids for ids in dict.fromkeys(encoded) if ids and max(ids) < self.info.vocab_size)

    def _check_masks(self, sampling: Sampling) -> None:
        """Refuse parameters that together could ban every token."""
        banned = {word[-1] for word in sampling.bad_words}
        if sampling.min_tokens:
            banned.update(sampling.stop_token_ids, sampling.ignored_eos_token_ids)
        allowed = sampling.allowed_token_ids
        if banned.issuperset(allowed) if allowed else len(banned) == self.info.vocab_size:
            raise RequestError(
                "allowed_token_ids, bad_words and the stop tokens under min_tokens could ban every token; "
                "leave at least one.",
                "allowed_token_ids" if allowed else "stop_token_ids",
            )
