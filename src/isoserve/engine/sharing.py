"""Divides one machine's memory among the models of one server."""

from collections.abc import Sequence

from msgspec.structs import replace

from isoserve.config import Config
from isoserve.distributed.rank import find_sources
from isoserve.engine.kv_cache.sizing import OVERHEAD_BYTES


def share_memory(configs: Sequence[Config]) -> list[Config]:
    """Tell each model what the others' weights take, and how many models divide the rest for their caches."""
    sizes, num_caches = [], 0
    for config in configs:
        sources = find_sources(config, fetch=False)
        weights = sum(source.estimate_memory().bytes + source.tower_bytes() for source in sources)
        sizes.append(config.data_parallel_size * (weights + config.tensor_parallel_size * OVERHEAD_BYTES))
        num_caches += not sources[0].is_encoder
    return [
        replace(config, neighbour_bytes=sum(sizes) - own, num_cache_sharers=max(1, num_caches))
        for config, own in zip(configs, sizes, strict=True)
    ]
