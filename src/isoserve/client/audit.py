"""Computes some finished replies again without the prefix cache, and compares their bits."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec.structs import replace

from isoserve.client.adapters import Adapter, Adapters
from isoserve.client.replica import Replica
from isoserve.client.stats import AuditResult
from isoserve.client.trace import Trace
from isoserve.config import Config, served_names
from isoserve.engine.messages import Abort, Add
from isoserve.request import Output, Request, Stats

logger = logging.getLogger("isoserve")

MAX_AUDITS = 256
# Under load, audits may take this many times `--audit-rate` of the rows, since they skip the prefix cache.
_BUDGET_FACTOR = 2
# After this long without a request, audits run regardless of that budget, one at a time.
_IDLE_SECONDS = 0.25
# Audits pause once requests have waited through this many steps in a row.
_MAX_STEPS_WAITED = 4

# The fields of `Sampling` that /v1/completions takes under the same names.
_SAME_IN_THE_API = """max_tokens min_tokens seed temperature top_p top_k min_p repetition_penalty
    frequency_penalty presence_penalty logit_bias stop_token_ids allowed_token_ids logprobs prompt_logprobs
    logprob_token_ids"""


@dataclass(eq=False)
class Audit:
    """One finished reply: what was served, and what the engine gives when it computes the reply again."""

    request: Request
    adapter: Adapter | None
    served: Trace
    recomputed: Trace = field(default_factory=Trace)

    @property
    def rows(self) -> int:
        return len(self.request.prompt) + self.served.generated

    def engine_request(self, id: int) -> Request:
        # A reply may have ended at a stop string, which the engine knows nothing of.
        length = min(self.request.sampling.max_tokens, self.served.generated + self.served.failed)
        sampling = replace(self.request.sampling, max_tokens=length)
        return replace(self.request, id=id, sampling=sampling, audit=True)

    def difference(self) -> str:
        if self.request.pooling:
            return (
                f"an input of {len(self.request.prompt)} tokens gave other numbers when it was computed again"
            )
        pairs = enumerate(zip_longest(self.served.tokens, self.recomputed.tokens))
        index, differing = next(((i, pair) for i, pair in pairs if pair[0] != pair[1]), (0, (None, None)))
        first = len(self.request.prompt) if self.request.sampling.prompt_logprobs is None else 1
        served, recomputed = (each or "a logit that isn't finite" for each in differing)
        return f"position {first + index} was served as {served}, and is {recomputed} without the cache"

    def replay(self, model: str) -> dict[str, Any]:
        """Returns a body for /v1/completions that reproduces the reply, for the log."""
        request, sampling = self.request, self.request.sampling
        body: dict[str, Any] = {"model": model, "return_token_ids": True}
        if request.images:
            # The pixels are too large for a log, and the completions route takes none.
            body["images"] = [image.digest.hex() for image in request.images]
        if sampling.grammar or sampling.bad_words or sampling.history:
            # The API can't take these as the engine does. Scoring the reply gives the same logprobs.
            reply = self.served.tokens[len(self.served.tokens) - self.served.generated :]
            tokens = request.prompt + [each.token for each in reply]
            return body | {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
        fields = {name: getattr(sampling, name) for name in _SAME_IN_THE_API.split()}
        ignores_eos = bool(sampling.ignored_eos_token_ids)
        return (
            body
            | fields
            | {"prompt": request.prompt, "echo": not sampling.max_tokens, "ignore_eos": ignores_eos}
        )


class Auditor:
    """Audits one replica's replies on that replica, in spare time. `EngineClient` feeds it."""

    def __init__(
        self,
        config: Config,
        replica: Replica,
        adapters: Adapters,
        ids: Iterator[int],
        empty_cache: Callable[[Replica], object],
    ) -> None:
        self._config, self._replica, self._adapters = config, replica, adapters
        self._ids, self._empty_cache = ids, empty_cache
        self._waiting: deque[Audit] = deque()
        self._running: dict[int, Audit] = {}
        self._budget_rows = 0.0
        self._steps_waited = 0
        # The id of the last audit that began while the replica was idle. It pauses when a request comes.
        self._idle_audit = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    def add(self, audit: Audit) -> None:
        # Audits can wait long, and would keep each adapter that is replaced meanwhile in every engine.
        for each in list(self._waiting):
            if each.adapter and self._adapters.named.get(each.adapter.module.name) is not each.adapter:
                self._waiting.remove(each)
                self._end(each, "skipped")
        if len(self._waiting) + len(self._running) >= MAX_AUDITS:
            self._replica.stats.record_audit("skipped")
            return
        if audit.adapter:
            self._adapters.hold(audit.adapter)
        self._waiting.append(audit)

    def on_output(self, output: Output) -> None:
        audit = self._running.get(output.id)
        if audit is None:
            return
        audit.recomputed.add(output)
        if not output.finish_reason:
            return
        del self._running[output.id]
        if output.refused:
            self._end(audit, "skipped")
        elif audit.recomputed == audit.served:
            self._end(audit, "equal")
        else:
            self._report(audit)
            self._empty_cache(self._replica)
            self._end(audit, "mismatch")

    def on_step(self, stats: Stats) -> None:
        """Adds the step's share to the budget, and starts or pauses audits."""
        if not self._config.server.audit_rate:
            return
        earned = _BUDGET_FACTOR * self._config.server.audit_rate * stats.rows
        self._budget_rows = min(self._budget_rows + earned, self._replica.info.max_model_len)
        self._steps_waited = self._steps_waited + 1 if stats.waiting else 0
        if self._steps_waited >= _MAX_STEPS_WAITED or (
            self._idle_audit in self._running and self._replica.choices
        ):
            self.pause()
        while self._waiting and self._budget_rows >= self._waiting[0].rows and not stats.waiting:
            self._budget_rows -= self._waiting[0].rows
            self._start()
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._waiting and not (self._running or self._replica.choices):
            self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._on_idle)

    def pause(self) -> None:
        """Stops the running audits. They will start again from their prompts."""
        if self._running:
            self._replica.send(Abort(list(self._running)))
            self._waiting.extendleft(reversed(self._running.values()))
            self._running.clear()

    def skip_all(self) -> None:
        """Gives up every audit, since the engine may be about to sleep or to get other weights."""
        self.pause()
        while self._waiting:
            self._end(self._waiting.pop(), "skipped")

    def on_engine_lost(self) -> None:
        """An audit that was running may be what killed the engine, so none is tried again."""
        while self._running:
            self._end(self._running.popitem()[1], "skipped")

    def _on_idle(self) -> None:
        if self._waiting and self._replica.healthy and not self._replica.choices:
            self._idle_audit = self._start()

    def _start(self) -> int:
        id = next(self._ids)
        audit = self._running[id] = self._waiting.popleft()
        audit.recomputed = Trace()
        self._replica.send(Add([audit.engine_request(id)]))
        return id

    def _end(self, audit: Audit, result: AuditResult) -> None:
        self._replica.stats.record_audit(result)
        if audit.adapter:
            self._adapters.release(audit.adapter)

    def _report(self, audit: Audit) -> None:
        model = audit.adapter.module.name if audit.adapter else served_names(self._config)[0]
        if audit.request.pooling:
            replay = "."
        elif self._config.server.enable_log_requests:
            replay = (
                f" and this body for /v1/completions: {msgspec.json.encode(audit.replay(model)).decode()}"
            )
        else:
            replay = ". With --enable-log-requests, this line also gives a request that replays it."
        logger.error(
            "%s Please report it, with the fingerprint %s%s",
            self._replica.label(f"An audit failed, so the cache is emptied: {audit.difference()}."),
            self._replica.info.fingerprint,
            replay,
        )
