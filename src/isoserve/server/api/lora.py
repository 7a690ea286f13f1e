"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from isoserve.config import LoraModule
from isoserve.errors import RequestError
from isoserve.server import protocol
from isoserve.server.service import Service


class LoadAdapterBody(Struct):
    lora_name: str
    lora_path: str
    base_model_name: str | None = None
    load_inplace: bool = False


class UnloadAdapterBody(Struct):
    lora_name: str
    # This is accepted and not used, since adapters are identified by name.
    lora_int_id: int | None = None


async def load_adapter(service: Service, request: Request) -> Response:
    body = await _read(service, request, LoadAdapterBody)
    module = LoraModule(body.lora_name, body.lora_path, body.base_model_name)
    await service.client.adapters.load(module, body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def unload_adapter(service: Service, request: Request) -> Response:
    body = await _read(service, request, UnloadAdapterBody)
    service.client.adapters.unload(body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _read(service: Service, request: Request, kind: type[protocol.T]) -> protocol.T:
    if not service.config.enable_lora:
        raise RequestError("Adapters need a server started with --enable-lora.")
    return await protocol.read_small_body(request, kind)
