"""The tokenizers and prompt formats that checkpoints ship as code: Kimi's, and DeepSeek-V3.2's."""

import base64
import hashlib
import json

import tiktoken

from isoserve.config import Config
from isoserve.processing.model_text import ModelText
from isoserve.processing.tokenizer.tiktoken import KIMI_PATTERN
from support.byte_text import byte_backend
from support.parsing import dsml, tool


def test_kimi_has_the_ids_of_tiktoken(tmp_path):
    words = [bytes([byte]) for byte in range(256)]
    words += [b"He", b"ll", b"llo", b"Hello", b" w", b"'s", b"12", b"123", b"\xe4\xbd", "你".encode(), b"oW"]
    ranks = {word: rank for rank, word in enumerate(words)}
    lines = (f"{base64.b64encode(word).decode()} {rank}\r\n" for word, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    end = len(ranks) + 2
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {str(end): {"content": "<|im_end|>", "special": True}},
        "eos_token": "<|im_end|>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    model = ModelText(Config(model=str(tmp_path)))
    reference = tiktoken.Encoding(
        "", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={"<|im_end|>": end}
    )
    text = model.template.render([{"role": "user", "content": "HelloWorld it's 12345 你好Hello  \n world"}])
    assert model.tokenizer.encode(text, True) == reference.encode(text, allowed_special="all")
    assert model.tokenizer.eos_token_id == end and model.tokenizer.size == len(ranks) + 256


def test_deepseek_v32_has_a_prompt_format_without_a_template(tmp_path):
    byte_backend().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    call = {"function": {"name": "f", "arguments": '{"s": "é", "n": [1]}'}}
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "B", "reasoning": "dropped"},
        {"role": "user", "content": "C"},
        {"role": "assistant", "reasoning": "kept", "tool_calls": [call]},
        {"role": "tool", "content": "D"},
    ]
    template = ModelText(Config(model=str(tmp_path))).template
    prompt = template.render(messages, tools=[tool("f", {})], variables={"thinking": True})
    head, _, rest = prompt.partition("</functions>\n")
    assert rest.replace("\uff5c", "|").replace("\u2581", " ") == dsml(
        "S<|User|>A<|Assistant|></think>B<|end of sentence|><|User|>C<|Assistant|><think>kept</think>\n\n"
        '<~function_calls>\n<~invoke name="f">\n<~parameter name="s" string="true">é</~parameter>\n'
        '<~parameter name="n" string="false">[1]</~parameter>\n</~invoke>\n</~function_calls>'
        "<|end of sentence|>\n\n<function_results>\n<result>D</result>\n</function_results>\n\n<think>"
    ).replace("\uff5c", "|")
    # This is the digest of what DeepSeek's own encoder writes before the first message.
    assert hashlib.sha256(head.encode()).hexdigest()[:16] == "411137e403fc066e"
