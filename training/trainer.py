"""The trainer: follows the ledger, trains as experience arrives, and submits candidates."""

import json
import logging
import time
from functools import partial
from zipfile import BadZipFile

import numpy as np

from spar.errors import Refused, Unavailable, first_line
from spar.ledger import Stage, State
from spar.ledger.lease import Lease
from spar.ledger.submission import TRAINER, submit
from spar.policy.spec import Policy
from spar.settings import Reset
from spar.system.files import write_durably
from spar.system.processes import stopping
from spar.training import checkpoints
from spar.training.checkpoints import Progress
from spar.training.config import Config
from spar.training.decisions import DecisionLearner, Decisions, decides_once
from spar.training.devices import configure_torch
from spar.training.feed import Feed, noisy
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor, ExportMismatch
from spar.training.networks.heads import head_for
from spar.training.networks.resets import ESCALATION, KEEPS_ITS_VALUES, apply_reset
from spar.training.onnx.encoder import Encoder
from spar.training.onnx.initial_graph import beyond_the_data
from spar.training.plain import plain_spec
from spar.training.replay import RECENT_STEPS, Replay
from spar.training.warm_start import frozen_encoder, warm_start
from spar.workspace import Workspace

log = logging.getLogger(__name__)

AnyLearner = Learner | DecisionLearner
FEWEST_STEPS = 1000
WARM_UP_UPDATES = 4000
STALLED_CANDIDATES = {"lora": 4, "none": 16, "full": 32}
"""How many candidates in a row must be turned down under each reset before `auto` takes the next."""
_TURNED_DOWN = (Stage.REFUSED, Stage.FAILED, Stage.INCONCLUSIVE)
_TICK_UPDATES = 200
_RETRY_SECONDS = 5


def train(workspace: Workspace) -> None:
    """Run the trainer whenever no other process does."""
    with Lease(workspace.ledger, TRAINER) as lease:
        trainer = None
        while not stopping.is_set():
            try:
                trainer = (trainer or Trainer(workspace)) if lease.held else None
                if not (trainer and trainer.tick()):
                    time.sleep(0.2)
            except (Unavailable, OSError) as error:
                log.warning("Training waits: %s", error)
                time.sleep(_RETRY_SECONDS)


class Trainer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._settings = workspace, workspace.settings.training
        self._config, self._device = Config.of(self._settings), configure_torch(self._settings)
        incumbent = (state := workspace.ledger.state()).incumbent
        policy = workspace.policy(incumbent.number)
        head_for(plain_spec(policy.spec), self._device)  # refuses a policy that cannot be trained
        self._fill_replay(policy, frozen_encoder(policy))
        self.progress = Progress(parent=incumbent.number, base=incumbent.digest, alarms=state.head.alarms)
        self.learner: AnyLearner | None = None
        self._checkpoint_at = 0
        if workspace.checkpoint.exists() and len(self._replay):
            self._resume()

    def _fill_replay(self, policy: Policy, encoder: Encoder | None) -> None:
        kind = Decisions if decides_once(self._workspace.settings.task, policy.spec) else Replay
        self._warm_up = 0 if kind is Decisions else WARM_UP_UPDATES
        self._replay = kind(
            plain_spec(policy.spec).spaces, self._config, self._settings.replay_megabytes, self._device, encoder
        )
        self.feed = Feed(self._workspace, policy.spec, self._replay, self._config)
        self.feed.poll()

    def tick(self) -> bool:
        """Take in what is new and train a little. Returns whether there was anything to do."""
        state = self._workspace.ledger.state()
        self.feed.poll()
        if self.learner is None and len(self._replay) < FEWEST_STEPS:
            if exploring := self.feed.may_explore(self.progress.explored_before):
                noise = self._config.exploration_noise * bool(len(self._replay))  # first see what size its actions are
                self.feed.explore(
                    noisy(self._workspace.policy(state.head.incumbent), noise, self._replay.action_scale())
                )
            return exploring
        learner = self._follow(state)
        try:
            return self._learn(learner, state)
        except ExportMismatch as error:
            log.warning("The learner is thrown away, and starts again from the incumbent: %s.", error)
            self.learner = None
            return True

    def _follow(self, state: State) -> AnyLearner:
        """Start, reset or re-anchor the learner, as the ledger and its own progress call for."""
        progress, learner, incumbent = self.progress, self.learner, state.incumbent
        ours = state.versions[incumbent.rung_of or incumbent.number].origin == TRAINER
        moved = incumbent.number != progress.parent
        if moved:
            self.progress = progress.replace(
                parent=incumbent.number, stalled_since=len(state.versions), explored_before=self.feed.simulator_steps
            )
        if state.head.alarms != progress.alarms:
            self.progress = self.progress.replace(alarms=state.head.alarms, explored_before=self.feed.simulator_steps)
            learner = None if self._workspace.settings.monitor.reset_trainer else learner
        if learner is None or (moved and not (ours and state.may_serve(progress.parent))):
            return self._start()
        if moved:
            self._anchor(learner, self._workspace.policy(incumbent.number))
        automatic = self._config.reset == "auto"
        if progress.reset is None:
            if learner.updates >= progress.improve_at:
                self._reset(learner, ESCALATION[0] if self._config.reset == "auto" else self._config.reset, state)
        elif automatic and progress.reset in ESCALATION and self._stalled(state) >= STALLED_CANDIDATES[progress.reset]:
            self._reset(learner, ESCALATION[min(ESCALATION.index(progress.reset) + 1, len(ESCALATION) - 1)], state)
        return learner

    def _start(self) -> AnyLearner:
        """A new learner from the incumbent. Its critics first learn the incumbent's value."""
        incumbent = self.progress.parent
        encoder = frozen_encoder(policy := self._workspace.policy(incumbent))
        if (encoder and encoder.digest) != (self._replay.encoder and self._replay.encoder.digest):
            self._fill_replay(policy, encoder)
        policy, how = warm_start(policy, self._replay, self._config.hidden_size, self.feed.mean_return)
        log.info("Training from version %d on %s, %s", incumbent, self._device, how)
        self.learner = self._learner(Actor(policy, self._device), self._settings.seed)
        # The most recent existing experience also counts towards the budget of updates.
        self.progress = self.progress.replace(
            base=self._workspace.policies.put(policy),
            reset=None,
            improve_at=self._warm_up,
            earned=WARM_UP_UPDATES,
            steps=max(self.feed.steps - RECENT_STEPS, 0),
        )
        return self.learner

    def _learner(self, actor: Actor, seed: int) -> AnyLearner:
        if isinstance(self._replay, Decisions):
            return DecisionLearner(actor, self._replay, self._config)
        return Learner(actor, self._replay, self._config, seed)

    def _reset(self, learner: AnyLearner, kind: Reset, state: State) -> None:
        log.info("Reset: %s", kind)
        policy = self._trainable_incumbent(state)
        actor = Actor(policy, self._device)
        apply_reset(kind, actor, learner.critics, self._settings)
        learner.restart(actor)
        self._anchor(learner, policy)
        warm_up = 0 if kind in KEEPS_ITS_VALUES or self._config.penalty != "incumbent" else 2 * self._warm_up
        self._checkpoint_at = learner.updates + warm_up + self._settings.checkpoint_updates
        self.progress = self.progress.replace(
            base=policy.digest,
            reset=kind,
            improve_at=learner.updates + warm_up,
            earned=self.progress.earned + warm_up,
            stalled_since=len(state.versions),
        )

    def _learn(self, learner: AnyLearner, state: State) -> bool:
        progress, feed = self.progress, self.feed
        wanting = learner.updates >= progress.earned or feed.simulator_steps < feed.live_steps / 2
        if explored := wanting and feed.may_explore(progress.explored_before):
            feed.explore(
                learner.explorer() or noisy(self._export(learner), self._config.exploration_noise, learner.action_scale)
            )
        earned = progress.earned + max(feed.steps - progress.steps, 0) * self._config.updates_per_step
        self.progress = progress.replace(earned=earned, steps=feed.steps)
        if learner.updates >= earned:
            return explored

        phase = Phase.IMITATE if learner.updates < progress.improve_at else Phase.IMPROVE
        stop = min(learner.updates + _TICK_UPDATES, earned)
        while learner.updates < stop:
            learner.train(phase if progress.reset else Phase.EVALUATE)
        if learner.diverged():
            raise ExportMismatch("it has diverged")
        if progress.reset and learner.updates >= self._checkpoint_at:
            self._checkpoint(learner, state)
        return True

    def _checkpoint(self, learner: AnyLearner, state: State) -> None:
        """Save, and hand over a candidate unless the last one is still open."""
        self._checkpoint_at = learner.updates + self._settings.checkpoint_updates
        policy, workspace, feed = self._export(learner), self._workspace, self.feed
        feed.save()
        write_durably(workspace.checkpoint, checkpoints.encode(learner, self.progress))
        version = None
        if not any(candidate.origin == TRAINER for candidate in state.candidates):
            rule = partial(submit, digest=workspace.policies.put(policy), origin=TRAINER, parent=self.progress.parent)
            try:
                version = len(workspace.ledger.apply(rule, TRAINER).versions)
            except Refused as error:
                log.info("No candidate this time: %s", error)
        metrics = {
            "time": time.time(),
            "updates": learner.updates,
            "live_steps": feed.live_steps,
            "simulator_steps": feed.simulator_steps,
            "learner_return": float(np.mean(feed.returns)) if feed.returns else None,
            "version": version,
            "reset": self.progress.reset,
        }
        with workspace.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def _resume(self) -> None:
        try:
            progress, arrays = checkpoints.read(self._workspace.checkpoint)
            if progress.reset and self._config.reset not in ("auto", progress.reset):
                raise ValueError("it was made with another reset")
            actor = Actor(beyond_the_data(self._workspace.policies.get(progress.base)), self._device)
            if (actor.encoder and actor.encoder.digest) != (self._replay.encoder and self._replay.encoder.digest):
                raise ValueError("it was made from a graph with another frozen part")
            learner = self._learner(actor, self._settings.seed + progress.updates)
            if progress.reset:
                apply_reset(progress.reset, actor, learner.critics, self._settings)
                learner.restart(actor)
            checkpoints.restore(learner, progress, arrays)
        except (ValueError, KeyError, OSError, EOFError, BadZipFile) as error:
            log.warning("The checkpoint is not used: %s", first_line(error))
            return
        self.learner, self.progress = learner, progress
        self._anchor(learner, self._trainable_incumbent(self._workspace.ledger.state()))
        self._checkpoint_at = max(learner.updates, progress.improve_at) + self._settings.checkpoint_updates
        log.info("Resumed at update %d on %s", learner.updates, self._device)

    def _trainable_incumbent(self, state: State) -> Policy:
        """The parent policy, or its warm-start conversion if the trainer did not produce it."""
        parent = state.versions[self.progress.parent]
        ours = state.versions[parent.rung_of or parent.number].origin == TRAINER
        return beyond_the_data(self._workspace.policies.get(parent.digest if ours else self.progress.base))

    def _anchor(self, learner: AnyLearner, policy: Policy) -> None:
        if self._config.penalty == "incumbent" and isinstance(learner, Learner):
            learner.anchor_to(Actor(policy, self._device))

    def _stalled(self, state: State) -> int:
        since = (state.versions[number] for number in range(self.progress.stalled_since + 1, len(state.versions) + 1))
        return sum(version.origin == TRAINER and version.state in _TURNED_DOWN for version in since)

    def _export(self, learner: AnyLearner) -> Policy:
        return learner.actor.export(self._replay.observations(64))
