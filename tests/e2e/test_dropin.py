"""The opt-in package that gives isoserve vLLM's names."""

import pkgutil
import runpy
import sys
import tomllib
from importlib import import_module

import pytest

import isoserve
from support.paths import ROOT


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "dropin" / "src")
    yield import_module("vllm")
    # Other libraries act differently once they find it.
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def test_the_names_are_isoserves(vllm):
    homes = {
        "vllm": "LLM SamplingParams TokensPrompt TextPrompt RequestOutput CompletionOutput AsyncLLM",
        "vllm.lora.request": "LoRARequest",
        "vllm.engine.arg_utils": "EngineArgs AsyncEngineArgs",
        "vllm.engine.async_llm_engine": "AsyncLLMEngine",
        "vllm.v1.engine.async_llm": "AsyncLLM",
        "vllm.sampling_params": "SamplingParams StructuredOutputsParams GuidedDecodingParams",
    }
    for module in pkgutil.walk_packages(vllm.__path__, "vllm."):
        import_module(module.name)
    for module, names in homes.items():
        for name in names.split():
            assert getattr(import_module(module), name) is getattr(isoserve, name)
    with pytest.raises(ImportError, match="ModelRegistry"):
        from vllm import ModelRegistry  # noqa: F401


def test_what_trl_imports_fails_only_when_it_is_used(vllm):
    from vllm.distributed.weight_transfer.nccl_common import trainer_init
    from vllm.utils.network_utils import get_ip, get_open_port

    assert get_open_port()
    for name, function in {"nccl_common.trainer_init": trainer_init, "get_ip": get_ip}.items():
        with pytest.raises(NotImplementedError, match=f"isoserve's, which has no vllm.*{name}"):
            function()


def test_the_keywords_that_trl_passes(vllm, odd_model):
    flags = {"distributed_executor_backend": "external_launcher", "enable_sleep_mode": True}
    args = vllm.EngineArgs(odd_model, skip_tokenizer_init=True, max_num_seqs=3, **flags)
    assert args.create_engine_config().scheduler_config.max_num_seqs == 3 and args.dtype is None
    assert vllm.LLM.from_engine_args(args).get_world_size() == 1
    with pytest.raises(isoserve.SetupError, match="needs tensor_parallel_size=1"):
        vllm.LLM(odd_model, tensor_parallel_size=2, **flags)


def test_what_an_evaluation_harness_calls(vllm, tiny_model):
    from vllm.entrypoints.chat_utils import resolve_hf_chat_template
    from vllm.transformers_utils.tokenizer import get_tokenizer

    config = vllm.EngineArgs(model=tiny_model, max_num_seqs=None, swap_space=4).create_model_config()
    assert config.max_model_len == 8192
    with pytest.raises(isoserve.SetupError, match="'nope'"):
        vllm.EngineArgs(tiny_model, nope=1).create_model_config()
    tokenizer = get_tokenizer(tiny_model, revision=None, add_bos_token=True)
    assert tokenizer("Hi").input_ids[0] == tokenizer.bos_token_id
    assert "<|im_start|>" in resolve_hf_chat_template(tokenizer, None, None, model_config=config)
    assert resolve_hf_chat_template(tokenizer, "mine", None, model_config=config) == "mine"


@pytest.mark.parametrize(
    ("module", "arguments", "said"),
    [
        ("cli.main", "serve m --port x", "--port must be"),
        ("cli.main", "bench serve", "isoserve bench"),
        ("openai.api_server", "--model m -pp 2", "--pipeline-parallel-size"),
        ("openai.run_batch", "--model m", "-i requests.jsonl"),
    ],
)
def test_commands(vllm, monkeypatch, capsys, module, arguments, said):
    monkeypatch.setattr(sys, "argv", ["vllm", *arguments.split()])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module(f"vllm.entrypoints.{module}", run_name="__main__")
    assert said in capsys.readouterr().err


def test_it_is_a_distribution_of_its_own(vllm):
    own, main = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in ("dropin", "."))
    assert own["project"]["version"] == vllm.__version__
    assert "vllm" not in main["project"]["scripts"]
    assert main["tool"]["scikit-build"]["wheel"]["packages"] == ["src/isoserve"]
