"""Gets a request's grammars ready for the engine, away from the event loop."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from isoserve.server.client import EngineClient
from isoserve.text.compiler import PROCESSES
from isoserve.text.processor import Processor
from isoserve.text.reply import Reply


class Grammars:
    def __init__(self, processor: Processor, client: EngineClient) -> None:
        self._processor, self._client = processor, client
        # Threads of their own, so that slow grammars hold up only other new grammars.
        self._threads = ThreadPoolExecutor(PROCESSES, "grammars")
        self._sent = False

    async def prepare(self, replies: Sequence[Reply], param: str) -> None:
        """For replies that `Processor.replies` left uncompiled."""
        processor = self._processor
        drafts = {reply.request.sampling.grammar for reply in replies}
        sources: dict[str, str] = {}
        for draft in filter(None, drafts):
            source = processor.compiler.known(draft)
            if source is None:
                source = await asyncio.wrap_future(self._threads.submit(processor.compile, draft, param))
            sources[draft] = source
        if sources and not self._sent:
            # Compiling has built the vocabulary by now.
            self._client.set_vocabulary(processor.vocabulary())
            self._sent = True
        for reply in replies:
            if reply.request.sampling.grammar:
                reply.use_grammar(sources[reply.request.sampling.grammar])
