"""The routes that report on the server, and the one that resets its prefix cache."""

import secrets
import time
from typing import Literal

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import Response

from isoserve import __version__
from isoserve.config import served_names
from isoserve.server.protocol import Json, convert, json_response
from isoserve.server.service import Service


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int
    permission: list[Json]


class Models(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class Version(Struct):
    version: str


class ResetQuery(Struct):
    reset_running_requests: bool = False


class Success(Struct):
    success: bool


class StatusRoutes:
    """The endpoints of the routes that read no body. The app has one."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    async def health(self, request: Request) -> Response:
        return Response(
            status_code=200 if any(each.client.healthy for each in self._service.services) else 503
        )

    async def version(self, request: Request) -> Response:
        return json_response(Version(__version__))

    async def metrics(self, request: Request) -> Response:
        return Response(self._service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self, request: Request) -> Response:
        return json_response(Models("list", self._model_cards()))

    async def model(self, request: Request) -> Response:
        if not (name := request.path_params["id"]):
            # This route also matches the list's path with a slash after it.
            return await self.models(request)
        if card := next((card for card in self._model_cards() if card.id == name), None):
            return json_response(card)
        raise self._service.unknown_model(name)

    async def tokenizer_info(self, request: Request) -> Response:
        processor = self._service.processor
        settings = processor.require_tokenizer("tokenizer_info").settings
        return json_response(settings | {"chat_template": processor.template.source})

    async def reset_prefix_cache(self, request: Request) -> Response:
        query = convert(dict(request.query_params), ResetQuery)
        results = [
            await each.client.reset_prefix_cache(query.reset_running_requests)
            for each in self._service.services
        ]
        return json_response(Success(all(results)))

    def _model_cards(self) -> list[ModelCard]:
        cards = []
        for service in self._service.services:
            config, length = service.config, service.processor.info.max_model_len
            names = served_names(config)
            cards += [self._model_card(name, self._started, config.model, None, length) for name in names]
            for name, adapter in service.client.adapters.named.items():
                parent = adapter.module.base_model_name or names[0]
                cards.append(self._model_card(name, adapter.created, adapter.module.path, parent, length))
        return cards

    def _model_card(self, name: str, created: int, root: str, parent: str | None, length: int) -> ModelCard:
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
        return ModelCard(
            id=name,
            object="model",
            created=created,
            # Clients test this to learn which extensions they may use.
            owned_by="vllm",
            root=root,
            parent=parent,
            max_model_len=length,
            permission=[permission],
        )
