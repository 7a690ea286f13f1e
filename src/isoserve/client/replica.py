"""One data-parallel replica, whose engine is replaced whenever it dies."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from isoserve.client.connection import BUSY_FACTOR, EngineConnection, EngineLauncher
from isoserve.client.job import Choice
from isoserve.client.stats import StatLogger
from isoserve.config import Config
from isoserve.engine.messages import AdapterLoaded, Change, Changed, Command, Result, UpdateWeights
from isoserve.errors import SetupError
from isoserve.request import EngineInfo

logger = logging.getLogger("isoserve")

# A crash is early if it comes this soon after the start, and the engine has not finished any reply.
_EARLY_CRASH_SECONDS = 60
# A later engine may take this many times as long to start as the first one did.
_SLOW_START_FACTOR = 4


def _backoff_seconds(failures: int) -> float:
    return min(2.0 ** min(failures, 8) / 4, 30)


def _give_up(answers: deque[asyncio.Future[Changed | None]], ended: asyncio.Future[str]) -> None:
    for answer in answers:
        if not answer.done():
            answer.set_result(None)


class Replica:
    """Starts and restarts one replica's engine for `EngineClient`, and tracks what it has been asked."""

    def __init__(
        self,
        config: Config,
        index: int,
        launcher: EngineLauncher,
        stats: StatLogger,
        on_result: Callable[["Replica", Result], None],
    ) -> None:
        self._config, self._launcher, self._on_result = config, launcher, on_result
        self.index, self.stats = index, stats
        self._connection: EngineConnection | None = None
        self.serving = False
        """Whether it has an engine that may be sent commands."""
        self.failed_starts = 0
        """Starts that have failed in a row."""
        self.has_finished_a_reply = False
        """Whether this engine has finished a reply."""
        self._early_crashes = 0
        self._start_deadline: float | None = None
        self.working: list[int] = []
        """The ids of the requests that the engine last said it was working on."""
        # The engine's unfinished work, with the choices by request id. It answers resets and loads in order.
        self.choices: dict[int, Choice] = {}
        self.pending_resets: deque[asyncio.Future[bool]] = deque()
        self.pending_loads: deque[Callable[[AdapterLoaded | None], None]] = deque()
        self._pending_changes: deque[asyncio.Future[Changed | None]] = deque()

    @property
    def healthy(self) -> bool:
        return self.serving and self._connection is not None and not self._connection.ended.done()

    @property
    def node(self) -> str | None:
        return self._connection.node if self._connection else None

    def label(self, message: str) -> str:
        """Prefixes a message with this replica's name, unless it is the only engine and on this machine."""
        if self._config.data_parallel_size == 1 and not self.node:
            return message
        return f"Replica {self.index}{f' on {self.node}' if self.node else ''}: {message}"

    async def start(self, folders: dict[str, bytes] | None = None) -> None:
        """Starts an engine. One that replaces another gets the first one's `folders`, and has a deadline."""
        self._connection, self.working, started_at = None, [], time.monotonic()
        try:
            self._connection = await self._launcher.start(self.index, self._receive, folders or {})
            self._pending_changes = deque()
            self._connection.ended.add_done_callback(partial(_give_up, self._pending_changes))
            self._watchdog = asyncio.create_task(self._connection.watch(self._config, self._has_work))
            self.info = await self._connection.ready(self._start_deadline)
            self._start_deadline = self._start_deadline or max(
                BUSY_FACTOR * self._config.server.watchdog_timeout,
                _SLOW_START_FACTOR * (time.monotonic() - started_at),
            )
            self._ready_at, self.has_finished_a_reply = time.monotonic(), False
        except SetupError as error:
            raise SetupError(self.label(str(error))) from error
        except OSError as error:
            raise SetupError(self.label(f"The engine can't be started or reached ({error}).")) from error

    async def restart(
        self,
        current: Callable[[], EngineInfo],
        updates: Callable[[], list[bytes]],
        on_failure: Callable[[], None],
    ) -> None:
        """Starts engines, with backoff, until one is ready that gives the `current` bits.

        Each engine first loads the folders of `updates`. Both may change meanwhile, so they are functions.
        """
        early = not self.has_finished_a_reply and time.monotonic() - self._ready_at < _EARLY_CRASH_SECONDS
        self._early_crashes = self._early_crashes + 1 if early else 0
        # The dispatcher needs three crashes to quarantine a request, so only later restarts are delayed.
        if self._early_crashes > 3:
            pause = _backoff_seconds(self._early_crashes - 3)
            message = f"Engines keep crashing soon after they start, so the next starts in {pause:g} s."
            logger.error("%s", self.label(message))
            await asyncio.sleep(pause)
        while True:
            try:
                await self.start(current().folders)
                for folder in updates():
                    if not (answer := await self.change(UpdateWeights(folder))) or answer.error:
                        reason = answer.error if answer else "The engine has stopped."
                        raise SetupError(self.label(f"The updated weights can't be loaded again: {reason}"))
                if self.info.has_weights_of(current()) and self.info.max_model_len >= current().max_model_len:
                    self.failed_starts = 0
                    return
                raise SetupError(
                    self.label("The model has changed, or there is less memory for it; restart the server.")
                )
            except SetupError as error:
                self.end("The new engine can't be used.")
                logger.error("Can't start a new engine: %s", error)
            self.failed_starts += 1
            on_failure()
            await asyncio.sleep(_backoff_seconds(self.failed_starts))

    async def ended(self) -> str:
        """Waits until the engine has gone, and returns why."""
        return self.label(await self._watchdog)

    def send(self, command: Command) -> None:
        if self.serving and self._connection:
            self._connection.send(command)

    def change(self, command: Change) -> asyncio.Future[Changed | None]:
        """Sends a command, even before the engine serves. The answer is None if the engine dies."""
        answer: asyncio.Future[Changed | None] = asyncio.get_running_loop().create_future()
        if self._connection and not self._connection.ended.done():
            self._pending_changes.append(answer)
            self._connection.send(command)
        else:
            answer.set_result(None)
        return answer

    def end(self, reason: str) -> None:
        if self._connection:
            self._connection.end(reason)

    def _receive(self, result: Result) -> None:
        if isinstance(result, Changed):
            self.info = result.info
            if not (answer := self._pending_changes.popleft()).cancelled():
                answer.set_result(result)
        else:
            self._on_result(self, result)

    def _has_work(self) -> bool:
        return bool(self.choices or self.pending_resets or self.pending_loads or self._pending_changes)
