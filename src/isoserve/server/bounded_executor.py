"""Keeps slow work from holding the event loop: it runs in a few threads, or in short turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.types import Receive

from isoserve.config import ServerConfig
from isoserve.ipc.subprocess_pool import PROCESSES
from isoserve.server.errors import busy, hung_up

T = TypeVar("T")

MAX_WAITING = 4096


async def disconnected(receive: Receive) -> None:
    """Returns when the client disconnects. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Turns:
    """Shares the event loop among the tasks that have long work to do on it. A server has one.

    Such a task calls `wait` after each short slice of its work. Only one of them goes on in each pass of the
    loop, so other tasks wait for one slice however many there are.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            await asyncio.sleep(0)


class BoundedExecutor:
    """Runs a few tasks at a time, which bounds their memory and leaves the engine its cores.

    Preprocessing and grammar compilation have their own executors. `what` names the work in the 503.
    """

    def __init__(self, what: str, config: ServerConfig, threads: int = PROCESSES) -> None:
        self._what = what
        # Only `run-batch` and `verify` have no limit on their queue.
        self._bounded = config.max_num_queued_reqs is not None
        self._threads = ThreadPoolExecutor(threads, what)
        self._slots = asyncio.Semaphore(threads)
        self._waiting = 0

    async def run(self, work: Callable[[], T], receive: Receive) -> T:
        """Runs `work` for a request whose body has been read. If its client leaves, it never starts."""
        await (self._wait(receive) if self._slots.locked() else self._slots.acquire())
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            self._slots.release()

    async def _wait(self, receive: Receive) -> None:
        if self._bounded and self._waiting >= MAX_WAITING:
            raise busy(f"Too many {self._what} are waiting")
        slot, gone = asyncio.create_task(self._slots.acquire()), asyncio.create_task(disconnected(receive))
        self._waiting += 1
        try:
            await asyncio.wait((slot, gone), return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                raise hung_up()
        except BaseException:
            if not slot.cancel():
                self._slots.release()
            raise
        finally:
            self._waiting -= 1
            gone.cancel()
