import socket

from vllm._missing import missing

# Libraries use this address only to set up NCCL between a trainer and vLLM.
get_ip = missing(f"{__name__}.get_ip")


def get_open_port() -> int:
    """A port that is free at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
