"""The matmul and attention kernels, with the tiles that real GPUs pick, and the start-up check of them."""

# ruff: noqa: E402

import json

import pytest

torch, _ = pytest.importorskip("torch"), pytest.importorskip("triton")

from isoserve.backends.cuda import attention, check, matrix, tiles, tuning
from isoserve.backends.cuda.device import Launch
from isoserve.backends.devices import interpreted
from isoserve.errors import SetupError
from support.driver import request, run
from support.gpus import GPUS, SMALL, cases, slow, start
from support.kernel_rigs import attention_of, device_like, empty_matrix, matmul_of
from support.sass import spills_in_main_loop, wgmma_hazards
from support.toy_families import FAMILIES, write_adapter, write_family
from support.toys import tokens, toy_config, write_toy


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    """The interpreter would be slow over three segments of the real size."""
    monkeypatch.setattr(attention, "SEGMENT_SIZE", 512)


@pytest.fixture
def after_launch(monkeypatch):
    """Give a function that plants a fault. The fault gets each launch's arguments by name, after it ran."""
    run = Launch.__call__

    def plant(kernel, fault):
        def faulty(launch):
            run(launch)
            if launch.kernel.__name__ == kernel:
                fault(
                    launch, dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.named
                )

        monkeypatch.setattr(Launch, "__call__", faulty)

    return plant


def shape_of(code, outputs, inputs, rows, gated=False):
    size = matrix.split_size(outputs, inputs, code != "plain", gated)
    splits = -(-inputs // size) if size else 1
    return tiles.MatmulShape(code, torch.bfloat16, outputs, inputs, gated, False, splits, False, 1, rows)


# A format, and the outputs and inputs of a real matrix: Llama 70B's down projection on one of eight ranks,
# and others of Llama 8B's.
REAL_MATRICES = {
    "down": ("plain", 1024, 28672, ""),
    "gate": ("plain", 14336, 4096, "silu"),
    "qkv": ("plain", 6144, 4096, ""),
    "int4": ("int4", 4096, 14336, ""),
    "int8": ("int8", 14336, 4096, "gelu"),
    "fp8": ("float8", 4096, 4096, ""),
    "nf4": ("table", 6144, 4096, ""),
}


@pytest.mark.parametrize("arch", cases(GPUS if interpreted() else [90], [90]))
@pytest.mark.parametrize("name", cases(REAL_MATRICES, ["down", "int4"]))
def test_the_tiles_for_real_shapes_agree_with_torch_and_each_other(name, arch):
    (code, outputs, inputs, gate), device = REAL_MATRICES[name], device_like(arch)
    shapes = [shape_of(code, outputs, inputs, rows, bool(gate)) for rows in tiles.BATCH_BUCKETS]
    # Everything that a sweep tries for one row, and the default for more.
    chosen = {*tiles.candidate_tiles(device, shapes[0])} | {
        tiles.candidate_tiles(device, s)[0] for s in shapes
    }
    bias = device.zeros(1, dtype=torch.float32)
    small = empty_matrix(device, code, 40, 520, gate=gate, bias=bias, split_size=256 * (shapes[0].splits > 1))
    checker = check.MatmulCheck(matmul_of(device, small, 3, residual=not gate))
    assert [tile for tile in chosen if not checker.gives_reference_bits(tile)] == []


@pytest.mark.parametrize("dtype", cases(["float16", "float32"], ["float16"]))
def test_experts_with_split_sums_and_shuffled_inputs_pass_the_check(dtype, caplog):
    device = device_like(90)
    order = torch.randperm(300, dtype=torch.int32).to(device.torch_device)
    weights = empty_matrix(device, "int4", 20, 300, getattr(torch, dtype), order=order, split_size=256)
    check.check_kernels([matmul_of(device, weights, 5, experts=4)])
    assert not caplog.text


@pytest.mark.skipif(not interpreted(), reason="a real GPU has its own SM count")
def test_an_engine_planned_for_an_h100_gives_the_replies_of_one_with_a_single_sm(
    tmp_path, monkeypatch, after_launch
):
    """Only the H100 takes narrow tiles, one row for each program, split-K and programs for segments."""
    model = write_toy(tmp_path / "model", toy_config(SMALL, intermediate_size=2048, num_hidden_layers=1))

    def replies():
        engine = start(model, enable_lora=True)
        adapter = engine.load_adapter(write_adapter(tmp_path / "adapter", model))
        return run(engine, [request(0, tokens(2), 1, logprobs=3, adapter=adapter)])

    expected, h100, launches = replies(), device_like(90), []
    monkeypatch.setattr("isoserve.backends.cuda.start.Device", lambda *_, **__: h100)
    after_launch("add_splits", lambda launch, _: launches.append(launch))
    assert replies() == expected and launches


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_matmuls_of_every_family_pass_the_check(tmp_path, family, caplog):
    engine = start(write_family(tmp_path, family), enable_lora=True, max_num_batched_tokens=16)
    check.check_kernels(engine.runner.program.builder.matmuls)
    assert "other bits" not in caplog.text


def test_one_row_of_a_narrow_shard_fills_an_h100():
    device = device_like(90)
    shape = shape_of("plain", 8192, 28672, 16)._replace(outputs=1024)
    tile = tiles.candidate_tiles(device, shape)[0]
    assert tile.split_k and 1024 // tile.outputs * shape.splits >= 0.7 * device.sm_count


@pytest.mark.parametrize("code", ["int8", "int4", "float8", "table"])
def test_quantized_tiles_on_sm_90_are_all_wide_enough_for_wgmma(code):
    device = device_like(90)
    if not device.wgmma:
        pytest.skip("needs wgmma")
    shapes = [shape_of(code, outputs, 4096, rows) for outputs in (32, 4096) for rows in tiles.BATCH_BUCKETS]
    offered = {tile for shape in shapes for tile in tiles.candidate_tiles(device, shape)}
    assert all(tile.outputs >= 64 and tile.warps % 4 == 0 for tile in offered)


def test_a_matrix_is_split_at_the_same_points_on_any_number_of_ranks():
    from isoserve.backends.cuda.backend import CudaBackend
    from isoserve.backends.shards import Shard
    from isoserve.backends.stored import MetaTensor

    def split_size(shard):
        backend = CudaBackend(device_like(90), "", "", shard).meta_backend()
        return backend.linear(
            [MetaTensor((8192, 28672))], "bfloat16", bias=None, gated=False
        ).matrix.split_size

    assert split_size(Shard()) == split_size(Shard(3, 8)) == 4096


@pytest.mark.parametrize("gate", ["", "silu"])
def test_a_matmul_that_is_wrong_in_every_tile_stops_the_start(after_launch, gate):
    """All the tiles agree with each other, so only an independent result shows the fault."""

    def drop_an_input(launch, named):
        named["x"][:, 7] = 0
        launch.kernel[launch.grid](*launch.arguments, **launch.named)

    device = device_like(90)
    after_launch("matmul", drop_an_input)
    matmul = matmul_of(device, empty_matrix(device, "int8", 16, 128, gate=gate), 4, torch.bfloat16)
    with pytest.raises(SetupError, match=r"matmul 'int8 bfloat16 16x128.* gives wrong results"):
        check.check_kernels([matmul])


def test_a_tile_that_adds_in_another_order_is_replaced_though_its_output_is_rounded(after_launch, caplog):
    device = device_like(90)
    matmul = matmul_of(device, empty_matrix(device, "plain", 16, 512), 4, torch.bfloat16)
    default = matmul.tiles.choose(matmul.shape(1))

    def split_the_sum(launch, named):
        if (named["BLOCK_N"], named["BLOCK_K"]) == (default.outputs, default.inputs):
            launch.kernel[launch.grid](*launch.arguments, **launch.named | {"SPLIT_SIZE": 256})

    after_launch("matmul", split_the_sum)
    check.check_kernels([matmul])
    assert matmul.tiles.choose(matmul.shape(1)) != default and f"{default} gives other bits" in caplog.text


ATTENTIONS = {"plain": {}, "two ranks, latent": {"parts": 2, "latent": 16}, "fp8": {"cache_dtype": "fp8"}}


@pytest.mark.parametrize("name", cases(ATTENTIONS, ["plain"]))
def test_attention_over_three_segments_agrees_with_torch_however_it_is_divided(name):
    launcher = attention_of(device_like(90), **ATTENTIONS[name])
    checker = check.AttentionCheck(launcher, attention.NO_WINDOW)
    assert checker.gives_reference_bits(1, workers=2)
    assert not launcher.tiling.fuses or checker.gives_reference_bits(36, fused=True)


@slow
@pytest.mark.parametrize("window", [5, 530])
def test_attention_in_a_window_reads_no_page_before_it(window):
    checker = check.AttentionCheck(attention_of(device_like(90)), window)
    # The last row is at position 1041. Reading one of these pages would be far out of bounds.
    checker._page_tables[1 : 1 + (1042 - window) // 16] = 2**30
    assert checker.gives_reference_bits(1) and checker.gives_reference_bits(1, workers=3)
    assert checker.gives_reference_bits(1, fused=True)


@slow
def test_the_last_segment_has_no_end():
    launcher = attention_of(device_like(90))
    # This only lengthens the check's prompt, past the 32nd segment of 512.
    launcher.segment_size = 8300
    checker = check.AttentionCheck(launcher, 1000)
    assert checker.gives_reference_bits(1, workers=2) and checker.gives_reference_bits(1, fused=True)


def test_a_stream_on_one_of_eight_ranks_gets_programs_for_its_segments():
    device = device_like(90)
    launcher = attention_of(device)

    def workers(rows):
        tiles = device.zeros(6 * rows, dtype=torch.int32)
        return launcher.workers(attention.AttentionRows(rows, tiles, tiles, tiles[:0]))

    assert 8 * workers(1) >= device.sm_count and workers(256) == 1


def test_attention_that_misses_one_key_stops_the_start(after_launch):
    def shorten_the_window(launch, named):
        launch.kernel[launch.grid](**named | {"window": named["window"] - 1})

    after_launch("attend", shorten_the_window)
    with pytest.raises(SetupError, match="attention gives wrong results"):
        check.AttentionCheck(attention_of(device_like(90)), 100)


def test_fused_attention_is_dropped_for_a_difference_that_bfloat16_hides(after_launch, monkeypatch, caplog):
    def change_the_last_bit(launch, named):
        if named["out"] is not None and named["out"].dtype == torch.float32:
            before = named["out"].bfloat16()
            named["out"].view(torch.int32)[1, 0] ^= 1
            assert torch.equal(named["out"].bfloat16(), before)

    if not (launcher := attention_of(device_like(90))).tiling.fuses:
        pytest.skip("this GPU has no fused attention")
    launcher.max_parallel_rows = 0
    # A short window keeps the interpreter quick.
    monkeypatch.setattr(check, "_WINDOWS", [20])
    after_launch("attend", change_the_last_bit)
    check.check_kernels([], launcher)
    assert not launcher.tiling.fuses and "fused attention gives other bits" in caplog.text


def test_a_sweep_forces_tiles_and_its_result_is_used(tmp_path, monkeypatch):
    device, path = device_like(90), tmp_path / "tiles.json"
    weights = empty_matrix(device, "plain", 16, 64)
    weights.codes.normal_()
    [case] = tuning.tile_cases([matmul_of(device, weights, 2)])
    for tile in case.tiles[0], case.tiles[-2]:
        [launch] = case.launches(tile)
        case.output.zero_()
        launch()
        assert launch.named["BLOCK_N"] == tile.outputs
        assert torch.allclose(case.output, case.matmul.x.float() @ weights.codes.float().T, atol=1e-4)

    def chosen():
        matmul = matmul_of(device, weights, 2)
        return matmul.tiles.choose(matmul.shape(2))

    tuning.write_tiles(path, {case.name: case.tiles[-2]})
    assert chosen() == case.tiles[0]
    monkeypatch.setenv(tiles.TILES_VARIABLE, str(path))
    assert chosen() == case.tiles[-2] != case.tiles[0]
    for content in "", "[]", json.dumps({case.name: {"outputs": 64}}):
        path.write_text(content)
        with pytest.raises(SetupError, match="not a file of tiles"):
            chosen()


def test_tuned_tiles_that_do_not_fit_are_reported_at_start(tmp_path, monkeypatch, caplog):
    model, path = write_toy(tmp_path / "model", toy_config(SMALL)), tmp_path / "tiles.json"
    # Only a step of many rows would choose this tile.
    name = start(model).runner.program.builder.matmuls[0].shape(2048).name
    monkeypatch.setenv(tiles.TILES_VARIABLE, str(path))
    tuning.write_tiles(path, {name: tiles.Tile(64, 32, 48, 4, 3)})
    with pytest.raises(SetupError, match="does not offer"):
        start(model)
    tuning.write_tiles(path, {"plain bfloat16 1x1 splits=1 rows=16": tiles.Tile(64, 32, 64, 4, 3)})
    start(model)
    assert caplog.text.count("has no tile for this model") == 1


def test_the_compile_check_finds_faults_across_a_loop_in_machine_code():
    def loop(first, pending):
        return f"""
            /*0000*/ {first} ;
            /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R32, gdesc[UR16], R24, gsb0 ;
            /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {pending} ;
            /*0030*/ @P0 BRA 0x0 ;
            /*0040*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
            /*0050*/ STL [R1], R24 ;
            /*0060*/ EXIT ;"""

    for instruction in "LDS.64 R34, [R2]", "FADD R2, R31, R2":
        assert wgmma_hazards(loop(instruction, "0x1")) == [f"0000: {instruction}"]
        assert not wgmma_hazards(loop(instruction, "0x0"))
    assert not wgmma_hazards(loop("LDS.64 R36, [R33]", "0x1"))
    assert spills_in_main_loop(loop("LDL R2, [R1]", "0x0")) and not spills_in_main_loop(loop("NOP", "0x0"))
