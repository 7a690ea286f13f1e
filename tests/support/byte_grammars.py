"""Builds grammars over the byte tokenizer, and checks or generates text with them."""

import functools

from isoserve import SamplingParams
from isoserve.config import TextConfig
from isoserve.grammars import compile_grammar, tokenizer_of
from isoserve.processing.grammar.finishing import finish
from isoserve.processing.grammar.guided_decoding import GuidedDecoding
from isoserve.processing.parsers.reply_parser import OutputFormat
from isoserve.processing.tokenizer.base import Tokenizer
from isoserve.request import Vocabulary
from isoserve.sampling_params import StructuredOutputsParams
from support.byte_text import EOS, byte_backend

VALUE_ENDS = ["\n</parameter>", "</arg_value>", "</\uff5cDSML\uff5cparameter>", '<|"|>']


@functools.cache
def vocabulary(kind="special"):
    """Return a byte tokenizer whose markers are "special" tokens, "added" tokens or ("none") text."""
    tokenizer = Tokenizer(byte_backend(kind == "special", kind != "none"), {"eos_token": "<eos>"})
    words = Vocabulary(tokens=tokenizer.all_bytes(), special_ids=sorted(tokenizer.special_ids), eos_ids=[EOS])
    return tokenizer, words, tokenizer_of(words, tokenizer.size)


def draft_grammar(reply_format=None, kind="special", budget=None, options=None, **structured):
    params = SamplingParams(
        structured_outputs=StructuredOutputsParams(**structured) if structured else None,
        thinking_token_budget=budget,
    )
    guided_decoding = GuidedDecoding(TextConfig(structured_outputs_config=options or {}))
    return guided_decoding.grammar(
        vocabulary(kind)[0], params, reply_format or OutputFormat(), [EOS], 1000, "field"
    )


def matcher(reply_format=None, kind="special", **more):
    source, after = draft_grammar(reply_format, kind, **more)
    assert not after
    return compile_grammar(vocabulary(kind)[2], finish(source, vocabulary(kind)[2]).source)


def accepts(start, text: str, kind="special") -> bool:
    ids = [*vocabulary(kind)[0].encode(text, False), EOS]
    walker = start.deep_copy()
    return all(walker.compute_logit_bias()[token] and walker.consume_token(token) for token in ids)


def random_text(start, kind, rng) -> str:
    """Generate a random text that the grammar accepts. Closing tokens are favoured, so that it ends."""
    tokenizer, walker, ids = vocabulary(kind)[0], start.deep_copy(), []
    closers = [*tokenizer.encode('"}]),', False), EOS]
    while EOS not in ids:
        allowed = [token for token, bit in enumerate(walker.compute_logit_bias()) if bit]
        closing = [token for token in closers if token in allowed]
        step = [rng.choice(closing if closing and rng.random() < 0.3 else allowed)]
        if len(allowed) > 150 and rng.random() < 0.2:
            ending = tokenizer.encode(rng.choice(VALUE_ENDS), False)
            step = ending if walker.validate_tokens(ending) == len(ending) else step
        assert all(map(walker.consume_token, step)) and len(ids) < 5000
        ids += step
    return tokenizer.decode(ids[:-1])
