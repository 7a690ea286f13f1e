"""One replica: a line of engines, each of which replaces the one before."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from isoserve.config import Config
from isoserve.engine.process import AdapterLoaded, Command, Result
from isoserve.errors import SetupError
from isoserve.request import EngineInfo
from isoserve.server.job import Choice
from isoserve.server.metrics import EngineMetrics
from isoserve.server.supervisor import Connection, Engines

logger = logging.getLogger("isoserve")


class Replica:
    def __init__(
        self,
        config: Config,
        index: int,
        engines: Engines,
        metrics: EngineMetrics,
        on_event: Callable[["Replica", Result], None],
    ) -> None:
        self._config, self._engines, self._on_event = config, engines, on_event
        self.index, self.metrics = index, metrics
        self._connection: Connection | None = None
        self.serving = False
        """Whether it has an engine that may be sent commands."""
        self.failures = 0
        """Starts that have failed in a row."""
        # What the engine owes. It answers resets and adapters in order.
        self.choices: dict[int, Choice] = {}
        self.resets: deque[asyncio.Future[bool]] = deque()
        self.loads: deque[Callable[[AdapterLoaded | None], None]] = deque()

    @property
    def healthy(self) -> bool:
        return self.serving and self._connection is not None and not self._connection.ended.done()

    @property
    def node(self) -> str | None:
        return self._connection.node if self._connection else None

    def say(self, message: str) -> str:
        """The message, with this replica's name unless it is the only engine and on this machine."""
        if self._config.data_parallel_size == 1 and not self.node:
            return message
        return f"Replica {self.index}{f' on {self.node}' if self.node else ''}: {message}"

    async def start(self) -> None:
        self._connection = None
        try:
            self._connection = await self._engines.start(
                self.index, lambda event: self._on_event(self, event)
            )
            self._watchdog = asyncio.create_task(self._connection.watch(self._config, self._owes))
            self.info = await self._connection.ready()
        except SetupError as error:
            raise SetupError(self.say(str(error))) from error
        except OSError as error:
            raise SetupError(self.say(f"The engine can't be started or reached ({error}).")) from error

    async def restart(self, like: EngineInfo, on_failure: Callable[[], None]) -> None:
        """Gets a new engine that gives the same bits as the one before. It tries until it has one."""
        while True:
            try:
                await self.start()
                if (
                    self.info.fingerprint == like.fingerprint
                    and self.info.max_model_len >= like.max_model_len
                ):
                    self.failures = 0
                    return
                raise SetupError(self.say("The model or the room for it has changed; restart the server."))
            except SetupError as error:
                self.end("It was given up.")
                logger.error("Can't start a new engine: %s", error)
            self.failures += 1
            on_failure()
            await asyncio.sleep(min(2 ** min(self.failures, 8) / 4, 30))

    async def ended(self) -> str:
        return self.say(await self._watchdog)

    def send(self, command: Command) -> None:
        if self.serving and self._connection:
            self._connection.send(command)

    def end(self, reason: str) -> None:
        if self._connection:
            self._connection.end(reason)

    def _owes(self) -> bool:
        return bool(self.choices or self.resets or self.loads)
