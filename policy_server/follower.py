"""Following the ledger: which versions may answer, loaded and warm."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import lru_cache, partial

from spar.errors import SparError
from spar.ledger import Stage, State, Version
from spar.ledger.access import ACTING, Keys
from spar.policy.probing import example_observations
from spar.policy.runner import Runner
from spar.policy_server.engine.deployment import Canary, Served, View, Withdrawn
from spar.split import Split
from spar.system.background import repeating
from spar.workspace import Workspace

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05
LOADED_VERSIONS = 16


class Follower:
    """The engine's `Deployment`, as the ledger has it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._runner: Callable[[str], tuple[Runner, float]] = lru_cache(LOADED_VERSIONS)(self._load)
        self._state = state = workspace.ledger.state()
        self.view = View(self._served(state.head.incumbent), state.may_serve, workspace.settings.task.horizon)
        self.keys = Keys(state, ACTING)
        self.problem: str | None = None
        """Why the view is behind the ledger, if it is."""
        self._seen = 0
        self._loader = ThreadPoolExecutor(1)
        self._loading: tuple[int, Future[Served]] | None = None

    def following(self) -> AbstractContextManager[None]:
        return repeating(self._follow, POLL_SECONDS, patience=2)

    def pinned(self, view: View, version: int) -> Served:
        """That version if it may serve, and otherwise the incumbent."""
        if version != view.incumbent.version and view.may_serve(version):
            try:
                return self._served(version)
            except SparError as error:
                log.error("Version %d cannot be loaded: %s", version, error)
        return view.incumbent

    def refresh(self) -> None:
        state = self._workspace.ledger.state()
        if state.revision == self._seen:
            return
        self._state, self.keys = state, Keys(state, ACTING)
        # A canary stops at once, even if the version that should follow is slow to load or cannot be loaded.
        wanted, before = _split_of(state), self.view
        canary = (
            before.canary._replace(split=wanted)
            if wanted and before.canary and wanted.version == before.canary_version
            else None
        )
        self.view = before._replace(canary=canary)
        horizon = (state.floor.terms.task if state.floor else self._workspace.settings.task).horizon
        try:
            incumbent = self._served(state.head.incumbent)
        except SparError:
            self.view = View(before.incumbent, state.may_serve, horizon)
            raise
        if incumbent.version != before.incumbent.version:
            log.info("Serving version %d", incumbent.version)
        self.view = View(incumbent, state.may_serve, horizon, canary)
        if not wanted:
            self._loading = None
        elif not canary:
            if not (canary := self._loaded_canary(wanted)):
                return
            self.view = self.view._replace(canary=canary)
        self._seen = state.revision

    def _loaded_canary(self, split: Split) -> Canary | None:
        """None while it loads. That is on another thread, so that no rollback waits for it."""
        if self._loading is None or self._loading[0] != split.number:
            self._loading = split.number, self._loader.submit(self._load_canary, self._state.versions[split.version])
        if not (loading := self._loading[1]).done():
            return None
        self._loading = None
        return Canary(loading.result(), split)

    def _load_canary(self, version: Version) -> Served:
        if self._state.may_serve(version.number):
            return self._served(version.number)
        loaded = self._warmed(version.digest, lambda: self.view.require_current(version.number), deployed=False)
        return Served(version.number, *loaded)

    def _require_unrevoked(self, digest: str) -> None:
        if digest in self._state.revoked and digest != self._state.versions[self.view.incumbent.version].digest:
            raise Withdrawn

    def _follow(self) -> None:
        try:
            self.refresh()
            self.problem = None
        except Exception as error:  # whatever is wrong elsewhere, actions go on
            if self.problem != str(error):
                log.error("Still serving version %d: %s", self.view.incumbent.version, error)
            self.problem = str(error)
            time.sleep(1)

    def _served(self, version: int) -> Served:
        return Served(version, *self._runner(self._state.versions[version].digest))

    def _load(self, digest: str) -> tuple[Runner, float]:
        return self._warmed(digest, partial(self._require_unrevoked, digest), deployed=True)

    def _warmed(self, digest: str, interrupt: Callable[[], None], *, deployed: bool) -> tuple[Runner, float]:
        rows = self._workspace.policies.max_rows(policy := self._workspace.policies.get(digest))
        runner = Runner(policy, deployed=deployed, interrupt=interrupt, max_rows=rows)
        return runner, _warm(runner)


def _split_of(state: State) -> Split | None:
    """The split after an alarm goes on while promotion is paused, and a canary waits for it."""
    if state.head.split or state.head.paused or (state.floor and state.standing_breaches(state.floor.terms)):
        return state.head.split
    return next((own.split for own in state.candidates if own.state is Stage.CERTIFYING and own.split), None)


def _warm(runner: Runner) -> float:
    """Returns the seconds that one observation takes."""
    blank = example_observations(runner.graph.session, runner.spec, runner.spec.spaces, 1, blank=True)
    distribution, _ = runner.distribution(blank)
    if runner.explores:
        distribution.log_prob(distribution.mode())
    began = time.thread_time()
    runner.distribution(blank)
    return time.thread_time() - began
