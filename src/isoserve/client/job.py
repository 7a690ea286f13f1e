"""A request's choices while the engines work on them."""

import asyncio
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from isoserve.client.trace import Trace
from isoserve.errors import RequestError
from isoserve.processing.packed_logprobs import PackedLogprobs
from isoserve.processing.reply import Reply
from isoserve.request import Output

# Replies keep their logprobs until their request ends.
MAX_LOGPROBS = 4_000_000
TOO_MANY_LOGPROBS = (
    f"A request's replies may hold at most {MAX_LOGPROBS} logprobs; ask for fewer, or split it."
)
# The most tokens and logprobs that a stream takes at a time.
_SLICE = 2000
_JOB_IDS = itertools.count()


@dataclass(slots=True)
class Load:
    """Running totals over some jobs, by which a caller can limit how much it takes on."""

    # The choices that haven't ended.
    choices: int = 0
    # The tokens of prompts that have no output yet. A prompt counts once, whatever `n` is.
    tokens: int = 0


@dataclass(slots=True, eq=False)
class Choice:
    """One of a job's replies, with what the engine client tracks about it. An engine sees it as a request."""

    job: "Job"
    index: int
    reply: Reply
    # The tokens that the job's reader has taken. The reader keeps this up to date.
    sent: int = 0
    # Its request id in the current engine, or 0 while it is in none.
    engine_id: int = 0
    # The engines that have died in a row while it made little progress, and its steps since the last one.
    crash_count: int = 0
    steps_since_crash: int = 0
    # On the monotonic clock, and 0 until it has an output.
    first_output_at: float = 0.0
    last_output_at: float = 0.0
    queued_seconds: float = 0.0
    # Set if the choice has been picked for an audit.
    trace: Trace | None = None

    def add(self, output: Output, now: float, record: Callable[["Choice", Output, float], None]) -> int:
        """Adds an output to the reply, and returns the tokens gained. `record` still sees the old times."""
        before = len(self.reply.token_ids)
        self.reply.add(output)
        record(self, output, now)
        if not self.first_output_at:
            self.first_output_at, self.queued_seconds = now, output.queued_seconds or 0.0
        self.last_output_at = now
        return len(self.reply.token_ids) - before


class Job:
    """The choices of one request: `n` for each of its prompts.

    The caller builds it from `Processor.replies`, gives it to `EngineClient.submit`, and awaits `changes`
    until the replies have ended. With a `stream_interval` of None, `changes` returns only then.

    Only the first choice of each prompt asks for the prompt's logprobs. Read them with `prompt_logprobs`.
    """

    def __init__(self, replies: Sequence[Reply], n: int, stream_interval: int | None) -> None:
        self.choices = [Choice(self, index, reply) for index, reply in enumerate(replies)]
        self.id = next(_JOB_IDS)
        self.n = n
        self.arrived = time.monotonic()
        self.waiting = deque(self.choices)
        """Choices that haven't been given to the engine yet."""
        self.unfinished = len(self.choices)
        self.error: Exception | None = None
        self.fingerprint = ""
        """The replies' `system_fingerprint`. New weights change it, but only before the first output."""
        self._unanswered_prompts = {
            index: len(reply.request.prompt) for index, reply in enumerate(replies[::n])
        }
        self.on_tokens: Callable[[int], None] | None = None
        """Is called with the number of tokens that a choice has just gained."""
        # For each prompt whose logprobs have yet to come, the choices that a stream can't read until they do.
        self._awaiting_logprobs: dict[int, dict[Choice, None]] = {}
        for index, reply in enumerate(replies):
            if reply.request.sampling.prompt_logprobs is not None:
                self._awaiting_logprobs.setdefault(index // n, {})
                if index % n:
                    reply.skip_prompt_logprobs()
        self._load = Load()
        self._logprobs = 0
        self._interval = stream_interval
        self._changed: OrderedDict[Choice, None] = OrderedDict()
        self._waiter: asyncio.Future[None] | None = None

    def count_in(self, load: Load) -> None:
        """Moves what is left of this job to other totals, which it then keeps up to date."""
        tokens = sum(self._unanswered_prompts.values())
        self._load.choices -= self.unfinished
        self._load.tokens -= tokens
        self._load = load
        load.choices += self.unfinished
        load.tokens += tokens

    def advanced(self, choice: Choice, tokens: int) -> None:
        """The engine client calls this when a choice has gained tokens or ended. It wakes the reader."""
        reply = choice.reply
        if self._unanswered_prompts:
            self._load.tokens -= self._unanswered_prompts.pop(choice.index // self.n, 0)
        self._logprobs += tokens * reply.logprobs_per_token
        if self._logprobs > MAX_LOGPROBS:
            self.fail(RequestError(TOO_MANY_LOGPROBS, "logprobs"))
        if reply.finish_reason:
            self.unfinished -= 1
            self._load.choices -= 1
        if self.on_tokens:
            self.on_tokens(tokens)
        if self._interval is None:
            if not self.unfinished:
                self._wake()
        elif (held := self._awaiting_logprobs.get(choice.index // self.n)) is not None:
            held[choice] = None
            if choice.index % self.n == 0:
                self._changed.update(self._awaiting_logprobs.pop(choice.index // self.n))
                self._wake()
        elif reply.finish_reason or not choice.sent or len(reply.token_ids) - choice.sent >= self._interval:
            self._changed[choice] = None
            self._wake()

    def prompt_logprobs(self, choice: Choice) -> PackedLogprobs | None:
        """The logprobs of a choice's prompt. They are there by the time that `changes` gives the choice."""
        return self.choices[choice.index - choice.index % self.n].reply.prompt_logprobs

    def fail(self, error: Exception) -> None:
        """Makes `changes` raise this error. A caller may cancel its job with an exception of its own."""
        self.error = self.error or error
        self._wake()

    @property
    def behind(self) -> bool:
        """Whether `changes` has more to give at once."""
        return bool(self._changed)

    async def wait(self) -> None:
        """Waits until `changes` has something to give or to raise, and takes none of it."""
        while not self._changed and self.unfinished and not self.error:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    async def changes(self) -> dict[Choice, int]:
        """Waits for new tokens. Returns some choices, each with the token count that it can be read up to.

        The result is empty once every choice has ended and been read. Tokens wait in their replies, and a
        slow reader gets them a slice at a time, so it delays nobody.
        """
        await self.wait()
        if self.error:
            raise self.error
        ends, room = {}, _SLICE
        while self._changed and room > 0:
            choice, _ = self._changed.popitem(last=False)
            reply = choice.reply
            width = 1 + reply.logprobs_per_token
            end = min(len(reply.token_ids), choice.sent + max(_SLICE // width, self._interval or 1))
            ends[choice] = end
            # A chunk costs as much as ten tokens do, and the first may hold the prompt.
            room -= 10 + width * (end - choice.sent + (0 if choice.sent else len(reply.request.prompt) // 8))
            if (left := len(reply.token_ids) - end) >= (self._interval or 1) or (
                left and reply.finish_reason
            ):
                self._changed[choice] = None
                break
        return ends

    async def any_change(self) -> None:
        """Like `changes`, for a reader that then takes all that the replies have."""
        await self.changes()
        self._changed.clear()

    def close(self) -> None:
        """Breaks the cycles through `Choice.job`, so that memory is freed at once."""
        self.choices = []
        self._changed.clear()
        self._awaiting_logprobs.clear()
        self.waiting.clear()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
