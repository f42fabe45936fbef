"""Which version answers a step."""

import random
from collections import deque
from typing import Self

from spar.policy_server.engine.deployment import Canary, Deployment

_MOST_CANARY_BATCHES = 64


class Routing:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._canary_counts = (0, 0, 0)  # its version, new episodes since it began, and how many it got
        self.canary_batches: deque[None] = deque()
        """One entry for each batch that waits for the canary. While it is far behind, it gets no new episodes."""
        self.refreshed()

    def refreshed(self) -> Self:
        """Takes a new snapshot of the deployment, which one whole batch then uses."""
        self.view = view = self._deployment.view
        self.chosen = {view.incumbent.version: view.incumbent}
        return self

    def choose(self, pin: int | None, echo: int | None, step: int) -> int:
        view, canary = self.view, self.view.canary
        if canary and pin == canary.served.version:  # only the server's own pin reaches it: a client cannot ask
            served = canary.served
        elif (version := echo if pin is None else pin) is not None:
            served = self._deployment.pinned(view, version)
        elif canary and step == 0 and self._goes_to(canary):
            served = canary.served
        else:
            return view.incumbent.version
        self.chosen[served.version] = served
        return served.version

    def _goes_to(self, canary: Canary) -> bool:
        """At random, so that the canary's episodes are a fair sample, and never beyond its share."""
        version, seen, taken = self._canary_counts
        if version != canary.served.version:
            version, seen, taken = canary.served.version, 0, 0
        seen += 1
        goes = random.random() < canary.share and taken + 1 <= min(canary.share * seen, canary.max_episodes)
        goes &= len(self.canary_batches) < _MOST_CANARY_BATCHES
        self._canary_counts = version, seen, taken + goes
        return goes
