"""Following the ledger: which versions may answer, loaded and warm."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from spar.access import ACTING, Keys
from spar.errors import SparError
from spar.ledger import Stage, State
from spar.runner import Runner
from spar.workspace import Workspace

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05
LOADED_VERSIONS = 16


@dataclass(frozen=True)
class Served:
    version: int
    runner: Runner
    row_seconds: float
    """What one observation took as it was warmed."""


@dataclass(frozen=True)
class Canary:
    served: Served
    share: float
    max_episodes: int


@dataclass(frozen=True)
class View:
    """Replaced whole, so that a request sees one deployment or the next and never a blend."""

    state: State
    incumbent: Served
    canary: Canary | None


class Deployment:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._runner: Callable[[str], tuple[Runner, float]] = lru_cache(LOADED_VERSIONS)(self._load)
        self._stopping = threading.Event()
        self._follower = threading.Thread(target=self._follow, daemon=True)
        state = workspace.ledger.state()
        self.view = View(state, self._served(state, state.head.incumbent), None)
        self.keys = Keys(state, ACTING)
        self.problem: str | None = None
        """Why the view is behind the ledger, if it is."""
        self._seen = 0

    def start(self) -> None:
        self._follower.start()

    def stop(self) -> None:
        self._stopping.set()
        self._follower.join()

    def pinned(self, view: View, version: int) -> Served:
        """That version if it may serve, and otherwise the incumbent."""
        if version != view.incumbent.version and view.state.may_serve(version):
            try:
                return self._served(view.state, version)
            except SparError as error:
                log.error("Version %d cannot be loaded: %s", version, error)
        return view.incumbent

    def refresh(self) -> None:
        state = self._workspace.ledger.state()
        if state.revision == self._seen:
            return
        self.keys = Keys(state, ACTING)
        # A canary stops at once, even if the version that should follow cannot be loaded.
        try:
            incumbent = self._served(state, state.head.incumbent)
        except SparError:
            self.view = View(state, self.view.incumbent, None)
            raise
        if incumbent.version != self.view.incumbent.version:
            log.info("Serving version %d", incumbent.version)
        try:
            self.view = View(state, incumbent, self._canary(state))
        except SparError:
            self.view = View(state, incumbent, None)
            raise
        self._seen = state.revision

    def _canary(self, state: State) -> Canary | None:
        for version in [] if state.head.paused else state.candidates:
            if version.state is Stage.CERTIFYING and version.source == "canary" and version.trial:
                claim = self._workspace.ledger.trial(version.trial).claim
                return Canary(self._served(state, version.number), claim["canary_share"], claim["max_episodes"])
        return None

    def _follow(self) -> None:
        while not self._stopping.wait(1 if self.problem else POLL_SECONDS):
            try:
                self.refresh()
                self.problem = None
            except Exception as error:  # whatever is wrong elsewhere, actions go on
                if self.problem != str(error):
                    log.error("Still serving version %d: %s", self.view.incumbent.version, error)
                self.problem = str(error)

    def _served(self, state: State, version: int) -> Served:
        return Served(version, *self._runner(state.versions[version].digest))

    def _load(self, digest: str) -> tuple[Runner, float]:
        runner = Runner(self._workspace.policies.get(digest))
        blank = np.zeros((1, *runner.spec.spaces.observation_shape))
        distribution, _ = runner.distribution(blank)
        if runner.explores:
            distribution.log_prob(distribution.mode())
        began = time.thread_time()
        runner.distribution(blank)
        return runner, time.thread_time() - began
