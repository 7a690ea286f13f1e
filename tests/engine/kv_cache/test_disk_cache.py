"""The prefix cache on disk: what it keeps, and that no state of the disk changes or fails a reply."""

import errno
import hashlib
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from isoserve.config import Speculation
from isoserve.config.resolve import resolve
from isoserve.engine.kv_cache import disk_cache
from isoserve.engine.kv_cache.disk_store import DiskStore
from isoserve.errors import SetupError
from support.driver import INSTRUCTION_SETS, Reply, cold, request, run, start
from support.harness import Server, bits, gone, wait_for
from support.mix import random_requests, write_adapters
from support.toy_families import write_family
from support.toys import ODD, tokens, toy_config, toy_weights, write_toy

PROMPT = request(0, tokens(200), 20)


def settle(engine):
    """Wait for the engine's writes."""
    engine.scheduler.disk_cache._writer.submit(int).result()


def ask(model, folder, requests=(PROMPT,), **settings):
    """Answer the requests on a new engine, and wait until it has saved them."""
    engine = start(model, disk_cache_dir=str(folder), **settings)
    replies = run(engine, requests)
    settle(engine)
    return replies


def entries(folder):
    """Return the files, the most recently used first."""
    return sorted(Path(folder).glob("isoserve-prefixes-*/*"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def expected(odd_model):
    return cold(start(odd_model), [PROMPT])


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {}),
        ("gemma3", {"sliding_window": 45}, {"kv_cache_dtype": "fp8"}),
        ("deepseek_v3", {}, {"dtype": "float16"}),
        ("gemma3", {"sliding_window": 20}, {"tensor_parallel_size": 2}),
        ("deepseek_v3", {}, {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}),
        ("gemma4", {}, {}),
        ("deepseek_v32", {}, {"kv_cache_dtype": "fp8"}),
        ("qwen3_5", {}, {}),
        ("nemotron_h", {}, {"tensor_parallel_size": 2}),
    ],
)
def test_a_new_engine_loads_the_prompt_and_the_reply(tmp_path, monkeypatch, family, changes, settings):
    monkeypatch.setattr(disk_cache, "MAX_READ_BYTES", 30_000)
    model = write_family(tmp_path / "model", family, **changes)
    [first] = ask(model, tmp_path, **settings)
    turn = request(1, PROMPT.prompt + first.tokens + tokens(5), 8)
    engine = start(model, disk_cache_dir=str(tmp_path), **settings)
    for page in range(40):
        engine.runner.program.poison(page)
    [reply] = run(engine, [turn])
    assert (first.cached_tokens, reply.cached_tokens) == (0, 208)
    assert [first, reply] == cold(engine, [PROMPT, turn])


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_on_engines_that_share_a_small_folder_equals_cold(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(disk_cache, "MAX_READ_BYTES", rng.choice([1, 40_000]))
    monkeypatch.setattr(disk_cache, "MAX_QUEUED_BYTES", rng.choice([40_000, 2**28]))
    model = write_family(tmp_path / "model", *(["gemma3"] if seed % 2 else ["llama"]))
    requests = random_requests(rng, 30, 12)
    expected = cold(start(model, max_model_len=320), requests)
    engines = [
        start(
            model,
            max_model_len=320,
            num_gpu_blocks_override=24,
            max_num_seqs=4,
            max_num_batched_tokens=rng.choice([37, 64, 2048]),
            speculation=Speculation(method, model),
            disk_cache_dir=str(tmp_path),
            disk_cache_bytes=600_000,
        )
        for method in ("ngram", "draft_model")
    ]
    queues, replies = [requests[::-1], requests[:]], [[Reply() for _ in requests] for _ in engines]
    while any(queues) or any(engine.busy for engine in engines):
        engine, queue, own = rng.choice(list(zip(engines, queues, replies, strict=True)))
        if queue and rng.random() < 0.3:
            engine.add(queue.pop())
        if engine.scheduler.running and rng.random() < 0.03:
            engine.scheduler.preempt()
        for output in engine.step().outputs:
            own[output.id].take(output)
    assert replies == [expected, expected]
    assert not any(
        engine.scheduler.cache.usage or engine.scheduler.disk_cache._progress for engine in engines
    )


def test_blocks_that_memory_has_evicted_come_from_the_disk(odd_model, tmp_path, expected):
    engine = start(odd_model, disk_cache_dir=str(tmp_path), max_model_len=256, num_gpu_blocks_override=16)
    run(engine, [PROMPT]), run(engine, [request(1, tokens(250, seed=1), 1)]), settle(engine)
    stats = []
    [reply] = run(engine, [PROMPT], stats)
    assert [reply] == expected and reply.cached_tokens == 192
    assert sum(step.rows for step in stats) == 8 + 19


def test_another_model_adapter_salt_or_arrangement_is_a_miss(odd_model, tmp_path):
    ask(odd_model, tmp_path)
    other = write_toy(tmp_path / "other", toy_config(ODD), toy_weights(toy_config(ODD), seed=1))
    assert ask(other, tmp_path)[0].cached_tokens == 0
    assert ask(odd_model, tmp_path, kv_cache_dtype="float16")[0].cached_tokens == 0
    assert ask(odd_model, tmp_path, tensor_parallel_size=2)[0].cached_tokens == 0
    if len(INSTRUCTION_SETS) > 1:
        assert ask(odd_model, tmp_path, isa="portable")[0].cached_tokens == 0
    for cached_tokens in (0, 192):
        engine = start(odd_model, disk_cache_dir=str(tmp_path), enable_lora=True)
        changes = [{"adapter": engine.load_adapter(each)} for each in write_adapters(tmp_path, odd_model)]
        for change in [*changes, {"cache_salt": "None"}, {"cache_salt": "é\ud800"}]:
            assert run(engine, [msgspec.structs.replace(PROMPT, **change)])[0].cached_tokens == cached_tokens
        settle(engine)


def test_an_audit_neither_reads_nor_writes(odd_model, tmp_path):
    audit = msgspec.structs.replace(PROMPT, audit=True)
    ask(odd_model, tmp_path, [audit])
    assert not entries(tmp_path)
    ask(odd_model, tmp_path)
    assert ask(odd_model, tmp_path, [audit])[0].cached_tokens == 0


def flip(place):
    def damage(data, other):
        data[place] ^= 1
        return data

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        flip(11),
        flip(20),
        flip(50),
        flip(110),
        flip(-1),
        lambda data, other: data[:-1],
        lambda data, other: b"",
        lambda data, other: other,
    ],
    ids=["version", "previous key", "token ids", "checksum", "pages", "cut short", "empty", "another entry"],
)
def test_a_damaged_entry_is_a_miss_and_is_written_again(odd_model, tmp_path, expected, damage):
    ask(odd_model, tmp_path)
    files = entries(tmp_path)
    for file in files[5:]:
        file.write_bytes(damage(bytearray(file.read_bytes()), files[0].read_bytes()))
    for cached_tokens in (5 * 16, 192):
        [reply] = ask(odd_model, tmp_path)
        assert [reply] == expected and reply.cached_tokens == cached_tokens


def test_the_limit_removes_the_least_recently_used_and_a_prefix_outlives_its_end(odd_model, tmp_path):
    ask(odd_model, tmp_path)
    [folder], entry_bytes = tmp_path.iterdir(), -(-entries(tmp_path)[0].stat().st_size // 4096) * 4096
    (folder / "notes.txt").write_text("This isn't an entry.")
    abandoned = folder / f"{'0' * 16}-{'0' * 64}.temporary"
    abandoned.write_bytes(bytes(entry_bytes)), os.utime(abandoned, (0, 0))
    engine = start(odd_model, disk_cache_dir=str(tmp_path), disk_cache_bytes=20 * entry_bytes)
    hot, others = request(1, tokens(100, seed=9), 2), [request(2, tokens(70, seed), 2) for seed in (1, 2, 3)]
    for each in others:
        # After its first turn the hot prompt is served from memory, which counts as a use.
        run(engine, [hot]), run(engine, [each]), settle(engine)
    assert len(entries(tmp_path)) == 21 and (folder / "notes.txt").exists() and not abandoned.exists()
    assert [ask(odd_model, tmp_path, [each])[0].cached_tokens for each in (hot, PROMPT)] == [96, 32]


def test_blocks_in_memory_are_saved_again_if_the_folder_is_deleted(odd_model, tmp_path):
    engine = start(odd_model, disk_cache_dir=str(tmp_path / "cache"))
    run(engine, [PROMPT]), settle(engine)
    shutil.rmtree(tmp_path / "cache")
    run(engine, [request(1, [*PROMPT.prompt, *tokens(40)])]), settle(engine)
    assert ask(odd_model, tmp_path / "cache")[0].cached_tokens == 192


def test_a_reset_deletes_only_this_models_entries(odd_model, wide_model, tmp_path):
    ask(odd_model, tmp_path), ask(wide_model, tmp_path)
    engine = start(odd_model, disk_cache_dir=str(tmp_path))
    assert engine.reset_prefix_cache() and len(entries(tmp_path)) == 13
    assert run(engine, [request(0, PROMPT.prompt[:100], 1)])[0].cached_tokens == 0
    settle(engine)
    assert [ask(model, tmp_path)[0].cached_tokens for model in (odd_model, wide_model)] == [96, 192]


def test_a_full_disk_costs_one_warning(odd_model, tmp_path, expected, monkeypatch, caplog):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "replace", fail)
    assert ask(odd_model, tmp_path) == expected
    assert not entries(tmp_path) and caplog.text.count("No space left") == 1


@pytest.mark.parametrize("method", ["touch", "read", "write"])
def test_a_disk_that_hangs_holds_up_no_step(odd_model, tmp_path, expected, monkeypatch, method):
    if method != "write":
        ask(odd_model, tmp_path)
    released, working = threading.Event(), getattr(DiskStore, method)
    monkeypatch.setattr(DiskStore, method, lambda *arguments: released.wait() and working(*arguments))
    monkeypatch.setattr(disk_cache, "MAX_QUEUED_BYTES", 1)
    monkeypatch.setattr(disk_cache, "DEADLINE_SECONDS", 0.2)
    engine = start(odd_model, disk_cache_dir=str(tmp_path))
    try:
        assert run(engine, [PROMPT]) == expected
        stats = []
        run(engine, [request(1, tokens(100, seed=1))], stats)
        # Only the first request waits to find that the reader is stuck.
        assert method == "write" or all(step.rows for step in stats)
        assert len(engine.scheduler.disk_cache._queued_keys) == (method == "write")
        assert method != "write" or not engine.reset_prefix_cache()
    finally:
        released.set()


def test_only_the_owner_can_read_the_entries(odd_model, tmp_path):
    folder = tmp_path / f"isoserve-prefixes-{os.geteuid()}"
    folder.mkdir(), folder.chmod(0o777)
    ask(odd_model, tmp_path)
    assert {path.stat().st_mode & 0o777 for path in entries(tmp_path)} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.rename(tmp_path / "elsewhere"), folder.symlink_to(tmp_path / "elsewhere")
    for unusable in (tmp_path, Path(odd_model, "config.json")):
        with pytest.raises(SetupError, match="--disk-cache-dir"):
            start(odd_model, disk_cache_dir=str(unusable))


@pytest.mark.parametrize(
    "flags", [{"disk_cache_bytes": "1G"}, {"disk_cache_dir": "cache", "enable_prefix_caching": False}]
)
def test_flags_that_would_do_nothing_are_refused(flags):
    with pytest.raises(SetupError, match="--disk-cache-dir"):
        resolve({"model": "m", **flags})


def test_a_server_loads_what_its_crashed_engine_saved_and_verify_leaves_that_alone(odd_model, tmp_path):
    flags = ["--skip-tokenizer-init", "--disk-cache-dir", str(tmp_path), "--max-model-len", "256"]
    with Server(odd_model, *flags, "--enable-prompt-tokens-details") as server:
        first = server.complete(tokens(200), max_tokens=4, logprobs=2, seed=1)
        wait_for(lambda: sum("." not in name for name in os.listdir(next(tmp_path.iterdir()))) == 12)
        (crashed := server.engine()).kill()
        wait_for(lambda: gone(crashed))
        second = server.complete(tokens(200), max_tokens=4, logprobs=2, seed=1)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
    assert bits(first["choices"][0]) == bits(second["choices"][0])
    before = entries(tmp_path)
    subprocess.run([sys.executable, "-m", "isoserve", "verify", odd_model, *flags], check=True)
    assert entries(tmp_path) == before


def test_entries_are_those_of_version_1(odd_model, tmp_path):
    """Users keep these files. Any other names or bytes need a new version."""
    ask(odd_model, tmp_path, [request(0, tokens(40), 1, cache_salt="salt")], isa="portable")
    digest = hashlib.sha256(b"".join(file.name.encode() + file.read_bytes() for file in entries(tmp_path)))
    assert digest.hexdigest()[:16] == "f45c6f897c6c7c62"


@pytest.mark.parametrize("damaged", range(4))
def test_a_hybrid_model_starts_again_if_a_block_or_its_snapshot_is_damaged(tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(disk_cache, "MAX_READ_BYTES", 3000)
    model, each = write_family(tmp_path / "model", "qwen3_5"), request(0, tokens(60), 2)
    [first] = ask(model, tmp_path, [each])
    files = sorted(entries(tmp_path), key=lambda file: (file.stat().st_size, -file.stat().st_mtime_ns))
    assert len(files) == 4
    files[damaged].write_bytes(files[damaged].read_bytes()[:-1])
    for cached_tokens in (0, 48):
        [reply] = ask(model, tmp_path, [each])
        assert reply == first and reply.cached_tokens == cached_tokens
