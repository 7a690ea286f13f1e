"""Runs jobs on the replicas, and replaces engines that die. A reply outlives any one engine."""

import asyncio
import itertools
import logging
import random
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from isoserve.client.adapters import Adapter, Adapters
from isoserve.client.audit import Audit, Auditor
from isoserve.client.connection import EngineLauncher
from isoserve.client.control import Control
from isoserve.client.dispatcher import Dispatcher
from isoserve.client.errors import EngineError, EngineUnavailableError
from isoserve.client.job import Choice, Job
from isoserve.client.replica import Replica
from isoserve.client.router import Router
from isoserve.client.stats import NullStatLogger, StatLogger
from isoserve.client.trace import Trace, with_logprobs
from isoserve.config import Config
from isoserve.engine.messages import AdapterLoaded, Reset, ResetDone, Result, SetVocabulary, Stepped, Working
from isoserve.errors import RequestError, SetupError
from isoserve.request import EngineInfo, Output, Stats, Step, Vocabulary, reply_fingerprint
from isoserve.sleep_state import PauseMode

logger = logging.getLogger("isoserve")

# With no replica running, requests wait through this many failed starts of each.
_MAX_FAILED_STARTS = 3


def _has_output(job: Job) -> bool:
    return any(choice.first_output_at for choice in job.choices)


class EngineClient:
    """The front end's interface to its engines, for the server, `run-batch` and `AsyncLLM`.

    `running_client` starts one. A caller submits a `Job`, reads the replies from the job as they grow, and
    then releases it. A job that fails raises `RequestError` if it is itself at fault, and otherwise an
    `EngineError`. Use the client from one event loop only.
    """

    info: EngineInfo
    """Describes the first replica, with the shortest context of all. `start` sets it."""

    def __init__(
        self, config: Config, launcher: EngineLauncher, stat_loggers: Sequence[StatLogger] | None = None
    ) -> None:
        """`stat_loggers` has one for each replica."""
        self._config = config
        self._replicas = [
            Replica(config, index, launcher, stats, self._on_result)
            for index, stats in enumerate(stat_loggers or [NullStatLogger()] * config.data_parallel_size)
        ]
        self.adapters = Adapters(config, self._on_lost_adapter)
        self._router = Router(config.data_parallel_size, config.enable_prefix_caching)
        request_ids = itertools.count(1)
        self._auditors = {
            replica: Auditor(config, replica, self.adapters, request_ids, self._reset)
            for replica in self._replicas
        }
        self._dispatcher = Dispatcher(
            self._replicas, self._router, request_ids, lambda replica: self._auditors[replica].pause()
        )
        self._jobs: dict[Job, Adapter | None] = {}
        self.control = Control(
            self, self._replicas, lambda each: self._router.reset(each.index, each.info.pages)
        )
        # The jobs that wait for the end of a pause, a sleep or an update.
        self._held: dict[Job, None] = {}
        self._vocabulary: SetVocabulary | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def healthy(self) -> bool:
        return any(replica.healthy for replica in self._replicas)

    async def start(self) -> None:
        """Waits until every replica is ready. Raises SetupError if one can't start."""
        replicas = self._replicas
        self._tasks = [asyncio.create_task(replica.start()) for replica in replicas]
        await asyncio.gather(*self._tasks)
        self.info = replace(replicas[0].info, max_model_len=min(r.info.max_model_len for r in replicas))
        for replica in replicas:
            if not replica.info.has_weights_of(self.info):
                same = "model files" if replica.info.arithmetic == self.info.arithmetic else "GPUs and Triton"
                raise SetupError(
                    replica.label(
                        f"Its fingerprint is {replica.info.fingerprint}, and the first replica's "
                        f"{self.info.fingerprint}; put the same {same} on every node."
                    )
                )
            self._on_engine_ready(replica)
        self._tasks = [asyncio.create_task(self._keep_running(replica)) for replica in replicas]

    def stop(self) -> None:
        """Fails the unfinished jobs, and ends the engines."""
        for task in self._tasks:
            task.cancel()
        self._fail_all("The server is stopping.")
        for replica in self._replicas:
            replica.end("The server is stopping.")

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Call it once, before the first job that has a grammar."""
        self._vocabulary = SetVocabulary(vocabulary)
        for replica in self._replicas:
            replica.send(self._vocabulary)

    def submit(self, job: Job, adapter: Adapter | None = None) -> None:
        """Starts a job. Call `release` when its request ends, however it ends."""
        self._jobs[job] = adapter
        if adapter:
            # The job may send requests long after its adapter has been unloaded or replaced.
            self.adapters.hold(adapter)
            for choice in job.choices:
                choice.reply.use_adapter(adapter.digest)
        job.fingerprint = reply_fingerprint(self.info, job.choices[0].reply.request)
        self._held[job] = None
        if not self.control.holds_jobs:
            self.start_held()

    def start_held(self) -> None:
        held, self._held = self._held, {}
        for job in held:
            # A job gets one step's worth of choices at a time, so a large `n` can't crowd others out.
            self._admit(job, self._config.max_num_seqs * len(self._replicas))

    def fail_if_paused(self) -> None:
        """Fails the held jobs of a server that is stopping, since no call can resume them any more."""
        for job in self._held if self.control.waits_for_trainer else ():
            job.fail(EngineUnavailableError("The server is stopping."))

    def abort(self, job: Job) -> None:
        """Ends a job's replies with the tokens that they have.

        A job that still lacks its vectors or its prompt's logprobs has no such end, and fails.
        """
        unfinished = [choice for choice in job.choices if not choice.reply.finish_reason]
        job.waiting.clear()
        self._dispatcher.remove([each for each in unfinished if each in self._dispatcher.admitted], "abort")
        for choice in unfinished:
            request = choice.reply.request
            if request.pooling or not (request.sampling.prompt_logprobs is None or choice.first_output_at):
                job.fail(EngineUnavailableError("The request was aborted; send it again."))
            choice.reply.abort()
            job.advanced(choice, 0)

    def interrupt_running(self, mode: PauseMode) -> None:
        """Deals with the running jobs at the start of a pause. With `wait`, they go on."""
        if mode == "abort":
            for job in [job for job in self._jobs if job not in self._held or _has_output(job)]:
                self.abort(job)
        elif mode == "keep":
            choices = self._dispatcher.take_back()
            self._held = dict.fromkeys(choice.job for choice in choices) | self._held
            for choice in reversed(choices):
                choice.job.waiting.appendleft(choice)

    def finish_draining(self) -> bool:
        """Once the engines have no more requests, ends their audits and returns true."""
        if self._dispatcher.admitted:
            return False
        for auditor in self._auditors.values():
            auditor.skip_all()
        return True

    def use_weights(self, info: EngineInfo) -> None:
        """Takes note of new weights. A job that was kept with outputs of the old ones is aborted."""
        if info.has_weights_of(self.info):
            return
        self.info = replace(self.info, fingerprint=info.fingerprint, vision=info.vision)
        for job in self._held:
            if _has_output(job):
                self.abort(job)
            else:
                job.fingerprint = reply_fingerprint(self.info, job.choices[0].reply.request)

    def release(self, job: Job) -> None:
        """Aborts what is left of a job, and forgets it. The job needn't have been submitted."""
        adapter = self._jobs.pop(job, None)
        self._held.pop(job, None)
        if job.unfinished:
            unfinished = [choice for choice in job.choices if choice in self._dispatcher.admitted]
            self._dispatcher.remove(unfinished, "error" if isinstance(job.error, EngineError) else "abort")
        if adapter:
            self.adapters.release(adapter)
        job.close()

    async def reset_prefix_cache(self, preempt_running: bool) -> bool:
        """Returns whether every running replica emptied its cache."""
        answers = [self._reset(replica, preempt_running) for replica in self._replicas if replica.serving]
        return bool(answers) and all(await asyncio.shield(asyncio.gather(*answers)))

    def adapter_names(self, replica_index: int, running: bool) -> set[str]:
        """The adapters of a replica's choices that have a token, or else of those that have none yet."""
        replica = self._replicas[replica_index]
        choices: Iterable[Choice] = replica.choices.values()
        if not replica.serving or replica is self._dispatcher.quarantine_replica:
            choices = (choice for choice, last in self._dispatcher.admitted.items() if last is replica)
        used = (self._jobs.get(choice.job) for choice in choices if bool(choice.first_output_at) == running)
        return {adapter.module.name for adapter in used if adapter}

    def _reset(self, replica: Replica, preempt_running: bool = True) -> asyncio.Future[bool]:
        replica.pending_resets.append(asyncio.get_running_loop().create_future())
        replica.send(Reset(preempt_running))
        return replica.pending_resets[-1]

    def _admit(self, job: Job, count: int) -> None:
        choices = [job.waiting.popleft() for _ in range(min(count, len(job.waiting)))]
        if rate := self._config.server.audit_rate:
            for choice in choices:
                # A choice that was kept through a pause has outputs that a new trace would lack.
                if not choice.first_output_at:
                    choice.trace = Trace() if random.random() < rate else None
        self._dispatcher.admit(choices)

    def _on_result(self, replica: Replica, result: Result) -> None:
        if isinstance(result, Working):
            replica.working = result.ids
        elif isinstance(result, AdapterLoaded):
            replica.pending_loads.popleft()(result)
        elif isinstance(result, ResetDone):
            if result.success:
                self._router.reset(replica.index, replica.info.pages)
            replica.pending_resets.popleft().set_result(result.success)
        elif isinstance(result, Stepped):
            self._on_step(replica, result.step)

    def _on_step(self, replica: Replica, step: Step) -> None:
        now, auditor, tokens = time.monotonic(), self._auditors[replica], 0
        for output in step.outputs:
            if choice := replica.choices.get(output.id):
                tokens += self._on_output(replica, choice, output, now)
            else:
                auditor.on_output(output)
        replica.stats.record_step(step.stats, tokens)
        if replica is not self._dispatcher.quarantine_replica:
            auditor.on_step(step.stats)

    def _on_output(self, replica: Replica, choice: Choice, output: Output, now: float) -> int:
        """Returns the number of tokens that the reply has gained."""
        reply = choice.reply
        if choice.trace:
            choice.trace.add(output)
            if reply.request.sampling.logprobs is None:
                output = replace(output, logprobs=None)
        gained = choice.add(output, now, replica.stats.record_output)
        # A reply that ends at a stop string is still in the engine, and so will be aborted there.
        if output.finish_reason:
            del replica.choices[output.id]
        if reply.finish_reason:
            self._finish(replica, choice)
        else:
            self._dispatcher.record_progress(choice)
        choice.job.advanced(choice, gained)
        return gained

    def _finish(self, replica: Replica, choice: Choice) -> None:
        reply, trace, choice.trace = choice.reply, choice.trace, None
        replica.has_finished_a_reply = True
        if trace and not reply.refused:
            self._auditors[replica].add(Audit(with_logprobs(reply.request), self._jobs[choice.job], trace))
        self._dispatcher.remove([choice], reply.finish_reason or "error")
        if reply.finish_reason == "error":
            kind = RequestError if reply.refused else EngineError
            choice.job.fail(kind(reply.error or "The engine failed."))
        else:
            self._admit(choice.job, 1)

    async def _keep_running(self, replica: Replica) -> None:
        while True:
            logger.error("%s Starting another; requests will go on where they were.", await replica.ended())
            self._on_engine_lost(replica)
            self._dispatcher.resume()
            await replica.restart(lambda: self.info, self.control.folders_to_load, self._on_failed_start)
            logger.info("%s", replica.label("The new engine is ready."))
            self._on_engine_ready(replica)
            self._dispatcher.resume(replica)

    def _on_engine_ready(self, replica: Replica) -> None:
        """Gives a new engine all that requests rely on, ahead of any request."""
        replica.serving = True
        replica.stats.engine_started(replica.info)
        self._router.reset(replica.index, replica.info.pages)
        if self._vocabulary:
            replica.send(self._vocabulary)
        self.adapters.connect(replica)
        self.control.on_engine_ready(replica)
        self._auditors[replica].on_step(Stats())

    def _on_engine_lost(self, replica: Replica) -> None:
        replica.serving = False
        self.adapters.disconnect(replica)
        self._auditors[replica].on_engine_lost()
        replica.stats.engine_lost()
        while replica.pending_resets:
            # The next engine starts with an empty cache, except for what is on disk.
            replica.pending_resets.popleft().set_result(not self._config.disk_cache_dir)
        self._dispatcher.record_crash(replica)

    def _on_lost_adapter(self, lost: Adapter) -> None:
        message = "The engine was replaced, and the adapter is no longer as it was loaded; load it again."
        for job, adapter in self._jobs.items():
            if adapter is lost:
                job.fail(EngineError(message, "model"))

    def _on_failed_start(self) -> None:
        if all(replica.failed_starts >= _MAX_FAILED_STARTS for replica in self._replicas):
            self._fail_all("The engine can't start; see the server's log.")
        else:
            self._dispatcher.resume()

    def _fail_all(self, message: str) -> None:
        for job in self._jobs:
            job.fail(EngineUnavailableError(message))
