"""The lines that a server logs about its model, arithmetic and memory as it starts."""

from isoserve.config import PAGE_SIZE, Config
from isoserve.engine.kv_cache.sizing import show_bytes
from isoserve.request import EngineInfo


def summary(config: Config, info: EngineInfo) -> list[str]:
    format = f"{info.dtype} with {config.quantization}" if config.quantization else info.dtype
    counts = (config.data_parallel_size, "replica"), (config.tensor_parallel_size, "rank")
    layout = "".join(f"{count} {name}s, each with " for count, name in counts if count > 1)
    threads = info.threads // config.tensor_parallel_size
    on_cpu = f"{threads} thread{'s' * (threads != 1)} on " if info.arithmetic.startswith("cpu") else ""
    each = " for each replica" if config.data_parallel_size > 1 else ""
    lines = [
        f"Model: {config.model} in {format}, with {info.max_model_len:,} tokens of context.",
        f"Arithmetic: {info.arithmetic}; the fingerprint is {info.fingerprint}.",
        f"Compute: {layout}{on_cpu}{info.instruction_set}.",
        f"Memory{each}: {show_bytes(info.weight_bytes)} of weights, and up to {show_bytes(info.cache_bytes)} "
        f"of cache, which holds {info.pages * PAGE_SIZE:,} tokens.",
    ]
    if pooling := info.pooling:
        if pooling.is_encoder:
            lines[-1] = f"Memory{each}: {show_bytes(info.weight_bytes)} of weights. An encoder has no cache."
        tasks = " and ".join(pooling.tasks)
        lines.append(f"Tasks: {tasks}, with {pooling.mode} pooling and a width of {pooling.width}.")
    if info.vision:
        lines.append(f"Images: up to {config.max_images} in a prompt.")
    if info.states:
        lines.append(
            f"Recurrent states{each}: {show_bytes(info.state_bytes)} of that cache holds {info.states:,} "
            f"states and snapshots, so up to {info.max_num_seqs:,} requests run at once."
        )
    return lines
