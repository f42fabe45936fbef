"""The active controller's background tasks. Each has its own thread, so that none waits for another."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import NamedTuple

from spar.errors import Unavailable, first_line
from spar.ledger import Ledger
from spar.ledger.lease import Lease
from spar.ledger.records import Event
from spar.workspace import Workspace

log = logging.getLogger(__name__)
ERROR_TOPIC = "error in "
"""The topic prefix of the ledger notes that report a failing task."""
_LONGEST_PAUSE, _LAST_TURN_SECONDS = 5, 20


class BackgroundTask(NamedTuple):
    name: str
    start: Callable[[Workspace], Callable[[], bool | None] | None]
    """Returns the function to call periodically, or None if the task is off. It returns true if it has more to do."""
    seconds: float
    failure: str
    """What `spar status` says while it fails."""


@contextmanager
def running_tasks(tasks: Sequence[BackgroundTask], workspace: Workspace, lease: Lease) -> Iterator[None]:
    """Runs the tasks while the lease is held, and once more on exit. Failures and edits of settings restart them."""
    leaving = threading.Event()

    def keep(task: BackgroundTask) -> None:
        turn, current, last, pause = None, None, False, 0.0
        last_problem: str | None = None
        noted: bool | None = None  # unknown, so that the first success clears a predecessor's note
        while not last:
            last = leaving.wait(pause)
            if last and last_problem:
                return
            if not lease.held:
                current, pause = None, 0.2
                continue
            try:
                if (latest := (current or workspace).reloaded()) is not current:
                    current, turn = latest, task.start(latest)
                problem, pause = None, 0 if turn and turn() else task.seconds
            except Exception as error:
                problem, current = f"{task.failure}: {first_line(error)}", None
                pause = min(2 * pause + 0.2, _LONGEST_PAUSE) if last_problem else 0.5
                if not last_problem:
                    log.warning("%s", problem)
            if bool(problem) != noted:
                with suppress(Unavailable):
                    workspace.ledger.note(ERROR_TOPIC + task.name, problem)
                    noted = bool(problem)
            last_problem = problem

    threads = [threading.Thread(target=keep, args=[task], name=task.name, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        leaving.set()
        deadline = time.monotonic() + _LAST_TURN_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


class Cursor:
    """A position in the audit log, stored in the ledger, so that each event is delivered at least once."""

    def __init__(self, ledger: Ledger, topic: str) -> None:
        self._ledger, self._topic = ledger, topic
        self._done = ledger.notes(int, topic).get("", -1)
        if self._done < 0:  # a new listener is told of the last minute, and not of all history
            revision, since = ledger.state().revision, time.time() - 60
            latest = ledger.events(max(revision - 100, 0), 100)
            self._done = min([revision, *(event["id"] - 1 for event in latest if moment(event) > since)])
            ledger.note(topic, self._done)

    def unsent(self) -> Iterator[Event]:
        """An event counts as sent when the next is asked for."""
        for event in list(self._ledger.events(self._done, 100)):
            yield event
            self._ledger.note(self._topic, event["id"])
            self._done = event["id"]


def moment(event: Event) -> float:
    return datetime.fromisoformat(event["time"]).timestamp()
