"""Generation and pooling for asyncio programs, on the engine client that the server uses."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Self

from isoserve.bounds import check_integer
from isoserve.client.background import BackgroundClient
from isoserve.client.errors import EngineUnavailableError
from isoserve.client.job import Job
from isoserve.engine_args import EngineArgs
from isoserve.errors import RequestError
from isoserve.llm_arguments import PromptType, T, checked_pooling_params, input_options, unpack
from isoserve.lora.request import LoRARequest
from isoserve.outputs import RequestOutput
from isoserve.pooling_outputs import PoolingOutput, PoolingRequestOutput
from isoserve.pooling_params import PoolingParams
from isoserve.processing.model_text import ModelText
from isoserve.processing.pooling import PoolingProcessor, values_of
from isoserve.processing.processor import Processor, Prompt
from isoserve.processing.reply import Reply
from isoserve.processing.tokenization_options import TokenizationOptions
from isoserve.processing.tokenizer.loading import load_hf_tokenizer
from isoserve.python_api.async_requests import AsyncRequests
from isoserve.python_api.keywords import ModelConfig, naming_keywords, offline_config
from isoserve.python_api.results import ResultWriter
from isoserve.sampling_params import RequestOutputKind, SamplingParams
from isoserve.sleep_state import PauseMode
from isoserve.worker_calls import parse_reload, reload_folder

logger = logging.getLogger("isoserve")


class AsyncLLM:
    """Runs a model in child processes and streams its replies, like vLLM's class of the same name.

    Concurrent requests are batched. As in the server, an engine that dies is replaced, and its replies go
    on with the same bits. `flags` are those of `LLM`, and `data_parallel_size`.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        self._config = config = offline_config(model, flags)
        with naming_keywords():
            text = ModelText(config)
            self._background = background = BackgroundClient(config)
        self._stop = weakref.finalize(self, background.stop)
        self._client, self._control = background.client, background.client.control
        self._processor = Processor(config, text, self._client.info)
        self._requests = AsyncRequests(config, self._client, self._processor)
        self._hf_tokenizer: Any = None
        # By id, whether each request that a thread is still preparing has been aborted.
        self._preparing: dict[str, bool] = {}
        self.model_config = ModelConfig.of(config, self._client.info.max_model_len)

    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        start_engine_loop: bool = True,
        usage_context: object = None,
        stat_loggers: Sequence[object] | None = None,
    ) -> Self:
        """Start an engine. `start_engine_loop` and `usage_context` have no effect."""
        if stat_loggers:
            logger.warning("Ignoring stat_loggers, which isoserve doesn't call; read each result's metrics.")
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield one prompt's results as they grow, in the form that `output_kind` asks for.

        Closing the generator, or cancelling its task, aborts the request. `trace_headers` has no effect.
        """
        if not isinstance(sampling_params, SamplingParams):
            raise RequestError("sampling_params must be a SamplingParams.", "sampling_params")
        params = sampling_params.clone()
        arguments = prompt, params, tokenization_kwargs, priority
        aborted = False
        # A grammar or an image may take seconds. Other prompts get their seeds in order of arrival.
        if params.structured_outputs or (isinstance(prompt, Mapping) and prompt.get("multi_modal_data")):
            self._preparing[str(request_id)] = False
            try:
                tokenized, replies = await asyncio.to_thread(self._replies, *arguments)
            finally:
                aborted = self._preparing.pop(str(request_id), False)
        else:
            tokenized, replies = self._replies(*arguments)
        job = Job(replies, params.n, None if params.output_kind == RequestOutputKind.FINAL_ONLY else 1)
        tokenizer = self._processor.tokenizer if params.detokenize else None
        writer = ResultWriter(request_id, tokenized, job, tokenizer, lora_request)
        read = writer.delta if params.output_kind == RequestOutputKind.DELTA else writer.whole
        async with aclosing(self._run(request_id, job, lora_request, read, aborted)) as results:
            async for result in results:
                yield result

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yield the one result of an input to a model that pools. `pooling_params.task` picks the task."""
        content, salt = unpack(prompt)
        with naming_keywords():
            options = replace(input_options(None, tokenization_kwargs), cache_salt=salt, priority=priority)
            processor = PoolingProcessor(self._processor, options)
            reply = processor.reply(
                0, content, processor.pooling(None, checked_pooling_params(pooling_params))
            )
        job, size = Job([reply], 1, None), self._processor.info.vocab_size

        def read() -> PoolingRequestOutput[PoolingOutput]:
            return PoolingRequestOutput(
                request_id=request_id,
                outputs=PoolingOutput(values_of(reply).copy()),
                prompt_token_ids=[token % size for token in reply.request.prompt],
                num_cached_tokens=reply.cached_tokens,
                finished=True,
                system_fingerprint=job.fingerprint,
            )

        async with aclosing(self._run(request_id, job, lora_request, read)) as results:
            async for result in results:
                yield result

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End these requests. Each gives a last result, whose `finish_reason` is `abort`.

        A request that still lacks its vectors or its prompt's logprobs raises `EngineError` instead.
        """
        ids = [request_id] if isinstance(request_id, str) else list(request_id)
        self._preparing |= dict.fromkeys(self._preparing.keys() & ids, True)
        await self._call(self._requests.abort, ids)

    def shutdown(self, timeout: float | None = None) -> None:
        """End the engines at once, so `timeout` has no effect. Unfinished requests raise `EngineError`."""
        self._stop()

    @property
    def is_running(self) -> bool:
        return not self._background.stopped

    @property
    def is_stopped(self) -> bool:
        return self._background.stopped

    @property
    def errored(self) -> bool:
        """A crashed engine is replaced, so only `shutdown` makes this true."""
        return self._background.stopped

    async def check_health(self) -> None:
        """Raise `EngineError` if no engine runs at this moment."""
        if not await self._call(lambda: self._client.healthy):
            raise EngineUnavailableError("The engine is being replaced; try again shortly.")

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as a transformers object."""
        self._processor.require_tokenizer("get_tokenizer")
        if self._hf_tokenizer is None:
            self._hf_tokenizer = load_hf_tokenizer(self._config)
        return self._hf_tokenizer

    @property
    def tokenizer(self) -> Any:
        return self.get_tokenizer()

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        return await self._background.call(self._client.reset_prefix_cache, reset_running_requests)

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Hold new requests until `resume_generation`. `mode` says what happens to the running ones."""
        await self._background.call(self._control.pause, mode)
        if clear_cache and mode != "keep":
            await self.reset_prefix_cache()

    async def resume_generation(self) -> None:
        await self._call(self._control.resume)

    async def is_paused(self) -> bool:
        return self._control.paused

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Pause, and give back the memory of the cache at level 1, and of the weights too at level 2."""
        await self._background.call(self._control.sleep, level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        return await self._background.call(self._control.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._control.sleeping

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Run `reload_weights`, the only method, on the folder `weights_path`. `timeout` has no effect."""
        folder = reload_folder(parse_reload(method, args, kwargs), self._config, self._client.info)
        await self._background.call(self._control.update_weights, folder)
        return [None] * self._config.tensor_parallel_size

    @naming_keywords()
    def _replies(
        self,
        source: PromptType,
        params: SamplingParams,
        tokenization_kwargs: Mapping[str, Any] | None,
        priority: int,
    ) -> tuple[Prompt, list[Reply]]:
        processor, tokenization = self._processor, TokenizationOptions.read(tokenization_kwargs)
        processor.require_generation()
        if params.history_penalty not in (0, processor.defaults.get("history_penalty")):
            raise RequestError("history_penalty needs messages; use LLM.chat.", "history_penalty")
        if (keep := tokenization.tokens_to_keep) is not None:
            params.truncate_prompt_tokens = check_integer("truncate_prompt_tokens", keep, -1)
        content, salt = unpack(source)
        add_special_tokens = tokenization.add_special_tokens is not False
        prompt = processor.prompt(content, params, add_special_tokens, tokenization.truncation_side)
        return prompt, processor.replies(prompt, params, processor.sampling(params), priority, salt)

    async def _run(
        self,
        request_id: str,
        job: Job,
        adapter: LoRARequest | None,
        read: Callable[[], T],
        aborted: bool = False,
    ) -> AsyncGenerator[T, None]:
        """Submit the job, and yield what `read` makes of it after each change."""
        background, requests, finished = self._background, self._requests, False
        try:
            await background.call(requests.submit, request_id, job, adapter)
            if aborted:
                await self.abort(request_id)
            while not finished:
                result, finished = await background.call(requests.next_result, request_id, job, read)
                yield result
        finally:
            background.call_soon(requests.release, request_id, job)

    def _call(self, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        async def call() -> T:
            return work(*arguments)

        return self._background.call(call)


AsyncLLMEngine = AsyncLLM
"""vLLM's older name."""
