"""Counts the work that the server has taken on, and refuses more once it is full."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from isoserve.config import Config, ServerConfig
from isoserve.server.job import Job, Load, busy

# Twice what one request may hold, so that no single request shuts the others out.
_QUEUED_TOKENS = 8_000_000


def bounded(config: Config) -> Config:
    """With the limits that a port needs, where no flag has set them. A batch paces itself, and has none."""
    server = config.server
    if server.max_num_queued_reqs is None:
        server = replace(server, max_num_queued_reqs=2 * server.max_choices)
    if server.max_num_queued_tokens is None:
        server = replace(server, max_num_queued_tokens=_QUEUED_TOKENS)
    return replace(config, server=server)


class Queue:
    def __init__(self, config: ServerConfig) -> None:
        self._choices, self._tokens = config.max_num_queued_reqs, config.max_num_queued_tokens
        self._load = Load()

    @contextmanager
    def holding(self, job: Job) -> Iterator[None]:
        if self._choices is not None and self._load.choices + job.unfinished > self._choices:
            raise busy("The server's queue is full")
        if self._tokens is not None and self._load.tokens >= self._tokens:
            raise busy("The server's queue is full")
        job.count_in(self._load)
        try:
            yield
        finally:
            job.count_in(Load())
