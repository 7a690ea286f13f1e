"""Beam search, on top of requests for one token each. The prefix cache keeps the beams' shared tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from isoserve.bounds import check_integer, check_number
from isoserve.errors import RequestError
from isoserve.llm_arguments import unpack
from isoserve.lora.request import LoRARequest
from isoserve.outputs import Logprob, RequestOutput
from isoserve.processing.images.prompt import ImagePrompt
from isoserve.processing.processor import Processor
from isoserve.sampling_params import SamplingParams, StructuredOutputsParams


@dataclass
class BeamSearchParams:
    """The settings of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    # As in vLLM, this reaches the scores only under a `logprobs_mode` that is processed.
    temperature: float = 0.0
    length_penalty: float = 1.0
    # As in vLLM, this has no effect offline.
    include_stop_str_in_output: bool = False
    # This field exists only so that it can be refused by name.
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        check_integer("beam_width", self.beam_width, 1)
        check_integer("max_tokens", self.max_tokens, 1)
        check_number("length_penalty", self.length_penalty, -32, 32, "a number from -32 to 32")
        if self.structured_outputs is not None:
            raise RequestError("Beam search can't follow structured_outputs.", "structured_outputs")


@dataclass
class BeamSearchSequence:
    """One beam. Its `tokens` and `text` start with the prompt's, and its `logprobs` don't."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    """One prompt's best beams, with the best first."""

    sequences: list[BeamSearchSequence]


NextLogprobs = Callable[[list[tuple[int, BeamSearchSequence]]], list[dict[int, Logprob]]]
"""Gives the likeliest tokens after each beam. A beam comes with the index of its prompt."""


def beam_search(
    generate: Callable[..., list[RequestOutput]],
    processor: Processor,
    sources: Sequence[Any],
    params: BeamSearchParams,
    adapters: Sequence[LoRARequest | None],
) -> list[BeamSearchOutput]:
    """Implement `LLM.beam_search` with that `LLM`'s `generate` and its processor."""
    if not isinstance(params, BeamSearchParams):
        raise RequestError("params must be a BeamSearchParams.", "params")
    params.__post_init__()
    tokenizer = processor.require_tokenizer("beam_search")
    # With twice the width, enough candidates remain even if each beam's best ones end it.
    count = min(2 * params.beam_width, processor.info.vocab_size)
    if count > processor.max_logprobs:
        raise RequestError(f"This beam_width needs --max-logprobs of at least {count}.", "beam_width")
    step = SamplingParams(
        max_tokens=1, logprobs=count, temperature=params.temperature, seed=0, detokenize=False
    )
    contents = [unpack(source) for source in sources]
    if any(isinstance(content, ImagePrompt) for content, _ in contents):
        raise RequestError("beam_search takes no multi_modal_data; use generate.", "prompts")
    prompts = [
        BeamSearchSequence(processor.prompt(content, step, True).token_ids, lora_request=adapter)
        for (content, _), adapter in zip(contents, adapters, strict=True)
    ]

    def next_logprobs(beams: list[tuple[int, BeamSearchSequence]]) -> list[dict[int, Logprob]]:
        inputs = [
            {"prompt_token_ids": beam.tokens, "cache_salt": contents[index][1]} for index, beam in beams
        ]
        results = generate(inputs, step, lora_request=[beam.lora_request for _, beam in beams])
        return [position for result in results for position in result.outputs[0].logprobs or ()]

    outputs = _search(prompts, params, next_logprobs, tokenizer.eos_token_id, processor.info.max_model_len)
    skipped = tokenizer.special_ids if params.skip_special_tokens else ()
    for output in outputs:
        for beam in output.sequences:
            beam.text = tokenizer.decode([token for token in beam.tokens if token not in skipped])
    return outputs


def _search(
    prompts: Sequence[BeamSearchSequence],
    params: BeamSearchParams,
    next_logprobs: NextLogprobs,
    eos_token_id: int | None,
    max_length: int,
) -> list[BeamSearchOutput]:
    """Search from each prompt. Beams with equal scores keep the order in which they were found."""

    def score(beam: BeamSearchSequence) -> float:
        length = len(beam.tokens) - (beam.tokens[-1] == eos_token_id)
        return beam.cum_logprob / math.pow(max(length, 1), params.length_penalty)

    def best(beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        return sorted(beams, key=score, reverse=True)[: params.beam_width]

    running = list(enumerate(prompts))
    ended: list[list[BeamSearchSequence]] = [[] for _ in prompts]
    while running:
        candidates: dict[int, list[BeamSearchSequence]] = {index: [] for index, _ in running}
        for (index, beam), position in zip(running, next_logprobs(running), strict=True):
            for token, entry in position.items():
                longer = replace(
                    beam,
                    tokens=[*beam.tokens, token],
                    logprobs=[*beam.logprobs, position],
                    cum_logprob=beam.cum_logprob + entry.logprob,
                )
                if token == eos_token_id and not params.ignore_eos:
                    longer.finish_reason = "stop"
                elif len(longer.logprobs) == params.max_tokens or len(longer.tokens) == max_length:
                    longer.finish_reason = "length"
                (ended if longer.finish_reason else candidates)[index].append(longer)
        running = [(index, beam) for index, beams in candidates.items() for beam in best(beams)]
    return [BeamSearchOutput(best(beams)) for beams in ended]
