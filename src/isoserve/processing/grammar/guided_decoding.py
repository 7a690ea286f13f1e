"""The server's parsers, and the one grammar that all of a request's constraints make."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from isoserve.bounds import brief
from isoserve.config import TextConfig
from isoserve.errors import RequestError, SetupError
from isoserve.processing.grammar.builder import GrammarBuilder, GrammarOptions
from isoserve.processing.grammar.structured_outputs import structured
from isoserve.processing.parsers.families import tool_parser_of
from isoserve.processing.parsers.reasoning import (
    REASONING_PARSERS,
    HarmonyReasoningParser,
    ReasoningParser,
    Rules,
    after_reasoning,
)
from isoserve.processing.parsers.reply_parser import OutputFormat
from isoserve.processing.parsers.tool_parsers import TOOL_PARSERS, harmony
from isoserve.processing.tokenizer.base import BaseTokenizer
from isoserve.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

T = TypeVar("T")


class GuidedDecoding:
    """Holds the configured reasoning and tool call parsers, and writes each request's grammar.

    `ModelText` makes one. `Processor` asks it whether a request needs a grammar, and then for that grammar.
    """

    def __init__(self, config: TextConfig, model_type: str = "", template: str = "") -> None:
        """`model_type` and the source of the chat template choose the parsers that the flags leave open."""
        self._config = config
        self._options = GrammarOptions.read(config.structured_outputs_config)
        reasoning = config.reasoning_parser or self._options.reasoning_parser
        tools = config.tool_call_parser
        if config.enable_auto_tool_choice and not tools:
            if not (tools := tool_parser_of(model_type, template)):
                raise SetupError(
                    "--enable-auto-tool-choice needs --tool-call-parser for this model; "
                    f"pick one of {', '.join(TOOL_PARSERS)}."
                )
            logger.info("No --tool-call-parser was given, so %s was chosen for %s.", tools, model_type)
        # A reply in the harmony format can't be read without both of its parsers.
        speaks_harmony = model_type == "gpt_oss" and not config.skip_tokenizer_init
        if speaks_harmony or tools == "openai" or reasoning == "openai_gptoss":
            tools, reasoning = tools or "openai", reasoning or "openai_gptoss"
        self.reasoning_parser = _named("--reasoning-parser", reasoning, REASONING_PARSERS)
        self.tool_parser = _named("--tool-call-parser", tools, TOOL_PARSERS)
        self.end_tokens = (harmony.CALL,) if tools == "openai" else ()
        """The tokens that end a reply, although the model's generation config may not list them."""
        if config.skip_tokenizer_init and (self.reasoning_parser or self.tool_parser):
            raise SetupError("Tool call and reasoning parsers read text; remove --skip-tokenizer-init.")

    def reasoning_after(
        self,
        tokenizer: BaseTokenizer | None,
        prompt: list[int],
        variables: Mapping[str, Any] | None = None,
        continued: str = "",
    ) -> ReasoningParser | None:
        """Return the parser if a reply to this prompt, which ends with `continued`, may reason first."""
        variables = {**self._config.default_chat_template_kwargs, **(variables or {})}
        if not (tokenizer and self.reasoning_parser and self.reasoning_parser.enabled(variables)):
            return None
        return self.reasoning_parser.for_prompt(tokenizer, prompt, continued)

    def constrains(self, params: SamplingParams, output_format: OutputFormat) -> bool:
        """Return whether the request needs a grammar."""
        if params.thinking_token_budget is not None and not self.reasoning_parser:
            raise RequestError(
                "thinking_token_budget needs --reasoning-parser; leave it out.", "thinking_token_budget"
            )
        budgeted = output_format.reasoning and params.thinking_token_budget is not None
        return bool(
            params.structured_outputs or budgeted or (output_format.tools and output_format.tools.constrained)
        )

    def grammar(
        self,
        tokenizer: BaseTokenizer,
        params: SamplingParams,
        output_format: OutputFormat,
        eos_ids: Sequence[int],
        context: int,
        param: str,
    ) -> tuple[str, tuple[tuple[int, ...], ...]]:
        """Return a draft of `Sampling.grammar`, and `Sampling.grammar_after`. Check `constrains` first."""
        grammar = GrammarBuilder(tokenizer, self._options, param)
        given, use = params.structured_outputs, output_format.tools
        # A forced call leaves no text for a format to apply to.
        rules = Rules(structured(grammar, given) if given and not (use and use.forced) else None)
        budget = params.thinking_token_budget and min(params.thinking_token_budget, context)
        if isinstance(output_format.reasoning, HarmonyReasoningParser):
            # Under a constraint on the whole reply, there is no room for a call.
            tools = list(use.tools.values()) if use and use.other_constraint != "whole" else []
            calls = harmony.HarmonyToolParser().rule(grammar, tools, False) if tools else None
            forced = bool(use and use.forced)
            return grammar.source(
                harmony.reply_rule(grammar, rules.answer, calls, forced, budget, eos_ids)
            ), ()
        if use and use.constrained:
            rules = use.rules(
                grammar,
                rules.answer,
                output_format.reasoning.implicit_end_markers if output_format.reasoning else (),
            )
        # A tool call's grammar has no place for reasoning.
        throughout = self._options.enable_in_reasoning and not (use and use.constrained)
        if rules.answer and (throughout or not output_format.reasoning):
            if output_format.reasoning and budget is not None:
                raise RequestError(
                    "thinking_token_budget can't go with a grammar that enable_in_reasoning applies to the "
                    "reasoning; leave one out.",
                    "thinking_token_budget",
                )
            return grammar.source(rules.answer), ()
        assert output_format.reasoning
        start, after = after_reasoning(grammar, output_format.reasoning, rules, budget, eos_ids)
        return grammar.source(start), after


def _named(flag: str, name: str | None, known: Mapping[str, T]) -> T | None:
    if name and name not in known:
        raise SetupError(f"{flag} {brief(name)} is not supported; pick one of {', '.join(known)}.")
    return known[name] if name else None
