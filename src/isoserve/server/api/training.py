"""vLLM's routes for training: pause, sleep and new weights. They need `VLLM_SERVER_DEV_MODE=1`.

Pausing and sleeping apply to every model of the server, and new weights to its first.
"""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from isoserve.errors import RequestError
from isoserve.server.protocol import BodySpec, Json, convert, json_response, read_small_body
from isoserve.server.service import Service
from isoserve.sleep_state import PauseMode
from isoserve.worker_calls import Reload, parse_reload, reload_folder

_ONLY_FOLDERS = (
    "Weights can't be sent over NCCL or CUDA IPC; save them, and send /update_weights "
    '{"update_info": {"weights_path": FOLDER}}.'
)


class PauseQuery(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class SleepQuery(Struct):
    level: Annotated[int, Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"


class WakeQuery(Struct):
    tags: list[str] = []


class WorldSizeQuery(Struct):
    include_dp: bool = True


class InitBody(Struct):
    init_info: Json


class UpdateBody(Struct):
    update_info: Json


class FinishBody(Struct):
    weight_version: str | None = None


class VersionBody(Struct):
    new_version: str


class RpcBody(Struct):
    method: str
    args: list[Any] = []
    kwargs: Json = {}
    # This is accepted and not used, since the watchdog limits an update's time.
    timeout: float | None = None


class TrainingRoutes:
    """The endpoints of these routes. The app has one."""

    def __init__(self, service: Service) -> None:
        self._service, self._control = service, service.client.control
        self._clients = [each.client for each in service.services]

    async def pause(self, request: Request) -> Response:
        query = convert(dict(request.query_params), PauseQuery)
        await asyncio.gather(*(client.control.pause(query.mode) for client in self._clients))
        if query.clear_cache and query.mode != "keep":
            await asyncio.gather(*(client.reset_prefix_cache(False) for client in self._clients))
        return json_response({"status": "paused"})

    async def resume(self, request: Request) -> Response:
        for client in self._clients:
            client.control.resume()
        return json_response({"status": "resumed"})

    async def is_paused(self, request: Request) -> Response:
        return json_response({"is_paused": self._control.paused})

    async def sleep(self, request: Request) -> Response:
        query = convert(dict(request.query_params), SleepQuery)
        await asyncio.gather(*(client.control.sleep(query.level, query.mode) for client in self._clients))
        return json_response({"status": "sleeping", "level": query.level})

    async def wake_up(self, request: Request) -> Response:
        tags = request.query_params.getlist("tags") or None
        awake = [await client.control.wake_up(tags) for client in self._clients]
        return json_response({"status": "awake" if all(awake) else "sleeping", "tags": tags})

    async def is_sleeping(self, request: Request) -> Response:
        return json_response({"is_sleeping": self._control.sleeping})

    async def init_weight_transfer_engine(self, request: Request) -> Response:
        """A folder needs no preparation. Any setting here describes another way of sending weights."""
        if (await read_small_body(request, InitBody)).init_info:
            raise RequestError(_ONLY_FOLDERS, "init_info")
        return json_response({"message": "Weight transfer initialized"})

    async def start_weight_update(self, request: Request) -> Response:
        await self._control.start_update()
        return json_response({"message": "Weight update started"})

    async def update_weights(self, request: Request) -> Response:
        info = (await read_small_body(request, UpdateBody)).update_info
        if not info.get("weights_path") or info.keys() - {"weights_path", "is_checkpoint_format"}:
            raise RequestError(_ONLY_FOLDERS, "update_info")
        await self._reload(parse_reload("reload_weights", (), info))
        return json_response({"message": "Weights updated", "system_fingerprint": self._fingerprint})

    async def finish_weight_update(self, request: Request) -> Response:
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        body = await read_small_body(request, FinishBody) if has_body else FinishBody()
        self._control.finish_update(body.weight_version)
        return json_response({"message": "Weight update finished"})

    async def collective_rpc(self, request: Request) -> Response:
        body = await read_small_body(request, RpcBody)
        await self._reload(parse_reload(body.method, body.args, body.kwargs))
        return json_response({"results": [None] * self._service.config.tensor_parallel_size})

    async def update_weight_version(self, request: Request) -> Response:
        self._control.weight_version = version = (await read_small_body(request, VersionBody)).new_version
        return json_response({"success": True, "new_version": version})

    async def weight_info(self, request: Request) -> Response:
        version = self._control.weight_version
        return json_response({"weight_version": version, "system_fingerprint": self._fingerprint})

    async def get_world_size(self, request: Request) -> Response:
        config, query = self._service.config, convert(dict(request.query_params), WorldSizeQuery)
        replicas = config.data_parallel_size if query.include_dp else 1
        return json_response({"world_size": config.tensor_parallel_size * replicas})

    @property
    def _fingerprint(self) -> str:
        return self._service.client.info.fingerprint

    async def _reload(self, reload: Reload) -> None:
        await self._control.update_weights(
            reload_folder(reload, self._service.config, self._service.client.info)
        )


def add_routes(service: Service, add: Callable[..., None]) -> None:
    """`add` takes a route's method and path, its endpoint, and the fields of its `Operation`."""
    routes = TrainingRoutes(service)
    for method, endpoint, summary, body, query in (
        ("POST", routes.pause, "Hold new requests", None, PauseQuery),
        ("POST", routes.resume, "End a pause", None, None),
        ("GET", routes.is_paused, "Whether the server is paused or asleep", None, None),
        ("POST", routes.sleep, "Pause, and give memory back", None, SleepQuery),
        ("POST", routes.wake_up, "End a sleep", None, WakeQuery),
        ("GET", routes.is_sleeping, "Whether the engines sleep", None, None),
        ("POST", routes.init_weight_transfer_engine, "Prepare for updates", InitBody, None),
        ("POST", routes.start_weight_update, "Hold requests until the update is finished", None, None),
        ("POST", routes.update_weights, "Load the tensors in a folder", UpdateBody, None),
        ("POST", routes.finish_weight_update, "Serve the updated weights", FinishBody, None),
        ("POST", routes.collective_rpc, "Run reload_weights", RpcBody, None),
        ("POST", routes.update_weight_version, "Label the weights", VersionBody, None),
        ("GET", routes.weight_info, "The weights' label and fingerprint", None, None),
        ("GET", routes.get_world_size, "The number of ranks", None, WorldSizeQuery),
    ):
        add(
            f"{method} /{endpoint.__name__}",
            endpoint,
            summary,
            [Json],
            [BodySpec([body])] if body else [],
            query,
        )
