"""Compiles the very launches that a model's steps would make, for a GPU that needn't be there.

    PYTHONPATH=tests python -m support.compile_ahead [CASE ...] [--arch 80 90] [--only KERNEL ...] [--most N]

It prints a line for each kernel. It fails if a matmul is off the tensor cores, if two tiles of a matrix would
add in different orders, or if a kernel overflows shared memory, spills registers in its main loop or uses the
registers of a running wgmma. Run it without TRITON_INTERPRET.
"""

import argparse
import contextlib
import io
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from isoserve.backends.cuda.backend import CudaBackend
from isoserve.backends.cuda.device import Launch
from isoserve.backends.cuda.start import compiler_name, describe_gpu
from isoserve.backends.cuda.tiles import reference_tile
from isoserve.backends.cuda.tuning import tile_cases
from isoserve.backends.shards import Shard
from isoserve.config import Config
from isoserve.models.source import ModelSource
from support.gpus import GPUS
from support.sass import disassemble, spills_in_main_loop, wgmma_hazards
from support.toy_families import FAMILIES

# A few registers may be spilled outside a kernel's main loop, where they cost nothing.
MOST_SPILLED_BYTES = 128
# Two layers have every launch that the rest do.
LLAMA_8B = dict(
    model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=128256, hidden_size=4096,
    intermediate_size=14336, num_hidden_layers=2, num_attention_heads=32, num_key_value_heads=8,
    max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=500000.0, torch_dtype="bfloat16",
)  # fmt: skip
LLAMA_70B = LLAMA_8B | dict(hidden_size=8192, intermediate_size=28672, num_attention_heads=64)
DEEPSEEK = LLAMA_8B | dict(
    model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"], vocab_size=129280, hidden_size=7168,
    intermediate_size=18432, num_attention_heads=128, num_key_value_heads=128, first_k_dense_replace=1,
    moe_intermediate_size=2048, n_routed_experts=256, num_experts_per_tok=8,
    quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
)  # fmt: skip
GEMMA_4B = LLAMA_8B | dict(
    model_type="gemma3_text", architectures=["Gemma3ForCausalLM"], vocab_size=262208, hidden_size=2560,
    intermediate_size=10240, num_attention_heads=8, num_key_value_heads=4, head_dim=256, sliding_window=1024,
)  # fmt: skip
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}}
# A config, a rank, and settings.
CASES = {
    "llama-8b": (LLAMA_8B, Shard(), {}),
    "llama-70b": (LLAMA_70B, Shard(0, 4), {}),
    "llama-70b-awq": (LLAMA_70B | AWQ, Shard(), {"dtype": "float16", "kv_cache_dtype": "fp8"}),
    "llama-70b-nf4-lora": (LLAMA_70B, Shard(), {"quantization": "bitsandbytes", "enable_lora": True}),
    "llama-70b-int8": (LLAMA_70B, Shard(), {"quantization": "int8"}),
    "deepseek-v3.1": (DEEPSEEK, Shard(0, 8), {}),
    "deepseek-v3.1-dcp": (DEEPSEEK, Shard(0, 8, 8), {"kv_cache_dtype": "fp8", "enable_lora": True}),
    "gemma-3-4b": (GEMMA_4B, Shard(), {"enable_lora": True}),
    # The tests' toys, whose odd sizes take other paths through the compiler.
    "toy-llama": (FAMILIES["llama"], Shard(), {"quantization": "int4", "kv_cache_dtype": "fp8"}),
    "toy-gemma": (FAMILIES["gemma3"], Shard(), {"dtype": "float32", "enable_lora": True}),
    "toy-deepseek": (FAMILIES["deepseek_v3"], Shard(), {"quantization": "fp8", "enable_lora": True}),
}


def program_of(arch, fields, shard, settings, rows=2048):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        config = Config(model=folder, **settings)
        source = ModelSource(folder, None, {}, config, fetch=False)
    rank = config.max_lora_rank * config.enable_lora
    backend = CudaBackend(describe_gpu(torch.device("meta"), arch, *GPUS[arch]), "", "", shard, None, rank)
    return backend.record(
        source.load_meta(backend)[0].forward, source.cache_layout, pages=4096, max_rows=rows
    )


def launches(program, every_tile):
    """Yield the launches that steps can make, each with the key of its matmul if its tile may vary."""
    for case in tile_cases(program.builder.matmuls):
        reference = reference_tile(case.matmul.shape(1))
        for tile in case.tiles if every_tile else (case.tiles[0], reference):
            yield from ((launch, case.matmul.key) for launch in case.launches(tile))
    works = list(program.every_launch())
    for launcher in program.cache.launchers.values():
        # A step of many rows has no programs for single segments.
        launcher.max_parallel_rows = 0
        works += program.every_launch()
    yield from ((work, None) for work in works if isinstance(work, Launch) and all(work.grid))


def aim_at(arch):
    """Make Triton compile for this architecture. It caches kernels by device, so each acts as one."""
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True


def compiled(launch):
    """Return the kernel and ptxas's log, which is empty if the kernel had been compiled before."""
    with contextlib.redirect_stdout(io.StringIO()) as log:
        return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.named), log.getvalue()


def instruction(kernel):
    names = {"tcgen05.mma": "tcgen05", "wgmma.mma_async": "wgmma", "mma.sync": "mma"}
    return next((name for text, name in names.items() if text in kernel.asm["ptx"]), "-")


def order_of_sum(kernel):
    """Return what decides which inputs each tensor-core step adds.

    An mma step takes 16 neighbouring inputs, as a wgmma step does, only if Triton's kWidth is 2.
    """
    if instruction(kernel) == "mma":
        widths = set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))
        return "neighbours" if widths == {"2"} else f"kWidth {sorted(widths)}"
    return "neighbours" if instruction(kernel) == "wgmma" else instruction(kernel)


def faults(launch, kernel, log, arch):
    ptx, name, unit = kernel.asm["ptx"], kernel.name, instruction(kernel)
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    sass = disassemble(kernel.asm["cubin"]) if spills or unit == "wgmma" else ""
    # A float32 matmul is a chain of FMAs, and must not become TF32.
    wide = launch.named["DTYPE"].is_fp32() if name == "matmul" else launch.arguments[0].dtype == torch.float32
    found = {
        "off the tensor cores": name in ("matmul", "attend") and not wide and unit == "-",
        "TF32": "tf32" in ptx,
        "float atomics": re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx),
        "too much shared memory": kernel.metadata.shared > GPUS[arch][1],
        "too much tensor memory": (kernel.metadata.tmem_size or 0) > 512,
        f"spills {spills} bytes": spills > MOST_SPILLED_BYTES,
        f"spills {spills} bytes in its main loop": spills and spills_in_main_loop(sass),
        "wgmma serialized": "serialized" in log,
        "wgmma register hazard": unit == "wgmma" and wgmma_hazards(sass),
    }
    return [fault for fault, present in found.items() if present]


def describe(launch, kernel, log):
    named = launch.named
    traits = [named.get(key) for key in ("CODE", "GATE", "FACTOR", "BLOCK_N", "BLOCK_M", "BLOCK_K")]
    given = {
        key
        for key, value in zip(launch.kernel.arg_names, launch.arguments, strict=False)
        if value is not None
    }
    traits += [
        named.get("SPLIT_SIZE") and ("split-k" if "partial_sums" in given else "splits"),
        kernel.name == "attend" and "out" in given and "fused",
        "segment_pieces" in given and "segments",
    ]
    tile = " ".join(str(trait) for trait in traits if trait)
    registers = re.search(r"Used (\d+) registers", log)[1]
    copies = "async" if "cp.async" in kernel.asm["ptx"] else "-"
    return (
        f"{kernel.name:15}{tile:28}{instruction(kernel):8}{copies:6}"
        f"{registers:>4} registers{kernel.metadata.shared:7} shared"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--arch", nargs="+", type=int, default=list(GPUS), choices=GPUS)
    parser.add_argument("--only", nargs="+", help="the names of the kernels to compile")
    parser.add_argument("--most", type=int, help="compile at most this many of each kernel")
    parser.add_argument("--every-tile", action="store_true", help="include the tiles that only a sweep tries")
    options, seen, failed = parser.parse_args(), 0, 0
    for arch, case in itertools.product(options.arch, options.cases):
        aim_at(arch)
        done, orders = [], {}
        for launch, key in launches(program_of(arch, *CASES[case]), options.every_tile):
            name = launch.kernel.__name__
            if name not in (options.only or [name]) or done.count(name) == options.most:
                continue
            kernel, log = compiled(launch)
            found = faults(launch, kernel, log, arch) if log else []
            if (
                key
                and name == "matmul"
                and orders.setdefault(key, order_of_sum(kernel)) != order_of_sum(kernel)
            ):
                found.append(f"adds by {order_of_sum(kernel)}, and another tile by {orders[key]}")
            if log or found:
                seen, failed = seen + 1, failed + bool(found)
                done.append(name)
                line = describe(launch, kernel, log) if log else name
                print(f"sm_{arch:<4}{case:19}{line}  {', '.join(found).upper()}".rstrip(), flush=True)
    compilers = ", ".join(sorted(set(map(compiler_name, options.arch))))
    print(f"{compilers}: {seen} kernels compiled, {failed} with faults.")
    return bool(failed or not seen)


if __name__ == "__main__":
    sys.exit(main())
