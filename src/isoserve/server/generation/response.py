"""Sends a request's events to its client through an API's formatter, streamed or as one body."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from starlette.types import Receive, Scope, Send

from isoserve.client.job import Job
from isoserve.server.bounded_executor import disconnected
from isoserve.server.errors import EXPECTED_ERRORS, ApiError, as_api_error, hung_up
from isoserve.server.generation import sse
from isoserve.server.generation.events import Delta, EventStream, TokenUsage
from isoserve.server.generation.pieces import BodyWriter, json_pieces

# While a parser holds a stream's text back, the stream sends a comment this often to show that it is alive.
_KEEP_ALIVE_SECONDS = 10
JSON_HEADERS = [(b"content-type", b"application/json")]


class Formatter(ABC):
    """Writes one request's events in one API's protocol. The `stream_` methods give server-sent events.

    A streamed reply is `stream_start`, a `stream_delta` for each delta, and `stream_end` or `stream_error`.
    An unstreamed one is `collect`. They all run on the event loop, so a list that can be long and costs time
    to build must be a `lazy_list`.
    """

    def stream_start(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def stream_delta(self, delta: Delta) -> Iterable[bytes]: ...

    @abstractmethod
    def stream_end(self, usage: TokenUsage) -> Iterable[bytes]: ...

    @abstractmethod
    def stream_error(self, error: ApiError) -> Iterable[bytes]: ...

    @abstractmethod
    def collect(self, deltas: list[Delta], usage: TokenUsage) -> object:
        """Returns the whole reply, which is encoded as JSON. Each choice has exactly one delta."""

    async def save(self, usage: TokenUsage) -> None:  # noqa: B027
        """Is called after the last `stream_delta` or after `collect`, before the client sees the end."""


class GenerationResponse:
    """The ASGI app that runs one request and sends its reply. Every generation API's handler returns one."""

    def __init__(self, events: EventStream, formatter: Formatter) -> None:
        self.events, self._formatter = events, formatter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.events.running(receive) as job:
            writer = self.writer(send)
            watcher = asyncio.create_task(stop_on_disconnect(job, writer, receive))
            try:
                if self.events.plan.request.body.stream:
                    await self.stream(job, writer)
                else:
                    await writer.write(json_pieces(await self.collect(job)))
                    await writer.flush(more_body=False)
            finally:
                watcher.cancel()

    def writer(self, send: Send) -> BodyWriter:
        headers = sse.HEADERS if self.events.plan.request.body.stream else JSON_HEADERS
        return BodyWriter(send, headers, self.events.service.turns)

    async def stream(self, job: Job, writer: BodyWriter) -> None:
        """Sends the job's output as it comes. An error is sent as an event, since the status has gone."""
        formatter, sent_at = self._formatter, time.monotonic()
        await writer.start()
        if self.events.service.client.control.holds_jobs:
            # The first event has the fingerprint, which new weights may yet change.
            await writer.flush()
            await job.wait()
        await writer.write(formatter.stream_start())
        try:
            while job.unfinished or job.behind:
                if not writer.unsent and time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
                    await writer.write([sse.COMMENT])
                if writer.unsent:
                    await writer.flush()
                    sent_at = time.monotonic()
                if job.behind:
                    await self.events.service.turns.wait()
                for delta in await self.events.take(await job.changes()):
                    await writer.write(formatter.stream_delta(delta))
            usage = self.events.usage()
            await formatter.save(usage)
            await writer.write(formatter.stream_end(usage))
        except EXPECTED_ERRORS as error:
            await writer.write(formatter.stream_error(as_api_error(error)))
        await writer.flush(more_body=False)

    async def collect(self, job: Job) -> object:
        """Waits for the job to finish, and returns its unstreamed reply for `json_pieces`."""
        await job.changes()
        deltas = await self.events.take_all(job)
        usage = self.events.usage()
        reply = self._formatter.collect(deltas, usage)
        await self._formatter.save(usage)
        return reply


async def stop_on_disconnect(job: Job, writer: BodyWriter, receive: Receive) -> None:
    await disconnected(receive)
    writer.client_left = True
    job.fail(hung_up())
