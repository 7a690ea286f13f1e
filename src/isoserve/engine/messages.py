"""What passes between the server and an engine's process."""

import msgspec

from isoserve.request import EngineInfo, Request, Step, Vocabulary


class Add(msgspec.Struct, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Reset(msgspec.Struct, tag=True):
    preempt_running: bool


class LoadAdapter(msgspec.Struct, tag=True):
    folder: str


class UnloadAdapter(msgspec.Struct, tag=True):
    digest: str


class SetVocabulary(msgspec.Struct, tag=True):
    vocabulary: Vocabulary


class Ready(msgspec.Struct, tag=True, array_like=True):
    info: EngineInfo


class Failed(msgspec.Struct, tag=True, array_like=True):
    message: str


class Stepped(msgspec.Struct, tag=True, array_like=True):
    step: Step


class ResetDone(msgspec.Struct, tag=True, array_like=True):
    success: bool


class AdapterLoaded(msgspec.Struct, tag=True, array_like=True):
    """The adapter's digest, or why it has none."""

    digest: str | None
    error: str = ""


class Pulse(msgspec.Struct, tag=True, array_like=True):
    """What the engine's machine sees of it."""

    cpu_seconds: float
    # Whether it, or one of its ranks, is suspended.
    stopped: bool


Command = Add | Abort | Reset | LoadAdapter | UnloadAdapter | SetVocabulary
Result = Stepped | ResetDone | AdapterLoaded
Event = Ready | Failed | Pulse | Result
