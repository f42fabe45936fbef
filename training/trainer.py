"""The trainer: follows the ledger and the experience log, learns, and hands over candidates."""

import json
import logging
import time
from collections import deque
from functools import partial

import numpy as np

from spar import seeds
from spar.datasets import read_d4rl
from spar.errors import Refused, SimulatorFault
from spar.experience import ExperienceReader
from spar.ledger import State
from spar.ledger.lease import Lease
from spar.ledger.submission import submit
from spar.policy import Policy
from spar.runner import Runner
from spar.simulator import Simulators
from spar.workspace import Workspace
from training.actor import Actor, ExportMismatch
from training.learner import Learner, configure_torch
from training.replay import Replay
from training.resets import add_lora, reset_head

log = logging.getLogger(__name__)

ORIGIN = "trainer"
FEWEST_STEPS = 1000
WARM_UP_UPDATES = 4000
"""After a reset the actor only imitates the incumbent for this long, while the critics learn its value."""
EXPLORATION_NOISE = 0.15
_TICK_UPDATES = 200


class Trainer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._settings = workspace, workspace.settings.training
        settings, task = self._settings, workspace.settings.task
        configure_torch(settings)
        self._rng = np.random.default_rng(settings.seed)
        self._parent = workspace.ledger.state().head.incumbent
        policy = workspace.policy(self._parent)
        Actor(policy)  # a graph that cannot be trained is refused before anything slow
        self._replay = Replay(policy.spec.spaces, settings.replay_steps, settings.discount, self._rng)
        if workspace.dataset:
            dataset = read_d4rl(workspace.dataset, task.horizon)
            dataset.check_fit(policy.spec.spaces)
            for episode in dataset.episodes:
                self._replay.add(episode, offline=True)
        timeout = workspace.settings.server.episode_timeout
        self._experience = ExperienceReader(workspace.experience, timeout, in_start_order=False)
        self._simulators = Simulators(task, workspace.folder) if task.env else None
        self._learner: Learner | None = None
        self.live_steps = self.simulator_steps = 0
        self._warm_at = self._checkpoint_at = 0
        self._earned = 0.0
        """Updates that experience so far has paid for."""
        self._returns: deque[float] = deque(maxlen=4)

    def run(self) -> None:
        with Lease(self._workspace.ledger, ORIGIN) as lease:
            while True:
                if not (lease.held and self.tick()):
                    time.sleep(0.2)

    def tick(self) -> bool:
        """Take in what is new and train a little. Returns whether there was anything to do."""
        state = self._workspace.ledger.state()
        for episode in self._experience.poll():
            self.live_steps += self._earn(self._replay.add(episode))
        learner = self._learner
        if learner is None or not state.may_serve(self._parent):
            if len(self._replay) < FEWEST_STEPS:
                return self._explore(self._workspace.policy(state.head.incumbent))
            learner = self._reset(state)
        elif state.head.incumbent != self._parent:
            learner = self._follow(learner, state)
        try:
            if learner.updates >= self._earned or self.simulator_steps < self.live_steps / 2:
                if self._explore(self._export(learner)) and learner.updates >= self._earned:
                    return True
                if learner.updates >= self._earned:
                    return False
            stop = min(learner.updates + _TICK_UPDATES, self._earned)
            while learner.updates < stop:
                learner.train(self._settings.anchor_weight if learner.updates >= self._warm_at else None)
            if learner.updates >= self._checkpoint_at:
                self._checkpoint(learner, state)
        except ExportMismatch as error:
            log.warning("%s The learner starts again from the incumbent.", error)
            self._learner = None
        return True

    def _reset(self, state: State) -> Learner:
        """Start from the incumbent, with the configured reset applied."""
        self._parent, settings = state.head.incumbent, self._settings
        policy = self._workspace.policy(self._parent)
        actor = Actor(policy)
        if settings.reset == "head":
            reset_head(actor)
        else:
            add_lora(actor, settings.lora_rank)
        if self._learner is None:
            self._learner = Learner(actor, Actor(policy), self._replay, settings)
            self._earned = min(self._earned, settings.updates_per_step * len(self._replay))
        else:
            self._learner.anchor = Actor(policy)
            self._learner.adopt(actor)
        self._warm_at = self._learner.updates + WARM_UP_UPDATES
        self._checkpoint_at = self._warm_at + settings.checkpoint_updates
        self._earned += WARM_UP_UPDATES
        log.info("Training from version %d, with reset = %s", self._parent, settings.reset)
        return self._learner

    def _follow(self, learner: Learner, state: State) -> Learner:
        """After a promotion, move the anchor. A policy from elsewhere is a new start."""
        incumbent = state.incumbent
        if state.versions[incumbent.rung_of or incumbent.number].origin != ORIGIN:
            return self._reset(state)
        self._parent = incumbent.number
        learner.anchor = Actor(self._workspace.policy(incumbent.number))
        return learner

    def _explore(self, policy: Policy) -> bool:
        """A few episodes of the learner's own, if there is a simulator and steps are left."""
        if self._simulators is None or self.simulator_steps >= self._settings.simulator_steps:
            return False
        spaces = policy.spec.spaces
        if spaces.choices:
            policy = policy.exploring("epsilon_greedy", EXPLORATION_NOISE)
        else:
            widths = np.subtract(spaces.high or 1, spaces.low or -1)
            policy = policy.exploring(
                "gaussian", EXPLORATION_NOISE * float(np.where(widths < 1e6, widths, 2).mean()) / 2
            )
        runner, target = Runner(policy), self.simulator_steps + 200
        try:
            while self.simulator_steps < target:
                for episode in self._simulators.run(runner, self._rng.integers(len(seeds.TRAINING), size=1).tolist()):
                    self.simulator_steps += max(self._earn(self._replay.add(episode)), 1)
                    self._returns.append(episode.total(self._workspace.settings.task))
        except SimulatorFault as fault:
            log.error("%s Training goes on without it.", fault)
            self._simulators = None
        return True

    def _earn(self, steps: int) -> int:
        self._earned += steps * self._settings.updates_per_step
        return steps

    def _export(self, learner: Learner) -> Policy:
        return learner.actor.export(self._replay.sample(64, 0.5).observations.numpy())

    def _checkpoint(self, learner: Learner, state: State) -> None:
        """Hand over a candidate, unless the last one is still open."""
        self._checkpoint_at = learner.updates + self._settings.checkpoint_updates
        policy, workspace, version = self._export(learner), self._workspace, None
        if not any(candidate.origin == ORIGIN for candidate in state.candidates):
            rule = partial(submit, digest=workspace.policies.put(policy), origin=ORIGIN, parent=self._parent)
            try:
                version = len(workspace.ledger.apply(rule, ORIGIN).versions)
            except Refused as error:
                log.info("No candidate this time: %s", error)
        metrics = {
            "time": time.time(),
            "updates": learner.updates,
            "live_steps": self.live_steps,
            "simulator_steps": self.simulator_steps,
            "learner_return": float(np.mean(self._returns)) if self._returns else None,
            "version": version,
        }
        workspace.metrics.parent.mkdir(exist_ok=True)
        with workspace.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")
