"""A compact record of the bits that an engine gave for a request, which an audit compares."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from isoserve.request import Output, Request


class TracedToken(NamedTuple):
    """One position of a `Trace`."""

    token: int
    logprob: float
    # A hash of all the position's tokens, values and ranks.
    digest: int

    def __str__(self) -> str:
        return f"token {self.token} with logprob {self.logprob!r}"


@dataclass
class Trace:
    """The `Auditor` compares two of these. It has any prompt tokens with logprobs, and then the reply's."""

    tokens: list[TracedToken] = field(default_factory=list)
    generated: int = 0
    failed: bool = False
    # A hash of the result of a request that pools.
    pooled: int = 0

    def add(self, output: Output) -> None:
        for position in (*(output.prompt_logprobs or ()), *(output.logprobs or ())):
            digest = xxh3_64_intdigest(msgspec.msgpack.encode(position))
            self.tokens.append(TracedToken(position.token_ids[0], position.values[0], digest))
        self.pooled = xxh3_64_intdigest(output.pooled)
        self.generated += len(output.token_ids)
        self.failed = output.finish_reason == "error"


def with_logprobs(request: Request) -> Request:
    """Makes a traced request ask for logprobs, since tokens alone would hide most faults."""
    if request.sampling.logprobs is not None or request.pooling:
        return request
    return replace(request, sampling=replace(request.sampling, logprobs=0))
