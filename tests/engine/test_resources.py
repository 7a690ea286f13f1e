"""Memory and cores: what the defaults take, and what is refused."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from isoserve.backends.cpu import machine
from isoserve.config import Config, pages_for
from isoserve.config.resolve import resolve
from isoserve.engine.engine import Engine
from isoserve.engine.kv_cache.sizing import size_cache
from isoserve.errors import SetupError
from support.driver import request, run, start
from support.toys import WIDE, tokens, toy_config, toy_weights, write_toy

MIB, GIB = 2**20, 2**30


def sized(memory, length=8192, **settings):
    return size_cache(
        Config(model="", **settings),
        length,
        block_bytes=MIB,
        request_blocks=pages_for,
        weight_bytes=624 * MIB,
        step_bytes=100 * MIB,
        memory=memory,
    )[:2]


def test_the_flags_and_the_memory_set_the_size_of_the_cache():
    assert sized(64 * GIB) == (4096, 8192)
    assert sized(64 * GIB, 131072) == (16384, 131072)
    assert sized(64 * GIB, max_num_seqs=1) == (512, 8192)
    assert sized(3 * GIB) == (1024, 8192)
    assert sized(8 * GIB, gpu_memory_utilization=0.25) == (1024, 8192)
    assert sized(8 * GIB, kv_cache_memory_bytes=100 * MIB, max_model_len=-1) == (100, 1600)
    assert sized(8 * GIB, 100, num_gpu_blocks_override=2, block_size=128, kv_cache_memory_bytes=1) == (
        16,
        100,
    )


@pytest.mark.parametrize(
    ("memory", "settings", "message"),
    [
        (900 * MIB, {}, "smaller model"),
        (GIB, {}, "chunked prefill"),
        (GIB + 100 * MIB, {}, "lower --max-model-len"),
        (8 * GIB, {"num_gpu_blocks_override": 16}, "holds 256 tokens"),
        (8 * GIB, {"kv_cache_memory_bytes": 1, "max_model_len": -1}, "holds 0 tokens"),
        (8 * GIB, {"kv_cache_memory_bytes": 8 * GIB}, "lower --kv-cache-memory-bytes"),
    ],
)
def test_too_little_memory_is_refused_with_advice(memory, settings, message):
    with pytest.raises(SetupError, match=message):
        sized(memory, **settings)


def test_a_context_past_the_models_needs_consent(odd_model):
    with pytest.raises(SetupError, match="VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        start(odd_model, max_model_len=1025)
    engine = start(odd_model, max_model_len=1100, allow_long_max_model_len=True, num_gpu_blocks_override=69)
    assert len(run(engine, [request(0, tokens(1090), 10)])[0].tokens) == 10


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pod/memory.max": "1000000\n",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.max": "1000000\n",
            **{f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 3}" for i in range(6)},
        },
    ],
    ids=["cgroup v2", "cgroup v1", "hyperthreads"],
)
def test_a_containers_limits_set_the_threads_and_the_memory(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.default_threads(tmp_path), machine.total_memory(tmp_path)) == (3, 1_000_000)


def test_cores_are_grouped_with_their_siblings_and_ordered_by_numa_node(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(7)))
    files = {f"cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}
    for name, text in (files | {"node/node2/cpulist": "0,2,4,6", "node/node10/cpulist": "1,3,5,7"}).items():
        (path := tmp_path / "sys/devices/system" / name).parent.mkdir(parents=True)
        path.write_text(text)
    assert machine.physical_cores(tmp_path) == [[0, 4], [2, 6], [1, 5], [3]]


@pytest.mark.parametrize(("spare_threads", "binding"), [(0, "auto"), (0, "nobind"), (1, "auto")])
def test_workers_are_pinned_when_there_is_one_thread_for_each_core(
    odd_model, monkeypatch, spare_threads, binding
):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", binding)
    cores, allowed, before = (
        machine.physical_cores(),
        os.sched_getaffinity(0),
        set(os.listdir("/proc/self/task")),
    )
    engine = Engine(resolve({"model": odd_model, "threads": len(cores) + spare_threads}))
    workers = [sorted(os.sched_getaffinity(int(id))) for id in set(os.listdir("/proc/self/task")) - before]
    pinned = cores[1:] if binding == "auto" and not spare_threads else []
    assert sorted(own for own in workers if set(own) != allowed) == sorted(pinned)
    assert os.sched_getaffinity(0) == allowed and len(workers) >= engine.info.threads - 1


def test_binding_to_a_missing_core_is_refused(odd_model):
    with pytest.raises(SetupError, match="VLLM_CPU_OMP_THREADS_BIND"):
        start(odd_model, cores=(100_000,))


def test_memory_is_committed_as_it_is_used_and_logits_come_in_slices(tiny_model):
    before = psutil.Process().memory_info().rss
    engine = start(tiny_model, kv_cache_memory_bytes=GIB)
    [reply] = run(engine, [request(0, tokens(8000), 1, prompt_logprobs=1)])
    assert len(reply.prompt_logprobs) == 7999
    assert psutil.Process().memory_info().rss - before < 100 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can reset a process's peak.")
def test_a_large_tensor_is_not_resident_twice(tmp_path):
    config = toy_config(WIDE, vocab_size=2**19)
    table = {"model.embed_tokens.weight": np.zeros((2**19, 192), np.float16)}
    model = write_toy(tmp_path, config, toy_weights(toy_config(WIDE), dtype="float16") | table)
    Path("/proc/self/clear_refs").write_text("5")
    before = psutil.Process().memory_info().rss
    loaded = start(model, max_model_len=16).info.weight_bytes
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    (tmp_path / "model.safetensors").unlink()
    assert loaded > 192 * MIB and peak - before < loaded + 128 * MIB


@pytest.mark.parametrize("enabled", [True, False])
def test_a_terminal_sees_the_load_progress(odd_model, monkeypatch, enabled):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w", encoding="utf-8") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        start(odd_model, use_tqdm_on_load=enabled)
        print("end", file=stderr, flush=True)
        text = b""
        while b"end" not in text:
            text += shown.read(4096)
    assert (b"Loading weights" in text) == (b"100%" in text) == enabled
