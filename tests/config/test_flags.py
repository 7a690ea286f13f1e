"""The command line's syntax, and what it says when it can't start."""

import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import pytest

from isoserve import SetupError
from isoserve.cli import main
from isoserve.cli.syntax import parse_config
from isoserve.config import Config, LoraModule, ServerConfig, Speculation
from isoserve.config.flags import ALIASES, SUPPORTED, VARIABLES, as_flag
from isoserve.config.vllm_flags import NO_EFFECT, REFUSED
from support.harness import COMMAND
from support.paths import ROOT


def parse(line: str, *more: str) -> Config:
    return parse_config("isoserve serve", [*line.split(), *more])


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("m --max_model_len=4k", "max_model_len", 4000),
        ("--max-model-len 4K m", "max_model_len", 4096),
        ("--model m --max-model-len 25.6k", "max_model_len", 25600),
        ("m --max-model-len -1", "max_model_len", -1),
        ("m --max-model-len auto", "max_model_len", -1),
        ("m --kv-cache-mem 2G", "kv_cache_memory_bytes", 2 << 30),
        ("m --device-memory-utilization 0.5", "gpu_memory_utilization", 0.5),
        ("m --no-enable-prefix-caching", "enable_prefix_caching", False),
        ("m --dtype float32 --dtype half", "dtype", "float16"),
        ("m -q int4", "quantization", "int4"),
        ("m -q awq_marlin", "quantization", "awq"),
        ("m -q None", "quantization", None),
        ("m --load-format bitsandbytes", "quantization", "bitsandbytes"),
        ("m --kv-cache-dtype fp8_e4m3", "kv_cache_dtype", "fp8"),
        ("m --no-use-tqdm-on-load", "use_tqdm_on_load", False),
        ("m --enable-lora --max-lora-rank 64 --lora-dtype auto --max-loras 4", "max_lora_rank", 64),
        ("m --load-format dummy", "load_format", "dummy"),
        ("m --max-num-batched-tokens 16", "max_num_seqs", 16),
        ("m --hf-overrides.a.b_c 1 --hf_overrides.d=2K", "hf_overrides", {"a": {"b_c": 1}, "d": 2048}),
        ('m --hf-overrides {"a":[1]} --hf-overrides.a+ 2,x', "hf_overrides", {"a": [1, 2, "x"]}),
        ("m --rope-theta 5", "hf_overrides", {"rope_theta": 5.0}),
        ("m -dp 2", "data_parallel_size", 2),
        ("m -tp 4 -dcp 2", "decode_context_parallel_size", 2),
        ("m --distributed-executor-backend uni", "distributed_executor_backend", "mp"),
        ("m -sc.method none", "speculation", Speculation("none")),
        ("m --spec-model d --spec-tokens 3", "speculation", Speculation("draft_model", "d", 3)),
        ('m -sc {"method":"eagle","model":"d"}', "speculation", Speculation("ngram")),
        ('m -sc {"prompt_lookup_max":4}', "speculation", Speculation("ngram", None, None, 4, 4)),
        ("m -tp 1 --device cpu --no-enable-lora -O3 -cc.mode 3 --mm-encoder-tp-mode data", "model", "m"),
    ],
)
def test_syntax(line, field, value):
    assert getattr(parse(line), field) == value


def test_the_manual_lists_every_flag_and_variable():
    page = (ROOT / "docs/reference/flags.md").read_text()
    names = {*map(as_flag, SUPPORTED), *(variable for variable, _ in VARIABLES.values())}
    assert names <= set(re.findall(r"[\w-]+", page))


def test_every_flag_of_vllm_is_sorted(caplog):
    """The file has each flag of `vllm serve` 0.32, its short forms and the shape of its value."""
    entries = [line.split() for line in Path(__file__).with_name("vllm_flags.txt").read_text().splitlines()]
    assert len(entries) == 315
    assert len(SUPPORTED) + len(NO_EFFECT) + len(REFUSED) == len(SUPPORTED | NO_EFFECT | REFUSED)
    idle, refused = {}, {}
    for words in entries:
        name = words[0][2:].replace("-", "_")
        flags = [word for word in words if word[0] == "-"]
        value = {"X": ["7"], "[X]": [], "X...": ["7", "8"]}.get(words[-1], [])
        if name in SUPPORTED:
            assert (SUPPORTED[name].syntax == "switch") == (flags == words), name
            assert (SUPPORTED[name].syntax == "values") == (words[-1] == "X..."), name
            assert flags[1:] == ([ALIASES[name]] if name in ALIASES else [])
        else:
            (refused if name in REFUSED else idle)[flags[0]] = [flags[-1], *value]
    assert parse("m", *chain(*idle.values())) == parse("m")
    (line,) = caplog.messages
    assert set(re.findall(r"--[\w-]+", line)) == idle.keys()
    with pytest.raises(SetupError) as caught:
        parse("m", *chain(*refused.values()))
    for flag in refused:
        assert f"{flag} ({REFUSED[flag[2:].replace('-', '_')].reason})" in str(caught.value)


@pytest.mark.parametrize(
    ("prefix", "field", "value"),
    [
        ("--data-parallel 2", "data_parallel_size", 2),
        ("--quant fp8", "quantization", "fp8"),
        ("--kv-cache-d fp8", "kv_cache_dtype", "fp8"),
        ("--long-prefill 9", "long_prefill_token_threshold", 9),
        ("--no-use", "use_tqdm_on_load", False),
        ("--watermark 0.1 --max-num-act 3 --data-parallel-size-l 1", "data_parallel_size", 1),
    ],
)
def test_rare_flags_leave_prefixes_alone(prefix, field, value):
    assert getattr(parse(f"m {prefix}"), field) == value


def test_the_reported_command_lines():
    config = parse(
        "deepseek-ai/DeepSeek-V3.1 --served-model-name deepseek_v3_1 --trust-remote-code "
        "--tensor-parallel-size 8 --decode-context-parallel 8 --enable-prefix-caching"
    )
    assert (config.tensor_parallel_size, config.decode_context_parallel_size, config.local_rank) == (8, 8, 0)
    assert config.server.served_model_name == ("deepseek_v3_1",) and config.text.trust_remote_code
    config = parse(
        "m --max-model-len 4096 --max-seq-len 10 --max-num-batched-tokens 40960 "
        "--quantization bitsandbytes --load-format bitsandbytes --enable-prefix-caching"
    )
    assert (config.quantization, config.max_num_seqs) == ("bitsandbytes", 128)


def test_tool_flags():
    text = parse(
        "m --enable-auto-tool-choice --tool-call-parser hermes --structured-outputs-config.reasoning_parser "
        "qwen3 --structured-outputs-config.disable_any_whitespace true"
    ).text
    assert (text.tool_call_parser, text.reasoning_parser) == ("hermes", "qwen3")
    assert text.structured_outputs_config == {"disable_any_whitespace": True}


def test_log_level_reaches_the_engine_too(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    with caplog.at_level("INFO", "isoserve"):
        assert parse("m --log-level error --uvicorn-log-level WARNING").server.uvicorn_log_level == "warning"
        assert logging.getLogger("isoserve").level == logging.ERROR
    assert os.environ["VLLM_LOGGING_LEVEL"] == "ERROR"


def test_help(capsys):
    def shown(*arguments: str) -> str:
        assert main(["serve", *arguments]) == 0
        return capsys.readouterr().out

    assert len(shown("m", "-h").splitlines()) < 60
    assert set(map(as_flag, SUPPORTED)) <= set(re.findall(r"--[\w-]+", shown("--help=all")))
    assert all(word in shown("--help=lora") for word in ("--enable-lora", "--max-loras", "model's dtype"))
    assert main(["serve", "--help=zzz"]) == 1


def test_no_ops_get_one_line(caplog):
    config = parse("m --max-model-len 4096 --max-seq-len 10 --max-num-batched-tokens 40960 --enable-eplb")
    assert (config.max_model_len, config.max_num_seqs, config.max_num_batched_tokens) == (4096, 128, 40960)
    (line,) = caplog.messages
    assert all(flag in line for flag in ("--max-seq-len-to-capture", "--enable-eplb", "--max-num-seqs"))


def test_mistrals_command_line():
    line = "m --tokenizer_mode mistral --config_format mistral --load_format mistral --limit_mm_per_prompt"
    for limit in ("image=10", '{"image": 10}'):
        config = parse(line, limit)
        assert {config.text.tokenizer_mode, config.config_format, config.load_format} == {"mistral"}


def test_both_ways_to_name_an_adapter():
    config = parse(
        "m --enable-lora --lora-modules a=x=y", '{"name": "b", "path": "p=", "base_model_name": "c"}'
    )
    assert config.server.lora_modules == (LoraModule("a", "x=y"), LoraModule("b", "p=", "c"))


def test_all_refusals_come_at_once():
    more = "--kv-cache-dtype fp8_e5m2 --calculate-kv-scales --lora-dtype float16"
    with pytest.raises(SetupError) as caught:
        parse("--nope 3 m -pp 8 --prefill-context-parallel 8 -q torchao --x.y 1 " + more)
    for name in (
        "--nope",
        "--pipeline-parallel-size",
        "--prefill-context-parallel-size",
        "torchao",
        "fp8_e5m2",
        "--calculate-kv-scales",
        "--lora-dtype",
        "--x",
    ):
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "Name a model"),
        ("m extra", "extra"),
        ("m --max-num 3", "--max-num-seqs"),
        ("m --port", "--port"),
        ("m --max-modle-len 9", "did you mean --max-model-len"),
        ("m --no-enable-prefix-cahcing", "did you mean --no-enable-prefix-caching"),
        ("m --port 70000", "65535"),
        ("m --dtype int8", "bfloat16"),
        ("m --max-model-len 1.5K", "--max-model-len"),
        ("m --max-model-len 0", "--max-model-len"),
        ("m --threads 0", "--threads"),
        ("m --gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("m --hf-overrides {a", "JSON"),
        ("m --hf-overrides [1]", "JSON object"),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "--hf-overrides.a.b"),
        ("m --port.a 1", "dotted"),
        ("m --spec-method draft_model", "--spec-model"),
        ("m --max-num-seqs 8 --max-num-batched-tokens 4", "at least --max-num-seqs"),
        ("m --lora-modules a=b", "--enable-lora"),
        ("m --enable-lora --lora-modules a", "NAME=PATH"),
        ('m --enable-lora --lora-modules {"name":"a"}', "path"),
        ("m --enable-lora --lora-modules a=b a=c", "one name"),
        ("m --load-format bitsandbytes -q fp8", "--quantization"),
        ("m -tp 3 -dcp 2", "--tensor-parallel-size 4"),
        ("m --distributed-executor-backend external_launcher", "mp, ray"),
        ("m -dp 4 -dpl 2", "--data-parallel-size-local"),
        ("m --log-level loud", "DEBUG, INFO"),
        ("m --api-key=", "empty"),
        ("m --config a.json", ".yaml"),
        ("m --config missing.yaml", "missing.yaml"),
    ],
)
def test_bad_flags(line, said):
    with pytest.raises(SetupError, match=said):
        parse(line)


YAML = """model: from-file
port: 8123
max_model_len: 4k
enable-prefix-caching: false
enforce-eager: true
served-model-name: [a, 3.10]
api-key: 0123
allowed-origins: ["https://app.example"]
hf-overrides: {a: 1, b: 2}
"""


@pytest.mark.parametrize(
    "data", [YAML.encode(), YAML.strip().replace("\n", "\r\n\r\n").encode("utf-8-sig"), YAML.encode("utf-16")]
)
def test_config_file(tmp_path, data):
    (file := tmp_path / "flags.yaml").write_bytes(data)
    config = parse("--port 9 --hf-overrides.b 3 --config", str(file))
    assert (config.model, config.max_model_len, config.enable_prefix_caching) == ("from-file", 4000, False)
    assert config.hf_overrides == {"a": 1, "b": 3}
    assert config.server == ServerConfig(
        port=9, served_model_name=("a", "3.10"), api_key=("0123",), allowed_origins=("https://app.example",)
    )
    assert parse("typed --conf", str(file)).model == "typed"


def test_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-env")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "2")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0-2,5|6-7")
    config = parse("m --kv-cache-memory-bytes 1G")
    assert (config.server.api_key, config.kv_cache_memory_bytes, config.cores) == (
        ("from-env",),
        2 << 30,
        (0, 1, 2, 5),
    )
    assert config.rank_cores == ((0, 1, 2, 5), (6, 7))
    assert parse("m --api-key typed").server.api_key == ("typed",)


def fails(port: int, *arguments: str) -> str:
    command = [*COMMAND, "serve", "--host", "127.0.0.1", "--port", str(port), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_setup_failures_are_one_line(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    cut, hot = (Path(shutil.copytree(tiny_model, tmp_path / name)) for name in ("cut", "hot"))
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:1000])
    (hot / "generation_config.json").write_text(json.dumps({"temperature": 9}))
    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor(2) as pool:
        cases = {
            "choose another --port": (taken.getsockname()[1], tiny_model),
            "check the name": (0, "nobody/no-such-model"),
            "--chat-template": (0, tiny_model, "--chat-template", "{% if %}"),
            "no tokenizer files": (0, str(tmp_path)),
            "TLS": (0, tiny_model, "--ssl-certfile", str(tmp_path / "none.pem")),
            "model.safetensors": (0, str(cut)),
            "--override-generation-config": (0, str(hot)),
        }
        for said, line in zip(cases, pool.map(lambda case: fails(*case), cases.values()), strict=True):
            assert said in line


def test_importing_the_package_and_help_are_light():
    code = """import sys, isoserve.cli
isoserve.SamplingParams(); isoserve.cli.main(["serve", "--help"]); print(*sys.modules, file=sys.stderr)"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert not {"numpy", "transformers", "torch", "tokenizers"} & set(loaded.split())
