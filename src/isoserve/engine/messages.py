"""The messages between the engine client and an engine's process, which travel as MessagePack."""

import msgspec

from isoserve.request import EngineInfo, Request, Step, Vocabulary


class Add(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Reset(msgspec.Struct, tag=True):
    """Empties the prefix cache. The engine answers with `ResetDone`."""

    preempt_running: bool


class LoadAdapter(msgspec.Struct, tag=True):
    """The engine answers with `AdapterLoaded`."""

    folder: str


class UnloadAdapter(msgspec.Struct, tag=True):
    digest: str


class SetVocabulary(msgspec.Struct, tag=True):
    vocabulary: Vocabulary


class Sleep(msgspec.Struct, tag=True):
    """Frees the cache, and perhaps the weights. The engine must be idle, and answers with `Changed`."""

    weights: bool


class WakeUp(msgspec.Struct, tag=True):
    """Makes the engine ready for requests after `Sleep`. It answers with `Changed`."""


class UpdateWeights(msgspec.Struct, tag=True):
    """Loads the tensors in a checkpoint's folder. The engine must be idle, and answers with `Changed`."""

    folder: bytes
    # A sleeping engine gets no cache until it wakes.
    asleep: bool = False


class Changed(msgspec.Struct, tag=True, array_like=True):
    """The engine as it is now. With an `error`, the engine has refused the command and is as it was."""

    info: EngineInfo
    error: str = ""
    # The names of the tensors in the folder of `UpdateWeights`.
    tensor_names: frozenset[str] = frozenset()


class Ready(msgspec.Struct, tag=True, array_like=True):
    info: EngineInfo


class Failed(msgspec.Struct, tag=True, array_like=True):
    """The engine couldn't start, or its relay has seen it exit."""

    message: str


class Working(msgspec.Struct, tag=True, array_like=True):
    """The requests that the engine is about to work on. If it dies, only these can be the cause.

    It is sent before requests are added, before the next step, and before a later step that has a request
    which the last one lacked.
    """

    ids: list[int]


class Stepped(msgspec.Struct, tag=True, array_like=True):
    step: Step


class ResetDone(msgspec.Struct, tag=True, array_like=True):
    success: bool


class AdapterLoaded(msgspec.Struct, tag=True, array_like=True):
    """The adapter's digest, or why it has none."""

    digest: str | None
    error: str = ""


class Heartbeat(msgspec.Struct, tag=True, array_like=True):
    """What the operating system says of the engine's process. The watchdog reads it."""

    cpu_seconds: float
    # Whether the engine, or one of its workers, is suspended.
    stopped: bool


# From the engine client.
Change = Sleep | WakeUp | UpdateWeights
Command = Add | Abort | Reset | LoadAdapter | UnloadAdapter | SetVocabulary | Change
# From a running engine.
Result = Working | Stepped | ResetDone | AdapterLoaded | Changed
# All that the engine client can receive.
Event = Ready | Failed | Heartbeat | Result
