"""Pauses the engines, puts them to sleep and gives them new weights, as a trainer needs.

While any of those lasts, new jobs are held in the engine client, and the engines have no requests. So each
reply comes from one version of the weights.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from isoserve.client.errors import EngineError, EngineUnavailableError
from isoserve.client.replica import Replica
from isoserve.engine.messages import Changed, Sleep, UpdateWeights, WakeUp
from isoserve.errors import RequestError
from isoserve.request import EngineInfo
from isoserve.sleep_state import PauseMode, SleepState, check_pause_mode

logger = logging.getLogger("isoserve")

_POLL_SECONDS = 0.01


class Jobs(Protocol):
    """What `Control` needs of `EngineClient`."""

    info: EngineInfo

    def interrupt_running(self, mode: PauseMode) -> None: ...

    def finish_draining(self) -> bool: ...

    def start_held(self) -> None: ...

    def use_weights(self, info: EngineInfo) -> None: ...


class _Update(NamedTuple):
    folder: bytes
    tensor_names: frozenset[str]


def _still_needed(updates: Sequence[_Update]) -> list[_Update]:
    """Leave out each update whose tensors have all been replaced by later ones."""
    needed: list[_Update] = []
    replaced: set[str] = set()
    for update in reversed(updates):
        if not update.tensor_names <= replaced:
            needed.append(update)
            replaced |= update.tensor_names
    return needed[::-1]


class Control:
    """The engine client's `control`. The server's routes for training and `AsyncLLM` call it."""

    def __init__(
        self, jobs: Jobs, replicas: Sequence[Replica], on_new_cache: Callable[[Replica], None]
    ) -> None:
        self._jobs, self._replicas, self._on_new_cache = jobs, replicas, on_new_cache
        self._sleep = SleepState()
        # What the engines were last told to free, which a new engine must free too.
        self._freed: Sleep | None = None
        self._updates: list[_Update] = []
        self._lock = asyncio.Lock()
        self._paused = self._update_is_open = False
        self.weight_version = "default"
        """The trainer's own label for the weights."""

    @property
    def paused(self) -> bool:
        return self._paused or self.sleeping

    @property
    def sleeping(self) -> bool:
        return self._sleep.asleep

    @property
    def waits_for_trainer(self) -> bool:
        return self.paused or self._update_is_open

    @property
    def holds_jobs(self) -> bool:
        return self.waits_for_trainer or self._lock.locked()

    def folders_to_load(self) -> list[bytes]:
        """The updates that take a new engine from the model's checkpoint to the current weights."""
        return [update.folder for update in self._updates]

    def on_engine_ready(self, replica: Replica) -> None:
        if self._freed:
            replica.change(self._freed)

    async def pause(self, mode: PauseMode) -> None:
        """Hold new jobs. Running ones are aborted, are waited for, or are kept until `resume`."""
        check_pause_mode(mode)
        self._paused = True
        await self._drain(mode)

    def resume(self) -> None:
        self._paused = False
        self._start_held()

    async def start_update(self) -> None:
        """Hold jobs until `finish_update`, so that none runs between the parts of an update."""
        self._update_is_open = True
        await self._drain("wait")

    def finish_update(self, weight_version: str | None) -> None:
        self._update_is_open = False
        if weight_version is not None:
            self.weight_version = weight_version
        self._start_held()

    async def sleep(self, level: int, mode: PauseMode) -> None:
        check_pause_mode(mode)

        async def change() -> None:
            self._sleep.sleep(level)
            await self._drain(mode)
            if level:
                self._freed = Sleep(weights=level == 2 or bool(self._freed and self._freed.weights))
                await asyncio.gather(*(replica.change(self._freed) for replica in self._serving()))

        await self._exclusively(change)

    async def wake_up(self, tags: Collection[str] | None) -> bool:
        """Return whether the engines are fully awake. They take their memory back only then."""

        async def change() -> None:
            self._sleep.wake_up(tags)
            if not self.sleeping:
                if self._freed:
                    await self._take_memory_back(self._freed)
                self._paused = False

        await self._exclusively(change)
        return not self.sleeping

    async def _take_memory_back(self, freed: Sleep) -> None:
        """If an engine refuses, all of them go back to sleep, where new weights can still reach them."""
        self._freed = None
        answers = await self._change_all(self._serving(), WakeUp())
        if errors := [answer.error for answer in answers if answer.error]:
            self._freed = freed
            self._sleep.sleep(1)
            await asyncio.gather(*(replica.change(freed) for replica in self._serving()))
            raise RequestError(errors[0], "tags")

    async def update_weights(self, folder: str) -> None:
        """Load a folder's tensors into every engine, once the running jobs have ended."""
        try:
            # A link such as `latest` may move before an engine restarts.
            path = os.fsencode(os.path.realpath(folder))
        except ValueError as error:
            raise RequestError("weights_path isn't a valid path.", "weights_path") from error
        await self._exclusively(lambda: self._update(path))

    async def _update(self, folder: bytes) -> None:
        await self._drain("wait")
        if not (serving := self._serving()):
            raise EngineUnavailableError("The engine is being replaced; try again shortly.")
        # One engine goes first, so that a bad update leaves all of them as they were.
        first, command = serving[0], UpdateWeights(folder, asleep=self._freed is not None)
        if (answer := await first.change(command)) is None:
            raise EngineError("The engine stopped during the update, so the weights are as they were.")
        if answer.error:
            raise RequestError(first.label(answer.error), "weights_path")
        self._updates = _still_needed([*self._updates, _Update(folder, answer.tensor_names)])
        self._jobs.use_weights(answer.info)
        self._on_new_cache(first)
        await self._change_all([replica for replica in self._serving() if replica is not first], command)
        logger.info("The weights have been updated; the fingerprint is %s.", answer.info.fingerprint)

    async def _change_all(
        self, replicas: Sequence[Replica], command: WakeUp | UpdateWeights
    ) -> list[Changed]:
        """End each engine that doesn't have the current weights afterwards. Its successor tries again."""

        async def change(replica: Replica) -> Changed | None:
            if answer := await replica.change(command):
                self._on_new_cache(replica)
                if not answer.info.has_weights_of(self._jobs.info):
                    replica.end(answer.error or "The engine found other weights than the current ones.")
            return answer

        return [answer for answer in await asyncio.gather(*map(change, replicas)) if answer]

    async def _exclusively(self, change: Callable[[], Awaitable[None]]) -> None:
        """Run one change at a time, and to its end even if the caller is cancelled."""

        async def run() -> None:
            try:
                async with self._lock:
                    await change()
            finally:
                self._start_held()

        await asyncio.shield(run())

    async def _drain(self, mode: PauseMode) -> None:
        self._jobs.interrupt_running(mode)
        while self.holds_jobs and not self._jobs.finish_draining():
            await asyncio.sleep(_POLL_SECONDS)

    def _start_held(self) -> None:
        if not self.holds_jobs:
            self._jobs.start_held()

    def _serving(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.healthy]
