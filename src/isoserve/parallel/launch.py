"""Starts the workers of an engine on its own machine."""

import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from isoserve.config import Config


@dataclass(frozen=True)
class Worker:
    # The first rank's end of the worker's socket.
    stream: socket.socket
    seat: tuple[int, int]
    # Ends the process. It may be called again, and after the process has gone.
    kill: Callable[[], object]
    pid: int


def spawn(stream: socket.socket, inherited: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    """A worker at the far end of `stream`. It dies with the thread that calls this, even if it has hung."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "isoserve.parallel.worker"],
        stdin=stream.fileno(),
        pass_fds=inherited,
        # Ctrl-C goes to the parent alone.
        process_group=0,
    )


def launch(config: Config, inherited: Sequence[int]) -> list[Worker]:
    """Ranks 1 and up."""

    def start(rank: int) -> Worker:
        near, far = socket.socketpair()
        with far:
            child = spawn(far, inherited)

        def kill() -> None:
            child.kill()
            child.wait()

        return Worker(near, (config.seat[0] + rank, config.seat[1]), kill, child.pid)

    return [start(rank) for rank in range(1, config.tensor_parallel_size)]
