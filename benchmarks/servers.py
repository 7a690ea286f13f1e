"""Starts a server on the loopback interface, and stops it."""

import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    launched: float

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)


@contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    """`{port}` in the command stands for a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        launched = time.perf_counter()
        words = [word.replace("{port}", str(port)) for word in command]
        process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        server = Server(f"http://127.0.0.1:{port}", process.pid, launched)
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{server.url}/health"):
                    break
                time.sleep(0.02)
            else:
                log.seek(0)
                raise SystemExit(f"{log.read()[-2000:]}\n{words[0]} exited before it served.")
            yield server
        finally:
            server.send(signal.SIGKILL)
            process.wait()
