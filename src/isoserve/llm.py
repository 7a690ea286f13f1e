"""Generation and pooling inside the caller's process."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from isoserve.bounds import check_integer
from isoserve.client.job import Choice, Job
from isoserve.engine_args import EngineArgs
from isoserve.errors import RequestError, SetupError, naming_prompt, reading_model
from isoserve.llm_arguments import (
    Adapters,
    Message,
    Params,
    PoolingChoices,
    Priorities,
    PromptType,
    T,
    as_list,
    checked_pooling_params,
    input_options,
    one_each,
    unpack,
)
from isoserve.llm_arguments import TextPrompt as TextPrompt
from isoserve.llm_arguments import TokensPrompt as TokensPrompt
from isoserve.lora.request import LoRARequest
from isoserve.outputs import RequestOutput
from isoserve.pooling_outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from isoserve.pooling_params import PoolingParams
from isoserve.processing.model_text import ModelText
from isoserve.processing.pooling import PoolingProcessor, values_of
from isoserve.processing.processor import Processor, Prompt
from isoserve.processing.repeats import Repeats
from isoserve.processing.reply import Reply
from isoserve.processing.tokenization_options import TokenizationOptions
from isoserve.processing.tokenizer.loading import load_hf_tokenizer
from isoserve.python_api.beam_search import BeamSearchOutput, BeamSearchParams, beam_search
from isoserve.python_api.keywords import ModelConfig, naming_keywords, offline_config
from isoserve.python_api.metrics import Metric, OfflineMetrics
from isoserve.python_api.results import ResultWriter
from isoserve.request import PoolingTask, Sampling, reply_fingerprint
from isoserve.sampling_params import SamplingParams
from isoserve.sleep_state import PauseMode, SleepState, check_pause_mode
from isoserve.weights.lora import locate_adapter
from isoserve.weights.updates.inputs import NamedArrays, from_folder, from_tensors
from isoserve.worker_calls import model_executor, parse_reload, reload_folder

if TYPE_CHECKING:
    from rich.progress import Progress


class LLM:
    """Runs a model in the caller's own process, like vLLM's class of the same name.

    `flags` are those of `isoserve serve`, written with underscores. None means a flag's default.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        from isoserve.engine.engine import Engine

        self._config = offline_config(model, flags)
        if self._config.data_parallel_size > 1:
            raise SetupError(
                "Only the server and AsyncLLM take data_parallel_size; here, make one LLM in each process."
            )
        with naming_keywords():
            text = ModelText(self._config)
            self._engine = Engine(self._config)
            self._processor = Processor(self._config, text, self._engine.info)
        self._engine_ids = itertools.count()
        self._request_ids = itertools.count()
        self._lock = threading.RLock()
        self._hf_tokenizer: Any = None
        self._sent_vocabulary = False
        # The digests of the last call's adapters. They stay loaded, as the next call may well want them.
        self._adapters: list[str] = []
        self._sleep, self._metrics = SleepState(), OfflineMetrics(self._config, self._engine.info)
        self.llm_engine = SimpleNamespace(
            model_config=ModelConfig.of(self._config, self._engine.info.max_model_len),
            model_executor=model_executor(weakref.proxy(self)),
            # Trainers call this after an update. No cache outlives the weights that filled it.
            reset_encoder_cache=lambda: None,
        )

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Priorities = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the results in the same order."""
        if (prompts is None) == (prompt_token_ids is None):
            raise RequestError("Pass either prompts or prompt_token_ids.", "prompts")
        return self._complete(
            as_list(prompt_token_ids if prompts is None else prompts),
            sampling_params,
            tokenization_kwargs,
            use_tqdm,
            lora_request,
            priority,
            image_options=mm_processor_kwargs,
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        self._processor.require_generation()
        if chat_template_content_format not in ("auto", "string", "openai"):
            raise RequestError("chat_template_content_format must be auto, string or openai.")
        many = bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if many else [messages]
        prompts = [
            self._processor.render(
                conversation,
                mm_processor_kwargs,
                source=chat_template,
                content_format=chat_template_content_format,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables=chat_template_kwargs,
            )
            for conversation in conversations
        ]
        chats = [(conversation, continue_final_message) for conversation in conversations]
        results = self._complete(
            prompts,
            sampling_params,
            tokenization_kwargs,
            use_tqdm,
            lora_request,
            priority,
            chats,
            chat_template_kwargs,
        )
        for chat, result in zip(chats, results, strict=True):
            repeats = Repeats(*chat)
            for output in result.outputs:
                output.repeats_message = repeats.find(output.text)
        return results

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingChoices = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Run each input through a model that pools. The task defaults to the model's first."""
        sources, replies = as_list(prompts), []
        options = input_options(truncate_prompt_tokens, tokenization_kwargs)
        with naming_keywords():
            all_params = one_each("pooling_params", pooling_params, len(sources))
            for index, (source, params) in enumerate(zip(sources, all_params, strict=True)):
                content, salt = unpack(source)
                processor = PoolingProcessor(self._processor, replace(options, cache_salt=salt))
                replies.append(
                    processor.reply(
                        index, content, processor.pooling(pooling_task, checked_pooling_params(params))
                    )
                )
        adapters = self._adapters_for(lora_request, len(replies))
        jobs = [Job([reply], 1, None) for reply in replies]
        self._run_with_adapters(jobs, adapters, use_tqdm)
        return [
            self._pooled(PoolingRequestOutput, PoolingOutput(values_of(each).copy()), job, each)
            for job, each in zip(jobs, replies, strict=True)
        ]

    def embed(
        self, prompts: PromptType | Sequence[PromptType], **options: Any
    ) -> list[EmbeddingRequestOutput]:
        """Return a vector for each input. `options` are those of `encode`."""
        return [
            EmbeddingRequestOutput(**_fields(each, EmbeddingOutput))
            for each in self.encode(prompts, pooling_task="embed", **options)
        ]

    def classify(
        self, prompts: PromptType | Sequence[PromptType], **options: Any
    ) -> list[ClassificationRequestOutput]:
        """Return each label's probability for each input. `options` are those of `encode`."""
        return [
            ClassificationRequestOutput(**_fields(each, ClassificationOutput))
            for each in self.encode(prompts, pooling_task="classify", **options)
        ]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or each query against the document at its index."""
        with naming_keywords():
            processor = PoolingProcessor(
                self._processor, input_options(truncate_prompt_tokens, tokenization_kwargs)
            )
            scoring = processor.scoring(
                as_list(data_1), as_list(data_2), checked_pooling_params(pooling_params)
            )
        job = Job(scoring.replies, 1, None)
        self._run_with_adapters([job], self._adapters_for(lora_request, 1), use_tqdm)
        return [
            self._pooled(ScoringRequestOutput, ScoringOutput(score), job, *pair)
            for score, pair in zip(scoring.scores(), scoring.pairs, strict=True)
        ]

    def _pooled(self, kind: Callable[..., T], output: object, job: Job, *replies: Reply) -> T:
        size = self._processor.info.vocab_size
        return kind(
            request_id=str(next(self._request_ids)),
            outputs=output,
            # The engine's ids also carry each token's type.
            prompt_token_ids=[token % size for reply in replies for token in reply.request.prompt],
            num_cached_tokens=sum(reply.cached_tokens for reply in replies),
            finished=True,
            system_fingerprint=job.fingerprint,
        )

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as a transformers object."""
        self._processor.require_tokenizer("get_tokenizer")
        if self._hf_tokenizer is None:
            self._hf_tokenizer = load_hf_tokenizer(self._config)
        return self._hf_tokenizer

    def get_world_size(self, include_dp: bool = True) -> int:
        """The number of ranks. An `LLM` has one replica, so `include_dp` makes no difference."""
        return self._config.tensor_parallel_size

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` means: the values of the model's generation config."""
        return SamplingParams(**self._processor.defaults)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        with self._lock:
            return self._engine.reset_prefix_cache(reset_running_requests)

    def load_weights(self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replace some or all of the weights with numpy or torch tensors, named as in the checkpoint.

        The tensors are copied. If one is bad, none is taken. The next request packs what has changed, so
        a call for each tensor costs no more than one call for all of them.
        """
        self._update_weights(lambda: from_tensors(named_tensors), "named_tensors")

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Run `reload_weights`, the only method, on tensors or on a folder. `timeout` has no effect."""
        if (reload := parse_reload(method, args, kwargs)).weights_iterator is not None:
            self.load_weights(reload.weights_iterator)
        else:
            folder = reload_folder(reload, self._config, self._engine.info)
            self._update_weights(lambda: from_folder(folder)[1], "weights_path")
        return [None] * self.get_world_size()

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Give back the memory of the cache at level 1, and of the weights too at level 2.

        It waits for a call on another thread to end, so `mode` makes no difference.
        """
        check_pause_mode(mode)
        with self._lock:
            self._sleep.sleep(level)
            if level:
                self._engine.release(weights=level == 2)

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Return whether the engine is fully awake. Only then does it take its memory back."""
        with self._lock, naming_keywords():
            self._sleep.wake_up(tags)
            if not self._sleep.asleep:
                self._engine.restore()
            return not self._sleep.asleep

    def get_metrics(self) -> list[Metric]:
        """The engine's metrics since the start, under the names that the server gives them."""
        return self._metrics.read()

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Return each prompt's best `beam_width` continuations. `concurrency_limit` has no effect."""
        sources = as_list(prompts)
        adapters = self._adapters_for(lora_request, len(sources))
        # The lock keeps one version of the weights for all the steps.
        with self._lock, naming_keywords():
            generate = partial(self.generate, use_tqdm=use_tqdm)
            return beam_search(generate, self._processor, sources, params, adapters)

    def _update_weights(self, arrays: Callable[[], NamedArrays], parameter: str) -> None:
        with self._lock, naming_keywords():
            try:
                with reading_model():
                    self._engine.update_weights(arrays())
            except SetupError as error:
                raise RequestError(str(error), parameter) from None

    @naming_keywords()
    def _complete(
        self,
        sources: Sequence[Any],
        sampling_params: Params,
        tokenization_kwargs: Mapping[str, Any] | None,
        show_progress: bool,
        lora_request: Adapters,
        priority: Priorities,
        chats: Sequence[tuple[Sequence[Message], bool]] = (),
        variables: Mapping[str, Any] | None = None,
        image_options: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Run the prompts in `sources`. If they are rendered chats, `chats` has the messages of each."""
        self._processor.require_generation()
        tokenization = TokenizationOptions.read(tokenization_kwargs)
        # A chat template writes the start token itself.
        add_special_tokens = (
            not chats if tokenization.add_special_tokens is None else tokenization.add_special_tokens
        )
        adapters = self._adapters_for(lora_request, len(sources))
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = one_each("sampling_params", sampling_params, len(sources))
        priorities = one_each("priority", 0 if priority is None else priority, len(sources))

        # Everything is checked before anything runs.
        checked: dict[int, tuple[SamplingParams, Sampling]] = {}
        planned = []
        for index, (source, given, own_priority) in enumerate(
            zip(sources, all_params, priorities, strict=True)
        ):
            if id(given) not in checked:
                if not isinstance(given, SamplingParams):
                    raise RequestError("sampling_params must be SamplingParams objects.", "sampling_params")
                params = given.clone()
                if (keep := tokenization.tokens_to_keep) is not None:
                    params.truncate_prompt_tokens = check_integer("truncate_prompt_tokens", keep, -1)
                checked[id(given)] = params, self._processor.sampling(params)
            params, sampling = checked[id(given)]
            if chats:
                sampling = self._processor.with_history_penalty(sampling, params, *chats[index])
            elif params.history_penalty not in (0, self._processor.defaults.get("history_penalty")):
                raise RequestError("history_penalty needs messages; use chat.", "history_penalty")
            content, salt = unpack(source, image_options)
            with naming_prompt(index, len(sources)):
                prompt = self._processor.prompt(
                    content, params, add_special_tokens, tokenization.truncation_side
                )
                replies = self._processor.replies(
                    prompt, params, sampling, own_priority, salt, variables=variables
                )
            planned.append((prompt, params, Job(replies, params.n, None)))
        self._run_with_adapters([job for _, _, job in planned], adapters, show_progress)
        return [self._result(*plan, adapter) for plan, adapter in zip(planned, adapters, strict=True)]

    def _adapters_for(self, lora_request: Adapters, count: int) -> Sequence[LoRARequest | None]:
        adapters = one_each("lora_request", lora_request or None, count)
        if not all(isinstance(adapter, LoRARequest | None) for adapter in adapters):
            raise RequestError("lora_request must be LoRARequest objects.", "lora_request")
        if any(adapters) and not self._config.enable_lora:
            raise RequestError("lora_request needs LLM(enable_lora=True).", "lora_request")
        return adapters

    def _run_with_adapters(
        self, jobs: Sequence[Job], adapters: Sequence[LoRARequest | None], show_progress: bool
    ) -> None:
        """Run each job under the adapter at its index."""
        with self._lock:
            if self._sleep.asleep:
                raise RequestError("The engine is asleep; call wake_up first.")
            self._engine.restore()
            digests = self._load_adapters(os.fspath(each.lora_path) for each in adapters if each)
            for job, adapter in zip(jobs, adapters, strict=True):
                digest = digests[os.fspath(adapter.lora_path)] if adapter else None
                if digest:
                    for choice in job.choices:
                        choice.reply.use_adapter(digest)
                job.fingerprint = reply_fingerprint(self._engine.info, job.choices[0].reply.request)
            self._run([choice for job in jobs for choice in job.choices], show_progress)

    def _load_adapters(self, paths: Iterable[str]) -> dict[str, str]:
        """Load what each path holds now, unload the last call's adapters, and return each path's digest."""
        digests, stale = {}, len(self._adapters)
        try:
            for path in dict.fromkeys(paths):
                digests[path] = self._engine.load_adapter(locate_adapter(path, self._config))
                self._adapters.append(digests[path])
        except SetupError as error:
            raise RequestError(str(error), "lora_request") from error
        finally:
            for _ in range(stale):
                self._engine.unload_adapter(self._adapters.pop(0))
        return digests

    def _run(self, choices: list[Choice], show_progress: bool) -> None:
        engine, replies = self._engine, [choice.reply for choice in choices]
        if not self._sent_vocabulary and any(reply.request.sampling.grammar for reply in replies):
            engine.set_vocabulary(self._processor.vocabulary())
            self._sent_vocabulary = True
        running = {next(self._engine_ids): choice for choice in choices}
        bar = _progress_bar(len(replies)) if show_progress else None
        start, tokens = time.monotonic(), 0
        try:
            if bar:
                bar.start()
            for request_id, choice in running.items():
                # One call is one group, so its prompts start in order and equal grammars are compiled once.
                engine.add(choice.reply.remainder(request_id, group=0))
            while running:
                step = engine.step()
                self._metrics.apply_step(step, running)
                for output in step.outputs:
                    reply = running[output.id].reply
                    tokens += len(reply.request.prompt if output.pooled else output.token_ids)
                    if reply.finish_reason == "error":
                        raise RuntimeError(reply.error)
                    if reply.finish_reason:
                        engine.abort(output.id)
                        del running[output.id]
                if bar:
                    rate = f"{tokens / (time.monotonic() - start):.0f} tokens/s"
                    bar.update(bar.task_ids[0], completed=len(replies) - len(running), rate=rate)
        finally:
            # After an error or Ctrl-C, the next call starts clean.
            if running:
                engine.clear()
            self._metrics.record_idle(engine.stats())
            if bar:
                bar.stop()

    def _result(
        self, prompt: Prompt, params: SamplingParams, job: Job, adapter: LoRARequest | None
    ) -> RequestOutput:
        tokenizer = self._processor.tokenizer if params.detokenize else None
        result = ResultWriter(str(next(self._request_ids)), prompt, job, tokenizer, adapter).whole()
        job.close()
        return result


def _fields(
    result: PoolingRequestOutput[PoolingOutput], kind: Callable[[list[float]], object]
) -> dict[str, Any]:
    """Return a result's fields, with its numbers as a list in an output of this kind."""
    return vars(result) | {"outputs": kind(result.outputs.data.tolist())}


def _progress_bar(total: int) -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[rate]}"))
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
    bar.add_task("Generating", total=total, rate="")
    return bar
