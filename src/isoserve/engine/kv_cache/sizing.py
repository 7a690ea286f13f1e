"""Start-up sizing: how long a sequence may be, and how much memory the KV cache gets."""

import bisect
from collections.abc import Callable, Sequence

from isoserve.backends.cache_layout import CacheLayout
from isoserve.config import PAGE_SIZE, Config, pages_for
from isoserve.engine.kv_cache.layer_specs import max_pages_held
from isoserve.engine.kv_cache.states import STATES_PER_SEQUENCE
from isoserve.errors import SetupError

_GIB = 2**30
# For Python, the tokenizer and logits.
OVERHEAD_BYTES = 300 * 2**20
# For a GPU's context and kernels, and the allocator's slack. NCCL gets as much again.
_GPU_OVERHEAD_BYTES = _GIB
# vLLM's default.
_GPU_UTILIZATION = 0.92
_DEFAULT_BYTES = 4 * _GIB
# More states than this for each sequence would hold snapshots that are seldom used again.
_MAX_STATES_PER_SEQUENCE = 8
# A flag that counts blocks says nothing of states, which then get as much memory again, or this many.
_MIN_STATES_BESIDE_BLOCKS = 8


def show_bytes(count: int) -> str:
    unit, name = (_GIB, "GiB") if count >= _GIB else (2**20, "MiB") if count >= 2**20 else (2**10, "KiB")
    return f"{count / unit:.1f} {name}"


def context_length(config: Config, model_limit: int) -> int:
    """Return the context length that the flags ask for. `size_cache` may still shrink one of -1."""
    asked = config.max_model_len
    if asked is None or asked == -1:
        return model_limit
    if asked > model_limit and not config.allow_long_max_model_len:
        raise SetupError(
            f"--max-model-len {asked} is more than the model's {model_limit}; "
            "lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1."
        )
    return asked


def blocks_per_request(
    layouts: Sequence[CacheLayout], length: int, max_step_tokens: int, num_shards: int
) -> int:
    """Return how large one shard of the cache must be to serve a request of this length.

    The unit is that of `--num-gpu-blocks-override`: the memory of one block for every layer of every model.
    """
    return max(
        -(-max_pages_held(layout, length, max_step_tokens, num_shards) // layout.num_tables)
        for layout in layouts
    )


def size_cache(
    config: Config,
    length: int,
    *,
    block_bytes: int,
    request_blocks: Callable[[int], int],
    weight_bytes: int,
    step_bytes: int,
    memory: int,
    gpu: bool = False,
    state_bytes: int = 0,
) -> tuple[int, int, int]:
    """Return the cache's number of blocks, the context length, and the cache's number of recurrent states.

    The length shrinks only for `--max-model-len -1`. States take up to half of the cache's memory.
    A block here covers every layer. `request_blocks` gives the blocks that a request of some length needs on
    one rank, and all bytes are one rank's. Where ranks divide the cache, the size is that of them all.
    """
    num_shards = config.decode_context_parallel_size
    overhead = _GPU_OVERHEAD_BYTES * min(2, config.tensor_parallel_size) if gpu else OVERHEAD_BYTES
    weight_bytes += config.neighbour_bytes // (1 if gpu else config.local_world_size)
    left = memory - weight_bytes - overhead
    if 0 < left <= step_bytes:
        raise SetupError(
            f"One step could take {show_bytes(step_bytes)}, but only {show_bytes(left)} of memory is left "
            "beside the weights; leave chunked prefill on, or lower --max-num-batched-tokens."
        )
    if left <= 0:
        raise SetupError(
            f"The weights need {show_bytes(weight_bytes)} and the server {show_bytes(overhead)}, but "
            f"there is only {show_bytes(memory)} of memory"
            f"{' for each rank' if config.local_world_size > 1 else ''}; "
            "use a smaller model, quantized weights or more machines."
        )
    left -= step_bytes
    needed, states = request_blocks(length), 0
    max_states = _MAX_STATES_PER_SEQUENCE * config.max_num_seqs
    if config.num_gpu_blocks_override is not None:
        flag, blocks = (
            "--num-gpu-blocks-override",
            config.num_gpu_blocks_override * config.block_size // PAGE_SIZE,
        )
    elif config.kv_cache_memory_bytes is not None:
        flag, blocks = "--kv-cache-memory-bytes", config.kv_cache_memory_bytes // block_bytes
    elif config.gpu_memory_utilization is not None or gpu:
        allowed = int(memory * (config.gpu_memory_utilization or _GPU_UTILIZATION)) - (memory - left)
        flag, blocks = "--gpu-memory-utilization", max(0, allowed) // config.num_cache_sharers // block_bytes
    else:
        # Blocks that a window has passed still serve the prefix cache, so this limit counts them.
        limit = config.max_num_seqs * -(-pages_for(length) // num_shards)
        default = min(max(_DEFAULT_BYTES // block_bytes, 2 * needed), limit)
        # States get as much again, or room for 16 if that is more, but never more than `max_states`.
        default += -(-min(max(_DEFAULT_BYTES, 16 * state_bytes), max_states * state_bytes) // block_bytes)
        flag, blocks = (
            "--kv-cache-memory-bytes",
            min(default, left // 2 // config.num_cache_sharers // block_bytes),
        )
    if state_bytes and config.num_gpu_blocks_override is not None:
        states = min(max_states, max(_MIN_STATES_BESIDE_BLOCKS, blocks * block_bytes // state_bytes))
    elif state_bytes:
        spare = blocks // 2 if config.max_model_len == -1 else min(blocks // 2, blocks - needed)
        states = min(max_states, max(STATES_PER_SEQUENCE, spare * block_bytes // state_bytes))
        state_blocks = -(-states * state_bytes // block_bytes)
        blocks = max(0, blocks - state_blocks)
    if (total := blocks * block_bytes + states * state_bytes) > left:
        raise SetupError(
            f"The cache would take {show_bytes(total)}, but only {show_bytes(left)} of memory "
            f"is left beside the weights; lower {flag}."
        )
    if config.max_model_len == -1 and blocks:
        length = bisect.bisect_right(range(1, length + 1), blocks, key=request_blocks)
    elif blocks < needed:
        raise SetupError(
            f"The cache holds {num_shards * blocks * PAGE_SIZE} tokens, and one request of {length} needs "
            f"{show_bytes(needed * block_bytes + min(states, STATES_PER_SEQUENCE) * state_bytes)}; "
            f"raise {flag} or lower --max-model-len."
        )
    return num_shards * blocks, length, states
