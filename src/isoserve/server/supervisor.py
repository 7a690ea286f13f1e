"""Keeps an engine process running: talks to it, and replaces it when it dies or hangs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import msgspec
import psutil
import zmq

from isoserve.config import Config
from isoserve.engine.process import (
    Command,
    EngineProcess,
    Event,
    Failed,
    Ready,
    Result,
    open_channel,
)
from isoserve.errors import SetupError
from isoserve.request import EngineInfo

logger = logging.getLogger("isoserve")

_EVENTS, _READABLE, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
# A step that keeps computing may take this many times the watchdog's timeout.
_BUSY_FACTOR = 60
_CHECKS_PER_TIMEOUT = 4


class Connection:
    """One engine process, from its launch to its end."""

    def __init__(self, process: EngineProcess, on_event: Callable[[Result], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._process = process
        self._on_event = on_event
        self._decode = msgspec.msgpack.Decoder(Event).decode
        self._heard = False
        self._ready: asyncio.Future[EngineInfo] = self._loop.create_future()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        """Why the process is gone."""
        self._channel = open_channel()
        try:
            self._channel.bind(process.address)
        except zmq.ZMQError as error:
            raise SetupError(
                f"Can't open the engine's socket ({error}); set TMPDIR to a short path."
            ) from error
        self._loop.add_reader(self._channel.fileno(), self._receive)
        self._loop.add_reader(process.lifeline.fileno(), self.end)
        self._receive()

    async def ready(self) -> EngineInfo:
        outcomes: list[asyncio.Future[Any]] = [self._ready, self.ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            raise SetupError(self.ended.result())
        self._process.hide()
        return self._ready.result()

    def send(self, command: Command) -> None:
        if not self.ended.done():
            # This fails only if the process is gone, which the lifeline is about to report.
            with contextlib.suppress(zmq.Again):
                self._channel.send(msgspec.msgpack.encode(command), _NOBLOCK)
            # ZeroMQ signals on edges, and a send can swallow one.
            self._loop.call_soon(self._receive)

    def end(self, reason: str | None = None) -> None:
        if self.ended.done():
            return
        self._loop.remove_reader(self._channel.fileno())
        self._loop.remove_reader(self._process.lifeline.fileno())
        self._channel.close()
        status = self._process.kill()
        if reason is None and status == -9:
            reason = "The engine was killed; if memory ran out, free some or use a smaller model."
        self.ended.set_result(reason or f"The engine exited with status {status}; see the lines above.")

    async def watch(self, timeout: float, has_work: Callable[[], bool]) -> str:
        """Waits for the process to end, and ends it if it stops making progress."""
        stalled = silent = 0
        used = 0.0
        # Checks are counted, not timed, so that a suspended machine doesn't look like a hang.
        while not (await asyncio.wait([self.ended], timeout=timeout / _CHECKS_PER_TIMEOUT))[0]:
            with contextlib.suppress(psutil.Error):
                child = psutil.Process(self._process.pid)
                before, used = used, sum(child.cpu_times()[:2])
                owes = not self._heard and (has_work() or child.status() == psutil.STATUS_STOPPED)
                silent = silent + 1 if owes else 0
                stalled = stalled + 1 if owes and used == before else 0
            self._heard = False
            if stalled >= _CHECKS_PER_TIMEOUT or silent >= _CHECKS_PER_TIMEOUT * _BUSY_FACTOR:
                self.end("The engine stopped making progress (see --watchdog-timeout).")
        return self.ended.result()

    def _receive(self) -> None:
        channel = self._channel
        while not self.ended.done() and channel.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            self._heard = True
            try:
                event = self._decode(channel.recv(_NOBLOCK))
                if isinstance(event, Ready):
                    self._ready.set_result(event.info)
                elif isinstance(event, Failed):
                    self.end(event.message)
                else:
                    self._on_event(event)
            except Exception:
                # A lost step would leave holes in replies. A new engine computes it again.
                logger.exception("Can't use a message from the engine.")
                self.end("The engine sent a bad message.")


async def restart(
    config: Config,
    info: EngineInfo,
    on_event: Callable[[Result], None],
    on_failure: Callable[[int], None],
) -> Connection:
    """A new engine that gives the same bits as the one before. It tries until it has one."""
    failures = 0
    while True:
        connection = None
        try:
            connection = Connection(EngineProcess(config), on_event)
            new = await connection.ready()
            if new.fingerprint == info.fingerprint and new.max_model_len >= info.max_model_len:
                return connection
            raise SetupError("The model or the room for it has changed; restart the server.")
        except BaseException as error:
            if connection:
                connection.end("It was given up.")
            if not isinstance(error, SetupError | OSError):
                raise
            logger.error("Can't start a new engine: %s", error)
        failures += 1
        on_failure(failures)
        await asyncio.sleep(min(2 ** min(failures, 8) / 4, 30))
