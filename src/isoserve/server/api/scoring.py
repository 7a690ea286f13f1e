"""`/score` and `/rerank`, which rate how well documents answer queries."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from isoserve.errors import RequestError
from isoserve.pooling_params import PoolingParams
from isoserve.processing.pooling import PoolingProcessor, Scoring
from isoserve.server import protocol
from isoserve.server.api.pooling import CommonBody, Listing, PoolingResponse, check_count, response_id
from isoserve.server.generation.plan import MAX_PROMPT_VALUES
from isoserve.server.service import RequestContext, Service

Texts = str | list[str] | None


class Document(Struct, forbid_unknown_fields=True):
    text: str


class _ScoringBody(CommonBody, kw_only=True):
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    instruction: str | None = None


class ScoreBody(_ScoringBody, kw_only=True):
    """vLLM has had several names for the queries and for the documents. A request uses one for each."""

    queries: Texts = None
    text_1: Texts = None
    data_1: Texts = None
    documents: Texts = None
    items: Texts = None
    text_2: Texts = None
    data_2: Texts = None


class RerankBody(_ScoringBody, kw_only=True):
    query: str
    documents: str | list[str | Document]
    # 0 returns every document.
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True


class Score(Struct):
    index: int
    score: float
    object: Literal["score"] = "score"


class Scores(Listing, kw_only=True):
    data: list[Score]


class Ranked(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(Listing, kw_only=True):
    results: list[Ranked]


def _scoring(
    service: Service, body: _ScoringBody, context: RequestContext, queries: list[str], documents: list[str]
) -> Scoring:
    service.check_model(body)
    check_count(documents, "documents")
    processor = service.processor
    if body.instruction is not None and not (
        processor.has_own_template and "instruction" in str(processor.template.source)
    ):
        raise RequestError("instruction needs a server with a --chat-template that shows it.", "instruction")
    instruction = {} if body.instruction is None else {"instruction": body.instruction}
    options = body.options(
        context,
        max_tokens_per_query=body.max_tokens_per_query,
        max_tokens_per_doc=body.max_tokens_per_doc,
        template_variables=instruction | body.chat_template_kwargs,
        max_total_tokens=MAX_PROMPT_VALUES,
    )
    return PoolingProcessor(processor, options, "documents").scoring(
        queries, documents, PoolingParams(use_activation=body.use_activation)
    )


def _side(body: ScoreBody, *names: str) -> list[str]:
    """Return the queries or the documents, from the one field among `names` that the request has."""
    given = [value for name in names if (value := getattr(body, name)) is not None]
    if len(given) != 1:
        raise RequestError(f"Send one of {', '.join(names)}.", names[0])
    return [given[0]] if isinstance(given[0], str) else list(given[0])


def score(service: Service, fields: Mapping[str, Any], context: RequestContext) -> PoolingResponse:
    body = protocol.convert(fields, ScoreBody)
    protocol.check_fields(fields, ScoreBody)
    queries = _side(body, "queries", "text_1", "data_1")
    documents = _side(body, "documents", "items", "text_2", "data_2")
    scoring = _scoring(service, body, context, queries, documents)

    def build(**listing: Any) -> Scores:
        return Scores(**listing, data=[Score(*entry) for entry in enumerate(scoring.scores())])

    return PoolingResponse(service, body, response_id("score", body, context), scoring.replies, build)


def rerank(service: Service, fields: Mapping[str, Any], context: RequestContext) -> PoolingResponse:
    body = protocol.convert(fields, RerankBody)
    protocol.check_fields(fields, RerankBody)
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    documents = [each if isinstance(each, str) else each.text for each in given]
    scoring = _scoring(service, body, context, [body.query], documents)

    def build(**listing: Any) -> Ranking:
        # The sort is stable, so documents with equal scores keep their order.
        best = sorted(enumerate(scoring.scores()), key=lambda entry: -entry[1])[: body.top_n or None]
        results = [
            Ranked(index, value, Document(documents[index]) if body.return_documents else None)
            for index, value in best
        ]
        return Ranking(**listing, results=results)

    return PoolingResponse(service, body, response_id("rerank", body, context), scoring.replies, build)
