"""Validates the inputs of embedders, classifiers and rerankers, and turns them into engine requests."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isoserve.bounds import INT64_MIN, brief, check_integer
from isoserve.errors import RequestError
from isoserve.pooling_params import PoolingParams
from isoserve.processing.processor import Processor, check_cache_salt
from isoserve.processing.reply import Reply
from isoserve.processing.templates.budget import UNLIMITED, RenderBudget
from isoserve.processing.tokenizer.base import Side
from isoserve.request import Pooling, PoolingInfo, PoolingTask, Request, Sampling
from isoserve.sampling_params import SamplingParams

_NO_SAMPLING, _NO_TEXT = Sampling(max_tokens=0), SamplingParams(detokenize=False)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How a request's inputs become tokens, and how they are queued."""

    # The most tokens to keep of an input. -1 is the model's limit, and None refuses a longer input.
    truncate_prompt_tokens: int | None = None
    truncation_side: Side = "right"
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None
    # These apply to the two sides of a pair. 0 means no limit.
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    budget: RenderBudget = UNLIMITED
    # A limit on the tokens of all the inputs together.
    max_total_tokens: float = math.inf


class Scoring(NamedTuple):
    """The engine's work for a list of query and document pairs.

    `replies` has everything to run. An entry of `pairs` is either a reranker's one reply, or an embedder's
    replies for the query and for the document.
    """

    replies: list[Reply]
    pairs: list[tuple[Reply, ...]]

    def scores(self) -> list[float]:
        """Return each pair's score, once the replies have finished."""
        return [
            float(values_of(pair[0])[0]) if len(pair) == 1 else _cosine(*map(values_of, pair))
            for pair in self.pairs
        ]


def values_of(reply: Reply) -> NDArray[np.float32]:
    """Return a finished reply's vector or scores, with a row for each token if the task is by token."""
    values, pooling = np.frombuffer(reply.pooled, "<f4"), reply.request.pooling
    return values.reshape(len(reply.request.prompt), -1) if pooling and pooling.mode == "all" else values


def _cosine(a: NDArray[np.float32], b: NDArray[np.float32]) -> float:
    def dot(x: NDArray[np.float32], y: NDArray[np.float32]) -> float:
        # Each product is exact in float64, and `fsum` rounds only once.
        return math.fsum((x.astype(np.float64) * y).tolist())

    return dot(a, b) / max(math.sqrt(dot(a, a) * dot(b, b)), 1e-24)


def _pair_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the most tokens that each text of a pair may keep, if together they may have `room`.

    As in transformers, the longer text is cut first.
    """
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


class PoolingProcessor:
    """Prepares one request's inputs, as `Processor` does for generation. The server and `LLM` use it."""

    def __init__(self, processor: Processor, options: InputOptions, param: str = "input") -> None:
        """`param` is the request field that errors about an input name."""
        if processor.info.pooling is None:
            raise RequestError(
                "This model generates text, and gives no vectors or scores; ask a model that pools, "
                "or serve this one with --runner pooling.",
                "model",
            )
        self.info: PoolingInfo = processor.info.pooling
        self._processor, self._options, self._param = processor, options, param
        self._max_model_len, keep = processor.info.max_model_len, options.truncate_prompt_tokens
        if keep is not None and not (
            check_integer("truncate_prompt_tokens", keep, -1) and keep <= self._max_model_len
        ):
            raise RequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to {self._max_model_len}.",
                "truncate_prompt_tokens",
            )
        self._tokens_to_keep = self._max_model_len if keep == -1 else keep
        # This counts the tokens of all the inputs so far.
        self._num_tokens = 0
        check_integer("priority", options.priority, INT64_MIN)
        check_cache_salt(options.cache_salt)

    def pooling(self, task: PoolingTask | None, params: PoolingParams) -> Pooling:
        """Check the task and `params`, and fill in the model's defaults. The default task is its first."""
        info, task = self.info, task or params.task or self.info.tasks[0]
        if task not in info.tasks or params.task not in (None, task):
            refused = task if task not in info.tasks else params.task
            raise RequestError(
                f"This model can't do the task {brief(refused)} here; "
                f"its tasks are {' and '.join(info.tasks)}.",
                "model",
            )
        if (dimensions := params.dimensions) is not None:
            self._check_dimensions(check_integer("dimensions", dimensions, 1))
        use_activation = info.use_activation if params.use_activation is None else bool(params.use_activation)
        return Pooling(
            mode="all" if task.startswith("token_") else info.mode,
            dimensions=None if info.labels else dimensions or info.dimensions,
            use_activation=use_activation,
        )

    def _check_dimensions(self, count: int) -> None:
        info, problem = self.info, None
        if info.labels:
            problem = "applies only to embeddings; leave it out"
        elif count > info.width:
            problem = f"may be at most {info.width}"
        elif count < info.width and not info.is_matryoshka:
            problem = (
                "would cut vectors that this model's config doesn't say can be cut; leave it out, or "
                """serve the model with --hf-overrides '{"is_matryoshka": true}'"""
            )
        elif info.matryoshka_dimensions and count not in (info.width, *info.matryoshka_dimensions):
            problem = f"must be one of {', '.join(map(str, info.matryoshka_dimensions))}"
        if problem:
            raise RequestError(f"dimensions {problem}.", "dimensions")

    def reply(self, index: int, source: str | Iterable[int], pooling: Pooling) -> Reply:
        """Return the empty reply to input number `index`, which is text or token ids."""
        if isinstance(source, str):
            return self._framed(index, [self._encode(source)], pooling)
        try:
            tokens = [operator.index(token) for token in source]
        except TypeError:
            raise RequestError(f"Input {index} must be text or a list of token ids.", self._param) from None
        size = self._processor.info.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise RequestError(
                f"Input {index} has token ids outside 0 to {size - 1}; send text, or this model's own ids. "
                "LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False.",
                self._param,
            )
        return self._reply(index, self._cut(tokens, self._tokens_to_keep), pooling)

    def scoring(self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams) -> Scoring:
        """Pair one query with every document, or each query with the document at its own index."""
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                "Send one query and some documents, or as many queries as documents.", self._param
            )
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise RequestError("Queries and documents must be text.", self._param)
        if len(self.info.labels) > 1:
            raise RequestError(
                f"This model has {len(self.info.labels)} labels, and scoring needs one; classify instead.",
                "model",
            )
        pooling, options = self.pooling("classify" if self.info.labels else "embed", params), self._options
        query_ids = self._encode_side(queries, "max_tokens_per_query", options.max_tokens_per_query)
        document_ids = self._encode_side(documents, "max_tokens_per_doc", options.max_tokens_per_doc)
        if not self.info.labels:
            # An embedder runs each text alone, so a query that every pair shares runs only once.
            query_replies = [self._framed(i, [ids], pooling) for i, ids in enumerate(query_ids)]
            document_replies = [self._framed(i, [ids], pooling) for i, ids in enumerate(document_ids)]
            return Scoring(
                [*query_replies, *document_replies],
                [(query_replies[i % len(queries)], reply) for i, reply in enumerate(document_replies)],
            )
        replies = []
        for index in range(len(documents)):
            query_index = index % len(queries)
            tokens = query_ids[query_index], document_ids[index]
            if self.info.is_encoder:
                replies.append(self._framed(index, list(tokens), pooling))
            else:
                texts = queries[query_index], documents[index]
                replies.append(self._decoder_pair(index, texts, tokens, pooling))
        return Scoring(replies, [(reply,) for reply in replies])

    def _encode_side(self, texts: Sequence[str], param: str, limit: int) -> list[list[int]]:
        """Tokenize the queries or the documents. The request's field `param` has set `limit`."""
        if not check_integer(param, limit, 0):
            return [self._encode(text) for text in texts]
        return [self._encode(text, keeps_start=True)[:limit] for text in texts]

    def _decoder_pair(
        self, index: int, texts: tuple[str, str], tokens: tuple[list[int], list[int]], pooling: Pooling
    ) -> Reply:
        """Return the reply to a pair that a decoder reads as one text.

        `--chat-template` lays that text out. Without the flag, the query and the document are joined.
        """
        processor, options = self._processor, self._options
        tokenizer = processor.require_tokenizer(self._param)
        limits = options.max_tokens_per_query, options.max_tokens_per_doc
        # A text that was cut to its limit is decoded from the tokens that remain.
        query, document = (
            tokenizer.decode(ids) if limit and len(ids) == limit else text
            for text, ids, limit in zip(texts, tokens, limits, strict=True)
        )
        if not processor.has_own_template:
            return self.reply(index, query + document, pooling)
        document_ids, keep = tokens[1], self._tokens_to_keep
        while True:
            messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
            prompt = processor.template.render(
                messages,
                add_generation_prompt=False,
                variables=options.template_variables,
                budget=options.budget,
            )
            if not keep or not isinstance(prompt, str):
                return self.reply(index, prompt, pooling)
            # The score is read at the template's end, so only the document gives way.
            if len(document_ids) > keep:
                excess = len(document_ids) - keep
            elif (
                excess := len(
                    tokenizer.encode_enough(prompt, options.add_special_tokens, self._max_model_len, "right")
                )
                - keep
            ) <= 0:
                return self.reply(index, prompt, pooling)
            if excess >= len(document_ids):
                raise RequestError(
                    f"In pair {index}, truncate_prompt_tokens leaves no room for the document.",
                    "truncate_prompt_tokens",
                )
            document_ids = self._cut(document_ids, len(document_ids) - excess)
            document = tokenizer.decode(document_ids)

    def _encode(self, text: str, keeps_start: bool = False) -> list[int]:
        """Tokenize a text without special tokens. Of a very long one, the part that can't fit is skipped."""
        tokenizer = self._processor.require_tokenizer(self._param)
        text = text.lower() if self.info.lowercases else text
        return tokenizer.encode_enough(
            text, False, self._max_model_len, "right" if keeps_start else self._options.truncation_side
        )

    def _cut(self, tokens: list[int], count: int | None) -> list[int]:
        if count is None or len(tokens) <= count:
            return tokens
        return tokens[:count] if self._options.truncation_side == "right" else tokens[len(tokens) - count :]

    def _framed(self, index: int, texts: list[list[int]], pooling: Pooling) -> Reply:
        """Return the reply to one text or two, with the special tokens around them. Only texts are cut."""
        frame = self._processor.require_tokenizer(self._param).frame(
            len(texts), self._options.add_special_tokens
        )
        if self._tokens_to_keep:
            if (room := self._tokens_to_keep - (len(frame) - len(texts))) < 0:
                raise RequestError(
                    "truncate_prompt_tokens leaves no room for the special tokens.", "truncate_prompt_tokens"
                )
            lengths = _pair_lengths(len(texts[0]), len(texts[1]), room) if len(texts) == 2 else (room,)
            texts = [self._cut(tokens, length) for tokens, length in zip(texts, lengths, strict=True)]
        size, tokens = self._processor.info.vocab_size, []
        for slot in frame:
            own = [slot.token] if slot.text is None else texts[slot.text]
            self._processor.check_tokens(self._param, own)
            # The engine takes a token of type `t` as its id plus `t` times the vocabulary's size.
            offset = size * min(slot.token_type, self.info.num_token_types - 1)
            tokens += [token + offset for token in own] if offset else own
        return self._reply(index, tokens, pooling)

    def _reply(self, index: int, tokens: list[int], pooling: Pooling) -> Reply:
        if not tokens:
            raise RequestError(f"Input {index} has no tokens; send at least one.", self._param)
        if len(tokens) > self._max_model_len:
            raise RequestError(
                f"This model's maximum context length is {self._max_model_len} tokens. "
                f"Input {index} has at least {len(tokens)}; shorten it or set truncate_prompt_tokens.",
                self._param,
            )
        options, self._num_tokens = self._options, self._num_tokens + len(tokens)
        if self._num_tokens > options.max_total_tokens:
            raise RequestError(
                f"A request may have at most {options.max_total_tokens} tokens; split it.", self._param
            )
        request = Request(
            id=0,
            prompt=tokens,
            sampling=_NO_SAMPLING,
            pooling=pooling,
            priority=options.priority,
            cache_salt=options.cache_salt,
        )
        return Reply(request, _NO_TEXT, None, None)
