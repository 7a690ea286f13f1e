"""Runs an engine on a node of a cluster, and carries its messages over one stream to the front end."""

import socket
import time
from contextlib import suppress

import msgspec
import zmq

from isoserve.config import Config
from isoserve.engine.messages import Event, Failed, Ready
from isoserve.engine.process import EngineProcess, exit_reason
from isoserve.errors import SetupError

HEADER_BYTES = 8
# Twice as often as the watchdog looks.
_PULSES_PER_TIMEOUT = 8


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(HEADER_BYTES) + message


def _read(stream: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := stream.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return bytes(data)


def relay(stream: socket.socket, config: Config) -> None:
    process = EngineProcess(config)
    try:
        with suppress(OSError):
            try:
                with process.listen() as channel:
                    _carry(stream, process, channel, config.server.watchdog_timeout / _PULSES_PER_TIMEOUT)
                reason = exit_reason(process.kill())
            except SetupError as error:
                reason = str(error)
            stream.sendall(framed(msgspec.msgpack.encode(Failed(reason))))
    finally:
        process.kill()


def _carry(stream: socket.socket, process: EngineProcess, channel: "zmq.Socket[bytes]", beat: float) -> None:
    """Returns when the engine has gone."""
    poller = zmq.Poller()
    for source in (channel, stream.fileno(), process.lifeline.fileno()):
        poller.register(source, zmq.POLLIN)
    due, loading = 0.0, True
    while True:
        if time.monotonic() >= due:
            stream.sendall(framed(msgspec.msgpack.encode(process.pulse())))
            due = time.monotonic() + beat
        readable = dict(poller.poll(int(1000 * max(0, due - time.monotonic())) + 1))
        if channel in readable:
            message = channel.recv()
            if loading and isinstance(msgspec.msgpack.decode(message, type=Event), Ready):
                loading = False
                process.loaded()
            stream.sendall(framed(message))
        elif process.lifeline.fileno() in readable:
            return
        if stream.fileno() in readable:
            command = _read(stream, int.from_bytes(_read(stream, HEADER_BYTES)))
            # This fails only if the engine is gone, which the lifeline is about to report.
            with suppress(zmq.Again):
                channel.send(command, zmq.NOBLOCK)
