"""Runs jobs on the engine. It keeps every unfinished choice, so they outlive any one engine."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable

from isoserve.config import Config
from isoserve.engine.process import (
    Abort,
    AdapterLoaded,
    Add,
    EngineProcess,
    Reset,
    ResetDone,
    Result,
    SetVocabulary,
)
from isoserve.request import EngineInfo, Stats, Vocabulary
from isoserve.server.adapters import Adapter, Adapters
from isoserve.server.job import ApiError, Choice, Job
from isoserve.server.metrics import Metrics
from isoserve.server.supervisor import Connection, restart

logger = logging.getLogger("isoserve")

# A choice that was there for this many deaths in a row is tried alone. One more, and it fails.
_SUSPECT = 2
# Requests wait through this many failed starts.
_PATIENCE = 3


class EngineClient:
    def __init__(self, config: Config, metrics: Metrics) -> None:
        self._config = config
        self._metrics = metrics
        self._connection: Connection | None = None
        self._ids = itertools.count(1)
        self._jobs: dict[Job, Adapter | None] = {}
        # Admitted choices, in order of arrival, and those of them that the current engine has.
        self._admitted: dict[Choice, None] = {}
        self._in_engine: dict[int, Choice] = {}
        self._on_trial: Choice | None = None
        self._resets: deque[asyncio.Future[bool]] = deque()
        self._vocabulary: SetVocabulary | None = None
        self.adapters = Adapters(config, self._on_lost_adapter)
        if config.enable_lora:
            metrics.follow_adapters(self._adapter_names)

    @property
    def healthy(self) -> bool:
        return self._connection is not None and not self._connection.ended.done()

    async def start(self, process: EngineProcess) -> EngineInfo:
        self._connection = Connection(process, self._on_event)
        info = await self._connection.ready()
        self.adapters.connect(self._connection)
        self._keeper = asyncio.create_task(self._keep_running(info))
        return info

    def stop(self) -> None:
        self._keeper.cancel()
        self._fail_all("The server is stopping.")
        if self._connection:
            self._connection.end("The server is stopping.")

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Call it once, before the first job that has a grammar."""
        self._vocabulary = SetVocabulary(vocabulary)
        if self._connection:
            self._connection.send(self._vocabulary)

    def submit(self, job: Job, adapter: Adapter | None = None) -> None:
        """Starts a job. Call `release` when its request ends, however it ends."""
        self._check_queue(job)
        self._jobs[job] = adapter
        if adapter:
            # The job may send requests long after its adapter has lost its name.
            self.adapters.hold(adapter)
            for choice in job.choices:
                choice.reply.use_adapter(adapter.digest)
        # A job gets one step's worth of choices at a time, so a large `n` can't crowd others out.
        self._admit(job, self._config.max_num_seqs)

    def release(self, job: Job) -> None:
        adapter = self._jobs.pop(job, None)
        if job.unfinished:
            unfinished = [choice for choice in job.choices if choice in self._admitted]
            for choice in unfinished:
                del self._admitted[choice]
                self._metrics.finished(choice, "error" if job.error and job.error.status >= 500 else "abort")
            self._withdraw(unfinished)
            if self._on_trial in unfinished:
                self._resume()
        if adapter:
            self.adapters.release(adapter)
        job.close()

    async def reset_prefix_cache(self, preempt_running: bool) -> bool:
        if self._connection is None:
            return False
        self._resets.append(asyncio.get_running_loop().create_future())
        self._connection.send(Reset(preempt_running))
        return await asyncio.shield(self._resets[-1])

    def _check_queue(self, job: Job) -> None:
        requests, tokens = self._config.server.max_num_queued_reqs, self._config.server.max_num_queued_tokens
        full = requests is not None and job.unfinished + sum(j.unfinished for j in self._jobs) > requests
        if tokens is not None and not full:
            unread = (choice for other in self._jobs for choice in other.choices if not choice.first_at)
            full = sum(len(choice.reply.request.prompt) for choice in unread) >= tokens
        if full:
            raise ApiError(503, "Service Unavailable", "The server's queue is full; try again shortly.")

    def _admit(self, job: Job, count: int) -> None:
        choices = [job.waiting.popleft() for _ in range(min(count, len(job.waiting)))]
        self._admitted.update(dict.fromkeys(choices))
        if self._on_trial is None:
            self._send(choices)

    def _send(self, choices: Iterable[Choice]) -> None:
        if self._connection is None:
            return
        requests = []
        for choice in choices:
            # A fresh id each time, so that a late output can't be taken for a new one.
            choice.engine_id = next(self._ids)
            self._in_engine[choice.engine_id] = choice
            requests.append(choice.reply.remainder(choice.engine_id))
        if requests:
            self._connection.send(Add(requests))

    def _withdraw(self, choices: Iterable[Choice]) -> None:
        ids = [choice.engine_id for choice in choices if self._in_engine.pop(choice.engine_id, None)]
        if ids and self._connection:
            self._connection.send(Abort(ids))

    def _resume(self) -> None:
        """Fills an empty engine: with one suspect if there is any, else with everything."""
        self._on_trial = next((choice for choice in self._admitted if choice.strikes >= _SUSPECT), None)
        self._send([self._on_trial] if self._on_trial else self._admitted)

    def _on_event(self, event: Result) -> None:
        if isinstance(event, AdapterLoaded):
            self.adapters.answered(event)
            return
        if isinstance(event, ResetDone):
            self._resets.popleft().set_result(event.success)
            return
        now, metrics, tokens = time.monotonic(), self._metrics, 0
        for output in event.step.outputs:
            choice = self._in_engine.get(output.id)
            if choice is None:
                continue
            reply = choice.reply
            before = len(reply.token_ids)
            reply.add(output)
            tokens += len(reply.token_ids) - before
            metrics.advanced(choice, output, now)
            choice.strikes = 0
            if output.finish_reason:
                del self._in_engine[output.id]
            if reply.finish_reason:
                self._finish(choice)
            choice.job.advanced(choice, len(reply.token_ids) - before)
            if choice is self._on_trial:
                self._withdraw([choice])
                self._resume()
        metrics.stepped(event.step.stats, tokens)

    def _finish(self, choice: Choice) -> None:
        reply = choice.reply
        del self._admitted[choice]
        self._withdraw([choice])
        self._metrics.finished(choice, reply.finish_reason or "error")
        if reply.finish_reason == "error":
            choice.job.fail(ApiError(500, "InternalServerError", reply.error or "The engine failed."))
        else:
            self._admit(choice.job, 1)

    async def _keep_running(self, info: EngineInfo) -> None:
        timeout = self._config.server.watchdog_timeout
        while self._connection:
            reason = await self._connection.watch(timeout, self._awaits_engine)
            logger.error("%s Starting another; requests will go on where they were.", reason)
            self._connection = None
            self.adapters.disconnect()
            self._metrics.restarted()
            self._metrics.stepped(Stats(), 0)
            while self._resets:
                self._resets.popleft().set_result(True)
            for choice in self._in_engine.values():
                choice.strikes += 1
                if choice.strikes > _SUSPECT:
                    message = "This request keeps stopping the engine, so it was given up."
                    choice.job.fail(ApiError(500, "InternalServerError", message))
                    del self._admitted[choice]
                    self._metrics.finished(choice, "error")
            self._in_engine.clear()
            self._connection = await restart(self._config, info, self._on_event, self._on_failed_start)
            logger.info("The new engine is ready.")
            if self._vocabulary:
                self._connection.send(self._vocabulary)
            self.adapters.connect(self._connection)
            self._resume()

    def _awaits_engine(self) -> bool:
        return bool(self._in_engine or self._resets or self.adapters.loading)

    def _adapter_names(self, running: bool) -> set[str]:
        """The adapters of the choices that have a token, or else of those that have none yet."""
        used = (self._jobs.get(choice.job) for choice in self._admitted if bool(choice.first_at) == running)
        return {adapter.module.name for adapter in used if adapter}

    def _on_lost_adapter(self, lost: Adapter) -> None:
        message = "The engine was replaced, and the adapter is no longer as it was loaded; load it again."
        for job, adapter in self._jobs.items():
            if adapter is lost:
                job.fail(ApiError(500, "InternalServerError", message, "model"))

    def _on_failed_start(self, failures: int) -> None:
        if failures >= _PATIENCE:
            self._fail_all("The engine can't start; see the server's log.")

    def _fail_all(self, message: str) -> None:
        for job in self._jobs:
            job.fail(ApiError(503, "Service Unavailable", message))
