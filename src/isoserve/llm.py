"""Generation and pooling inside the caller's process."""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from isoserve.bounds import check_integer
from isoserve.config import Config, ServerConfig
from isoserve.config.resolve import resolve
from isoserve.errors import RequestError, SetupError, naming_prompt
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
from isoserve.outputs import CompletionOutput, Logprob, RequestOutput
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
from isoserve.processing.reply import Reply, logprob_entries
from isoserve.processing.tokenization_options import TokenizationOptions
from isoserve.processing.tokenizer.loading import load_hf_tokenizer
from isoserve.request import Logprobs, PoolingTask, Sampling
from isoserve.sampling_params import SamplingParams
from isoserve.weights.lora import locate_adapter

if TYPE_CHECKING:
    from rich.progress import Progress


@dataclass
class ModelConfig:
    """What evaluation harnesses read from `llm.llm_engine.model_config`."""

    model: str
    tokenizer: str
    max_model_len: int

    @classmethod
    def of(cls, config: Config, max_model_len: int) -> "ModelConfig":
        return cls(config.model, config.text.tokenizer or config.model, max_model_len)


@contextmanager
def _naming_keywords() -> Iterator[None]:
    """Make an error that names the flag `--max-model-len` name the keyword `max_model_len`."""
    try:
        yield
    except (SetupError, RequestError) as error:
        error.args = (
            re.sub(r"(?<![\w/-])--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", "_"), str(error)),
        )
        raise


@_naming_keywords()
def offline_config(model: str | os.PathLike[str], flags: Mapping[str, Any]) -> Config:
    """Resolve the keywords of `LLM`, some of whose defaults differ from the server's."""
    # Scripts pass `disable_log_stats` to vLLM's class, and `LLM` logs no statistics either way.
    given = {
        name: value for name, value in flags.items() if value is not None and name != "disable_log_stats"
    }
    # The watchdog's timeout is also the time that a GPU gets for a step.
    server_only = set(ServerConfig.__struct_fields__) - {"served_model_name", "watchdog_timeout"}
    if misplaced := sorted(given.keys() & server_only):
        raise SetupError(f"Only the server takes {', '.join(misplaced)}; remove them from LLM().")
    if not given.keys() & {"max_num_seqs", "max_num_batched_tokens"}:
        given |= {"max_num_seqs": 256, "max_num_batched_tokens": 4096}
    return resolve({"seed": 0, **given, "model": model})


class LLM:
    """Runs a model in the caller's own process, like vLLM's class of the same name.

    `flags` are those of `isoserve serve`, written with underscores. None means a flag's default.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        from isoserve.engine.engine import Engine

        self._config = offline_config(model, flags)
        if self._config.data_parallel_size > 1:
            raise SetupError("Only the server takes data_parallel_size; here, make one LLM in each process.")
        with _naming_keywords():
            text = ModelText(self._config)
            self._engine = Engine(self._config)
            self._processor = Processor(self._config, text, self._engine.info)
        self._engine_ids = itertools.count()
        self._request_ids = itertools.count()
        self._lock = threading.Lock()
        self._hf_tokenizer: Any = None
        self._sent_vocabulary = False
        # The digests of the last call's adapters. They stay loaded, as the next call may well want them.
        self._adapters: list[str] = []
        self.llm_engine = SimpleNamespace(
            model_config=ModelConfig.of(self._config, self._engine.info.max_model_len)
        )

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
        with _naming_keywords():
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
        self._run_with_adapters([[reply] for reply in replies], adapters, use_tqdm)
        return [
            self._pooled(PoolingRequestOutput, PoolingOutput(values_of(each).copy()), each)
            for each in replies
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
        with _naming_keywords():
            processor = PoolingProcessor(
                self._processor, input_options(truncate_prompt_tokens, tokenization_kwargs)
            )
            scoring = processor.scoring(
                as_list(data_1), as_list(data_2), checked_pooling_params(pooling_params)
            )
        self._run_with_adapters([scoring.replies], self._adapters_for(lora_request, 1), use_tqdm)
        return [
            self._pooled(ScoringRequestOutput, ScoringOutput(score), *pair)
            for score, pair in zip(scoring.scores(), scoring.pairs, strict=True)
        ]

    def _pooled(self, kind: Callable[..., T], output: object, *replies: Reply) -> T:
        size = self._processor.info.vocab_size
        return kind(
            request_id=str(next(self._request_ids)),
            outputs=output,
            # The engine's ids also carry each token's type.
            prompt_token_ids=[token % size for reply in replies for token in reply.request.prompt],
            num_cached_tokens=sum(reply.cached_tokens for reply in replies),
            finished=True,
            system_fingerprint=self._processor.fingerprint(replies[0].request.adapter),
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

    @_naming_keywords()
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
            planned.append((prompt, params, replies))
        self._run_with_adapters([replies for _, _, replies in planned], adapters, show_progress)
        return [self._result(*plan, adapter) for plan, adapter in zip(planned, adapters, strict=True)]

    def _adapters_for(self, lora_request: Adapters, count: int) -> Sequence[LoRARequest | None]:
        adapters = one_each("lora_request", lora_request or None, count)
        if not all(isinstance(adapter, LoRARequest | None) for adapter in adapters):
            raise RequestError("lora_request must be LoRARequest objects.", "lora_request")
        if any(adapters) and not self._config.enable_lora:
            raise RequestError("lora_request needs LLM(enable_lora=True).", "lora_request")
        return adapters

    def _run_with_adapters(
        self, groups: Sequence[list[Reply]], adapters: Sequence[LoRARequest | None], show_progress: bool
    ) -> None:
        """Run each group of replies under the adapter at its index."""
        with self._lock:
            digests = self._load_adapters(os.fspath(each.lora_path) for each in adapters if each)
            for replies, adapter in zip(groups, adapters, strict=True):
                if adapter:
                    for reply in replies:
                        reply.use_adapter(digests[os.fspath(adapter.lora_path)])
            self._run([reply for replies in groups for reply in replies], show_progress)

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

    def _run(self, replies: list[Reply], show_progress: bool) -> None:
        engine = self._engine
        if not self._sent_vocabulary and any(reply.request.sampling.grammar for reply in replies):
            engine.set_vocabulary(self._processor.vocabulary())
            self._sent_vocabulary = True
        running = {next(self._engine_ids): reply for reply in replies}
        bar = _progress_bar(len(replies)) if show_progress else None
        start, tokens = time.monotonic(), 0
        try:
            if bar:
                bar.start()
            for request_id, reply in running.items():
                # One call is one group, so its prompts start in order and equal grammars are compiled once.
                engine.add(reply.remainder(request_id, group=0))
            while running:
                for output in engine.step().outputs:
                    reply = running[output.id]
                    reply.add(output)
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
            if bar:
                bar.stop()

    def _result(
        self, prompt: Prompt, params: SamplingParams, replies: list[Reply], adapter: LoRARequest | None
    ) -> RequestOutput:
        tokenizer = self._processor.tokenizer if params.detokenize else None

        def as_dicts(positions: Sequence[Logprobs] | None) -> list[dict[int, Logprob]]:
            return [
                {
                    token: Logprob(value, rank, tokenizer.label(token) if tokenizer else None)
                    for token, value, rank in logprob_entries(position)
                }
                for position in positions or ()
            ]

        first = replies[0]
        has_logprobs = first.request.sampling.logprobs is not None
        outputs = [
            CompletionOutput(
                index=index,
                text=reply.text,
                token_ids=reply.token_ids,
                cumulative_logprob=sum(position.values[0] for position in reply.logprobs)
                if has_logprobs
                else None,
                logprobs=as_dicts(reply.logprobs) if has_logprobs else None,
                finish_reason=reply.finish_reason,
                stop_reason=reply.stop_reason,
                seed=reply.request.sampling.seed,
            )
            for index, reply in enumerate(replies)
        ]
        return RequestOutput(
            request_id=str(next(self._request_ids)),
            prompt=prompt.text,
            prompt_token_ids=prompt.token_ids,
            prompt_logprobs=None
            if params.prompt_logprobs is None
            else [None, *as_dicts(first.prompt_logprobs)],
            outputs=outputs,
            finished=True,
            num_cached_tokens=first.cached_tokens,
            system_fingerprint=self._processor.fingerprint(first.request.adapter, bool(prompt.images)),
            lora_request=adapter,
        )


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
