"""A client for a running server, which calls only its list of models, completions and embeddings."""

import json
import time
from functools import cached_property

from isoserve.cli.endpoint import Endpoint, Refusal
from isoserve.cli.verify.answers import CHAT, Answer, Failure, Json, read_answers
from isoserve.errors import SetupError

_BUSY, _RETRIES = (429, 503), 4


def logprob_fields(route: str) -> Json:
    # Five is the most that OpenAI's completions give.
    return {"logprobs": True, "top_logprobs": 5} if route == CHAT else {"logprobs": 5}


class Server:
    """A server that `verify --url` tests. It retries a request while the server is busy."""

    def __init__(self, url: str, api_key: str | None, model: str | None, prefix: str = "--") -> None:
        """`prefix` is the start of the flags that gave the key and the model, for error messages."""
        self._endpoint = Endpoint(url, api_key, "check the URL and the server", f"{prefix}api-key")
        self.address, self.named_model, self._prefix = self._endpoint.address, model, prefix
        self._has_answered = False

    @cached_property
    def models(self) -> dict[str, Json]:
        """The model cards by name. This is empty if the server has no such list."""
        try:
            with self._endpoint.open("/models") as reply:
                listing = reply.read()
        except Refusal as refusal:
            if not Failure("", refusal.status).refused:
                raise
            return {}
        try:
            return {str(card["id"]): card for card in json.loads(listing)["data"]}
        except (ValueError, LookupError, TypeError, RecursionError):
            return {}

    @property
    def model(self) -> str:
        if not (model := self.named_model or next(iter(self.models), None)):
            raise SetupError(
                f"{self.address} lists no model; check the URL, or name one with {self._prefix}model."
            )
        return model

    def ask(self, route: str, body: Json, delay: float = 0.0) -> list[Answer]:
        return read_answers(self._post(route, body, delay))

    def embed(self, inputs: list[str], fields: Json) -> list[list[float]]:
        data = self._post("/embeddings", {"model": self.model, "input": inputs} | fields)
        try:
            entries = sorted(json.loads(data)["data"], key=lambda entry: entry["index"])
            vectors = [list(map(float, entry["embedding"])) for entry in entries]
        except (ValueError, LookupError, TypeError, RecursionError):
            vectors = []
        if len(vectors) != len(inputs):
            raise Failure(f"{self.address} didn't answer with an embedding for each input")
        return vectors

    def _post(self, route: str, body: Json, delay: float = 0.0) -> bytes:
        """Sends a request, and reads the reply `delay` seconds later. A bad URL or key is a `SetupError`."""
        retries = 0
        while True:
            try:
                with self._endpoint.open(route, json.dumps(body).encode()) as reply:
                    time.sleep(delay)
                    data = reply.read()
            except Refusal as refusal:
                if refusal.status < 400 or (refusal.status in (401, 403) and not self._has_answered):
                    raise
                if refusal.status not in _BUSY or retries == _RETRIES:
                    message = f"{self.address} answered {refusal.status} {refusal.reason[:300]!r}"
                    raise Failure(message, refusal.status) from None
                time.sleep(2**retries / 2)
                retries += 1
            except SetupError as error:
                if not self._has_answered:
                    raise
                raise Failure(str(error)) from None
            else:
                self._has_answered = True
                return data
