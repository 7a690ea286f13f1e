"""The ASGI app: its routes, each with its OpenAPI description, and its error replies."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from isoserve.config import ServerConfig
from isoserve.errors import RequestError
from isoserve.server.api import (
    chat,
    completions,
    generate,
    lora,
    messages,
    pooling,
    responses,
    scoring,
    status,
    tokenize,
    training,
)
from isoserve.server.api.openapi import STREAM, TEXT, Operation, describe
from isoserve.server.api.response_store import Deleted, ResponseStore
from isoserve.server.errors import EXPECTED_ERRORS, as_api_error, error_body, hung_up
from isoserve.server.middleware import RequestMiddleware
from isoserve.server.preprocess import Post, Preprocessor
from isoserve.server.protocol import BodySpec, Json, encode
from isoserve.server.refusal_log import log_refusal
from isoserve.server.service import RequestContext, Service


def create_app(service: Service) -> ASGIApp:
    """Builds the app that `serve` listens with, and that `run-batch` and `verify` call directly."""
    config, routes = service.config.server, _routes(service)
    handler = partial(_error_response, config)
    errors = dict.fromkeys((*EXPECTED_ERRORS, HTTPException, ClientDisconnect, Exception), handler)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=errors)
    app = RequestMiddleware(app, service, {route.path for route in routes})
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            config.allowed_origins,
            config.allowed_methods,
            config.allowed_headers,
            config.allow_credentials,
        )
    return app


def _routes(service: Service) -> list[Route]:
    config = service.config.server
    operations: list[tuple[Route, Operation]] = []

    def add(
        methods_and_path: str,
        endpoint: Any,
        summary: str,
        replies: Sequence[Any] = (),
        bodies: Sequence[BodySpec] = (),
        query: type | None = None,
    ) -> None:
        *methods, path = methods_and_path.split()
        operations.append(
            (Route(path, endpoint, methods=methods), Operation(summary, replies, bodies, query))
        )

    @cache
    def description() -> bytes:
        return encode(describe(service, operations))

    async def openapi(request: Request) -> Response:
        return Response(description(), media_type="application/json")

    post, store, info = partial(Post, Preprocessor(service)), ResponseStore(), status.StatusRoutes(service)
    create_response = partial(responses.create_response, store if config.enable_responses_api_store else None)
    # fmt: off
    add("POST /v1/chat/completions", post(chat.create_chat_completion), "Reply to a chat",
        [chat.ChatCompletion, STREAM], [chat.BODY])
    add("POST /v1/completions", post(completions.create_completion), "Continue prompts",
        [completions.Completion, STREAM], [completions.BODY])
    add("POST /v1/responses", post(create_response), "OpenAI's Responses API",
        [responses.ModelResponse, STREAM], [responses.BODY])
    add("GET /v1/responses/{id}", store.get, "A kept response", [responses.ModelResponse])
    add("DELETE /v1/responses/{id}", store.delete, "Forget a kept response", [Deleted])
    add("POST /v1/responses/{id}/cancel", store.cancel, "End a background response",
        [responses.ModelResponse])
    add("POST /v1/messages", post(messages.create_message), "Anthropic's Messages API",
        [messages.Message, STREAM], [messages.BODY])
    add("POST /v1/messages/count_tokens", post(messages.count_tokens), "Count a message's prompt",
        [messages.TokenCount], [messages.COUNT_BODY])
    add("POST /invocations", post(_invocation), "A chat if the body has messages, else a completion",
        [chat.ChatCompletion, completions.Completion, STREAM], [chat.BODY, completions.BODY])
    add("POST /inference/v1/generate", post(generate.generate), "Continue token ids, and give token ids",
        [generate.Generated, STREAM], [BodySpec([generate.GenerateBody])])
    add("POST /v1/embeddings", post(pooling.create_embeddings), "A vector for each input",
        [pooling.Embeddings], [BodySpec([pooling.EmbeddingBody])])
    add("POST /pooling", post(pooling.pool), "Any task of a model that pools",
        [pooling.PooledList], [BodySpec([pooling.PoolingBody])])
    add("POST /classify", post(pooling.classify), "Each input's label and probabilities",
        [pooling.Classifications], [BodySpec([pooling.ClassifyBody])])
    for route in ("POST /score", "POST /v1/score"):
        add(route, post(scoring.score), "A score for each query and document",
            [scoring.Scores], [BodySpec([scoring.ScoreBody])])
    for route in ("POST /rerank", "POST /v1/rerank", "POST /v2/rerank"):
        add(route, post(scoring.rerank), "Documents in order of their scores for a query",
            [scoring.Ranking], [BodySpec([scoring.RerankBody])])
    add("POST /tokenize", post(tokenize.tokenize), "The tokens of a prompt or a chat",
        [tokenize.Tokens], tokenize.BODIES)
    add("POST /detokenize", post(tokenize.detokenize), "The text of tokens",
        [tokenize.Detokenized], [BodySpec([tokenize.DetokenizeBody])])
    add("GET /v1/models", info.models, "The served names and adapters", [status.Models])
    add("GET /v1/models/{id:path}", info.model, "One served name or adapter", [status.ModelCard])
    for route in ("GET /health", "GET POST /ping"):
        add(route, info.health, "200, or 503 while no engine runs")
    add("GET /version", info.version, "The server's version", [status.Version])
    add("GET /metrics", info.metrics, "Metrics for Prometheus", [TEXT])
    if config.enable_tokenizer_info_endpoint:
        add("GET /tokenizer_info", info.tokenizer_info, "The tokenizer's settings and the chat template",
            [Json])
    if config.allow_runtime_lora_updating:
        add("POST /v1/load_lora_adapter", partial(lora.load_adapter, service), "Load an adapter",
            [TEXT], [BodySpec([lora.LoadAdapterBody])])
        add("POST /v1/unload_lora_adapter", partial(lora.unload_adapter, service), "Unload an adapter",
            [TEXT], [BodySpec([lora.UnloadAdapterBody])])
    if config.dev_mode:
        add("POST /reset_prefix_cache", info.reset_prefix_cache, "Empty the prefix cache",
            [status.Success], query=status.ResetQuery)
        training.add_routes(service, add)
    if not config.disable_fastapi_docs:
        add("GET /openapi.json", openapi, "This description", [Json])
    # fmt: on
    return [route for route, _ in operations]


def _invocation(service: Service, fields: Mapping[str, Any], context: RequestContext) -> ASGIApp:
    if "messages" not in fields and "prompt" not in fields:
        raise RequestError("Send messages for a chat, or prompt for a completion.")
    handler = chat.create_chat_completion if "messages" in fields else completions.create_completion
    return handler(service, fields, context)


async def _error_response(config: ServerConfig, request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    error = hung_up() if isinstance(error, ClientDisconnect) else as_api_error(error)
    if error.status in (400, 413):
        log_refusal(error, config)
    headers = {"Retry-After": "1"} if error.status == 503 else None
    anthropic = request.scope["path"].startswith("/v1/messages")
    body = encode(messages.format_error(error)) if anthropic else error_body(error)
    return Response(body, error.status, headers, "application/json")
