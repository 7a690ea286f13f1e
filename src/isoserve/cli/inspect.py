"""`isoserve inspect`: what a model needs, from its config alone."""

from collections.abc import Sequence

from isoserve.backends.cpu.machine import total_memory
from isoserve.backends.cpu.start import start_backend
from isoserve.cli.syntax import parse_config
from isoserve.config import PAGE_SIZE, pages_for
from isoserve.engine.setup import find_sources, plan
from isoserve.engine.sizing import context_length, show_bytes
from isoserve.errors import SetupError
from isoserve.logs import start_logging


def _bytes(count: int) -> str:
    return f"{show_bytes(count)} ({count:,} bytes)"


def main(arguments: Sequence[str]) -> None:
    """Takes the flags of `serve`. A model that is supported but too large for this machine is no error."""
    start_logging()
    config = parse_config("isoserve inspect", arguments)
    sources = find_sources(config, fetch=False)
    target, length = sources[0], context_length(config, sources[0].model.max_length)
    backend = start_backend(config, target.kernels)
    page_bytes = sum(backend.page_bytes(source.cache_shape) for source in sources)
    try:
        _, pages, length = plan(config, sources, backend)
        requests = pages // pages_for(length)
        fit = f"{requests:,} of {length:,} tokens, in a cache of {show_bytes(pages * page_bytes)}"
    except SetupError as error:
        fit = f"none. {error}"
    quantization = target.scheme.names[0] if target.scheme else config.quantization
    lines = {
        "Model": config.model,
        "Supported": f"yes, as {target.model_type} in {target.dtype}"
        + (f", quantized with {quantization}" if quantization else ""),
        "Parameters": f"{target.parameters:,}",
        "Weights": f"at most {_bytes(sum(source.weight_bytes for source in sources))}",
        "Cache per token": f"{_bytes(page_bytes // PAGE_SIZE)}, in {target.cache_shape.dtype}",
        "Cache per request": f"{_bytes(pages_for(length) * page_bytes)} for {length:,} tokens",
        "This machine": f"{show_bytes(total_memory())} of memory",
        "Requests that fit": fit,
    }
    print(*(f"{name + ':':19}{value}" for name, value in lines.items()), sep="\n")
