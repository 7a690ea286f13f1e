"""The native module refuses what would take a kernel out of bounds. Each case breaks one valid call."""

import gc
import mmap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fields

import numpy as np
import pytest

from isoserve.backends.cpu import kernels
from isoserve.request import Sampling
from support.toys import normal_sampler

native = kernels.load(kernels.instruction_sets()[0])
Dtype, Format, Activation = native.Dtype, native.Format, native.Activation
DEVICE, ARENA = native.Device(1), native.Arena()
VOCAB, WIDTH, ROWS, LENGTH, PAGES = 96, 32, 8, 32, 2
NAN, HUGE = float("nan"), 2**31 - 1


def part(rows=WIDTH, inputs=WIDTH):
    return normal_sampler(0)(0.3, rows, inputs).view(np.uint8), Dtype.float32, False, None, None


def codes(width=WIDTH // 2, scales=(4, 1), zeros=(4, 1), dtypes=("u1", "f4", "u1")):
    first, *rest = (
        shape and np.ones(shape, dtype)
        for shape, dtype in zip([(4, width), scales, zeros], dtypes, strict=True)
    )
    return {"parts": [(first, Dtype.float32, False, *rest)], "format": Format.int4, "groups_per_scale": 1}


def matrix(rows=WIDTH, width=WIDTH, **changes):
    sound = dict(device=DEVICE, arena=ARENA, parts=[part(rows, width)], inputs=width, format=Format.float32)
    sound |= dict(groups_per_scale=0, table=None, steps=1, order=None, gate=Activation.none, bias=None)
    return native.Matrix(**sound | changes)


def norm(width=WIDTH, dtype="f4"):
    return Fields(weight=np.ones(width, dtype), epsilon=1e-5, bias=None, centered=False)


def cache(layers=1, heads=1, size=WIDTH, latent=0, pages=PAGES, part=0, parts=1):
    return native.Cache(native.CacheShape(layers, heads, size, Dtype.float32, latent), pages, part, parts)


def shared_memory(ranks):
    return np.frombuffer(mmap.mmap(-1, native.Exchange.bytes_needed(ranks)), np.uint8)


def gather(sends=((1, 0, 8),), receives=((1, 8, 8),), widest=8, exchange=None):
    routes = Fields(sends=sends, receives=receives, widest=widest, overlays=False)
    return native.Gather(exchange or native.Exchange(0, 2, shared_memory(2), None), routes)


def spec(**changes):
    sound = dict(table=0, layer=0, scale=0.2, window=0, query_norm=None, key_norm=None, interleaved=False)
    return Fields(**sound | dict(selected=False, sinks=None, sees_ahead=False) | changes)


def routing(**changes):
    sound = dict(
        top=1, sigmoid=False, bias=None, groups=1, top_groups=1, group_top=1, normalize=True, scale=1
    )
    return Fields(**sound | dict(expert_scales=None) | changes)


class Columns:
    """Stands for a view of a new tensor, in whichever program takes it."""

    def __init__(self, count=WIDTH, first=0, of=None):
        self.count, self.first, self.of = count, first, of or first + count

    def of_program(self, program):
        return program.tensor(self.of).columns(self.first, self.count)


X, NONE, SQUARE, TABLE = Columns(), native.Tensor(), matrix(), matrix(VOCAB)
# The arguments of each operation, in order.
SOUND = {
    "embed": dict(table=TABLE, first=0, vocabulary=VOCAB, scale=1.0, output=X),
    "rope_cos_sin": dict(frequencies=[0.1] * 16, scale=1.0, output=X),
    "linear": dict(matrix=SQUARE, input=X, output=X, residual=X, norm=norm(), logits_rows_only=False),
    "per_head": dict(matrices=[SQUARE] * 2, input=Columns(64), output=Columns(64), logits_rows_only=False),
    "add_normed": dict(input=X, output=X, residual=X, norm=norm(), logits_rows_only=False),
    "experts": dict(
        gate_ups=[SQUARE] * 2, downs=[SQUARE] * 2, routing=routing(), input=X, logits=Columns(2), output=X,
        residual=X, norm=norm(), hidden=WIDTH, first=0, gather=native.Gather(), logits_rows_only=False,
    ),
    "attention": dict(
        cache=cache(), spec=spec(), count=1, queries=X, keys=X, values=X, absorbed=NONE, cos_sin=X, output=X,
        logits_rows_only=False,
    ),
    "join_pieces": dict(
        cache=cache(parts=2), window=0, scale=1, pieces=Columns(68), output=X, logits_rows_only=False
    ),
    "place_images": dict(rows=X, first_column=0, adds=False),
    "select_logits_rows": dict(input=X, output=X),
    "sample": dict(head=TABLE, first=0, input=X, norm=norm(), gather=native.Gather(), chooses=True),
    "collective": dict(how=gather(), source=Columns(8), target=Columns(16), logits_rows_only=False),
}  # fmt: skip


def record(program, name, **changes):
    values = (SOUND[name] | changes).values()
    getattr(program, name)(*(x.of_program(program) if isinstance(x, Columns) else x for x in values))


def program_of(*names):
    program = native.Program(DEVICE, ROWS)
    for name in names:
        record(program, name)
    return program


def bound_slots(prompt=4, **sampling):
    tokens, pages = np.zeros((2, LENGTH), np.int32), np.zeros((2, 1, PAGES), np.int32)
    slots = native.Slots(tokens, pages)
    slots.bind(0, Sampling(max_tokens=1, **sampling), prompt, False, False)
    return slots, tokens[0], pages[0, 0]


def step(spans=((0, 0, 4, 1),), adapters=(), token=(0, 0), page=0, images=(), **sampling):
    slots, tokens, pages = bound_slots(**sampling)
    tokens[token[0]], pages[0] = token[1], page
    return program_of(*list(SOUND)[:-1]).run(slots, spans, adapters, *images)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: native.multiply(DEVICE, TABLE, x, x[:2], None, None),
        lambda x: native.multiply(DEVICE, SQUARE, x, x, None, norm(31)),
        lambda x: native.normalize(DEVICE, x, norm(), 2, x),
        lambda x: native.gate(DEVICE, x[:2], x, WIDTH, native.Activation.gelu, x),
        lambda x: native.attend(DEVICE, x, None, 1, 8, 1.0, [(1, 4, 0, 4)], x),
        lambda x: native.attend(DEVICE, x, None, 1, 8, 1.0, [(0, 4, 0, 5)], x),
        lambda x: native.attend(DEVICE, x, None, 2, 8, 1.0, [], x),
    ],
)
def test_a_towers_arrays_must_fit(call):
    with pytest.raises(ValueError):
        call(np.zeros((4, WIDTH), "f4"))


def test_the_valid_calls_are_accepted():
    program_of(*SOUND)
    assert matrix(**codes()).outputs == 4
    assert step(allowed_token_ids=(VOCAB - 1,), history=(-1, 3), history_weights=(1, 1))[0] == [VOCAB - 1]
    assert step(prompt=5, token=(4, VOCAB - 1))[0] == [VOCAB - 1]


def test_a_step_checks_only_the_page_table_entries_that_its_window_sees():
    def run(start, **changes):
        program = program_of("embed")
        record(program, "attention", spec=spec(window=2, **changes))
        slots, _, pages = bound_slots()
        pages[0] = -1
        return program.run(slots, [(0, start, 1, 0)], [])

    assert run(17) == ([], {})
    with pytest.raises(ValueError, match="a page is out of range"):
        run(16)
    with pytest.raises(ValueError, match="a page table is out of range"):
        run(17, table=1)


def cases(table):
    """From a row of cases for each message."""
    return [(message, case) for message, row in table.items() for case in row]


LEVELS = np.linspace(-1, 1, 16, dtype=np.float32)
MATRICES = {
    "empty": [{"parts": []}, {"inputs": 0}, {"inputs": HUGE}, {"rows": 0}],
    "groups_per_scale": [
        {"groups_per_scale": -1}, {"groups_per_scale": 1}, {"format": Format.float8},
        codes() | {"groups_per_scale": HUGE},
    ],
    "table": [
        {"table": LEVELS[:5]}, {"format": Format.table, "groups_per_scale": 1}, {"steps": 0},
        codes(zeros=None),
        {"format": Format.int_table, "groups_per_scale": 1, "table": LEVELS, "steps": 200},
    ],
    "wrong shape": [{"inputs": 33}, codes(15), codes(scales=(3, 1)), codes(zeros=(4, 2))],
    "bias": [{"bias": np.ones(31, "f4")}],
    "gated": [{"gate": Activation.silu}, {"gate": Activation.silu, "parts": [part(), part(8)]}],
    "order": [{"order": np.arange(*ends, dtype="i4")} for ends in [(31,), (1, 33), (-1, 31)]],
    "dtype": [
        {"bias": np.ones(32)}, {"order": np.arange(32.0)}, codes(dtypes=("f4", "f4", "u1")),
        codes(dtypes=("u1", "f2", "u1")), codes(dtypes=("u1", "f4", "i4")),
    ],
    "incompatible": [{"device": None}, {"arena": None}, {"parts": [None]}, {"bias": np.ones((1, 32), "f4")}],
}  # fmt: skip


@pytest.mark.parametrize(("message", "changes"), cases(MATRICES))
def test_an_invalid_matrix_is_refused(message, changes):
    with pytest.raises((ValueError, TypeError), match=message):
        matrix(**changes)


def test_a_strided_array_is_read_correctly():
    def logits(bias):
        program = program_of("embed")
        record(program, "sample", head=matrix(VOCAB, bias=bias))
        return program.run(bound_slots(logprobs=VOCAB)[0], [(0, 0, 4, 1)], [])

    strided = normal_sampler(1)(1, 2 * VOCAB)[::2]
    assert logits(strided) == logits(strided.copy())


OPERATIONS = {
    "embed": [
        {"first": -1}, {"first": 1}, {"vocabulary": VOCAB + 1}, {"table": None, "vocabulary": 0},
        {"output": Columns(first=1)}, {"table": matrix(order=np.arange(32, dtype="i4"))},
    ],
    "rope_cos_sin": [{"frequencies": [0.1] * 17}],
    "linear": [{"norm": norm(31)}, {"norm": norm(0)}, {"norm": norm(dtype="f8")}, {"matrix": TABLE}],
    "per_head": [{"matrices": []}, {"matrices": [SQUARE, None]}, {"matrices": [SQUARE] * 4}],
    "add_normed": [
        dict(input=Columns(8), output=Columns(8, of=32), residual=Columns(8), norm=norm(8)),
    ],
    "experts": [
        {"gate_ups": []}, {"downs": [SQUARE]}, {"gate_ups": [SQUARE, None]}, {"downs": [None, SQUARE]},
        {"downs": [SQUARE, TABLE]}, {"hidden": 31}, {"first": -1}, {"first": 1}, {"gather": gather(widest=1)},
        *({"routing": routing(**{name: value})} for name in ("top", "groups", "top_groups", "group_top")
          for value in (-1, 0, 3)),
        {"routing": routing(bias=np.ones(3, "f4"))}, {"routing": routing(bias=np.ones(2))},
    ],
    "attention": [
        {"spec": spec(layer=1)}, {"spec": spec(layer=-1)}, {"spec": spec(window=-1)}, {"count": 0},
        {"count": 2**27 + 1}, {"spec": spec(key_norm=norm(31))}, {"absorbed": X}, {"cache": cache(heads=2)},
        {"cache": cache(latent=16)}, {"cache": cache(parts=2)}, {"spec": spec(layer="0")},
        {"spec": spec(table=-1)},
    ],
    "join_pieces": [{"window": -1}, {"cache": cache(parts=4)}],
    "sample": [{"head": None}, {"head": SQUARE}, {"first": -1}, {"first": 1}, {"gather": gather(widest=1)}],
    "collective": [
        {"how": native.Gather()}, {"how": gather(widest=0)}, {"how": gather(widest=HUGE)},
        {"how": gather(sends=[(1, 0, 6), (1, 2, 6)])},
        *({"how": gather(**{side: [route]})} for side in ("sends", "receives")
          for route in [(2, 0, 8), (-1, 0, 8), (1, -1, 8), (1, 9, 8), (1, 0, 0), (1, HUGE, 8)]),
    ],
}  # fmt: skip


@pytest.mark.parametrize(("name", "changes"), cases(OPERATIONS))
def test_an_invalid_operation_is_refused(name, changes):
    program = program_of("embed", "linear")
    with pytest.raises((ValueError, TypeError)) as caught:
        record(program, name, **changes)
    assert "incompatible" not in str(caught.value)


@pytest.mark.parametrize("name", SOUND)
def test_a_short_or_foreign_tensor_and_a_missing_object_are_refused(name):
    program, other = program_of("embed", "linear"), native.Program(DEVICE, 1)
    for key, value in SOUND[name].items():
        if isinstance(value, Columns):
            with pytest.raises(ValueError, match="not this program's"):
                record(program, name, **{key: value.of_program(other)})
            # Rows of any width can take images, whose own width each step checks.
            if name != "place_images":
                with pytest.raises(ValueError):
                    record(program, name, **{key: Columns(value.count - 1)})
        if key != "table" and (key, name) not in {("norm", "linear"), ("norm", "experts")}:
            with pytest.raises((TypeError, ValueError)):
                record(program, name, **{key: None})


def naming(id):
    """Each way that a sampler can name a token."""
    return [
        {"logit_bias": {id: 1.0}}, {"allowed_token_ids": (0, id)}, {"bad_words": ((id,),)},
        {"stop_token_ids": (id,), "min_tokens": 1}, {"ignored_eos_token_ids": (id,), "min_tokens": 1},
        {"logprob_token_ids": (id,), "logprobs": 1}, {"history": (id,), "history_weights": (1,)},
    ]  # fmt: skip


def images(row, rows=4, width=WIDTH):
    return {"images": (np.array([row] * rows, "i4"), np.zeros((1, width), "f4"))}


STEPS = {
    "image": [
        images([2, 0, 0, 0, 0]), images([-1, 0, 0, 0, 0]), images([0, HUGE, 0, 0, 0]), images([0, 0, 0, 0,
        1]),
        images([0] * 4), images([0] * 5, rows=3), images([1, 0, 0, 0, 0], width=WIDTH - 1),
    ],
    "slot": [{"spans": [(slot, 0, 4, 1)]} for slot in (-1, 1, 2)],
    "span": [
        *({"spans": [(0, *span)]} for span in [(-1, 4, 1), (0, 0, 0), (30, 3, 1), (HUGE, 1, 1), (0, 9, 1)]),
        {"spans": [(0, 0, 4, 5)]}, {"spans": [(0, 0, 4, -1)]}, {"spans": [(0, 0, 5, 1)] * 2},
        {"adapters": [None, None]},
    ],
    "a token is": [
        {"token": (3, -1)}, {"token": (3, VOCAB)}, {"token": (4, VOCAB), "prompt": 5},
        *({"token": (1, VOCAB), "spans": [(0, 3, 1, 1)], "prompt": 1, f"{kind}_penalty": 0.5}
          for kind in ("repetition", "frequency", "presence")),
    ],
    "page": [{"page": -1}, {"page": PAGES}],
    "prompt": [{"prompt": -1}, {"prompt": LENGTH + 1}],
    "token id": naming(VOCAB) + naming(-2),
    "logprobs": [{"logprobs": -1}, {"prompt_logprobs": -1}],
    "top_p": [
        *({name: value} for name in ("temperature", "top_p", "min_p") for value in (-1, NAN)),
        {"top_p": 2}, {"min_p": 2},
    ],
    "penalty": [{"repetition_penalty": NAN}, {"frequency_penalty": 1e39}, {"presence_penalty": NAN}],
    "bias": [{"logit_bias": {0: NAN}}],
    "bad word": [{"bad_words": ((),)}],
    "history": [{"history": (1,)}],
    "wrong type": [{"seed": 2**63}, {"top_k": None}],
}  # fmt: skip


@pytest.mark.parametrize(("message", "changes"), cases(STEPS))
def test_an_invalid_step_is_refused(message, changes):
    with pytest.raises((ValueError, TypeError), match=message):
        step(**changes)


def table(*shape, dtype="i4"):
    return np.zeros(shape, dtype)


MASKS = table(1, 3, dtype="u4")
CALLS = {
    "thread": [(native.Device, 0), (native.Device, -1)],
    "needs a row": [(native.Program, DEVICE, 0)],
    "width": [(program_of().tensor, -1), (program_of().tensor, HUGE)],
    "columns": [(program_of().tensor(32).columns, *cut) for cut in [(-1, 1), (0, -1), (1, 32), (HUGE, HUGE)]],
    "vocabulary": [(record, program_of(), "sample")],
    "router": [(record, program_of(), "experts")],
    "layers or heads": [(cache, 0), (cache, 1, 0), (cache, 2**16, 2**16)],
    "head size": [(cache, 1, 1, size) for size in (0, 31, 2**30)],
    "latent": [(cache, 1, 1, 32, -2), (cache, 1, 1, 32, 34), (cache, 1, 1, 32, 15), (cache, 1, 2, 32, 16)],
    "page": [(cache, 1, 1, 32, 0, -1), (cache().fill, -1, 0), (cache().fill, PAGES, 0)],
    "parts": [(cache, 1, 1, 32, 0, 2, *cut) for cut in [(0, 0), (0, 3), (2, 2), (-1, 2)]],
    "bad_alloc": [(cache, 2**15, 2**15, 2**20, 0, 2**30)],
    "factors": [
        (native.Adapter().add, SQUARE, *pair)
        for pair in [(SQUARE, TABLE), (TABLE, SQUARE), (matrix(width=8), SQUARE)]
    ],
    "ranks": [
        (native.Exchange.bytes_needed, 0), (native.Exchange.bytes_needed, 65),
        (native.Exchange, 0, 2, shared_memory(1), None), (native.Exchange, 0, 1, shared_memory(2)[1:], None),
    ],
    "rank is": [(native.Exchange, rank, 1, shared_memory(1), None) for rank in (-1, 1)],
    "wrong type": [(gather, [(1, 0)]), (gather, None)],
    "height": [(native.Slots, table(2, 16), table(1, 1, 1))],
    "dtype": [
        (native.Slots, table(1, 16, dtype="i8"), table(1, 1, 1)),
        (bound_slots()[0].constrain, 0, 0, table(1, 3)),
    ],
    "slot is": [
        (bound_slots()[0].bind, 2, Sampling(max_tokens=1), 1, False, False),
        *((bound_slots()[0].constrain, slot, 0, MASKS) for slot in (1, 2)),
    ],
    "position": [(bound_slots()[0].constrain, 0, -1, MASKS)],
    "incompatible": [
        (native.Slots, table(2, 32)[:, ::2], table(2, 1, 1)), (native.Slots, table(1, 16), table(1, 1)),
        (native.Program, None, 1), (native.Adapter().add, SQUARE, None, SQUARE),
        (program_of().run, None, [], []),
        (native.Exchange, 0, 1, np.frombuffer(bytes(8), np.uint8), None), (native.Gather, None, Fields()),
    ],
}  # fmt: skip


@pytest.mark.parametrize(("message", "call"), cases(CALLS))
def test_other_invalid_calls_are_refused(message, call):
    function, *arguments = call
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        function(*arguments)


def test_a_program_and_an_adapter_keep_what_they_point_to():
    """Each matrix has its own arena, which is unmapped with it."""
    head, program, adapter = (
        matrix(VOCAB, arena=native.Arena()),
        native.Program(DEVICE, ROWS),
        native.Adapter(),
    )
    x, pages = program.tensor(WIDTH), cache()
    record(program, "embed", table=matrix(VOCAB, arena=native.Arena()), output=x)
    record(program, "attention", cache=pages, queries=x, values=x, output=x)
    record(program, "sample", head=head, input=x)
    factors = matrix(8, arena=native.Arena()), matrix(VOCAB, 8, arena=native.Arena())
    adapter.add(head, *factors)
    arguments = bound_slots(logprobs=3)[0], [(0, 0, 4, 1)], [adapter]
    before = program.run(*arguments)
    del head, pages, factors
    gc.collect(0)
    assert program.run(*arguments) == before


def shares_of_a_head(rank, ranks, memory, widest):
    """Each rank has a run of the vocabulary, and all of them get the logits."""
    size = VOCAB // ranks
    program, peers = native.Program(native.Device(2), ROWS), set(range(ranks)) - {rank}
    x, (weights, *rest) = program.tensor(WIDTH), part(VOCAB)
    routes = [(peer, rank * size, size) for peer in peers], [(peer, peer * size, size) for peer in peers]
    how = gather(*routes, widest, native.Exchange(rank, ranks, memory, None))
    head = matrix(parts=[(weights[rank * size :][:size], *rest)])
    record(program, "embed", output=x)
    record(program, "sample", head=head, first=rank * size, input=x, gather=how)
    slots, tokens, _ = bound_slots(1, logprobs=VOCAB)
    tokens[:] = range(LENGTH)
    return lambda: [program.run(slots, [(0, start, ROWS, ROWS)], []) for start in range(LENGTH - ROWS)]


@pytest.mark.parametrize("widest", [VOCAB, 2**19], ids=["one round", "several"])
def test_ranks_as_threads_equal_one_rank(widest):
    """ThreadSanitizer sees no further than its process, so this is how it meets the exchange."""
    memory = shared_memory(3)
    ranks = [shares_of_a_head(rank, 3, memory, widest) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda run: run(), ranks))
    assert results == [shares_of_a_head(0, 1, shared_memory(1), widest)()] * 3
