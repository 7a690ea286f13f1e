"""Reasoning parsers, which say where a model's reasoning ends, and the grammar of a reply that reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from isoserve.errors import RequestError
from isoserve.processing.grammar.builder import GrammarBuilder
from isoserve.processing.parsers.tool_parsers import harmony
from isoserve.processing.parsers.tool_parsers.deepseek import CALLS_BEGIN
from isoserve.processing.parsers.tool_parsers.gemma4 import CALL_OPEN
from isoserve.processing.parsers.tool_parsers.kimi_k2 import SECTION_BEGIN
from isoserve.processing.parsers.tool_parsers.tagged import DeepSeekV32ToolParser, MiniMaxM2ToolParser
from isoserve.processing.tokenizer.base import BaseTokenizer

START, END = "<think>", "</think>"
# This covers a closing tag and the whitespace after it, however they are tokenized.
_TAIL_TOKENS = 16


@dataclass(frozen=True)
class ReasoningParser:
    """Describes a reply of the shape `<think>reasoning</think>content`, as DeepSeek-R1 writes it.

    `for_prompt` adapts it to one prompt. `ReplyParser` then uses it to split the reply, and `GuidedDecoding`
    uses it to start a grammar after the reasoning.
    """

    start: str = START
    end: str = END
    needs_start: bool = False
    """Whether the reply has reasoning only if it opens with `start`. If not, that tag is optional."""
    implicit_end_markers: tuple[str, ...] = ()
    """Markers that also end the reasoning, but belong to the text after it."""
    label: str = ""
    """Text after `start` that is not part of the reasoning."""
    stays_in_content: bool = False
    """Whether the reasoning is returned with its tags, as the start of the content."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.end

    def enabled(self, variables: Mapping[str, Any]) -> bool:
        """Whether the model reasons, given the chat template's variables."""
        return True

    def for_prompt(self, tokenizer: BaseTokenizer, prompt: list[int], continued: str) -> Self | None:
        """Return the parser for a reply to `prompt`, or None if the prompt has just closed the reasoning.

        `continued` is the text of the last message, if the reply continues it.
        """
        tail = tokenizer.decode(prompt[-_TAIL_TOKENS - len(continued.encode()) :]).rstrip()
        if self.end in continued or tail.removesuffix(continued.strip()).rstrip().endswith(self.end):
            return None
        last_tag = self._last_tag(tokenizer, prompt)
        # After a closing tag earlier in the prompt, Qwen3 opens new reasoning with a tag of its own, while
        # DeepSeek-V3.1 answers a tool result with no reasoning at all. The reply's start tells them apart.
        return replace(self, needs_start=last_tag == self.end) if last_tag else self

    def _last_tag(self, tokenizer: BaseTokenizer, prompt: list[int]) -> str | None:
        tags = {tokenizer.token_of(tag): tag for tag in (self.start, self.end)}
        if None not in tags:
            return next((tags[token] for token in reversed(prompt) if token in tags), None)
        text = tokenizer.decode(prompt)
        return max((tag for tag in (self.start, self.end) if tag in text), key=text.rfind, default=None)


class Qwen3ReasoningParser(ReasoningParser):
    """Qwen3 reasons by default, and may start a tool call without closing its reasoning."""

    def enabled(self, variables: Mapping[str, Any]) -> bool:
        return bool(variables.get("enable_thinking", True))


class DeepSeekV3ReasoningParser(ReasoningParser):
    """DeepSeek-V3.1 reasons only when the request turns thinking on."""

    def enabled(self, variables: Mapping[str, Any]) -> bool:
        return bool(variables.get("thinking") or variables.get("enable_thinking"))


class MistralReasoningParser(ReasoningParser):
    """Magistral and Ministral mark their reasoning with `[THINK]`, and may answer without any."""

    def for_prompt(self, tokenizer: BaseTokenizer, prompt: list[int], continued: str) -> Self | None:
        # The first Magistral's tokenizer has no such token, and that model writes `<think>` as text.
        parser = replace(self, start=START, end=END) if tokenizer.token_of(self.start) is None else self
        return ReasoningParser.for_prompt(parser, tokenizer, prompt, continued)


class SwitchedReasoningParser(ReasoningParser):
    """GLM and Kimi reason by default. Their templates have different names for the switch."""

    def enabled(self, variables: Mapping[str, Any]) -> bool:
        switches = [variables[name] for name in ("thinking", "enable_thinking") if name in variables]
        return any(switches) or not switches


class HarmonyReasoningParser(ReasoningParser):
    """gpt-oss reasons in a message of its own. `ReplyParser` reads such a reply message by message."""

    @property
    def markers(self) -> tuple[str, ...]:
        return harmony.MARKERS

    def for_prompt(self, tokenizer: BaseTokenizer, prompt: list[int], continued: str) -> Self | None:
        return self if tokenizer.decode(prompt[-_TAIL_TOKENS:]).endswith(harmony.ASSISTANT) else None


REASONING_PARSERS = {
    "deepseek_r1": ReasoningParser(),
    "qwen3": Qwen3ReasoningParser(implicit_end_markers=("<tool_call>",)),
    "deepseek_v3": DeepSeekV3ReasoningParser(
        implicit_end_markers=(CALLS_BEGIN, *DeepSeekV32ToolParser.start_markers)
    ),
    "mistral": MistralReasoningParser(
        "[THINK]", "[/THINK]", needs_start=True, implicit_end_markers=("[TOOL_CALLS]",)
    ),
    "openai_gptoss": HarmonyReasoningParser(),
    "gemma4": ReasoningParser(
        "<|channel>", "<channel|>", needs_start=True, implicit_end_markers=(CALL_OPEN,), label="thought\n"
    ),
    "glm45": SwitchedReasoningParser(implicit_end_markers=("<tool_call>",)),
    "glm47": SwitchedReasoningParser(implicit_end_markers=("<tool_call>",)),
    "kimi_k2": SwitchedReasoningParser(implicit_end_markers=(SECTION_BEGIN,)),
    "minimax_m2": ReasoningParser(implicit_end_markers=MiniMaxM2ToolParser.start_markers),
    "minimax_m2_append_think": ReasoningParser(
        implicit_end_markers=MiniMaxM2ToolParser.start_markers, stays_in_content=True
    ),
    "nemotron_v3": Qwen3ReasoningParser(implicit_end_markers=("<tool_call>",)),
    "olmo3": ReasoningParser(),
    "granite": ReasoningParser("Here is my thought process:", "Here is my response:", needs_start=True),
}


class Rules(NamedTuple):
    """The grammar rules for the part of a reply that follows its reasoning."""

    # None allows any text.
    answer: str | None
    # The rule for tool calls that start with an implicit end marker, and so need no closing tag first.
    calls: str | None = None


def after_reasoning(
    grammar: GrammarBuilder, parser: ReasoningParser, rules: Rules, budget: int | None, eos_ids: Sequence[int]
) -> tuple[str, tuple[tuple[int, ...], ...]]:
    """Return the start rule and the `Sampling.grammar_after` of a reply that begins with reasoning."""
    start, end = map(grammar.tokenizer.token_of, (parser.start, parser.end))
    others = [
        token for token in map(grammar.tokenizer.token_of, parser.implicit_end_markers) if token is not None
    ]
    if end is None or (start is None and parser.needs_start):
        if budget is not None or rules.answer is None:
            raise RequestError(
                f"thinking_token_budget needs a tokenizer that has {parser.end} as one token; leave it out.",
                "thinking_token_budget",
            )
        # The tags can be tokenized in many ways, so the grammar has to match them as text.
        reasoning = grammar.until(parser.end)
        if parser.needs_start:
            reasoning = f"({grammar.literal(parser.start)} {reasoning})?"
        return f"{reasoning} {rules.answer}", ()
    if budget is None and rules.answer and not others and not parser.needs_start:
        return rules.answer, ((end,),)

    def any_but(*tokens: int | None) -> str:
        return f"<[^{','.join(str(token) for token in (*eos_ids, *tokens) if token is not None)}]>"

    reasoning = any_but(start, end, *others) + ("*" if budget is None else f"{{0,{budget}}}")
    if budget == 0:
        reasoning = ""
    if rules.answer is None:
        rest = f"({grammar.either(f'<[{token}]>' for token in (end, *others))} {any_but()}*)?"
    else:
        rest = f"(<[{end}]> {rules.answer}" + (f" | {rules.calls})" if rules.calls else ")")
    if parser.needs_start:
        answer_alone = rules.answer or f"({any_but(start)} {any_but()}*)?"
        return f"<[{start}]> {reasoning} {rest} | {answer_alone}", ()
    return f"{reasoning} {rest}" if start is None else f"<[{start}]>? {reasoning} {rest}", ()
