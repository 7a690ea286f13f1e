"""The first things to try on a GPU: one reply, one graph replay, and each operation's kernels against torch.

The sampler's kernels are in test_sampler.py. Only the first test here starts an engine.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional

from isoserve.backends.cache_layout import AttentionSpec, CacheLayout, LatentAttentionSpec
from isoserve.backends.devices import interpreted
from isoserve.backends.operations import Norm, Routing
from isoserve.backends.shards import ALONE
from isoserve.backends.stored import Array
from isoserve.config import Config
from isoserve.request import Sampling
from support.driver import request, run
from support.gpus import SMALL, needs_triton, slow, start
from support.real_shapes import DEVICE, lossless_weights
from support.reference import Reference
from support.toys import WIDE, tokens, toy_config, toy_weights, write_toy

pytestmark = needs_triton
# A prompt of more than 32 rows takes other attention kernels than the row that follows it.
WIDTH, ROWS = 256, 36
FREQUENCIES = np.float32(1e4) ** -np.linspace(0, 1, 32, dtype=np.float32)


@slow
def test_one_reply_and_a_graph_replay(tmp_path, monkeypatch, caplog):
    from isoserve.backends.cuda.device import Device

    capture, replays = Device.capture, []

    def counted(*arguments):
        replay = capture(*arguments)
        return lambda: replays.append(replay())

    monkeypatch.setattr(Device, "capture", counted)
    config = toy_config(SMALL if interpreted() else WIDE)
    engine = start(write_toy(tmp_path, config), logprobs_mode="raw_logits", max_num_batched_tokens=64)
    [reply] = run(engine, [request(0, tokens(ROWS), 4, logprobs=20)])
    assert len(reply.tokens) == 4 and replays
    known = tokens(ROWS) + reply.tokens[:-1]
    expected = Reference(config, toy_weights(config)).logits(known)[ROWS - 1 :]
    for report, logits in zip(reply.logprobs, expected, strict=True):
        assert np.abs(report.values - logits[report.token_ids]).mean() < 0.05
    # The last token came from a graph. As the end of a prompt, it must have the same bits.
    assert engine.reset_prefix_cache()
    assert run(engine, [request(0, known, 1, logprobs=20)])[0].logprobs == reply.logprobs[-1:]
    assert "other bits" not in caplog.text


def narrow(x):
    """Rounds to the model's dtype, as the kernels round what they multiply."""
    return x.bfloat16().double()


def random(*shape):
    return narrow(torch.randn(shape) / (shape[-1] ** 0.5 if len(shape) > 1 else 1))


def normed(x, norm):
    return functional.rms_norm(x, x.shape[-1:], torch.from_numpy(norm.weight).double(), norm.epsilon)


def random_norm(width):
    return Norm((1 + random(width) / 5).float().numpy(), 1e-6)


def rotated(x, frequencies):
    """`x` is `[row, head, size]`, and a row's position is its number."""
    angles = torch.arange(len(x))[:, None, None] * torch.from_numpy(frequencies).double()
    first, second = x.chunk(2, -1)
    turned = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attended(queries, keys, values, scale):
    inputs = (narrow(x).transpose(0, 1) for x in (queries, keys, values))
    result = functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)
    return result.transpose(0, 1).flatten(1)


def assert_close(result, expected, tolerance=0.01):
    """Row by row, relative to the row's size. A NaN fails."""
    assert result.shape == expected.shape
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


class Bench:
    """Runs a few operations as a model of their own, on rows that the test chooses."""

    def __init__(self, **settings):
        from isoserve.backends.cuda.start import start_backend

        torch.manual_seed(0)
        self.backend = start_backend(Config(model="", **settings), ALONE)

    def linear(self, *parts, format="bfloat16", bias=None, **options):
        arrays = [Array("float32", part.float().numpy()) for part in parts]
        bias = None if bias is None else bias.float().numpy()
        options = {"activation": "silu" if len(parts) > 1 else "none"} | options
        return self.backend.linear(arrays, format, bias=bias, gated=len(parts) > 1, **options)

    def run(self, inputs, operations, cache=None, factors=()):
        """Returns the rows of each tensor from `operations(ops, *inputs)`: a prompt's, and then one more."""
        tables, head = [self.linear(x, format="float32") for x in inputs], self.linear(random(16, WIDTH))
        last, norm, kept = self.linear(random(ROWS, WIDTH)), random_norm(WIDTH), []

        def forward(ops):
            kept[:] = operations(ops, *map(ops.embed, tables))
            ops.sample(ops.select_logits_rows(ops.embed(last)), head, norm=norm)

        cache = cache or CacheLayout([AttentionSpec(1, 32)], "bfloat16")
        program = self.backend.record(forward, cache, pages=8, max_rows=48)
        adapter = self.backend.adapter(factors, "bfloat16") if factors else None
        batch, steps = self.backend.batch(1, 128), []
        batch.bind(0, Sampling(max_tokens=1), ROWS - 1, "raw_logits", adapter)
        batch.tokens[0, :ROWS], batch.page_tables[..., :8] = range(ROWS), range(8)
        for first, count in (0, ROWS - 1), (ROWS - 1, 1):
            program.run(batch, [(0, first, count, 1)])
            steps.append([tensor.buffer.values[:count].cpu().double() for tensor in kept])
        return [torch.cat(rows) for rows in zip(*steps, strict=True)]


def test_norms_and_matmuls():
    bench, x, norm = Bench(), 16 * random(ROWS, WIDTH), random_norm(WIDTH)
    gate, up, down, bias = random(192, WIDTH), random(192, WIDTH), random(WIDTH, 192), random(WIDTH)
    first, second = bench.linear(gate, up), bench.linear(down, bias=bias)

    def operations(ops, x):
        inner = ops.linear(x, first, norm=norm)
        return x, ops.add_normed(x, norm, x), inner, ops.linear(inner, second, residual=x)

    embedded, added, inner, out = bench.run([x], operations)
    assert torch.equal(embedded, x)
    assert_close(added, x + normed(x, norm), 1e-5)
    assert_close(inner, functional.silu(normed(x, norm) @ gate.T) * (normed(x, norm) @ up.T))
    assert_close(out, x + inner @ down.T + bias, 1e-4)


@slow
@pytest.mark.parametrize("format", ["int8", "int4", "fp8", "nf4"])
def test_a_quantized_matmul(format):
    bench, x, norm = Bench(), random(ROWS, WIDTH), random_norm(WIDTH)
    weights = lossless_weights(format, 128, WIDTH).cpu()
    matrix = bench.linear(weights, format=format)
    [out] = bench.run([x], lambda ops, x: [ops.linear(x, matrix, norm=norm)])
    assert_close(out, narrow(normed(x, norm)) @ narrow(weights).T, 0.002)


@slow
def test_an_adapter():
    bench, x, norm = Bench(enable_lora=True), random(ROWS, WIDTH), random_norm(WIDTH)
    weights, a, b = random(128, WIDTH), random(8, WIDTH), random(128, 8)
    matrix = bench.linear(weights)
    factors = [(matrix, *(Array("float32", factor.float().numpy()) for factor in (a, b)))]
    [out] = bench.run([x], lambda ops, x: [ops.linear(x, matrix, norm=norm)], factors=factors)
    assert_close(out, normed(x, norm) @ (weights + b @ a).T)


@slow
def test_experts():
    bench, x, logits, norm = Bench(), random(ROWS, WIDTH), torch.randn(ROWS, 4).double(), random_norm(WIDTH)
    weights = [(random(64, WIDTH), random(64, WIDTH), random(WIDTH, 64)) for _ in range(4)]
    experts = [(bench.linear(gate, up), bench.linear(down)) for gate, up, down in weights]
    routing = Routing(top=2, normalize=True)
    [out] = bench.run(
        [x, logits], lambda ops, x, logits: [ops.experts(x, logits, experts, routing, norm=norm, residual=x)]
    )
    y, best = normed(x, norm), logits.topk(2)
    results = torch.stack([(functional.silu(y @ gate.T) * (y @ up.T)) @ down.T for gate, up, down in weights])
    chosen = results[best.indices, torch.arange(ROWS)[:, None]]
    assert_close(out, x + (best.values.softmax(1)[..., None] * chosen).sum(1), 0.02)


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "fp8"])
def test_rope_the_cache_and_attention(dtype):
    bench, qkv = Bench(), torch.randn(ROWS, 6, 64).double()
    options = {"layer": 0, "heads": 4, "scale": 1 / 8, "logits_rows_only": False}
    [out] = bench.run(
        [qkv.flatten(1)],
        lambda ops, qkv: [ops.attention(qkv, ops.rope_cos_sin(FREQUENCIES), **options)],
        CacheLayout([AttentionSpec(1, 64)], dtype),
    )
    keys, values = rotated(qkv[:, 4:5], FREQUENCIES), qkv[:, 5:]
    if dtype == "fp8":
        keys, values = (x.float().to(torch.float8_e4m3fn) for x in (keys, values))
    assert_close(out, attended(rotated(qkv[:, :4], FREQUENCIES), keys, values, 1 / 8), 0.02)


def test_latent_attention_and_a_matmul_for_each_head():
    bench, norm, frequencies = Bench(), random_norm(128), FREQUENCIES[:16]
    queries, keys = torch.randn(ROWS, 2, 64 + 32).double(), torch.randn(ROWS, 1, 128 + 32).double()
    weights = [random(128, 64) for _ in range(2)]
    matrices = [bench.linear(each) for each in weights]
    options = {"layer": 0, "heads": 2, "scale": 0.1, "logits_rows_only": False, "cache_scale": 1.0}

    def operations(ops, queries, keys):
        absorbed, cos_sin = ops.per_head(queries, matrices, 128), ops.rope_cos_sin(frequencies)
        out = ops.latent_attention(queries, absorbed, keys, cos_sin, norm=norm, interleaved=False, **options)
        return absorbed, out

    cache = CacheLayout([LatentAttentionSpec(128, 32)], "bfloat16")
    absorbed, out = bench.run([queries.flatten(1), keys.flatten(1)], operations, cache)
    assert_close(absorbed, torch.einsum("rhi,hoi->rho", queries[..., :64], torch.stack(weights)).flatten(1))
    latent = normed(keys[..., :128], norm)
    queries = torch.cat([absorbed.view(ROWS, 2, 128), rotated(queries[..., 64:], frequencies)], -1)
    keys = torch.cat([latent, rotated(keys[..., 128:], frequencies)], -1)
    assert_close(out, attended(queries, keys, latent, 0.1), 0.02)


def test_packing_columns_for_other_ranks():
    from isoserve.backends.cuda.collectives import CollectivePlanner
    from isoserve.backends.cuda.workspace import Workspace
    from isoserve.backends.graph_builder import Collective

    class Echo:
        def exchange(self, sent, sent_sizes, received, received_sizes):
            received.copy_(sent)

    space, x = Workspace(Bench().backend.device, ROWS), torch.randn(ROWS, WIDTH, device=DEVICE)
    expected = torch.cat([x[:, :130], x[:, 5:105], x[:, 230:]], 1)
    collective = Collective([(1, 5, 100)], [(1, 130, 100)], 100)
    for work in CollectivePlanner(space, Echo(), 2, collective, x, x).plan(ROWS):
        work()
    assert torch.equal(x, expected)
