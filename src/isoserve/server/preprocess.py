"""Reads a request's body and decides which thread preprocesses it: parses, validates, renders and tokenizes.

A small, simple request is preprocessed on the event loop, which is quicker than handing it to a thread. Any
other goes to a bounded executor. That is decided before the work starts, from the body alone.

Only the cost of a chat template can't be known in advance, so it runs under a time limit. If it exceeds the
limit, the request starts again in a thread, and at last with its template in a subprocess. A handler must
therefore do nothing that lasts, such as drawing a seed or fetching an image, before it has rendered its
template.

A conversation with images also starts again, in an executor of its own, since a URL can take seconds.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from isoserve.errors import RequestError
from isoserve.processing.templates.budget import HasImages, OverBudget, RenderBudget
from isoserve.server import protocol
from isoserve.server.bounded_executor import BoundedExecutor
from isoserve.server.errors import ApiError
from isoserve.server.service import RequestContext, Service

# A handler takes a body's fields, and returns the ASGI app that sends the reply.
Handler = Callable[[Service, Mapping[str, Any], RequestContext], ASGIApp]

_HUGE_BODY = 2**20
# The most choices and bad words that are prepared on the event loop.
_MAX_SIMPLE_ITEMS = 128
# These mostly wait for URLs.
_IMAGE_THREADS = 8
_PROMPT_FIELDS = ("prompt", "input", "documents", "items", "text_2", "data_2")
_ON_EVENT_LOOP = RenderBudget(seconds=0.003, characters=2 * protocol.SMALL_BODY, takes_images=False)
_IN_THREAD = RenderBudget(seconds=0.25, takes_images=False)
_WITH_IMAGES = RenderBudget(seconds=0.25)
_IN_SUBPROCESS = RenderBudget(in_subprocess=True)


def is_simple(fields: Mapping[str, Any]) -> bool:
    """Whether a small body asks for little preprocessing. Its fields have not been validated yet."""
    if isinstance(nested := fields.get("sampling_params"), dict) and not is_simple(nested):
        return False
    n, bad_words = fields.get("n", 1), fields.get("bad_words", [])
    prompt = next((fields[name] for name in _PROMPT_FIELDS if name in fields), None)
    # A stored response can make a long conversation of a short body.
    if fields.get("previous_response_id") or not isinstance(n, int) or not isinstance(bad_words, list):
        return False
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    return prompts * n + len(bad_words) <= _MAX_SIMPLE_ITEMS


class Preprocessor:
    """Runs the handlers of the POST routes where they delay no stream. The app has one."""

    def __init__(self, service: Service) -> None:
        self.service = service
        # Each kind of work has its own executor, so a request waits only behind others of its kind.
        self._large, self._huge, self._slow_templates = (
            BoundedExecutor(what, service.config.server)
            for what in ("large requests", "huge requests", "slow templates")
        )
        self._images = BoundedExecutor("images", service.config.server, _IMAGE_THREADS)

    async def run(self, handler: Handler, body: bytearray, request: Request) -> ASGIApp:
        header_id = request.headers.get("x-request-id")
        if len(body) <= protocol.SMALL_BODY and is_simple(fields := protocol.parse(body)):
            with suppress(OverBudget, HasImages):
                return handler(
                    self.service.serving(fields.get("model")),
                    fields,
                    RequestContext(header_id, _ON_EVENT_LOOP),
                )

        # The thread parses the body, so that a request holds only its bytes while it waits.
        def work(budget: RenderBudget) -> ASGIApp:
            fields = protocol.parse(body)
            return handler(
                self.service.serving(fields.get("model")), fields, RequestContext(header_id, budget)
            )

        executor, budget = self._huge if len(body) > _HUGE_BODY else self._large, _IN_THREAD
        try:
            while True:
                try:
                    return await executor.run(partial(work, budget), request.receive)
                except HasImages as error:
                    _forget_frames(error)
                    executor, budget = self._images, _WITH_IMAGES
                except OverBudget as error:
                    _forget_frames(error)
                    executor, budget = self._slow_templates, _IN_SUBPROCESS
        except (ApiError, RequestError) as error:
            _forget_frames(error)
            raise


def _forget_frames(error: Exception) -> None:
    """Frees the parsed body at once. The error's frames hold it, in a cycle through the thread's future."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


class Post:
    """The ASGI app of a POST route: it reads the body, preprocesses it, and sends the handler's reply."""

    def __init__(self, preprocessor: Preprocessor, handler: Handler) -> None:
        self._preprocessor, self._handler = preprocessor, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # What is made from a body lives as long as its request, so the body's size is counted until the end.
        with self._preprocessor.service.queue.holding_body() as hold:
            app = await self._preprocessor.run(
                self._handler, await protocol.read_body(request, hold), request
            )
            await app(scope, receive, send)
