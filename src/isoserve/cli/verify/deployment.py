"""Runs a user's deployment behind the server's routes, with no port, and records its engines' steps."""

import asyncio
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from isoserve.cli.run_batch.answers import Answerer
from isoserve.cli.run_batch.lines import Line
from isoserve.cli.run_batch.service import for_batch
from isoserve.cli.verify.answers import Answer, Failure, Json, read_answers
from isoserve.client.connection import EngineConnection, EngineLauncher, Listener
from isoserve.client.startup import launcher_for
from isoserve.config import Config
from isoserve.engine.kv_cache.disk_store import open_folder
from isoserve.engine.launch import first_engines
from isoserve.engine.messages import Result, Stepped
from isoserve.errors import SetupError
from isoserve.processing.model_text import ModelText
from isoserve.request import Stats
from isoserve.server.app import create_app
from isoserve.server.service import Service
from isoserve.server.startup import running

_LEAST_CONTEXT = 4
_LARGE_MESSAGE = 64 * 1024
# To imitate a slow front end, nothing is read for this long after each of the first few large messages.
_STALL_SECONDS, _STALLS = 0.1, 4


@dataclass
class ObservedSteps:
    """What the engines did while some requests ran."""

    steps: list[Stats] = field(default_factory=list)
    replicas: set[int] = field(default_factory=set)
    # The most requests that one step answered.
    largest_batch: int = 0
    large_messages: int = 0


class StepObserver:
    """Wraps the engines, and records the steps that they report to the engine client."""

    def __init__(self, engines: EngineLauncher) -> None:
        self._engines = engines
        self.starts = 0
        self.seen = ObservedSteps()
        self.slow = False
        self.token = asyncio.Event()

    async def start(self, replica: int, listener: Listener, folders: dict[str, bytes]) -> EngineConnection:
        self.starts += 1
        return await self._engines.start(replica, partial(self._record, replica, listener), folders)

    def _record(self, replica: int, listener: Listener, event: Result) -> None:
        if isinstance(event, Stepped) and event.step.stats.rows:
            seen = self.seen
            seen.steps.append(event.step.stats)
            seen.replicas.add(replica)
            seen.largest_batch = max(seen.largest_batch, len(event.step.outputs))
            if event.step.outputs:
                self.token.set()
            # A large message's logprobs are in a `PackedLogprobs`, which the hook turns back into a list.
            if self.slow and len(msgspec.msgpack.encode(event, enc_hook=list)) >= _LARGE_MESSAGE:
                seen.large_messages += 1
                if seen.large_messages <= _STALLS:
                    # This blocks the loop on purpose, so that the next messages queue up.
                    time.sleep(_STALL_SECONDS)
        listener(event)


class Deployment:
    """Sends the requests of the checks in `local.py`, and caches the cold answers that they compare with."""

    def __init__(self, service: Service, observer: StepObserver) -> None:
        self.config, self.info, self.observer = service.config, service.processor.info, observer
        self.reads_images = service.processor.images is not None
        self.context = self.info.max_model_len
        if self.context < _LEAST_CONTEXT:
            raise SetupError(f"The checks need a --max-model-len of at least {_LEAST_CONTEXT}.")
        self._client, self._answerer = service.client, Answerer(create_app(service), "verify", 0)
        self._cold_answers: dict[bytes, Answer] = {}

    def tokens(self, count: int, name: str) -> list[int]:
        """Returns random token ids that depend only on `name`, on every machine."""
        draw = random.Random(name).random
        return [int(draw() * self.info.vocab_size) for _ in range(count)]

    def fit(self, prompt: int, reply: int) -> tuple[int, int]:
        """Returns these lengths of a prompt and a reply, shortened to fit the context."""
        reply = min(reply, self.context // 2)
        return min(prompt, self.context - reply), reply

    def logprobs(self, count: int) -> int:
        most = self.config.text.max_logprobs
        return min(count, self.info.vocab_size, count if most == -1 else most)

    def watch(self) -> ObservedSteps:
        """Returns a record that fills with what the engines do until the next call."""
        self.observer.seen = ObservedSteps()
        return self.observer.seen

    async def empty_cache(self) -> None:
        """Empties the prefix cache, which preempts the running requests."""
        if not await self._client.reset_prefix_cache(True):
            raise Failure("No engine is running.")

    async def choices(self, body: Json) -> list[Answer]:
        shown = {"logprobs": self.logprobs(5), "return_token_ids": True, "ignore_eos": True}
        url = "/v1/completions"
        if "messages" in body:
            url, shown = "/v1/chat/completions", shown | {"logprobs": True, "top_logprobs": shown["logprobs"]}
        body = {"temperature": 0, "seed": 0, **shown, **body}
        return read_answers(await self._post(url, body))

    async def pool(self, inputs: list[Any], salt: str) -> list[list[float]]:
        """Returns the numbers of each input, under the model's first task."""
        reply = msgspec.json.decode(await self._post("/pooling", {"input": inputs, "cache_salt": salt}))
        return [np.ravel(entry["data"]).tolist() for entry in reply["data"]]

    async def _post(self, url: str, body: Json) -> bytes:
        line = msgspec.json.encode({"custom_id": "verify", "url": url, "body": body})
        try:
            result = await self._answerer.answer(Line(1, line, 0))
        except SetupError:
            raise Failure("No engine will start; see the log.") from None
        if result.error is not None:
            raise Failure(repr(msgspec.json.decode(result.error)["error"]["message"]))
        return bytes(result.response["body"])

    async def ask(self, body: Json) -> Answer:
        return (await self.choices(body))[0]

    async def together(self, bodies: Iterable[Json]) -> list[Answer]:
        """Sends requests at once. If one fails, the rest end first, so they can't disturb the next check."""
        answers = []
        for outcome in await asyncio.gather(*map(self.ask, bodies), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            answers.append(outcome)
        return answers

    async def cold(self, body: Json) -> Answer:
        """Returns the answer that a request gets alone on an empty cache. It is computed once."""
        if (key := msgspec.json.encode(body)) not in self._cold_answers:
            await self.empty_cache()
            self.watch()
            answer = await self.ask(body)
            if answer.cached_tokens:
                raise Failure(f"An empty cache gave {answer.cached_tokens} tokens.")
            self._cold_answers[key] = answer
        return self._cold_answers[key]


@asynccontextmanager
async def deployed(config: Config) -> AsyncIterator[Deployment]:
    config = for_batch(config)
    # An audit would put requests of its own beside the cold ones.
    server = replace(config.server, enable_prompt_tokens_details=True, audit_rate=0.0)
    config = replace(config, server=replace(server, max_prompts=1024, max_choices=1024))
    with ExitStack() as stack:
        if config.disk_cache_dir:
            # The checks empty the cache, which must not cost a running server its entries.
            folder = tempfile.TemporaryDirectory(
                dir=open_folder(config.disk_cache_dir), ignore_cleanup_errors=True
            )
            config = replace(config, disk_cache_dir=stack.enter_context(folder))
        loading = stack.enter_context(first_engines(config))
        observer, text = StepObserver(launcher_for(config, loading)), ModelText(config)
        async with running(config, observer, text) as service:
            yield Deployment(service, observer)
