"""What the cache manager holds, shares and evicts, with no model."""

import itertools

import pytest

from isoserve.config import pages_for
from isoserve.engine.kv_cache.layer_specs import max_pages_held
from isoserve.engine.kv_cache.prefix_tree import PrefixTree, Root
from isoserve.engine.kv_cache.sizing import blocks_per_request
from support.kv_cache import MODELS, check_bookkeeping, layout_of
from support.simulation import Simulation
from support.toys import tokens


def gemma3(num_layers, window):
    """The windows of Gemma 3's layers. Every sixth has full attention."""
    return [window if (layer + 1) % 6 else 0 for layer in range(num_layers)]


def test_layers_of_one_kind_share_page_tables_and_no_page_has_padding():
    layout = layout_of(gemma3(26, 512))
    assert [shape.layers for shape in layout.page_shapes] == [2]
    assert [(group.spec.window, group.tables) for group in layout.groups] == [
        (512, range(11)),
        (0, range(11, 13)),
    ]
    assert sorted(layout.addresses.values()) == [(table, layer) for table in range(13) for layer in range(2)]
    assert [layout.addresses[layer].table for layer in (5, 11, 17, 23)] == [11, 11, 12, 12]
    assert layout_of([0] * 26).num_tables == 1


def test_a_cache_that_holds_every_token_of_a_request_is_always_large_enough():
    cases = itertools.product(MODELS.values(), range(1, 200, 7), [1, 16, 2048], [1, 2, 8])
    for windows, length, max_step_tokens, num_shards in cases:
        needed = blocks_per_request([layout_of(windows)], length, max_step_tokens, num_shards)
        assert 1 <= needed <= -(-pages_for(length) // num_shards)


def test_keys_are_compared_and_not_just_hashed():
    class Colliding(tuple):
        def __hash__(self):
            return 0

    tree = PrefixTree(1)
    node = tree.find_or_add(Colliding((Root(None), b"100")))
    assert tree.find(Colliding((Root(None), b"100"))) is node
    for other in [(Root(None), b"200"), (Root(""), b"100"), (node, b"100")]:
        assert tree.find(Colliding(other)) is None


@pytest.mark.parametrize("model", MODELS)
def test_a_salt_keeps_caches_apart_and_a_hit_leaves_a_token_to_compute(model):
    sim = Simulation(windows=MODELS[model])
    for id, salt in enumerate([None, "x", "x", None, "y"]):
        sim.add(id, [100] * 64, 1, cache_salt=salt)
        sim.finish()
    assert [sequence.num_cached_tokens for sequence in sim.finished] == [0, 0, 48, 48, 0]


@pytest.mark.parametrize("max_step_tokens", [640, 2048])
@pytest.mark.parametrize("windows", [gemma3(26, 512), gemma3(62, 1024)], ids=["1B", "27B"])
def test_gemma_3_holds_under_a_quarter_of_its_pages_at_32768_tokens(windows, max_step_tokens):
    sim = Simulation(2048, windows, 32768, check=False, max_num_batched_tokens=max_step_tokens)
    sim.run(tokens(32700), 68)
    assert (
        sim.peak_pages <= max_pages_held(sim.cache.layout, 32768, max_step_tokens) < sim.cache.num_pages / 4
    )


@pytest.mark.parametrize("windows", [gemma3(6, 64), [64]], ids=["mixed", "window"])
class TestPrefixHitsInASmallCache:
    """The cache is too small to keep every layer's blocks for one request, so passed blocks get evicted."""

    @pytest.fixture
    def sim(self, windows):
        return Simulation(64, windows, check=False)

    def test_a_chats_next_turn_hits_at_the_end_of_the_reply(self, sim):
        first = sim.run(tokens(1500), 300)
        assert sim.run([*first.token_ids, 5, 6, 7]).num_cached_tokens == 1799 // 16 * 16

    def test_a_turn_that_rewrites_the_reply_hits_near_the_end_of_the_prompt(self, sim):
        sim.run(tokens(1500), 1200)
        assert sim.run(tokens(1480) + [201] * 40).num_cached_tokens == 1480 // 16 * 16

    def test_a_system_prompt_hits_once_a_request_has_branched_off_after_it(self, sim):
        system = tokens(320)
        hits = [sim.run(system + tokens(1200, seed)).num_cached_tokens for seed in range(1, 6)]
        assert hits == [0, 0, 320, 320, 320]
        check_bookkeeping(sim.cache)


@pytest.mark.parametrize("model", MODELS)
def test_with_room_to_spare_a_request_hits_wherever_it_branches_off(model):
    sim = Simulation(windows=MODELS[model])
    sim.run(tokens(400))
    for shared in (384, 16, 200, 90):
        assert sim.run(tokens(shared) + [201] * 20).num_cached_tokens == shared // 16 * 16


@pytest.mark.parametrize("model", MODELS)
def test_requests_that_arrive_together_compute_their_prefix_once(model):
    sim, num_tokens = Simulation(40, MODELS[model]), 0
    for id in range(4):
        sim.add(id, [*tokens(320), 201 + id], 1)
    while sim.scheduler.sequences:
        num_tokens += sum(span.num_tokens for span in sim.step())
    assert num_tokens == 320 + 4


def test_blocks_that_a_long_request_has_passed_do_not_evict_another_chat():
    sim = Simulation(64, [64], check=False)
    chat = sim.run(tokens(100), 20)
    sim.run(tokens(600, seed=1))
    sim.run(tokens(4000, seed=2))
    assert sim.run([*chat.token_ids, 5]).num_cached_tokens == 112
