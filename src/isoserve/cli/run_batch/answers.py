"""Answers the lines of a batch through the server's own routes, without a socket."""

import asyncio
import hashlib
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from isoserve.cli.run_batch.lines import MAX_LENGTH, Line
from isoserve.cli.run_batch.results import Result
from isoserve.errors import SetupError
from isoserve.server import protocol
from isoserve.server.errors import ApiError, error_body

logger = logging.getLogger("isoserve")

_GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_POOLING = (
    "/v1/embeddings",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
)
_ROUTES = (*_GENERATING, *_POOLING, "/v1/messages/count_tokens", "/tokenize", "/detokenize")
# Results are written in order, so they wait in memory for a slow line before them. These limit their number,
# as a multiple of the lines that run at once, and their bytes.
_MAX_HELD_FACTOR = 16
_MAX_HELD_BYTES = 128 * 2**20


class Answerer:
    """Turns one line of a batch into its result by calling the ASGI app. `run-batch` and `verify` use it."""

    def __init__(self, app: ASGIApp, setup_digest: str, seed: int) -> None:
        self._app, self._setup_digest, self._seed = app, setup_digest, seed

    async def answer(self, line: Line) -> Result:
        name, custom_id = Result.make_id(line, self._setup_digest), None
        try:
            fields = _fields(line)
            if type(fields.get("custom_id")) not in (str, int):
                raise _bad_request("Each line needs a custom_id, which is a string.", "custom_id")
            custom_id = fields["custom_id"]
            status, reply = await self._post(*self._request(line, fields))
        except ApiError as error:
            status, reply = error.status, error_body(error)
        if status == 503:
            # A 503 says nothing about this line, so it must not become the line's result.
            raise SetupError("No engine will start; see the log, then run the same command to resume.")
        response = {"status_code": status, "request_id": line.digest, "body": None}
        if status != 200:
            return Result(name, custom_id, response, msgspec.Raw(reply))
        return Result(name, custom_id, response | {"body": msgspec.Raw(reply)})

    def _request(self, line: Line, fields: dict[str, Any]) -> tuple[str, bytes, str | None]:
        url, body = fields.get("url"), fields.get("body")
        if fields.get("method", "POST") != "POST":
            raise _bad_request("method must be POST.", "method")
        if url not in _ROUTES:
            raise _bad_request(f"url must be one of {', '.join(_ROUTES)}.", "url")
        if not isinstance(body, dict):
            raise _bad_request("body must be a JSON object.", "body")
        if _read(body.get("stream"), bool):
            raise _bad_request("A batch can't stream; leave stream out.", "stream")
        if url in _GENERATING and (body.get("seed") is None or _read(body["seed"], int) == -1):
            # The server's own seeds depend on how many requests came before, which a resumed run changes.
            digest = hashlib.sha256(
                f"{self._seed} {line.position} {fields['custom_id']}".encode()
            ).hexdigest()
            body["seed"] = int(digest[:13], 16)
        return url, msgspec.json.encode(body), None if body.get("request_id") else line.digest

    async def _post(self, url: str, body: bytes, request_id: str | None) -> tuple[int, bytes]:
        headers = [(b"content-type", b"application/json")]
        headers += [(b"x-request-id", request_id.encode())] if request_id else []
        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": headers}
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._app(scope, inbox.get, send)
        except Exception:
            # The app answers 500, then raises the error again for the log.
            if not sent:
                raise
            logger.exception("A request failed.")
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


async def answer_in_order(
    answerer: Answerer, lines: Iterable[Line], at_once: int, deliver: Callable[[Line, Result], None]
) -> None:
    """Answers up to `at_once` lines concurrently, and calls `deliver` with the results in input order."""
    window: deque[tuple[Line, asyncio.Task[Result]]] = deque()
    rest, changed = iter(lines), asyncio.Event()
    running = held = 0

    async def answer(line: Line) -> Result:
        nonlocal running, held
        try:
            result = await answerer.answer(line)
            held += _size(result)
            return result
        finally:
            running -= 1
            changed.set()

    try:
        while True:
            while window and window[0][1].done():
                first, task = window.popleft()
                deliver(first, task.result())
                held -= len(first.data) + _size(task.result())
            room = running < at_once and len(window) < _MAX_HELD_FACTOR * at_once and held < _MAX_HELD_BYTES
            if room and (line := next(rest, None)):
                running, held = running + 1, held + len(line.data)
                window.append((line, asyncio.create_task(answer(line))))
            elif window:
                changed.clear()
                await changed.wait()
            else:
                return
    finally:
        for _, task in window:
            task.cancel()
        await asyncio.gather(*(task for _, task in window), return_exceptions=True)


def _size(result: Result) -> int:
    return len(result.response["body"] or result.error)


def _fields(line: Line) -> dict[str, Any]:
    if not line.data:
        raise ApiError(413, "BadRequestError", f"A line may have at most {MAX_LENGTH} characters.")
    return protocol.parse(line.data)


def _read(value: Any, kind: type) -> Any:
    """Returns a field as the server will read it, or None if the server will refuse it."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return None


def _bad_request(message: str, param: str) -> ApiError:
    return ApiError(400, "BadRequestError", message, param)
