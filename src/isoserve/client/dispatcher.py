"""Decides which replica runs each choice, and finds a choice that is crashing the engines.

A crash counts only against the choices that the engine was working on, and a few steps of progress clear
the count. After two crashes a choice is a suspect. Suspects run beside the other requests, but only one at a
time. A reply that already has a few tokens needn't wait its turn, so streams resume at once. After three
crashes a choice is in quarantine, and runs alone on one replica. If that engine crashes too, only the
choice's own request fails.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from isoserve.client.errors import EngineError
from isoserve.client.job import Choice
from isoserve.client.replica import Replica
from isoserve.client.router import Router
from isoserve.client.trace import with_logprobs
from isoserve.engine.messages import Abort, Add

_CRASHES_BEFORE_SUSPECT = 2
_CRASHES_BEFORE_QUARANTINE = 3
# This many steps reset a choice's crash count. One step would miss a choice that crashes in decoding.
_STEPS_TO_CLEAR = 4


class Dispatcher:
    """Holds every admitted choice for `EngineClient`, and sends it to an engine as often as it takes."""

    def __init__(
        self,
        replicas: Sequence[Replica],
        router: Router,
        ids: Iterator[int],
        pause_audits: Callable[[Replica], None],
    ) -> None:
        self._replicas, self._router, self._ids, self._pause_audits = replicas, router, ids, pause_audits
        self.admitted: dict[Choice, Replica] = {}
        """In order of arrival, each with the replica that has it or had it last."""
        self._running_suspect: Choice | None = None
        self._quarantined: Choice | None = None
        self.quarantine_replica: Replica | None = None
        """The replica that runs the quarantined choice, and nothing else meanwhile."""

    def admit(self, choices: list[Choice]) -> None:
        self.admitted.update(dict.fromkeys(choices, self._replicas[0]))
        if any(choice.crash_count for choice in choices):
            self.resume()
        else:
            self._route(choices)

    def remove(self, choices: list[Choice], reason: str) -> None:
        """Forgets choices that have ended, and aborts those that an engine still runs."""
        for choice in choices:
            reply = choice.reply
            if choice.engine_id and reply.token_ids:
                self._router.record_reply(self.admitted[choice].index, reply.request, reply.token_ids)
        self._withdraw(choices)
        for choice in choices:
            self.admitted.pop(choice).stats.record_finished(choice, reason)
        if self._quarantined in choices:
            self._end_quarantine()
        elif self._running_suspect in choices:
            self.resume()

    def take_back(self) -> list[Choice]:
        """Takes every choice out of the engines and forgets it, so that it can be admitted again later."""
        choices = list(self.admitted)
        self._withdraw(choices)
        self.admitted.clear()
        self._running_suspect = self._quarantined = self.quarantine_replica = None
        return choices

    def record_progress(self, choice: Choice) -> None:
        """Notes that an engine has survived one more step of an unfinished choice."""
        choice.steps_since_crash += 1
        if choice.steps_since_crash >= _STEPS_TO_CLEAR:
            choice.crash_count = 0
            if choice is self._quarantined:
                self._withdraw([choice])
                self._end_quarantine()
            elif choice is self._running_suspect:
                self.resume()

    def record_crash(self, replica: Replica) -> None:
        """Takes back the choices of a dead engine, and counts the crash against the running ones."""
        alone = self._quarantined if replica is self.quarantine_replica else None
        if alone:
            self._quarantined = self.quarantine_replica = None
        running = [replica.choices[id] for id in replica.working if id in replica.choices]
        self._withdraw(list(replica.choices.values()))
        for choice in running:
            choice.crash_count, choice.steps_since_crash = choice.crash_count + 1, 0
            if choice is alone:
                choice.job.fail(EngineError("This request keeps stopping the engine, so it was given up."))
                self.remove([choice], "error")

    def resume(self, idle: Replica | None = None) -> None:
        """Sends out the choices that are in no engine. One that needs quarantine goes to `idle` if given."""
        to_quarantine = next(filter(_needs_quarantine, self.admitted), None)
        if to_quarantine and self._quarantined is None and (replica := idle or self._spare_replica()):
            self._quarantined, self.quarantine_replica = to_quarantine, replica
            self._withdraw(list(replica.choices.values()))
            self._pause_audits(replica)
            self._send(replica, [to_quarantine])
        current = self._running_suspect
        if not (current and current in self.admitted and current.crash_count == _CRASHES_BEFORE_SUSPECT):
            self._running_suspect = next(filter(_waits_its_turn, self.admitted), None)
        self._route(
            [
                choice
                for choice in self.admitted
                if not choice.engine_id
                and not _needs_quarantine(choice)
                and (choice is self._running_suspect or not _waits_its_turn(choice))
            ]
        )

    def _spare_replica(self) -> Replica | None:
        """Picks a replica for quarantine. The choice may crash it, so a restarting one is waited for."""
        if any(not replica.healthy and not replica.failed_starts for replica in self._replicas):
            return None
        return min((r for r in self._replicas if r.healthy), key=lambda r: len(r.choices), default=None)

    def _end_quarantine(self) -> None:
        replica, self._quarantined, self.quarantine_replica = self.quarantine_replica, None, None
        self.resume(replica if replica and replica.healthy else None)

    def _route(self, choices: list[Choice]) -> None:
        """If no replica can take the choices, they wait for `resume`."""
        if not choices:
            return
        available = (r for r in self._replicas if r.healthy and r is not self.quarantine_replica)
        loads = {replica.index: len(replica.choices) for replica in available}
        if not loads:
            return
        groups = defaultdict(list)
        for choice in choices:
            index = self._router.choose(choice.reply.request, loads)
            loads[index] += 1
            groups[index].append(choice)
        for index, group in groups.items():
            self._send(self._replicas[index], group)

    def _send(self, replica: Replica, choices: Iterable[Choice]) -> None:
        requests = []
        for choice in choices:
            # The id is fresh each time, so that a late output can't be taken for a new one.
            choice.engine_id = next(self._ids)
            replica.choices[choice.engine_id], self.admitted[choice] = choice, replica
            request = choice.reply.remainder(choice.engine_id, choice.job.id)
            requests.append(with_logprobs(request) if choice.trace else request)
        replica.send(Add(requests))

    def _withdraw(self, choices: Iterable[Choice]) -> None:
        """Takes choices out of their engines. They stay admitted."""
        groups = defaultdict(list)
        for choice in choices:
            replica = self.admitted[choice]
            if replica.choices.pop(choice.engine_id, None):
                groups[replica].append(choice.engine_id)
            choice.engine_id = 0
        for replica, ids in groups.items():
            replica.send(Abort(ids))


def _waits_its_turn(choice: Choice) -> bool:
    return choice.crash_count == _CRASHES_BEFORE_SUSPECT and len(choice.reply.token_ids) < _STEPS_TO_CLEAR


def _needs_quarantine(choice: Choice) -> bool:
    return choice.crash_count >= _CRASHES_BEFORE_QUARANTINE
