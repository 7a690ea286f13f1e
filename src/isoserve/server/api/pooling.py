"""`/v1/embeddings`, `/pooling` and `/classify`, and how every route that pools runs its inputs."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from starlette.types import Receive, Scope, Send

from isoserve.bounds import INT64_MIN, Integer
from isoserve.client.job import Job
from isoserve.errors import RequestError
from isoserve.pooling_params import PoolingParams
from isoserve.processing.pooling import InputOptions, PoolingProcessor, values_of
from isoserve.processing.reply import Reply
from isoserve.request import PoolingTask
from isoserve.server import protocol
from isoserve.server.admission import ReplySize
from isoserve.server.generation.pieces import BodyWriter, json_pieces, lazy_list
from isoserve.server.generation.plan import MAX_PROMPT_VALUES
from isoserve.server.generation.response import JSON_HEADERS, stop_on_disconnect
from isoserve.server.service import RequestContext, Service

MAX_INPUTS = 2048
# The most numbers in one response.
MAX_VALUES = 2**24
# The bytes that the HTTP process holds for an input, and for each of its tokens.
_INPUT_BYTES, _TOKEN_BYTES = 2048, 40


class CommonBody(protocol.Body, kw_only=True):
    """The fields that every route that pools takes."""

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    padding: Literal["do_not_pad"] | None = None
    use_activation: bool | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    request_id: Annotated[str, msgspec.Meta(max_length=protocol.MAX_REQUEST_ID_LENGTH)] | None = None
    priority: Annotated[int, Integer(INT64_MIN)] = 0
    cache_salt: str | None = None

    def options(self, context: RequestContext, **more: Any) -> InputOptions:
        return InputOptions(
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            priority=self.priority,
            cache_salt=self.cache_salt,
            budget=context.budget,
            **more,
        )


class ClassifyBody(CommonBody, kw_only=True):
    # Text, token ids, or a list of either. A body may have a chat's `messages` in its place.
    input: str | list[Any] | None = None
    add_special_tokens: bool | None = None


class EmbeddingBody(ClassifyBody, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    dimensions: int | None = None
    # vLLM's earlier name for `use_activation`.
    normalize: bool | None = None


class PoolingBody(EmbeddingBody, kw_only=True):
    task: PoolingTask | None = None


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Pooled(Struct):
    index: int
    data: list[Any] | str
    object: Literal["pooling"] = "pooling"


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Listing(Struct, kw_only=True):
    """The fields that every response has. Each subclass adds its own list of results."""

    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    usage: Usage
    system_fingerprint: str


class Embeddings(Listing, kw_only=True):
    data: list[Embedding]


class PooledList(Listing, kw_only=True):
    data: list[Pooled]


class Classifications(Listing, kw_only=True):
    data: list[Classification]


class PoolingResponse:
    """The ASGI app that runs a request's inputs and sends one body. Every route that pools returns one.

    Once the inputs have run, it calls `build` with the fields of `Listing` as keywords, to make the body.
    """

    def __init__(
        self,
        service: Service,
        body: CommonBody,
        id: str,
        replies: Sequence[Reply],
        build: Callable[..., object],
    ) -> None:
        self._service, self._body, self._id, self._replies, self._build = service, body, id, replies, build
        info = service.processor.info.pooling
        assert info
        self._tokens = sum(len(reply.request.prompt) for reply in replies)
        by_token = replies[0].request.pooling and replies[0].request.pooling.mode == "all"
        values = info.width * (self._tokens if by_token else len(replies))
        if values > MAX_VALUES:
            raise RequestError(
                f"A response may hold at most {MAX_VALUES} numbers; split the request.", "input"
            )
        held = len(replies) * _INPUT_BYTES + self._tokens * _TOKEN_BYTES + 4 * values
        self._size = ReplySize(fixed_bytes=held, token_bytes=0, certain_tokens=0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, job = self._service, Job(self._replies, 1, None)
        writer = BodyWriter(send, JSON_HEADERS, service.turns)
        with service.queue.holding(job), service.queue.replies.holding(job, self._size):
            adapter = service.check_model(self._body)
            watcher = asyncio.create_task(stop_on_disconnect(job, writer, receive))
            try:
                service.client.submit(job, adapter)
                await job.changes()
                arguments = {
                    "id": self._id,
                    "created": int(time.time()),
                    "model": self._body.model or service.names[0],
                    "usage": Usage(self._tokens, self._tokens),
                    "system_fingerprint": job.fingerprint,
                }
                await writer.write(json_pieces(self._build(**arguments)))
                await writer.flush(more_body=False)
            finally:
                watcher.cancel()
                service.client.release(job)


def response_id(prefix: str, body: CommonBody, context: RequestContext) -> str:
    return f"{prefix}-{context.header_id or body.request_id or secrets.token_hex(8)}"


def check_count(inputs: Sequence[Any], param: str) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise RequestError(f"{param} must have 1 to {MAX_INPUTS} items; split a longer list.", param)


def _replies(
    service: Service,
    fields: Mapping[str, Any],
    body: ClassifyBody,
    context: RequestContext,
    task: PoolingTask | None,
    params: PoolingParams,
) -> list[Reply]:
    """Check a request, and return an empty reply for each of its inputs."""
    protocol.check_fields(fields, type(body), protocol.Conversation)
    service.check_model(body)
    if (body.input is None) == ("messages" not in fields):
        raise RequestError("Send either input or messages.", "input")
    # A chat template writes the special tokens itself.
    special = body.input is not None if body.add_special_tokens is None else body.add_special_tokens
    options = body.options(context, add_special_tokens=special, max_total_tokens=MAX_PROMPT_VALUES)
    processor = PoolingProcessor(service.processor, options)
    pooling = processor.pooling(task, params)
    sources: Sequence[Any]
    if body.input is None:
        chat = protocol.convert({"add_generation_prompt": False, **fields}, protocol.Conversation)
        sources = [service.render(chat, context.budget)]
    elif isinstance(body.input, str) or (body.input and isinstance(body.input[0], int)):
        sources = [body.input]
    else:
        sources = body.input
        check_count(sources, "input")
    return [processor.reply(index, source, pooling) for index, source in enumerate(sources)]


def _encoded(reply: Reply, body: EmbeddingBody) -> Any:
    """Return a reply's numbers in the request's `encoding_format`."""
    values = values_of(reply)
    if body.encoding_format == "base64":
        order = ">" if body.endianness == "big" else "<"
        dtype = order + {"float32": "f4", "float16": "f2"}[body.embed_dtype]
        return base64.b64encode(values.astype(dtype).tobytes()).decode()
    if values.ndim == 1:
        return values.tolist()
    return lazy_list(list(values), lambda row: row.tolist(), values.shape[1])


def _params(body: EmbeddingBody) -> PoolingParams:
    use_activation = body.normalize if body.use_activation is None else body.use_activation
    return PoolingParams(use_activation=use_activation, dimensions=body.dimensions)


def _results(replies: Sequence[Reply], convert: Callable[[int, Reply], Any]) -> list[Any]:
    """Return a response's `data`. A long list is converted piece by piece, as it is sent."""
    # `pooled` has four bytes for each number.
    width = max(len(reply.pooled) for reply in replies) // 4
    return lazy_list(range(len(replies)), lambda index: convert(index, replies[index]), width)


def create_embeddings(
    service: Service, fields: Mapping[str, Any], context: RequestContext
) -> PoolingResponse:
    body = protocol.convert(fields, EmbeddingBody)
    replies = _replies(service, fields, body, context, "embed", _params(body))

    def build(**listing: Any) -> Embeddings:
        return Embeddings(
            **listing, data=_results(replies, lambda index, reply: Embedding(index, _encoded(reply, body)))
        )

    return PoolingResponse(service, body, response_id("embd", body, context), replies, build)


def pool(service: Service, fields: Mapping[str, Any], context: RequestContext) -> PoolingResponse:
    body = protocol.convert(fields, PoolingBody)
    replies = _replies(service, fields, body, context, body.task, _params(body))

    def build(**listing: Any) -> PooledList:
        return PooledList(
            **listing, data=_results(replies, lambda index, reply: Pooled(index, _encoded(reply, body)))
        )

    return PoolingResponse(service, body, response_id("pool", body, context), replies, build)


def classify(service: Service, fields: Mapping[str, Any], context: RequestContext) -> PoolingResponse:
    body = protocol.convert(fields, ClassifyBody)
    replies = _replies(
        service, fields, body, context, "classify", PoolingParams(use_activation=body.use_activation)
    )
    info = service.processor.info.pooling
    assert info

    def classification(index: int, reply: Reply) -> Classification:
        values = values_of(reply)
        return Classification(index, info.labels[values.argmax()], values.tolist(), len(values))

    def build(**listing: Any) -> Classifications:
        return Classifications(**listing, data=_results(replies, classification))

    return PoolingResponse(service, body, response_id("classify", body, context), replies, build)
