"""`/tokenize` and `/detokenize`."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from starlette.responses import Response

from isoserve.errors import RequestError
from isoserve.processing.images.prompt import ImagePrompt
from isoserve.processing.processor import PromptSource
from isoserve.processing.tokenizer.base import longest_text
from isoserve.server import protocol
from isoserve.server.protocol import json_response
from isoserve.server.service import RequestContext, Service

# Clients count tokens to learn whether a text fits, so this is far above most contexts.
MAX_TOKENS = 2**18


class TokenizeBody(protocol.Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(protocol.Body, kw_only=True):
    tokens: list[int]


class _RequiredPrompt(Struct):
    prompt: str


BODIES = (
    protocol.BodySpec((TokenizeBody, _RequiredPrompt)),
    protocol.BodySpec((TokenizeBody, protocol.Conversation), without=["prompt"]),
)


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


def _limit(service: Service) -> int:
    return max(MAX_TOKENS, 2 * service.processor.info.max_model_len)


def tokens_of(service: Service, source: PromptSource, add_special_tokens: bool) -> list[int]:
    """Tokenizes a prompt that may be longer than the context, up to the limit of these routes."""
    tokenizer, limit = service.processor.require_tokenizer("prompt"), _limit(service)
    if isinstance(source, ImagePrompt):
        source, _ = service.processor.require_images().tokenize(source, add_special_tokens, limit)
    if (
        isinstance(source, str)
        and len(source) <= longest_text(limit)
        and not tokenizer.exceeds(source, limit)
    ):
        source = tokenizer.encode(source, add_special_tokens)
    if isinstance(source, str) or len(source) > limit:
        raise RequestError(
            f"At most {limit} tokens and {longest_text(limit)} characters can be counted at once; "
            "split the text.",
            "prompt",
        )
    return source


def tokenize(service: Service, fields: Mapping[str, Any], context: RequestContext) -> Response:
    body = protocol.convert(fields, TokenizeBody)
    protocol.check_fields(fields, TokenizeBody, protocol.Conversation)
    service.check_model(body)
    if (body.prompt is None) == ("messages" not in fields):
        raise RequestError("Send either prompt or messages.", "prompt")
    tokenizer = service.processor.require_tokenizer("prompt")
    if body.prompt is None:
        chat = protocol.convert(fields, protocol.Conversation)
        source, add_special_tokens = service.render(chat, context.budget), chat.add_special_tokens
    else:
        source, add_special_tokens = body.prompt, body.add_special_tokens
    tokens = tokens_of(service, source, add_special_tokens)
    spellings = [tokenizer.spelling(token) for token in tokens] if body.return_token_strs else None
    return json_response(Tokens(len(tokens), service.processor.info.max_model_len, tokens, spellings))


def detokenize(service: Service, fields: Mapping[str, Any], context: RequestContext) -> Response:
    body = protocol.convert(fields, DetokenizeBody)
    protocol.check_fields(fields, DetokenizeBody)
    service.check_model(body)
    if len(body.tokens) > _limit(service):
        raise RequestError(f"At most {_limit(service)} tokens can be decoded at once; split them.", "tokens")
    service.processor.check_tokens("tokens", body.tokens)
    return json_response(Detokenized(service.processor.require_tokenizer("tokens").decode(body.tokens)))
