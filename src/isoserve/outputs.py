"""What `LLM` and `AsyncLLM` return."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from isoserve.lora.request import LoRARequest


@dataclass(slots=True)
class Logprob:
    """One token's log probability at one position."""

    logprob: float
    # 1 is the likeliest token.
    rank: int
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a prompt's `n` replies."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None
    # With `n=1`, this seed gives this reply again.
    seed: int
    # In a chat, the index of the earlier message that this reply nearly copies.
    repeats_message: int | None = None
    lora_request: LoRARequest | None = None

    # vLLM fills these in only for features that isoserve lacks.
    routed_experts: ClassVar[None] = None
    sampling_mask: ClassVar[None] = None
    spec_decode_metrics: ClassVar[None] = None
    weight_versions: ClassVar[None] = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestStateStats:
    """When a request's work was done. Each `_ts` is on the monotonic clock, and 0 until it happens."""

    num_generation_tokens: int = 0
    # In seconds since 1970.
    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0


@dataclass
class RequestOutput:
    """A prompt and its replies."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    system_fingerprint: str
    lora_request: LoRARequest | None = None
    metrics: RequestStateStats | None = field(default=None, compare=False, repr=False)

    # vLLM fills these in only for features that isoserve lacks.
    encoder_prompt: ClassVar[None] = None
    encoder_prompt_token_ids: ClassVar[None] = None
    num_cache_creation_tokens: ClassVar[None] = None
    prompt_token_id_logprobs: ClassVar[None] = None
    kv_transfer_params: ClassVar[None] = None
    ec_transfer_params: ClassVar[None] = None

    def add(self, next_output: "RequestOutput", aggregate: bool) -> None:
        """Merge a later result into this one. With `aggregate` its choices are deltas, and are appended."""
        choices = {choice.index: choice for choice in self.outputs}
        for later in next_output.outputs:
            if aggregate and (earlier := choices.get(later.index)):
                later = replace(
                    later,
                    text=earlier.text + later.text,
                    token_ids=earlier.token_ids + later.token_ids,
                    logprobs=None if later.logprobs is None else (earlier.logprobs or []) + later.logprobs,
                )
            choices[later.index] = later
        self.outputs = [choices[index] for index in sorted(choices)]
        self.finished, self.metrics = next_output.finished, next_output.metrics
