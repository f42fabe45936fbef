"""The controller: each tick reads the ledger and advances one thing by one step."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from spar.controller import actions
from spar.controller.actions import CONTROLLER, commit
from spar.controller.background import ERROR_TOPIC, BackgroundTask, running_tasks
from spar.controller.candidates.evaluation import Evaluation, Steps, same_trial
from spar.controller.integrations import traces, webhook
from spar.controller.integrations.registry import Registry
from spar.controller.ladder import next_rung
from spar.controller.monitor import Monitor
from spar.controller.operator.narration import Narrator
from spar.controller.rules import breaches, floors, promotion, trials
from spar.controller.rules.candidates import ladder_under_way
from spar.controller.rules.trials import Overtaken
from spar.controller.workspace import retention
from spar.errors import Refused, SparError, Unavailable
from spar.ledger import Stage, State, Version
from spar.ledger.lease import Lease
from spar.system.processes import stopping
from spar.workspace import Workspace

log = logging.getLogger(__name__)
IDLE_SECONDS, _UNDO_SECONDS = 0.25, 600
TASKS = (
    BackgroundTask("monitor", lambda workspace: Monitor(workspace).tick, 0.2, "Live returns are not being watched"),
    BackgroundTask("mlflow", lambda own: Registry(own).sync, 0.5, "MLflow is behind the ledger, and will catch up"),
    BackgroundTask("webhook", webhook.start, 0.2, "The webhook is behind the ledger, and will catch up"),
    BackgroundTask("traces", traces.start, 1, "Traces are behind the ledger, and will catch up"),
    BackgroundTask("retention", retention.start, 600, "Old experience is not being deleted"),
)


class Controller:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._evaluation = Evaluation(workspace)
        self._unedited: State | None = None
        """The state at the last tick before the settings were edited."""
        self._edited_at = -math.inf
        self._evaluated: Version | None = None
        self._steps: Steps | None = None
        self._unswitchable: set[int] = set()

    def tick(self) -> bool:
        """Returns whether there was anything to do."""
        self._follow_settings()
        state = self._workspace.ledger.state()
        if floors.mismatch(state, self._workspace.settings):
            self._drop_evaluation()
            before = state.revision
            state = commit(self._workspace, floors.SettingsRead())
            if state.revision == before:
                return self._refuse_all(state)
        state = self._reinstate(state)
        for version in state.candidates:
            if (
                version.state is Stage.CERTIFYING
                and version.split
                and version.split.share > self._workspace.settings.gate.shares[-1]
            ):
                state = commit(self._workspace, trials.Climb(version.number, version.split.share))
        return self._promote(state) or self._evaluate(state)

    def close(self) -> None:
        self._drop_evaluation()
        self._evaluation.close()

    def _follow_settings(self) -> None:
        if (workspace := self._workspace.reloaded()) is not self._workspace:
            self.close()
            self._workspace, self._evaluation, self._edited_at = workspace, Evaluation(workspace), time.monotonic()
            self._unswitchable.clear()

    def _reinstate(self, state: State) -> State:
        """An edit that is soon undone, as when the file was read half written, costs no candidate its trial."""
        before = self._unedited
        if before and before.floor and state.floor and time.monotonic() < self._edited_at + _UNDO_SECONDS:
            if (state.floor.value, state.floor.terms) != (before.floor.value, before.floor.terms):
                return state
            for version in before.candidates:
                state = commit(self._workspace, floors.Reinstate(version.number, before.floor))
        self._unedited, self._edited_at = state, -math.inf
        return state

    def _refuse_all(self, state: State) -> bool:
        """With no floor for the task as it is set, nothing can be certified."""
        why = floors.mismatch(state, self._workspace.settings) or ""
        for version in state.candidates[:1]:
            commit(self._workspace, trials.GiveUp(version.number, Stage.STALE if version.tried else Stage.REFUSED, why))
        return bool(state.candidates)

    def _promote(self, state: State) -> bool:
        workspace = self._workspace
        if state.head.paused or breaches.obstacle(state, workspace.settings):
            return False
        waiting = [version for version in state.candidates if version.state is Stage.AWAITING_APPROVAL]
        approve = partial(actions.approve, workspace, switch="hard", reason="A rung.", actor=CONTROLLER)
        if ladder := ladder_under_way(state):
            rung = next((version for version in state.candidates if version.rung_of), None)
            if rung and rung not in waiting:
                return False
            if why := self._attempt(approve if rung else self._climb, number := (rung or ladder).number):
                commit(workspace, trials.GiveUp(number, Stage.CANCELLED, why))
            return True
        if workspace.settings.promotion.approval == "automatic":
            approve = partial(approve, switch=None, reason="Approved automatically.")
            for number in (version.number for version in waiting if version.number not in self._unswitchable):
                if why := self._attempt(approve, number):
                    log.warning("Version %d waits for an operator: %s", number, why)
                    self._unswitchable.add(number)
                return True
        return False

    def _attempt(self, step: Callable[[int], object], version: int) -> str | None:
        """Returns why the step failed, unless the ledger changed meanwhile, so that it may succeed next time."""
        revision = self._workspace.ledger.state().revision
        try:
            step(version)
        except SparError as error:
            if isinstance(error, Unavailable):
                raise
            return str(error) if self._workspace.ledger.state().revision == revision else None
        return None

    def _climb(self, number: int) -> None:
        workspace = self._workspace
        tau, policy = next_rung(workspace, workspace.ledger.state().versions[number])
        rung = None if tau == 1 else promotion.AddRung(number, workspace.policies.put(policy), tau)
        commit(workspace, rung or promotion.Arrive(number))

    def _evaluate(self, state: State) -> bool:
        """Advances one candidate: a certifying one first, then a rung, then the oldest."""
        waiting = breaches.obstacle(state, self._workspace.settings)  # a trial keeps its risk, and goes on afterwards
        stages = (Stage.SCREENING,) if waiting else (Stage.SCREENING, Stage.CERTIFYING)
        queue = [version for version in state.candidates if version.state in stages]
        version = min(queue, key=lambda v: (v.state is Stage.SCREENING, v.rung_of is None), default=None)
        if not same_trial(version, self._evaluated):
            self._drop_evaluation()
        if version is None:
            return False
        self._evaluated, self._steps = version, self._steps or self._evaluation.evaluate(version)
        try:
            next(self._steps)
        except (StopIteration, Overtaken):
            self._drop_evaluation()
        except BaseException:
            self._drop_evaluation()
            raise
        return True

    def _drop_evaluation(self) -> None:
        if self._steps:
            self._steps.close()
        self._evaluated = self._steps = None


@contextmanager
def _sealing(workspace: Workspace, lease: Lease) -> Iterator[None]:
    """On leaving, the last rows of the tables go into Parquet, where users can read them."""
    try:
        yield
    finally:
        with suppress(SparError, OSError):
            joined = workspace.reloaded().joined()
            for _ in range(2 * lease.held):  # one step decides on the files, and the next writes them
                joined.join(seal=True)


def control(workspace: Workspace, until: Callable[[], bool] = lambda: False, page: str | None = None) -> None:
    """Run the controller whenever no other process does. One that serves the `page` also logs each audit event."""
    last_error, noted, narrator = "", None, Narrator(workspace.ledger)
    announce = BackgroundTask("page", lambda _: workspace.ledger.note("page", page), 1, "The page is not announced")
    with (
        Lease(workspace.ledger, "controller") as lease,
        closing(Controller(workspace)) as controller,
        _sealing(workspace, lease),
        running_tasks([*TASKS, announce], workspace, lease),
    ):
        while not until():
            if stopping.is_set():
                raise KeyboardInterrupt
            busy = False
            try:
                if page:
                    narrator.log_news()
                if lease.held:
                    busy, last_error = controller.tick(), ""
                else:
                    controller.close()
            except Refused as error:
                log.debug("An operator got there first: %s", error)
            except (SparError, OSError) as error:
                if str(error) != last_error:
                    log.error("%s", last_error := str(error))
            if lease.held and last_error != noted:
                with suppress(Unavailable):
                    problem = f"The gate is stuck: {last_error}" if last_error else None
                    workspace.ledger.note(f"{ERROR_TOPIC}gate", problem)
                    noted = last_error
            if not busy:
                time.sleep(IDLE_SECONDS)
