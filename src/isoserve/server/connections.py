"""Adds limits to uvicorn: on connections, on a request's headers, and on how long a client may stall.

uvicorn's options can't express these. Its `limit_concurrency` answers in plain text without Retry-After, it
limits headers only under the slower h11 parser, and it has no read or write timeout. So this module gives it
a protocol class, which mostly overrides the public callbacks of `asyncio.Protocol` and httptools.

These names are uvicorn's internals: `HttpToolsProtocol` with its `app`, `connections`, `transport`,
`cycle.keep_alive`, `send_400_response` and `on_response_complete`, and `Server.server_state`.
`pyproject.toml` bounds uvicorn's version for their sake. Run `tests/server/test_connections.py` before
raising that bound.
"""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from isoserve.server.errors import busy, error_body

logger = logging.getLogger("isoserve")

MAX_HEAD_BYTES = 2**16
MAX_CONNECTIONS = 2**16
# These file descriptors are kept free, since starting an engine needs some.
_SPARE_FILES = 256
# A client may keep the server waiting this long without moving a byte, and this long in all during a drain.
STALL_SECONDS, DRAIN_SECONDS = 120, 5
# The rest of a refused body is discarded for this long in all, and this long after its latest bytes.
LINGER_SECONDS, LINGER_IDLE_SECONDS = 30, 5
_TICK = 1.0

_FULL = Response(
    error_body(busy("The server has too many connections")),
    503,
    {"Retry-After": "1", "Connection": "close"},
    "application/json",
)


def allow_connections() -> int:
    """Raises the limit on open files, which is often 1,024, and returns how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _SPARE_FILES
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(soft - _SPARE_FILES, soft // 2) if 0 <= soft < wanted else MAX_CONNECTIONS


async def _discard_body(receive: Receive) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LINGER_SECONDS):
            while (await asyncio.wait_for(receive(), LINGER_IDLE_SECONDS)).get("more_body"):
                pass


class HttpConnection(HttpToolsProtocol):
    """One client's connection. uvicorn creates it, and `HttpServer` calls its `tick` once a second."""

    max_connections = MAX_CONNECTIONS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app = partial(self._answer, _FULL if len(self.connections) >= self.max_connections else self.app)
        # The parser has no size limit. So this counts the bytes received since it last gave a whole head or
        # a piece of a body, and the bytes of the head that it has given so far.
        self._unparsed = self._head_bytes = 0
        self._requests_begun = self._requests_read = self._responses = 0
        # Whether the connection is between requests, when uvicorn's keep-alive timeout applies.
        self._idle = False
        # These record what has happened since the last tick, and how much was unsent at that tick.
        self._received = self._resumed = False
        self._last_unsent = 0
        self._stalled_seconds = self._draining_seconds = 0.0

    async def _answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app, and makes the close linger if its reply came before the request's body had ended.

        Closing a socket that has unread bytes resets the connection, and the client would lose the reply.
        """
        lingers = False

        def send_without_closing(message: Message) -> Awaitable[None]:
            nonlocal lingers
            last = message["type"] == "http.response.body" and not message.get("more_body")
            if last and self._requests_read == self._responses and not self.cycle.keep_alive:
                lingers, message = True, {**message, "more_body": True}
            return send(message)

        await app(scope, receive, send_without_closing)
        # The app has returned, so the request holds nothing but its connection.
        if lingers:
            await _discard_body(receive)
            await send({"type": "http.response.body"})

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # The app refers to this connection, and that cycle would wait for the garbage collector.
        del self.app

    def data_received(self, data: bytes) -> None:
        self._received, self._idle = True, False
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("")

    def resume_writing(self) -> None:
        self._resumed = True
        super().resume_writing()

    def on_url(self, url: bytes) -> None:
        self._head_bytes += len(url)
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            self._unparsed = self._head_bytes
            # This stops the parser, and uvicorn then calls `send_400_response`.
            raise ValueError
        self._unparsed = 0
        self._requests_begun += 1
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._requests_read += 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._responses += 1
        self._idle = self._responses == self._requests_begun
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        too_long = f"A request's URL and headers may be at most {MAX_HEAD_BYTES >> 10} KiB."
        super().send_400_response(too_long if self._unparsed > MAX_HEAD_BYTES else msg)

    def tick(self, draining: bool) -> None:
        """Drops the client if it has kept the server waiting too long, either to send or to read."""
        unsent = self.transport.get_write_buffer_size()
        # A request behind another is not being read, so its client is not the one that delays it.
        answering = self._requests_read > self._responses
        waiting = unsent or not answering
        wrote = self._resumed or unsent != self._last_unsent
        stalled = waiting and not wrote and not self._received
        self._stalled_seconds = self._stalled_seconds + _TICK if stalled else 0
        # A reply has an end, so a drain can wait for a client that is reading one.
        if unsent and wrote:
            self._draining_seconds = 0
        elif waiting and draining:
            self._draining_seconds += _TICK
        self._received, self._resumed, self._last_unsent = False, False, unsent
        # The keep-alive timeout may be set to more than `STALL_SECONDS`.
        timed_out = self._stalled_seconds >= STALL_SECONDS and (unsent or not self._idle)
        if timed_out or self._draining_seconds >= DRAIN_SECONDS:
            self.transport.abort()


class HttpServer(uvicorn.Server):
    """uvicorn's server, which also drops stalled clients and ends a drain after `shutdown_timeout`."""

    def __init__(
        self,
        options: uvicorn.Config,
        shutdown_timeout: float | None,
        while_draining: Sequence[Callable[[], None]] = (),
    ) -> None:
        super().__init__(options)
        self._while_draining = while_draining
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
        """Ends the drain as a second Ctrl-C does. uvicorn's timeout would end requests without a reply."""
        if self.server_state.tasks:
            logger.warning("--shutdown-timeout has passed; ending %d requests.", len(self.server_state.tasks))
        self.force_exit = True

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for call in self._while_draining if self.should_exit else ():
                call()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.tick(self.should_exit)
