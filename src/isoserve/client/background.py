"""An engine client on a thread of its own, for callers that can't lend it their event loop for good."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from isoserve.client.engine_client import EngineClient
from isoserve.client.errors import EngineUnavailableError
from isoserve.client.startup import running_client
from isoserve.config import Config

T = TypeVar("T")

_STOPPED = "The engine has been shut down."


class BackgroundClient:
    """Runs an `EngineClient` for `AsyncLLM`, which may be made outside any event loop and used from several.

    The client's watchdog and crash recovery keep running whatever the caller's loop does. Touch the client
    and its jobs only inside `call` and `call_soon`.
    """

    def __init__(self, config: Config) -> None:
        """Returns once the engines are ready."""
        self._started: Future[EngineClient] = Future()
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._serve(config))
        # It orders each call against `stop`, so that no call is left waiting on a loop that has ended.
        self._lock = threading.Lock()
        self.stopped = False
        self._thread = threading.Thread(target=self._run, name="engine client", daemon=True)
        self._thread.start()
        try:
            self.client = self._started.result()
        except BaseException:
            self.stop()
            raise

    async def call(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        """Await `work(*arguments)` on the client's loop."""
        with self._lock:
            if self.stopped:
                raise EngineUnavailableError(_STOPPED)
            outcome = asyncio.run_coroutine_threadsafe(self._until_stopped(work, arguments), self._loop)
        return await asyncio.wrap_future(outcome)

    def call_soon(self, work: Callable[..., object], *arguments: Any) -> None:
        """Run `work(*arguments)` on the client's loop, if that still runs. A finalizer may call this."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(work, *arguments)

    def stop(self) -> None:
        """Fail the unfinished jobs, and end the engines and the thread."""
        with self._lock:
            self.stopped = True
            self.call_soon(self._main.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    async def _until_stopped(self, work: Callable[..., Coroutine[Any, Any, T]], arguments: Any) -> T:
        try:
            return await work(*arguments)
        except asyncio.CancelledError:
            if self.stopped:
                raise EngineUnavailableError(_STOPPED) from None
            raise

    async def _serve(self, config: Config) -> None:
        try:
            async with running_client(config) as client:
                self._started.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            self._started.set_exception(error)

    def _run(self) -> None:
        # On its way out, the runner cancels the remaining tasks and waits for them.
        with asyncio.Runner(loop_factory=lambda: self._loop), suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._main)
