"""Choosing a device, counting its memory, and compiling for it."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from isoserve.backends import devices
from isoserve.config import Config, pages_for
from isoserve.engine.kv_cache.sizing import size_cache
from isoserve.errors import SetupError
from support.gpus import cases, needs_cpu_kernels, needs_triton, start
from support.toy_families import write_family

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    """Gives a function that makes PyTorch see GPUs of these generations."""
    import torch

    # Importing Triton decides whether this process interprets its kernels, so that must come first.
    from triton.backends.nvidia import driver

    monkeypatch.setattr(driver, "libcuda_dirs", lambda: ["/usr/lib"])

    def plug(*generations):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(devices, "_has_gpu_device_file", lambda: bool(generations))
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(generations))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(generations))
        monkeypatch.setattr(torch.cuda, "get_device_capability", generations.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")

    return plug


def chosen(**settings):
    return devices.resolved(Config(model="", **settings)).device


@needs_triton
def test_a_gpu_is_taken_or_refused_by_name(machine, monkeypatch, caplog):
    machine()
    assert chosen() == "cpu" and not caplog.text
    with pytest.raises(SetupError, match="finds no NVIDIA GPU"):
        chosen(device="cuda")
    machine((9, 0), (9, 0))
    assert (chosen(), chosen(local_rank=1, local_world_size=2), chosen(device="cpu")) == (
        "cuda",
        "cuda",
        "cpu",
    )
    with pytest.raises(SetupError, match=r"needs 4 GPUs.* 2 can be seen"):
        chosen(device="cuda", local_world_size=4)
    assert chosen(local_world_size=4) == "cpu" and "needs 4 GPUs" in caplog.text
    machine((7, 5))
    assert chosen() == "cpu" and "T4 is older" in caplog.text
    monkeypatch.setitem(sys.modules, "triton", None)
    assert chosen() == "cpu" and "isoserve[cuda]" in caplog.text


@needs_triton
@pytest.mark.parametrize("missing", ["C compiler", "compiler that CC names", "Python.h", "libcuda"])
def test_a_gpu_that_triton_cannot_build_for_is_refused_in_one_line(
    machine, monkeypatch, tmp_path, caplog, capfd, missing
):
    from triton.backends.nvidia import driver

    def no_libcuda():
        raise AssertionError("libcuda.so cannot found!")

    machine((9, 0))
    assert chosen() == "cuda"
    if missing == "C compiler":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    elif missing == "compiler that CC names":
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    elif missing == "Python.h":
        monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": str(tmp_path)})
    else:
        monkeypatch.setattr(driver, "libcuda_dirs", no_libcuda)
    named = "no C compiler" if "compiler" in missing else missing
    assert chosen() == "cpu"
    [line] = caplog.text.splitlines()
    assert named in line and "error" not in capfd.readouterr().err
    with pytest.raises(SetupError, match=f"Can't use --device cuda.*{named}"):
        chosen(device="cuda")


@needs_cpu_kernels
def test_a_start_without_a_gpu_imports_no_torch(odd_model):
    code = (
        "import sys; from isoserve.config import Config; from isoserve.engine.engine import Engine;"
        "print(Engine(Config(model=sys.argv[1])).info.arithmetic, {'torch', 'triton'} & set(sys.modules))"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.check_output([sys.executable, "-c", code, odd_model], env=environment, text=True)
    assert said == "cpu-1 set()\n"


@needs_cpu_kernels
def test_inspect_needs_no_gpu(machine, odd_model, capsys):
    from isoserve.cli import inspect

    machine()
    inspect.main([odd_model, "--device", "cuda"])
    said = capsys.readouterr().out
    assert "Cache per token" in said and "none. Can't use --device cuda" in said


def test_the_cache_takes_what_is_left_of_a_share_of_the_gpu():
    def pages(**settings):
        sizes = {
            "block_bytes": GIB // 1024,
            "request_blocks": pages_for,
            "weight_bytes": 16 * GIB,
            "step_bytes": 2 * GIB,
            "memory": 100 * GIB,
        }
        return size_cache(Config(model="", **settings), 8192, **sizes, gpu=True)[0] // 1024

    assert (pages(), pages(gpu_memory_utilization=0.5), pages(tensor_parallel_size=2)) == (73, 31, 72)


@needs_triton
@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_the_meta_backend_counts_what_the_engine_takes(tmp_path, family, caplog):
    from isoserve.distributed.rank import Rank, find_sources

    model, settings = write_family(tmp_path, family), {"enable_lora": True, "max_num_batched_tokens": 700}
    engine, config = start(model, **settings), Config(model=model, device="cuda", **settings)
    [needs] = Rank(config, find_sources(config)).needs()
    program = engine.runner.program
    taken = sum(tensor.nbytes for tensor in program.space.tensors) + program.graph_bytes()
    assert taken <= needs.step_bytes + 700 * needs.row_bytes < 1.001 * taken
    # Only the count has the norms.
    assert engine.info.weight_bytes <= needs.weight_bytes < 1.05 * engine.info.weight_bytes
    assert engine.info.cache_bytes == sum(pages.nbytes for pages in program.cache.by_shape.values())
    assert engine.info.fingerprint.startswith("cuda-2-") and "never run on a real GPU" in caplog.text


@needs_triton
def test_a_format_that_only_a_cpu_has_is_refused_by_name(odd_model):
    with pytest.raises(SetupError, match="int8-hadamard runs only on a CPU"):
        start(odd_model, quantization="int8-hadamard")


@needs_triton
def test_the_fingerprint_names_the_dtype_of_quantized_weights(odd_model):
    settings = {"quantization": "int8", "kv_cache_dtype": "float32"}
    assert len({start(odd_model, dtype=x, **settings).info.fingerprint for x in ("float16", "bfloat16")}) == 2


@needs_triton
def test_matmuls_and_attention_compile_for_tensor_cores(tmp_path):
    """tests/support/compile_ahead.py alone takes every kernel, shape and generation."""
    command = [
        sys.executable,
        "-m",
        "support.compile_ahead",
        "llama-70b",
        "--arch",
        "90",
        "--most",
        "1",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    said = subprocess.check_output([*command, "--only", "matmul", "attend"], env=environment, text=True)
    assert said.count("mma") == 2 and "2 kernels compiled, 0 with faults" in said


@needs_triton
@pytest.mark.parametrize("family", cases(["llama", "gemma3", "deepseek_v3"], ["llama"]))
def test_start_up_compiles_every_kernel_that_the_check_and_the_steps_launch(tmp_path, family):
    command = [sys.executable, "-m", "support.late_compiles", write_family(tmp_path, family)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert kernels["early"] > 20 and kernels["late"] == []


@needs_triton
def test_experts_weights_share_a_slab_and_stay_apart():
    import torch

    from isoserve.backends.cuda.device import Device

    device = Device(torch.device("cpu"), sm_count=1, shared_bytes=0, wgmma=False)
    first, second = (device.weight_zeros(1001, 1003, dtype=torch.bfloat16) for _ in range(2))
    first += 1
    assert second.data_ptr() - first.data_ptr() == -(-first.nbytes // 512) * 512
    assert second.shape == (1001, 1003) and not second.any()
