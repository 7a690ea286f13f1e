"""`isoserve inspect`: what a model needs, from its config alone."""

from collections.abc import Sequence

import msgspec

from isoserve.backends.devices import resolved
from isoserve.cli.syntax import parse_config
from isoserve.config import PAGE_SIZE, Config
from isoserve.config.layout import checked
from isoserve.distributed.messages import Needs
from isoserve.distributed.rank import Rank, find_sources
from isoserve.engine.kv_cache.sizing import blocks_per_request, context_length, show_bytes
from isoserve.engine.setup import plan_sizes, scheduler_config
from isoserve.errors import SetupError
from isoserve.logs import start_logging
from isoserve.models.source import ModelSource
from isoserve.processing.grammar.guided_decoding import GuidedDecoding


def _bytes(count: int) -> str:
    return f"{show_bytes(count)} ({count:,} bytes)"


def _fit(config: Config, sources: Sequence[ModelSource], needs: Sequence[Needs]) -> str:
    """Describe how many requests of the full context length the cache would hold."""
    try:
        _, sizes = plan_sizes(config, sources, needs)
    except SetupError as error:
        return f"none. {error}"
    num_shards, layouts = config.decode_context_parallel_size, [source.cache_layout for source in sources]
    num_blocks = sizes.pages // num_shards
    num_requests = num_blocks // blocks_per_request(layouts, sizes.length, sizes.rows, num_shards)
    if sizes.states:
        num_requests = min(num_requests, sizes.slots)
    cache = show_bytes(max(num_blocks * rank.page_bytes + sizes.states * rank.state_bytes for rank in needs))
    return (
        f"{num_requests:,} of {sizes.length:,} tokens, in a cache of {cache}{' a rank' if needs[1:] else ''}"
    )


def main(arguments: Sequence[str]) -> None:
    """Print the report for the flags of `serve`. A supported model that is too large is not an error."""
    start_logging()
    config = parse_config("isoserve inspect", arguments)
    ranks, dcp_size = config.tensor_parallel_size, config.decode_context_parallel_size
    # Under Ray each rank is taken to have a machine like this one.
    local_world_size = (
        1 if config.distributed_executor_backend == "ray" else ranks * config.data_parallel_size
    )
    config = msgspec.structs.replace(checked(config), local_world_size=local_world_size)
    try:
        config, obstacle = resolved(config), None
    except SetupError as error:
        # The sizes are still worth having, to choose a machine by.
        config, obstacle = msgspec.structs.replace(config, device="cpu"), error
    sources = find_sources(config, fetch=False)
    needs = [Rank(config, sources, rank).needs()[0] for rank in range(ranks)]
    target, length = sources[0], context_length(config, sources[0].model.max_length)
    # Checks the parsers' flags.
    GuidedDecoding(config.text, target.model_type)
    quantization = target.scheme.names[0] if target.scheme else config.quantization
    page_bytes = sum(rank.page_bytes for rank in needs) // dcp_size
    max_step_tokens = scheduler_config(config, length, needs[0].step_rows).max_num_batched_tokens
    request_blocks = blocks_per_request(
        [source.cache_layout for source in sources], length, max_step_tokens, 1
    )
    lines = {
        "Model": config.model,
        "Supported": f"yes, as {target.model_type} in {target.dtype}"
        + (f", quantized with {quantization}" if quantization else ""),
        "Parameters": f"{target.estimate_memory().parameters:,}",
        "Weights": f"at most {_bytes(sum(rank.weight_bytes for rank in needs))}",
        "Cache per token": f"{_bytes(page_bytes // PAGE_SIZE)}, in {target.cache_layout.dtype}",
        "Cache per request": f"{_bytes(request_blocks * page_bytes)} for {length:,} tokens",
    }
    if target.pooler:
        lines["Tasks"] = " and ".join(target.pooler.info.tasks)
    if target.vision:
        lines["Images"] = f"yes, with {_bytes(target.tower_bytes())} more for the vision tower"
    if target.is_encoder:
        del lines["Cache per token"], lines["Cache per request"]
        lines["Longest input"] = f"{length:,} tokens"
    if recurrent := target.cache_layout.recurrent:
        lines["Recurrent state"] = (
            f"{_bytes(sum(rank.state_bytes for rank in needs))} for each request or snapshot, "
            f"in {len(recurrent)} of {len(target.cache_layout.specs)} layers"
        )
    windows = [
        f"{group.num_layers} of {len(target.cache_layout.specs)} layers keep only the last "
        f"{group.spec.window:,} tokens"
        for group in target.cache_layout.groups
        if group.spec.window
    ]
    if windows:
        lines["Sliding window"] = "; ".join(windows)
    for rank, own in enumerate(needs if ranks > 1 else []):
        lines[f"Rank {rank}"] = (
            f"weights {_bytes(own.weight_bytes)}, "
            f"cache per token {_bytes(own.page_bytes // dcp_size // PAGE_SIZE)}"
        )
    if obstacle:
        lines["Requests that fit"] = f"none. {obstacle}"
    else:
        memory = f"{show_bytes(needs[0].memory)} of {'GPU ' if needs[0].gpu else ''}memory"
        lines["This machine"] = f"{memory}{' for each rank' if local_world_size > 1 else ''}"
        if (fit := _fit(config, sources, needs)).startswith("none") or not target.is_encoder:
            lines["Requests that fit"] = fit
    sizes = config.gpu_memory_utilization, config.kv_cache_memory_bytes, config.num_gpu_blocks_override
    if not (obstacle or needs[0].gpu or target.is_encoder) and sizes == (None,) * 3:
        most = _fit(msgspec.structs.replace(config, gpu_memory_utilization=0.9), sources, needs)
        if not most.startswith("none"):
            lines["At most"] = f"{most}, with --gpu-memory-utilization 0.9"
    print(*(f"{name + ':':19}{value}" for name, value in lines.items()), sep="\n")
