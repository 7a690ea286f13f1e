"""Turns replies into the results that `LLM` and `AsyncLLM` return."""

import time
from collections.abc import Sequence

from isoserve.client.job import Choice, Job
from isoserve.lora.request import LoRARequest
from isoserve.outputs import CompletionOutput, Logprob, RequestOutput, RequestStateStats
from isoserve.processing.processor import Prompt
from isoserve.processing.reply import logprob_entries
from isoserve.processing.tokenizer.base import BaseTokenizer
from isoserve.request import Logprobs


class ResultWriter:
    """Reads one prompt's job as it grows. Each of its tokens is converted once, however often it is read."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        job: Job,
        tokenizer: BaseTokenizer | None,
        adapter: LoRARequest | None,
    ) -> None:
        """Without a `tokenizer`, logprobs have no `decoded_token`."""
        self._request_id, self._prompt, self._job = request_id, prompt, job
        self._tokenizer, self._adapter = tokenizer, adapter
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in job.choices]
        self._sums = [0.0] * len(job.choices)
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        # The choices whose end a delta has reported.
        self._ended: set[Choice] = set()

    def whole(self) -> RequestOutput:
        """Return all that the choices have so far."""
        return self._result([self._completion(choice, 0) for choice in self._job.choices], True)

    def delta(self) -> RequestOutput:
        """Return what the choices have gained since the last call. The first has the prompt's logprobs."""
        first = not self._ended and not any(choice.sent for choice in self._job.choices)
        outputs = []
        for choice in self._job.choices:
            reply = choice.reply
            if len(reply.token_ids) > choice.sent or (reply.finish_reason and choice not in self._ended):
                outputs.append(self._completion(choice, choice.sent))
                choice.sent = len(reply.token_ids)
                if reply.finish_reason:
                    self._ended.add(choice)
        return self._result(outputs, first)

    def _as_dict(self, position: Logprobs) -> dict[int, Logprob]:
        return {
            token: Logprob(value, rank, self._tokenizer.label(token) if self._tokenizer else None)
            for token, value, rank in logprob_entries(position)
        }

    def _completion(self, choice: Choice, start: int) -> CompletionOutput:
        reply, logprobs = choice.reply, self._logprobs[choice.index]
        has_logprobs = reply.request.sampling.logprobs is not None
        for position in reply.logprobs[len(logprobs) :]:
            logprobs.append(self._as_dict(position))
            self._sums[choice.index] += position.values[0]
        return CompletionOutput(
            index=choice.index,
            text="".join(reply.pieces[start:]),
            token_ids=reply.token_ids[start:],
            cumulative_logprob=self._sums[choice.index] if has_logprobs else None,
            logprobs=logprobs[start:] if has_logprobs else None,
            finish_reason=reply.finish_reason,
            stop_reason=reply.stop_reason,
            seed=reply.request.sampling.seed,
            lora_request=self._adapter,
        )

    def _result(self, outputs: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        job, first = self._job, self._job.choices[0].reply
        if self._prompt_logprobs is None and first.prompt_logprobs is not None:
            self._prompt_logprobs = [None, *map(self._as_dict, first.prompt_logprobs)]
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt.text,
            prompt_token_ids=self._prompt.token_ids,
            prompt_logprobs=self._prompt_logprobs if with_prompt_logprobs else None,
            outputs=outputs,
            finished=not job.unfinished,
            num_cached_tokens=first.cached_tokens,
            system_fingerprint=job.fingerprint,
            lora_request=self._adapter,
            metrics=_times(job.arrived, job.choices),
        )


def _times(arrived: float, choices: Sequence[Choice]) -> RequestStateStats:
    stats = RequestStateStats(
        num_generation_tokens=sum(len(choice.reply.token_ids) for choice in choices),
        arrival_time=time.time() - (time.monotonic() - arrived),
        queued_ts=arrived,
    )
    if started := [choice for choice in choices if choice.first_output_at]:
        stats.scheduled_ts = arrived + min(choice.queued_seconds for choice in started)
        stats.first_token_ts = min(choice.first_output_at for choice in started)
        stats.last_token_ts = max(choice.last_output_at for choice in started)
        stats.first_token_latency = stats.first_token_ts - arrived
    return stats
