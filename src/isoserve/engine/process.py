"""The engine's own process: it builds the engine, then applies commands and sends back each step."""

import logging
import os
import threading
import time
from typing import TYPE_CHECKING, NoReturn

import msgspec

from isoserve.config import Config
from isoserve.engine.messages import (
    Abort,
    AdapterLoaded,
    Add,
    Changed,
    Command,
    Failed,
    LoadAdapter,
    Ready,
    Reset,
    ResetDone,
    Result,
    SetVocabulary,
    Sleep,
    Stepped,
    UnloadAdapter,
    UpdateWeights,
    WakeUp,
    Working,
)
from isoserve.errors import DeviceTimeoutError, SetupError, reading_model
from isoserve.ipc.channel import Channel
from isoserve.ipc.child import run_as_child
from isoserve.logs import start_logging
from isoserve.request import Step

if TYPE_CHECKING:
    from isoserve.engine.engine import Engine

logger = logging.getLogger("isoserve")

_NO_MEMORY = "There is too little memory for this model; free some or choose a smaller one."
_EXITING = threading.Lock()
# A busy engine runs a step once it has applied commands for this long, however many more are waiting.
_COMMAND_SECONDS = 0.02


def _serve(engine: "Engine", channel: Channel) -> NoReturn:
    """Sleeps while the engine has no work. Sends never wait, so a slow front end doesn't hold up a step."""
    decode, encode = msgspec.msgpack.Decoder(Command).decode, msgspec.msgpack.Encoder().encode
    announced: set[int] | None = None

    def announce(ids: list[int]) -> None:
        nonlocal announced
        if announced is None or not announced.issuperset(ids):
            announced = set(ids)
            channel.send_nowait(encode(Working(ids)))

    engine.before_step = announce
    channel.send_nowait(encode(Ready(engine.info)))
    while True:
        message = channel.receive_nowait() if engine.busy else channel.receive()
        deadline = time.monotonic() + _COMMAND_SECONDS
        while message is not None:
            command = decode(message)
            if isinstance(command, Add):
                # A request can crash the engine as it is added. The next step says which ones really run.
                announced = None
                channel.send_nowait(encode(Working([request.id for request in command.requests])))
            if result := _apply(engine, command):
                channel.send_nowait(encode(result))
            message = channel.receive_nowait() if time.monotonic() < deadline else None
        if engine.busy:
            channel.send_nowait(encode(Stepped(engine.step())))


def _apply(engine: "Engine", command: Command) -> Result | None:
    match command:
        case Add(requests):
            for request in requests:
                engine.add(request)
        case Abort(ids):
            for request_id in ids:
                engine.abort(request_id)
            # No step will follow to report the new load.
            if not engine.busy:
                return Stepped(Step([], engine.stats()))
        case Reset(preempt_running):
            return ResetDone(engine.reset_prefix_cache(preempt_running))
        case LoadAdapter(folder):
            try:
                return AdapterLoaded(engine.load_adapter(folder))
            except SetupError as error:
                return AdapterLoaded(None, _reason(error))
        case UnloadAdapter(digest):
            engine.unload_adapter(digest)
        case SetVocabulary(vocabulary):
            engine.set_vocabulary(vocabulary)
        case Sleep(weights):
            engine.release(weights)
            return Changed(engine.info)
        case WakeUp():
            try:
                engine.check_files()
            except SetupError as error:
                return Changed(engine.info, _reason(error))
            engine.restore()
            return Changed(engine.info)
        case UpdateWeights(folder, asleep):
            return _update_weights(engine, os.fsdecode(folder), asleep)
    return None


def _reason(error: SetupError) -> str:
    """Make an error safe to send. It may quote a user's files, which needn't be valid Unicode."""
    return str(error).encode(errors="replace").decode()


def _update_weights(engine: "Engine", folder: str, asleep: bool) -> Changed:
    from isoserve.weights.updates.inputs import from_folder

    try:
        with reading_model():
            names, arrays = from_folder(folder)
            engine.update_weights(arrays)
    except SetupError as error:
        return Changed(engine.info, _reason(error))
    if asleep:
        engine.load_to_device()
    else:
        engine.restore()
    return Changed(engine.info, tensor_names=names)


def _exit(reason: str) -> NoReturn:
    """Any thread may call it, since a step may be waiting for a lost rank. Only one reason is logged."""
    with _EXITING:
        logger.error("%s", reason)
        os._exit(1)


def _main(channel: Channel) -> None:
    config = msgspec.json.decode(channel.receive(), type=Config)
    start_logging()
    try:
        # Imported here, so that running out of memory meanwhile is reported too.
        from isoserve.distributed.worker_group import RankError
        from isoserve.engine.engine import Engine

        engine = Engine(config)
    except (SetupError, MemoryError) as error:
        logger.debug("The engine didn't start.", exc_info=True)
        reason = str(error) if isinstance(error, SetupError) else _NO_MEMORY
        channel.send(msgspec.msgpack.encode(Failed(reason)))
        return
    if engine.ranks:
        engine.ranks.workers.lost.add_done_callback(lambda lost: _exit(lost.result()))
    try:
        _serve(engine, channel)
    except (RankError, DeviceTimeoutError, SetupError) as error:
        # An orderly exit could wait for ever, for the lost rank or for the GPU.
        _exit(str(error))


if __name__ == "__main__":
    run_as_child(_main)
