"""Reads request bodies: their size limits, the fields that the APIs share, and those that are refused."""

import logging
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from isoserve.bounds import INT64_MIN, Integer
from isoserve.errors import RequestError
from isoserve.nesting import MAX_DEPTH, deeper_than
from isoserve.sampling_params import MAX_SALT_LENGTH, SamplingParams
from isoserve.server.errors import ApiError
from isoserve.server.sliced_json import decode_object

logger = logging.getLogger("isoserve")

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode

MAX_BODY_BYTES = 32 * 2**20
MAX_REQUEST_ID_LENGTH = 256
STREAM_INTERVAL = Integer(1)
# A body this small is quicker to preprocess than to hand to a thread.
SMALL_BODY = 2**14
# A parsed value takes up to 25 times its bytes, and parsing holds the GIL. So the characters that show how
# many values a body has are counted first.
MAX_MARKS = {
    "opening brackets": (b"[{", 500_000),
    "colons": (b":", 500_000),
    "double quotes": (b'"', 2_000_000),
    "commas": (b",", 4_000_000),
}
_UNMARKED = bytes(set(range(256)) - set(b'[{:",'))
_SLICE = 2**18
# What is parsed from a body takes about this much for each of those characters, and at most this much in all.
_BYTES_PER_MARK, _MAX_PARSED_BYTES = 48, 256 * 2**20

# Each of these fields would change the reply, so it is refused unless it has one of these harmless values.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "function_call": ("none",),
    "best_of": (1,),
    **dict.fromkeys(
        """functions use_beam_search suffix prompt_embeds logits_processors
        vllm_xargs kv_transfer_params ec_transfer_params watermarking mm_payload audio multi_modal_data
        web_search_options media_io_kwargs""".split(),  # noqa: SIM905
        (False, "", [], {}),
    ),
}
# These fields are known, and have no effect on any reply.
_IGNORED = frozenset(
    """user session_id safety_identifier metadata store service_tier prediction prompt_cache_key
    length_penalty guided_decoding_backend
    prompt_cache_retention client_metadata""".split()  # noqa: SIM905
)
# `generation/response_format.py` reads these.
_FORMATS = frozenset(
    """response_format structured_outputs structural_tag guided_json guided_regex guided_choice guided_grammar
    guided_whitespace_pattern""".split()  # noqa: SIM905
)
SAMPLING = frozenset(SamplingParams.__struct_fields__).difference(
    ("detokenize", "guided_decoding", "flat_logprobs", "skip_reading_prefix_cache", "extra_args"),
    ("output_kind",),
    _FORMATS,
    _REFUSED,
)
# Anthropic's tool types end in a date.
_FIELD_NAME = re.compile("[A-Za-z_]{1,40}[0-9]{0,3}(_20[0-9]{6})?")
# This keeps made-up names from filling the log or the memory.
_MAX_WARNED = 256
_warned: set[str] = set()


def described(**keywords: Any) -> msgspec.Meta:
    """Adds JSON Schema keywords to a field's description. A later check enforces them in its own words."""
    return msgspec.Meta(extra_json_schema=keywords)


def listed(*values: str | None) -> msgspec.Meta:
    return described(enum=list(values))


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS = listed(None, *get_args(Effort))


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str = ""


class GenerationBody(Body, kw_only=True):
    """The fields that a completion and a chat both take, besides those of `SamplingParams`."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, STREAM_INTERVAL] = 1
    echo: bool = False
    max_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    request_id: Annotated[str, described(maxLength=MAX_REQUEST_ID_LENGTH)] | None = None
    priority: Annotated[int, Integer(INT64_MIN)] = 0
    cache_salt: Annotated[str, described(minLength=1, maxLength=MAX_SALT_LENGTH)] | None = None


class Conversation(Body, kw_only=True):
    """The fields that decide what the chat template renders."""

    messages: list[dict[str, Any]]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    mm_processor_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, kw_only=True):
    """The fields of a chat request, besides those of `Conversation`."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False


class BodySpec(NamedTuple):
    """Names the structs that read a route's body, from which its OpenAPI description is derived."""

    # If two structs have a field of the same name, the later one's is described.
    structs: Sequence[type]
    # The route refuses or ignores these fields.
    without: Collection[str] = ()


def json_response(value: object) -> Response:
    return Response(encode(value), media_type="application/json")


async def read_body(request: Request, hold: Callable[[int], None]) -> bytearray:
    """Reads a JSON body. `hold` is called with the memory that it will take, and may raise to refuse it."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(400, "Bad Request", "Send the body with the header Content-Type: application/json.")
    too_large = ApiError(413, "BadRequestError", f"The body may be at most {MAX_BODY_BYTES >> 20} MiB.")
    # The HTTP parser has checked that this is a number.
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body, marks = bytearray(), 0
    async for chunk in request.stream():
        if len(body) + len(chunk) > MAX_BODY_BYTES:
            raise too_large
        marks += len(chunk.translate(None, _UNMARKED))
        if (size := len(body) + len(chunk)) > SMALL_BODY:
            hold(size + min(marks * _BYTES_PER_MARK, _MAX_PARSED_BYTES))
        body += chunk
    return body


def parse(body: bytes | bytearray) -> dict[str, Any]:
    """Decodes a body, and returns its fields without the null ones."""
    marks = body
    if len(body) > _SLICE:
        # The body is scanned in slices, so that other threads can take the GIL between them.
        marks = b"".join(
            body[at : at + _SLICE].translate(None, _UNMARKED) for at in range(0, len(body), _SLICE)
        )
        for name, (kinds, most) in MAX_MARKS.items():
            if sum(map(marks.count, kinds)) > most:
                raise ApiError(413, "BadRequestError", f"The body may have at most {most} {name}.")
    too_deep = ApiError(400, "Bad Request", f"The body's JSON may nest at most {MAX_DEPTH} deep.")
    try:
        fields = decode_object(memoryview(body)[3:] if body[:3] == BOM_UTF8 else body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, "Bad Request", f"The body must be a JSON object in UTF-8 ({error}).") from None
    if marks.count(b"[") + marks.count(b"{") > MAX_DEPTH and deeper_than(fields, MAX_DEPTH):
        raise too_deep
    return {name: value for name, value in fields.items() if value is not None}


T = TypeVar("T")


def convert(fields: Mapping[str, Any], kind: type[T]) -> T:
    """Reads fields into a struct, or raises an error that names the field at fault."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        text, _, path = str(error).rpartition(" - at ") if " - at " in str(error) else (str(error), "", "")
        param = next((name for name in _names(kind) if f"`$.{name}" in path or f"`{name}`" in text), None)
        if isinstance(error.__cause__, RequestError):
            raise RequestError(str(error.__cause__), param or error.__cause__.param) from None
        place = f" at {path.replace('$.', '')}" if path else ""
        raise ApiError(400, "Bad Request", f"The body is not valid{place}: {text[:200]}.", param) from None


async def read_small_body(request: Request, kind: type[T]) -> T:
    """Reads a body that holds only names and paths, and so may be parsed on the event loop."""

    def check_size(size: int) -> None:
        if size > SMALL_BODY:
            raise RequestError(f"This route's body may be at most {SMALL_BODY >> 10} KiB.")

    fields = parse(await read_body(request, check_size))
    check_fields(fields, kind)
    return convert(fields, kind)


def _names(kind: Any) -> list[str]:
    # The longest comes first, since one name may begin with another.
    return sorted(kind.__struct_fields__, key=len, reverse=True)


def check_fields(fields: Mapping[str, Any], *kinds: Any) -> None:
    """Refuses the fields that the server can't honour, and warns once about each unknown one."""
    refused = [name for name in _REFUSED if name in fields and fields[name] not in _REFUSED[name]]
    if "best_of" in refused and fields["best_of"] == fields.get("n"):
        refused.remove("best_of")
    if refused:
        raise RequestError(f"Leave out what this server doesn't support: {', '.join(refused)}.", refused[0])
    for name in islice(fields.keys() - _known(kinds), _MAX_WARNED):
        warn_once(f"Ignoring the unknown request field {loggable_name(name)}.")


def loggable_name(name: str) -> str:
    """Quotes a name from a request. A client's mistake can put a prompt or a key where a name belongs."""
    return f"'{name}'" if _FIELD_NAME.fullmatch(name) else "with an odd name"


def warn_once(message: str) -> None:
    """Logs that part of a request has no effect, the first time that it happens."""
    if len(_warned) < _MAX_WARNED and message not in _warned:
        _warned.add(message)
        logger.warning("%s", message)


@cache
def _known(kinds: tuple[Any, ...]) -> frozenset[str]:
    return SAMPLING.union(_IGNORED, _FORMATS, _REFUSED, *(kind.__struct_fields__ for kind in kinds))
