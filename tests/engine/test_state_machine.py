"""The step loop, scheduler, cache manager and drafters under seeded runs of random operations.

A fake model stands in for the kernels. For each token it writes a hash of everything that decides the token's
keys and values, and in every step it checks each cache entry that attention would read.
ISOSERVE_LONG=1 makes 25 times as many runs.
"""

import itertools
import os
import random
from collections import Counter
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from isoserve.backends.recurrent import MAX_PENDING_TOKENS, NO_STATE, PLAN_SIZE
from isoserve.config import PAGE_SIZE, Config, Speculation
from isoserve.engine import engine as engine_module
from isoserve.engine.kv_cache import manager
from isoserve.engine.kv_cache.manager import CacheManager
from isoserve.engine.kv_cache.page_pool import PagePool
from isoserve.engine.kv_cache.sizing import blocks_per_request
from isoserve.engine.kv_cache.states import StateManager
from isoserve.engine.runner import Runner
from isoserve.engine.scheduler import Scheduler, SchedulerConfig
from isoserve.engine.sequence import Sequence
from isoserve.engine.speculation import ModelDrafter, NgramDrafter
from isoserve.request import Logprobs
from support.driver import Reply, request
from support.kv_cache import HYBRID_MODELS, MODELS, check_bookkeeping, layout_of, published_pages

MAX_MODEL_LEN = 128
NUM_RUNS = 600 if os.environ.get("ISOSERVE_LONG") else 36
# A cache salt and an adapter. Tenants must never share a page. A request's seed is its tenant's index.
TENANTS = [(None, None), ("x", None), (None, "x")]


def prefix_hashes(tenant, token_ids):
    """Returns a hash for each position, of the tenant and all the tokens up to there."""
    state = hash((tenant,))
    return [state := hash((state, token)) for token in token_ids]


def next_token(prefix_hash, is_draft_model=False):
    """Tokens are mostly zeros, so that n-gram drafts are often accepted. A draft model is sometimes wrong."""
    return int(prefix_hash % 7 == 0) ^ (is_draft_model and prefix_hash % 5 == 0)


def logprobs_report(token, prefix_hash):
    return [token], [prefix_hash % 1000], [1]


def expected_reply(each):
    """Returns the fake model's reply, computed without an engine."""
    tenant, token_ids = each.sampling.seed, list(each.prompt)
    for _ in range(each.sampling.max_tokens):
        token_ids.append(next_token(prefix_hashes(tenant, token_ids)[-1]))
    pairs = zip(token_ids[1:], prefix_hashes(tenant, token_ids), strict=False)
    logprobs, length = [Logprobs(*logprobs_report(*pair)) for pair in pairs], len(each.prompt)
    prompt_logprobs = logprobs[: length - 1] if each.sampling.prompt_logprobs is not None else None
    return Reply(token_ids[length:], logprobs[length - 1 :], prompt_logprobs, "length")


class FakeBatch:
    def __init__(self, num_slots, num_tables):
        self.tokens = np.zeros((num_slots, MAX_MODEL_LEN), np.int32)
        self.page_tables = np.zeros((num_slots, num_tables, PLAN_SIZE), np.int32)
        self.bindings = {}

    def bind(self, slot, sampling, prompt_length, mode, adapter):
        self.bindings[slot] = sampling.seed, prompt_length


class FakeProgram:
    def __init__(self, cache, is_draft_model):
        self.cache, self.is_draft_model = cache, is_draft_model
        self.entries = np.zeros((cache.num_pages, PAGE_SIZE), np.int64)
        # By state: how many tokens it has seen, and the hashes of the last of those and of the pending ones.
        self.states = {}

    def recur(self, plan, start, hashes, sources, written):
        """Checks one span's plan, and notes what it reads and writes."""
        (first, end), (source, position), target, *snapshots = plan[:PLAN_SIZE].reshape(-1, 2).tolist()
        assert (first, end) == (start, len(hashes)) and 0 <= end - target[1] <= MAX_PENDING_TOKENS
        if source == NO_STATE:
            assert start == 0
        else:
            seen, kept = self.states[source]
            assert (seen, kept[: start - seen + 1]) == (position, hashes[position - 1 : start]), (
                "a state holds other tokens"
            )
            sources.update([source] if source != target[0] else [])
        for index, (state, at) in enumerate([target, *snapshots]):
            if state != NO_STATE:
                assert state not in written and position <= at <= target[1]
                written[state] = at, hashes[at - 1 : at if index else end]

    def run(self, batch, rows, images=None):
        sampled, reports, reads, sources, written_states = [], {}, [], set(), {}
        unwritable = published_pages(self.cache)
        for slot, start, count, num_logits_rows in rows:
            (tenant, prompt_length), end = batch.bindings[slot], start + count
            hashes = prefix_hashes(tenant, batch.tokens[slot, :end].tolist())
            if self.cache.states:
                self.recur(
                    batch.page_tables[slot, self.cache.layout.state_table],
                    start,
                    hashes,
                    sources,
                    written_states,
                )
            for group in self.cache.layout.groups:
                first = max(0, start + 1 - group.spec.window) if group.spec.window else 0
                # `pages` and `contents` are indexed by page table and by visible position.
                positions, tables = np.arange(first, end), np.array(group.tables)[:, None]
                pages, offsets = (
                    batch.page_tables[slot, tables, positions // PAGE_SIZE],
                    positions % PAGE_SIZE,
                )
                contents = np.array(hashes[first:]) ^ tables

                written = set(pages[:, -count:].flat)
                assert not written & unwritable, "a shared page is written"
                unwritable |= written
                self.entries[pages[:, -count:], offsets[-count:]] = contents[:, -count:]
                reads.append((pages, offsets, contents))
            for position in range(end - num_logits_rows, end):
                if position + 1 < prompt_length:
                    sampled.append(int(batch.tokens[slot, position + 1]))
                else:
                    sampled.append(next_token(hashes[position], self.is_draft_model))
                reports[len(sampled) - 1] = logprobs_report(sampled[-1], hashes[position])
        if self.cache.states:
            published = {
                node.blocks[-1].pages[0] for node in self.cache.tree.nodes.values() if node.blocks[-1]
            }
            assert not written_states.keys() & (sources | published), "a shared state is written"
            self.states |= written_states
        for pages, offsets, contents in reads:
            assert (self.entries[pages, offsets] == contents).all(), (
                "a page is unwritten or holds other tokens"
            )
        return sampled, reports


def random_engine(seed, rng, monkeypatch):
    """Returns a real engine on fake models. Any 18 seeds in a row pair each model with each drafter."""
    chunked, num_shards = rng.random() < 0.8, rng.choice([1, 1, 2, 4])
    max_step_tokens = rng.choice([8, 20, 200]) if chunked else MAX_MODEL_LEN
    config = SchedulerConfig(
        max_num_seqs=rng.choice([1, 3, 8]),
        max_num_batched_tokens=max_step_tokens,
        long_prefill_token_threshold=rng.choice([0, 9]) if chunked else 0,
        enable_chunked_prefill=chunked,
        enable_prefix_caching=rng.random() < 0.9,
        by_priority=rng.random() < 0.4,
    )
    models, method = list((HYBRID_MODELS | MODELS).values()), ["none", "ngram", "draft_model"][seed % 3]
    layouts = [layout_of(models[seed // 3 % len(models)])]
    if method == "draft_model":
        layouts.append(layout_of(rng.choice(models), first_table=layouts[0].end_table))
    smallest = num_shards * blocks_per_request(layouts, MAX_MODEL_LEN, max_step_tokens, num_shards)
    num_blocks, num_states = rng.choice([smallest, 12, 40]), 2 * config.max_num_seqs + rng.choice([0, 0, 10])

    batch = FakeBatch(config.max_num_seqs, layouts[-1].end_table)
    caches = [CacheManager(layout, num_blocks, max_step_tokens, num_shards, num_states) for layout in layouts]
    runners = [
        Runner(batch, FakeProgram(cache, cache is not caches[0]), cache, "raw_logprobs") for cache in caches
    ]
    drafter = None
    if method == "ngram":
        drafter = NgramDrafter(Speculation())
    elif method == "draft_model":
        drafter = ModelDrafter(Speculation(), runners[1], 0.2, max_step_tokens)
    parts = SimpleNamespace(
        info=None,
        scheduler=Scheduler(config, *caches),
        runner=runners[0],
        drafter=drafter,
        rows_per_read=100,
        adapters=SimpleNamespace(find=lambda digest: digest),
        ranks=None,
        backend=None,
        pooler=None,
        plan=None,
        images=None,
    )
    monkeypatch.setattr(engine_module, "build", lambda config: parts)
    return engine_module.Engine(Config(model="none"))


class StateMachine:
    """Applies random operations to one engine, and checks the invariants after each."""

    def __init__(self, seed, monkeypatch):
        self.rng = random.Random(seed)
        self.engine = random_engine(seed, self.rng, monkeypatch)
        self.scheduler = self.engine.scheduler
        # By id: each unfinished request and its reply so far.
        self.unfinished, self.ids = {}, itertools.count()
        self.events = Counter()

    def add(self):
        rng, tenant = self.rng, self.rng.randrange(len(TENANTS))
        prompt = [bit for _ in range(6) for bit in [int(rng.random() < 0.2)] * 16][: rng.randint(1, 96)]
        salt, adapter = TENANTS[tenant]
        each = request(
            next(self.ids), prompt, rng.randint(0, 32), priority=rng.randrange(3), cache_salt=salt,
            adapter=adapter, seed=tenant, prompt_logprobs=rng.choice([None, None, 0]),
            group=rng.choice([None, 0, 0, 1]),
        )  # fmt: skip
        each = msgspec.structs.replace(each, audit=rng.random() < 0.1)
        self.unfinished[each.id] = each, Reply()
        self.engine.add(each)

    def abort(self):
        if self.unfinished:
            self.engine.abort(id := self.rng.choice(list(self.unfinished)))
            del self.unfinished[id]

    def resubmit(self):
        """Continues a request from its reply so far, as the engine client does after a restart."""
        if self.unfinished:
            each, reply = self.unfinished[self.rng.choice(list(self.unfinished))]
            self.engine.abort(each.id)
            self.engine.add(msgspec.structs.replace(each, output=list(reply.tokens)))

    def reset_prefix_cache(self):
        if self.engine.reset_prefix_cache(preempt_running=self.rng.random() < 0.5):
            assert not any(cache.tree.nodes for cache in self.scheduler.caches)

    def step(self):
        scheduler = self.scheduler
        first = min(scheduler.sequences.values(), key=lambda each: each.order, default=None)
        # The most urgent request must advance, unless it is waiting for the slots and pages of running ones.
        must_advance = first and (first.slot is not None or not scheduler.running)
        before = first and (first.num_computed_tokens, len(first.token_ids))
        step = self.engine.step()
        assert step.stats.rows <= scheduler.config.max_num_batched_tokens
        assert step.stats.rows or not first, "the engine stands still"
        if must_advance and first.request.id in scheduler.sequences:
            assert (first.num_computed_tokens, len(first.token_ids)) > before, (
                "the most urgent request starves"
            )
        self.events.update(
            preemptions=step.stats.preemptions,
            accepted_draft_tokens=step.stats.accepted_tokens,
            rejected_draft_tokens=step.stats.draft_tokens - step.stats.accepted_tokens,
        )
        for output in step.outputs:
            each, reply = self.unfinished[output.id]
            reply.take(output)
            if output.finish_reason:
                assert reply == expected_reply(each)
                assert not (each.audit and reply.cached_tokens)
                self.events.update(replies=1, cached_tokens=reply.cached_tokens)
                del self.unfinished[output.id]

    def check_invariants(self):
        scheduler = self.scheduler
        for cache in scheduler.caches:
            check_bookkeeping(cache)
            assert cache.allocations.keys() <= set(scheduler.running)
        slots = [sequence.slot for sequence in scheduler.running] + scheduler._free_slots
        assert sorted(slots) == list(range(scheduler.config.max_num_seqs))
        assert scheduler.sequences.keys() == self.unfinished.keys()

    def run(self):
        """Returns how often each kind of event happened."""
        operations = [self.step, self.add, self.abort, self.resubmit, self.reset_prefix_cache]
        for operation in self.rng.choices(operations, [80, self.rng.choice([5, 15]), 2, 2, 1], k=400):
            operation()
            self.check_invariants()
        # Each step computes a token of some request, and none needs more than this however it is preempted.
        for _ in range(len(self.unfinished) * MAX_MODEL_LEN * 4):
            if not self.unfinished:
                break
            self.step()
        self.check_invariants()
        assert not self.engine.busy and not self.scheduler.audits
        assert not any(cache.usage for cache in self.scheduler.caches)
        return self.events


def test_no_page_is_lost_or_misread_and_no_request_starves(monkeypatch):
    events = sum((StateMachine(seed, monkeypatch).run() for seed in range(NUM_RUNS)), Counter())
    assert len(events) == 5 and min(events.values()) > 50, events


def leak_unpublished_blocks(monkeypatch):
    release = PagePool.release
    monkeypatch.setattr(
        PagePool, "release", lambda self, block, **how: block.node and release(self, block, **how)
    )


def ignore_the_parent_in_keys(monkeypatch):
    key = Sequence.block_key
    monkeypatch.setattr(Sequence, "block_key", lambda self, parent, index: key(self, self.root, index))


def publish_before_computing(monkeypatch):
    commit = CacheManager.commit

    def faulty(self, sequence, num_computed_tokens):
        commit(
            self, sequence, min(len(sequence.token_ids), self.allocations[sequence].num_blocks * PAGE_SIZE)
        )

    monkeypatch.setattr(CacheManager, "commit", faulty)


def preempt_the_oldest(monkeypatch):
    monkeypatch.setattr(Scheduler, "preempt", lambda self: self._requeue(self.running[0], hold=False))


def release_a_visible_block(monkeypatch):
    lookback = manager.num_lookback_blocks
    monkeypatch.setattr(manager, "num_lookback_blocks", lambda spec: max(1, lookback(spec) - 1))


def keep_passed_blocks(monkeypatch):
    monkeypatch.setattr(CacheManager, "_release_passed_blocks", lambda *_: None)


def apply_draft_tokens_to_the_state(monkeypatch):
    plan = StateManager.plan
    monkeypatch.setattr(
        StateManager, "plan", lambda self, sequence, start, _, end: plan(self, sequence, start, end, end)
    )


def let_go_of_a_snapshot_before_it_is_read(monkeypatch):
    resume = StateManager.resume
    monkeypatch.setattr(
        StateManager,
        "resume",
        lambda self, each, state, at: (resume(self, each, state, at), self.pool.release(state)),
    )


@pytest.mark.parametrize(
    "plant",
    [
        leak_unpublished_blocks,
        ignore_the_parent_in_keys,
        publish_before_computing,
        preempt_the_oldest,
        release_a_visible_block,
        keep_passed_blocks,
        apply_draft_tokens_to_the_state,
        let_go_of_a_snapshot_before_it_is_read,
    ],
)
def test_the_state_machine_finds_a_planted_fault(monkeypatch, plant):
    plant(monkeypatch)
    with pytest.raises((AssertionError, IndexError)):  # A state that runs ahead may leave its table.
        for seed in range(36):
            StateMachine(seed, monkeypatch).run()
