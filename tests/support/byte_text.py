"""A tokenizer of single bytes and every parser's markers, so that grammars over it are quick."""

import json

import tokenizers

from isoserve.processing.parsers.reasoning import REASONING_PARSERS
from isoserve.processing.parsers.tool_parsers import TOOL_PARSERS

EOS = 256
TEMPLATE = """{% for tool in tools or [] %}tool {{ tool.function.name }};{% endfor %}
{%- for m in messages %}{{ m.role }}{{ m.tool_call_id }}:{% if m.reasoning %}({{ m.reasoning }}){% endif %}
{{- m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}
{%- endfor %};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


def byte_backend(special: bool = True, markers: bool = True) -> tokenizers.Tokenizer:
    """Qwen's markers are added tokens, and Mistral's are special ones."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: token for token, c in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>"])
    names = {name for parser in TOOL_PARSERS.values() for name in parser.start_markers + parser.other_markers}
    # These markers are several tokens in the real vocabularies.
    names -= {
        *TOOL_PARSERS["deepseek_v32"].start_markers,
        *TOOL_PARSERS["openai"].start_markers,
        "functools[",
    }
    tags = dict.fromkeys(tag for parser in REASONING_PARSERS.values() for tag in parser.markers)
    added = [*tags, *sorted(name for name in names if len(name) > 1)] if markers else []
    (backend.add_special_tokens if special else backend.add_tokens)(added)
    return backend


def write_byte_tokenizer(folder) -> None:
    byte_backend().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
