"""The two ways that activations pass between ranks."""

import importlib
import mmap
import os
import socket
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Parcels

# As long as the kernels wait on shared memory.
PATIENCE = timedelta(seconds=300)


class SharedMemory:
    """On one machine. The memory has no name, so only the ranks that inherit it can reach it."""

    carrier = None

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def memory(self, size: int) -> NDArray[np.uint8]:
        os.ftruncate(self._descriptor, size)
        return np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)


def _distributed() -> Any:
    """Imported late: it is an extra, and takes seconds."""
    return importlib.import_module("torch.distributed")


def open_store(host: str, ranks: int) -> tuple[Any, tuple[str, int]]:
    """Where gloo's ranks learn each other's ports, and its address. It listens on that address alone."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return _distributed().TCPStore(
        host, port, ranks, True, PATIENCE, False, master_listen_fd=listener.detach()
    ), (
        host,
        port,
    )


def join_store(address: tuple[str, int], ranks: int) -> Any:
    return _distributed().TCPStore(*address, ranks, False, PATIENCE, False)


class Gloo:
    """Between machines, through torch.distributed. Each parcel goes straight to its peer, in one hop."""

    def __init__(self, store: Any, host: str, rank: int, ranks: int) -> None:
        gloo = _distributed().ProcessGroupGloo
        options = gloo._Options()
        # Left alone, it would listen on whatever the machine's name resolves to.
        options._devices, options._timeout = [gloo.create_device(hostname=host)], PATIENCE
        self._group = gloo(store, rank, ranks, options)

    def memory(self, size: int) -> NDArray[np.uint8]:
        import torch

        memory = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self._bytes = torch.from_numpy(memory)
        return memory

    def carrier(self, sent: Parcels, received: Parcels) -> None:
        calls = (self._group.recv, received), (self._group.send, sent)
        pending = [
            call([self._bytes[start : start + size]], peer, 0)
            for call, parcels in calls
            for peer, start, size in parcels
        ]
        for work in pending:
            work.wait()
