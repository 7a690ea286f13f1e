"""Keeps adapters in the engine, and in each one that replaces it, for as long as they are in use."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from isoserve.config import Config, LoraModule
from isoserve.engine.process import AdapterLoaded, LoadAdapter, UnloadAdapter
from isoserve.errors import RequestError, SetupError
from isoserve.server.job import ApiError
from isoserve.server.supervisor import Connection
from isoserve.weights.adapters import locate_adapter

logger = logging.getLogger("isoserve")

MAX_NAME_LENGTH = 256
# An adapter is given up once this many engines in a row have died while reading it.
_STRIKES = 2


@dataclass(eq=False)
class Adapter:
    """One reference in the engine."""

    module: LoraModule
    folder: str
    digest: str
    created: int = field(default_factory=lambda: int(time.time()))
    # Its name, while it has it, and each job that runs with it.
    users: int = 1
    in_engine: bool = True
    strikes: int = 0


class Adapters:
    def __init__(self, config: Config, on_lost: Callable[[Adapter], None]) -> None:
        self._config = config
        self._on_lost = on_lost
        self._connection: Connection | None = None
        self.named: dict[str, Adapter] = {}
        self._in_use: dict[Adapter, None] = {}
        # The engine answers in order. Each of these hears None if it dies first.
        self._listeners: deque[Callable[[AdapterLoaded | None], None]] = deque()

    @property
    def loading(self) -> bool:
        return bool(self._listeners)

    async def load(self, module: LoraModule, replace: bool = False) -> None:
        self._check_name(module.name, replace)
        try:
            folder = await asyncio.to_thread(locate_adapter, module.path, self._config)
        except SetupError as error:
            raise RequestError(str(error), "lora_path") from error
        done: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

        def hear(answer: AdapterLoaded | None) -> None:
            try:
                self._name(module, folder, answer, replace)
            except (ApiError, RequestError) as error:
                done.set_result(error)
            else:
                done.set_result(None)

        self._ask(folder, hear)
        if failure := await asyncio.shield(done):
            raise failure

    def unload(self, name: str) -> None:
        if name not in self.named:
            raise ApiError(404, "NotFoundError", f"No adapter is named {name!r:.300}.", "lora_name")
        self.release(self.named.pop(name))
        logger.info("Unloaded the adapter %r.", name)

    def hold(self, adapter: Adapter) -> None:
        adapter.users += 1

    def release(self, adapter: Adapter) -> None:
        adapter.users -= 1
        if not adapter.users:
            self._in_use.pop(adapter, None)
            if adapter.in_engine:
                self._drop(adapter.digest)

    def connect(self, connection: Connection) -> None:
        """Gives a new engine every adapter, ahead of any request."""
        self._connection = connection
        for adapter in self._in_use:
            self._ask(adapter.folder, partial(self._restored, adapter))

    def disconnect(self) -> None:
        self._connection = None
        while self._listeners:
            self._listeners.popleft()(None)
        # They are read in order, so only the first that is missing can have killed the engine.
        suspect = next((adapter for adapter in self._in_use if not adapter.in_engine), None)
        for adapter in self._in_use:
            adapter.in_engine = False
        if suspect:
            suspect.strikes += 1
            if suspect.strikes == _STRIKES:
                self._give_up(suspect, "Reading it keeps stopping the engine.")

    def answered(self, answer: AdapterLoaded) -> None:
        self._listeners.popleft()(answer)

    def _ask(self, folder: str, listener: Callable[[AdapterLoaded | None], None]) -> None:
        if self._connection is None:
            listener(None)
        else:
            self._listeners.append(listener)
            self._connection.send(LoadAdapter(folder))

    def _drop(self, digest: str) -> None:
        if self._connection:
            self._connection.send(UnloadAdapter(digest))

    def _check_name(self, name: str, replace: bool) -> None:
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise RequestError(
                f"An adapter's name must be 1 to {MAX_NAME_LENGTH} printable characters.", "lora_name"
            )
        if name in (self._config.server.served_model_name or (self._config.model,)):
            raise RequestError(f"{name!r} is the base model's name; choose another.", "lora_name")
        if name in self.named and not replace:
            raise RequestError(
                f"An adapter named {name!r} is already loaded; set load_inplace to replace it.", "lora_name"
            )

    def _name(self, module: LoraModule, folder: str, answer: AdapterLoaded | None, replace: bool) -> None:
        if answer is None:
            raise ApiError(503, "Service Unavailable", "The engine is being replaced; try again shortly.")
        if answer.digest is None:
            raise RequestError(answer.error, "lora_path")
        adapter = Adapter(module, folder, answer.digest)
        try:
            # Another call may have taken the name meanwhile.
            self._check_name(module.name, replace)
        except RequestError:
            self.release(adapter)
            raise
        if old := self.named.get(module.name):
            self.release(old)
        self.named[module.name], self._in_use[adapter] = adapter, None
        logger.info("Loaded the adapter %r from %r.", module.name, module.path)

    def _restored(self, adapter: Adapter, answer: AdapterLoaded | None) -> None:
        if answer is None:
            return
        if answer.digest == adapter.digest and adapter.users:
            adapter.in_engine, adapter.strikes = True, 0
            return
        if answer.digest:
            self._drop(answer.digest)
        if adapter.users:
            self._give_up(adapter, answer.error or "Its files have changed.")

    def _give_up(self, adapter: Adapter, reason: str) -> None:
        name = adapter.module.name
        logger.error("The adapter %r is unloaded, since a new engine can't have it: %r", name, reason)
        del self._in_use[adapter]
        if self.named.get(name) is adapter:
            self.release(self.named.pop(name))
        self._on_lost(adapter)
