"""The requests of an `AsyncLLM`, by the ids that its caller gave them."""

import asyncio
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from isoserve.client.adapters import Adapter
from isoserve.client.engine_client import EngineClient
from isoserve.client.job import Job
from isoserve.config import Config, LoraModule
from isoserve.errors import RequestError
from isoserve.lora.request import LoRARequest
from isoserve.processing.processor import Processor

T = TypeVar("T")


class AsyncRequests:
    """Submits, reads and aborts jobs for `AsyncLLM`. Every method runs on the engine client's event loop."""

    def __init__(self, config: Config, client: EngineClient, processor: Processor) -> None:
        self._config, self._client, self._processor = config, client, processor
        self._jobs: dict[str, Job] = {}
        self._sent_vocabulary = False
        self._loading_adapter = asyncio.Lock()

    async def submit(self, request_id: str, job: Job, lora_request: LoRARequest | None) -> None:
        if not isinstance(request_id, str) or request_id in self._jobs:
            raise RequestError("request_id must be a string that no running request has.", "request_id")
        self._jobs[request_id] = job
        if job.choices[0].reply.request.sampling.grammar and not self._sent_vocabulary:
            self._client.set_vocabulary(self._processor.vocabulary())
            self._sent_vocabulary = True
        adapter = await self._adapter(lora_request) if lora_request else None
        # The request may have been released while its adapter loaded.
        if self._jobs.get(request_id) is job:
            self._client.submit(job, adapter)

    async def next_result(self, request_id: str, job: Job, read: Callable[[], T]) -> tuple[T, bool]:
        """Wait until the job changes. Return what `read` then gives, and whether that is the last result."""
        await job.any_change()
        result, finished = read(), not job.unfinished
        if finished:
            # The caller may never ask for more, and may want to use the id again.
            self.release(request_id, job)
        return result, finished

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if job := self._jobs.get(request_id):
                self._client.abort(job)

    def release(self, request_id: str, job: Job) -> None:
        if self._jobs.get(request_id) is job:
            del self._jobs[request_id]
            self._client.release(job)

    async def _adapter(self, request: LoRARequest) -> Adapter:
        """As in vLLM, an id's files are read once. A new path or `load_inplace` has them read again."""
        if not isinstance(request, LoRARequest):
            raise RequestError("lora_request must be a LoRARequest.", "lora_request")
        if not self._config.enable_lora:
            raise RequestError("lora_request needs enable_lora=True.", "lora_request")
        adapters = self._client.adapters
        module = LoraModule(f"adapter {request.lora_int_id}", os.fspath(request.lora_path))
        async with self._loading_adapter:
            loaded = adapters.named.get(module.name)
            if request.load_inplace or not loaded or loaded.module != module:
                await adapters.load(module, replace=True)
            return adapters.named[module.name]
