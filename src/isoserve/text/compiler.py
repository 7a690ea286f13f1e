"""Tries grammars in a child process, where one that takes too long or crashes can be stopped.

llguidance's limits count most of its work but not all, and a thread could be neither stopped nor
kept from overflowing its stack.
"""

import contextlib
import json
import pickle
import queue
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from isoserve.request import Vocabulary

# Processor time, so that a busy machine refuses the same grammars as an idle one.
MAX_SECONDS = 5.0
PROCESSES = 2
_MAX_MEMORY = 4 << 30
# Less than a thread of the engine's has, so that a grammar that would overflow there does so here.
_STACK = 3 << 19
_KEPT = 64


class Compiler:
    """Safe to share between threads. A process starts only when all the others are busy."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: queue.LifoQueue[_Child | None] = queue.LifoQueue()
        for _ in range(PROCESSES):
            self._idle.put(None)
        self._lock = threading.Lock()
        self._passed: OrderedDict[str, str] = OrderedDict()
        # So that a client that retries a slow grammar doesn't pay for it again.
        self._failed: OrderedDict[str, str] = OrderedDict()

    def known(self, draft: str) -> str | None:
        """What `compile` gave, if it had this draft lately."""
        with self._lock:
            if draft in self._passed:
                self._passed.move_to_end(draft)
            return self._passed.get(draft)

    def compile(self, draft: str, vocabulary: Vocabulary) -> str:
        """The source for the engine, from `Grammar.source`. Raises ValueError with the reason."""
        if source := self.known(draft):
            return source
        if problem := self._failed.get(draft):
            raise ValueError(problem)
        child = self._idle.get()
        try:
            if child is None or child.process.poll() is not None:
                child = _Child()
                child.send((vocabulary, self._size))
            child.send((draft, MAX_SECONDS))
            source, problem = child.receive()
        except BaseException as error:
            # Its answer may still come, and would be taken for the next grammar's.
            source = ""
            status, child = child.end() if child else 0, None
            if not isinstance(error, EOFError | BrokenPipeError):
                raise
            if status >= 0:
                raise RuntimeError(f"The grammar compiler exited with status {status}.") from error
            late = status == -signal.SIGPROF
            problem = f"it takes more than {MAX_SECONDS:g} seconds" if late else "it is too complex"
        finally:
            self._idle.put(child)
        with self._lock:
            kept = self._passed if source and not problem else self._failed
            kept[draft] = problem or source
            if len(kept) > _KEPT:
                kept.popitem(last=False)
        if kept is self._failed:
            raise ValueError(problem)
        return str(source)


class _Child:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        # In a session of its own, so that Ctrl-C doesn't fail a request that is being drained.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.end: Callable[[], Any] = weakref.finalize(self, _end, self.process)

    def send(self, message: object) -> None:
        assert self.process.stdin
        pickle.dump(message, self.process.stdin)
        self.process.stdin.flush()

    def receive(self) -> Any:
        assert self.process.stdout
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            self.process.wait()
            raise


def _end(process: "subprocess.Popen[bytes]") -> int:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
    return process.wait()


def _finish(draft: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    grammars = json.loads(draft)["grammars"]
    for each in grammars:
        if "any_grammar" in each:
            each["lark_grammar"] = any_to_lark(each.pop("any_grammar").removeprefix("\ufeff"))
    return json.dumps({"grammars": grammars})


def _serve() -> None:
    from isoserve.grammars import compile_grammar, tokenizer_of

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    tokenizer = tokenizer_of(*pickle.load(sys.stdin.buffer))
    while True:
        draft, seconds = pickle.load(sys.stdin.buffer)
        # The signal's default is to end the process, whatever code it is in.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            source = _finish(draft)
            compile_grammar(tokenizer, source)
            answer = source, ""
        except BaseException as error:
            # A panic in Rust is no `Exception`.
            answer = "", str(error) or type(error).__name__
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    threading.stack_size(_STACK)
    # Either error means that the parent has gone.
    with contextlib.suppress(EOFError, BrokenPipeError), ThreadPoolExecutor(1) as thread:
        thread.submit(_serve).result()
