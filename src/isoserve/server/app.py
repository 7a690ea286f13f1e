"""The routes."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from isoserve import __version__
from isoserve.config import served_names
from isoserve.errors import RequestError
from isoserve.server import wire
from isoserve.server.chat import ChatCompletion
from isoserve.server.completions import Completion
from isoserve.server.gate import Gate
from isoserve.server.generation import encode, error_body
from isoserve.server.job import ApiError
from isoserve.server.lora import load_adapter, unload_adapter
from isoserve.server.messages import Message, count_tokens, error_of
from isoserve.server.responses import ModelResponse
from isoserve.server.service import Service
from isoserve.server.store import Store
from isoserve.server.tokenize import detokenize, json_response, tokenize

# Takes a body's fields and the X-Request-Id header.
Handler = Callable[[Service, Mapping[str, Any], str | None], ASGIApp]

# A smaller body is quicker to prepare than to hand to a thread.
_SMALL_BODY = 2**14


def create_app(service: Service) -> ASGIApp:
    config = service.config.server
    started = int(time.time())
    # Two at a time bounds the memory of large bodies, and leaves the engine its cores.
    preparing = asyncio.Semaphore(2)

    def post(path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> ASGIApp:
            body = await wire.read_body(request)

            def prepare() -> ASGIApp:
                return handler(service, wire.parse(body), request.headers.get("x-request-id"))

            # A kept response can make a long chat of a short body.
            small = len(body) <= _SMALL_BODY and b"previous_response_id" not in body
            if small and not config.trust_request_chat_template:
                return prepare()
            async with preparing:
                return await asyncio.to_thread(prepare)

        return Route(path, endpoint, methods=["POST"])

    async def health(request: Request) -> Response:
        return Response(status_code=200 if service.client.healthy else 503)

    async def version(request: Request) -> Response:
        return json_response({"version": __version__})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def models(request: Request) -> Response:
        names = served_names(service.config)
        cards = [_model_card(service, name, started, service.config.model, None) for name in names]
        for name, adapter in service.client.adapters.named.items():
            parent = adapter.module.base_model_name or names[0]
            cards.append(_model_card(service, name, adapter.created, adapter.module.path, parent))
        return json_response({"object": "list", "data": cards})

    async def tokenizer_info(request: Request) -> Response:
        settings = service.processor.need_tokenizer("tokenizer_info").settings
        return json_response(settings | {"chat_template": service.processor.template.source})

    async def reset_prefix_cache(request: Request) -> Response:
        query = wire.convert(dict(request.query_params), wire.ResetQuery)
        return json_response(
            {"success": await service.client.reset_prefix_cache(query.reset_running_requests)}
        )

    store = Store()
    routes = [
        post("/v1/chat/completions", ChatCompletion),
        post("/v1/completions", Completion),
        post("/v1/responses", partial(ModelResponse, store if config.enable_responses_api_store else None)),
        Route("/v1/responses/{id}", store.get),
        Route("/v1/responses/{id}", store.delete, methods=["DELETE"]),
        Route("/v1/responses/{id}/cancel", store.cancel, methods=["POST"]),
        post("/v1/messages", Message),
        post("/v1/messages/count_tokens", count_tokens),
        post("/invocations", _invocation),
        post("/tokenize", tokenize),
        post("/detokenize", detokenize),
        Route("/v1/models", models),
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/version", version),
        Route("/metrics", metrics),
    ]
    if config.enable_tokenizer_info_endpoint:
        routes.append(Route("/tokenizer_info", tokenizer_info))
    if config.allow_runtime_lora_updating:
        routes.append(Route("/v1/load_lora_adapter", partial(load_adapter, service), methods=["POST"]))
        routes.append(Route("/v1/unload_lora_adapter", partial(unload_adapter, service), methods=["POST"]))
    if config.dev_mode:
        routes.append(Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"]))

    errors = dict.fromkeys(
        (ApiError, RequestError, HTTPException, ClientDisconnect, Exception), _error_response
    )
    app: ASGIApp = Gate(
        Starlette(routes=routes, exception_handlers=errors), service, {r.path for r in routes}
    )
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            config.allowed_origins,
            config.allowed_methods,
            config.allowed_headers,
            config.allow_credentials,
        )
    return app


def _invocation(service: Service, fields: Mapping[str, Any], header_id: str | None) -> ASGIApp:
    if "messages" not in fields and "prompt" not in fields:
        raise RequestError("Send messages for a chat, or prompt for a completion.")
    return (ChatCompletion if "messages" in fields else Completion)(service, fields, header_id)


def _model_card(service: Service, name: str, created: int, root: str, parent: str | None) -> dict[str, Any]:
    permission = {
        "id": f"modelperm-{secrets.token_hex(8)}",
        "object": "model_permission",
        "created": created,
        **dict.fromkeys(("allow_sampling", "allow_logprobs", "allow_view"), True),
        **dict.fromkeys(
            ("allow_create_engine", "allow_search_indices", "allow_fine_tuning", "is_blocking"), False
        ),
        "organization": "*",
        "group": None,
    }
    return {
        "id": name,
        "object": "model",
        "created": created,
        # Clients test this to learn which extensions they may use.
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": service.processor.info.max_model_len,
        "permission": [permission],
    }


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestError):
        error = ApiError(400, "BadRequestError", str(error), error.param)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "BadRequestError", "The client closed the connection.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "InternalServerError", "The server failed; its log has the details.")
    headers = {"Retry-After": "1"} if error.status == 503 else None
    body = encode(error_of(error)) if request.scope["path"].startswith("/v1/messages") else error_body(error)
    return Response(body, error.status, headers, "application/json")
