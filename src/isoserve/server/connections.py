"""uvicorn, with limits on what a connection can hold, and on how long it can hold up an exit."""

import asyncio
import contextlib
import logging
import resource
import socket
from typing import Any

import uvicorn
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from isoserve.server.errors import busy, error_body

logger = logging.getLogger("isoserve")

MAX_HEAD_BYTES = 2**16
MAX_CONNECTIONS = 2**16
# A new engine needs some files of its own.
_SPARE_FILES = 256
# How long a client may keep the server waiting: with no byte moved, and once it is draining.
STALL_SECONDS, DRAIN_SECONDS = 120, 5
_TICK = 1.0

_FULL = Response(
    error_body(busy("The server has too many connections")),
    503,
    {"Retry-After": "1", "Connection": "close"},
    "application/json",
)


def allow_connections() -> int:
    """Raises the limit on open files, which is often 1,024, and says how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _SPARE_FILES
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(soft - _SPARE_FILES, soft // 2) if 0 <= soft < wanted else MAX_CONNECTIONS


class HttpConnection(HttpToolsProtocol):
    most = MAX_CONNECTIONS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.connections) >= self.most:
            self.app = _FULL
        # Bytes since the parser last gave up a head or a piece of a body. It has no limit of its own.
        self._unparsed = 0
        self._moves, self._seen, self._resumed = 0, (0, 0), False
        self._stalled = self._draining = 0.0

    def data_received(self, data: bytes) -> None:
        self._moves += 1
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("")

    def on_headers_complete(self) -> None:
        self._unparsed = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._unparsed > MAX_HEAD_BYTES:
            # The parser stops, and uvicorn answers 400.
            raise ValueError
        self._unparsed = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        too_long = f"A request's URL and headers may be at most {MAX_HEAD_BYTES >> 10} KiB."
        super().send_400_response(too_long if self._unparsed > MAX_HEAD_BYTES else msg)

    def resume_writing(self) -> None:
        self._moves, self._resumed = self._moves + 1, True
        super().resume_writing()

    def tick(self, draining: bool) -> None:
        """Drops a client that has kept the server waiting too long, to read or to write."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        answering = self.pipeline or (cycle and not cycle.more_body and not cycle.response_complete)
        waiting = unsent or not answering
        self._stalled = self._stalled + _TICK if waiting and self._seen == (self._moves, unsent) else 0
        # A reply has an end, so a drain can wait for whoever is reading one.
        if unsent and (self._resumed or unsent != self._seen[1]):
            self._draining = 0
        elif waiting and draining:
            self._draining += _TICK
        self._seen, self._resumed = (self._moves, unsent), False
        # A kept connection's own timer may be set to more.
        kept = self.timeout_keep_alive_task and not unsent
        if (self._stalled >= STALL_SECONDS and not kept) or self._draining >= DRAIN_SECONDS:
            self.transport.abort()


class HttpServer(uvicorn.Server):
    def __init__(self, options: uvicorn.Config, shutdown_timeout: float | None) -> None:
        super().__init__(options)
        self._shutdown_timeout = shutdown_timeout

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watcher = asyncio.create_task(self._watch())
        try:
            await super().serve(sockets)
        finally:
            watcher.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._shutdown_timeout is not None:
            asyncio.get_running_loop().call_later(self._shutdown_timeout, self._stop_waiting)
        await super().shutdown(sockets)

    def _stop_waiting(self) -> None:
        """As a second Ctrl-C does. uvicorn's own timeout would cancel requests, and tell them nothing."""
        if self.server_state.tasks:
            logger.warning("--shutdown-timeout has passed; ending %d requests.", len(self.server_state.tasks))
        self.force_exit = True

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.tick(self.should_exit)
