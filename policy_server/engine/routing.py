"""Which version answers a step."""

import time
from collections import deque
from collections.abc import Sequence
from random import random
from typing import Self

from spar.policy_server.engine.deployment import Deployment
from spar.policy_server.engine.steps import Row, Step
from spar.split import Split

_MOST_CANARY_BATCHES = 64
_CONTEXT, _UNIT = map(Step._fields.index, ("context", "unit"))
Coin = tuple[int, float, int | None, float]
"""What the log needs of an episode that a coin assigned: the split, the share, its unit's window, and a time."""
_ROW_SECONDS = 1e-5
"""The two sides of a batch are logged apart. These times put its rows back in an order that no coin has touched."""


class Routing:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._split: Split | None = None
        self._taken = 0
        self.canary_batches: deque[None] = deque()
        """One entry for each batch that waits for the canary. While it is far behind, no episode is in the split."""
        self.refreshed(())

    def refreshed(self, rows: Sequence[Row]) -> Self:
        """Takes a new snapshot of the deployment, which this whole batch then uses."""
        self.view = view = self._deployment.view
        self.chosen, self._rows = {view.incumbent.version: view.incumbent}, rows
        self.coins: dict[int, Coin] = {}
        """By the rows of the batch."""
        if view.canary:
            self._follow(view.canary.split)
        return self

    def choose(self, pin: int | None, echo: int | None, step: int, row: int) -> int:
        view, canary = self.view, self.view.canary
        if canary and pin == canary.served.version:  # only the server's own pin reaches it: a client cannot ask
            served = canary.served
        elif (version := echo if pin is None else pin) is not None:
            served = self._deployment.pinned(view, version)
        elif canary and step == 0 and self._goes_to(canary.split, row):
            served = canary.served
        else:
            return view.incumbent.version
        self.chosen[served.version] = served
        return served.version

    def _follow(self, split: Split) -> None:
        if split is not self._split:
            self._taken *= self._split is not None and self._split.number == split.number
            self._split, self._units, self._contexts = split, frozenset(split.units), frozenset(split.contexts)
        self._now = now = time.time()
        if split.unit_window:
            self._window = split.window_at(now)
            self._unit_share = split.share_in(self._window)

    def _goes_to(self, split: Split, row: int) -> bool:
        """Whether an episode takes part is settled before its coin, so both sides are the same sample of traffic."""
        unit, context = self._rows[row][_UNIT], self._rows[row][_CONTEXT]
        if (self._units and unit not in self._units) or (self._contexts and context not in self._contexts):
            return False
        sticky = unit is not None and split.unit_window
        spent = split.max_episodes is not None and self._taken >= split.max_episodes
        if spent and self._now - split.began_at > max(split.min_duration, sticky or 0):
            return False
        if len(self.canary_batches) >= _MOST_CANARY_BATCHES:
            return False
        share, window = (self._unit_share, self._window) if sticky else (split.share, None)
        self.coins[row] = split.number, share, window, self._now + row * _ROW_SECONDS
        goes = (split.draw(unit, self._window) if sticky else random()) < share
        self._taken += goes
        return goes
