"""What fills replay: the data set, live episodes, and the learner's own episodes in the simulator."""

import logging
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from spar.arrays import Array
from spar.columns import Table
from spar.data.loading import read_dataset, write_d4rl
from spar.episodes import Episode, Episodes
from spar.errors import SimulatorFault
from spar.joining.checkpoint import EPISODES
from spar.joining.joined import Cursor
from spar.joining.outcomes import SCORED, Outcomes, reported
from spar.policy.actions import action_space
from spar.policy.actions.slates import position_metric
from spar.policy.runner import Runner
from spar.policy.spec import Policy, Spec
from spar.simulation import seeds
from spar.simulation.playing import Player
from spar.simulation.rollouts import Simulators
from spar.simulation.rounds import Rounds, open_simulator
from spar.task import Requirements
from spar.training.config import Config
from spar.training.plain import plain_episodes
from spar.training.replay import Replay
from spar.workspace import Workspace

log = logging.getLogger(__name__)
_COLUMNS = (*SCORED, "observations", "actions", "final_observation", "log_probs", "action_masks", "metrics")


def noisy(policy: Policy, noise: float, scale: Array) -> Runner:
    """A graph that samples explores by itself."""
    if policy.spec.samples or not noise:
        return Runner(policy)
    space = action_space(policy.spec.spaces, policy.spec.output_kind)
    return Runner(policy.exploring(space.explorations[0], noise * float(scale.mean())))


class Feed:
    """Fills replay from the three sources. All are on disk, so a restarted trainer gets the same replay."""

    def __init__(self, workspace: Workspace, spec: Spec, replay: Replay, config: Config) -> None:
        self._workspace, self._spec, self._replay, self._config = workspace, spec, replay, config
        settings, task, spaces = workspace.settings, workspace.settings.task, spec.spaces
        self.live_steps = self.simulator_steps = 0
        self.returns: deque[float] = deque(maxlen=4)
        """The returns of the learner's latest episodes, with exploration noise."""
        exploring = task.env and settings.training.simulator_steps
        self._simulators: Simulators | Rounds | None = None
        if exploring:
            self._simulators = open_simulator(task, workspace.folder)
        self._unsaved: list[Episode] = []
        self._worst_reward = (task.reward_range or (task.horizon == 1 and task.return_range) or [np.nan])[0]
        self._saves = not spaces.features
        if self._saves and (dataset := workspace.dataset(spaces.names)):
            self._add(dataset.fitted(spaces, ordered=bool(settings.policy.inputs)).episodes, recent=False)
        for steps, path in self._saved():
            self.simulator_steps = steps
            self._add(read_dataset(path).episodes)
        self._joined = workspace.joined()
        self._cursor: Cursor | None = None
        self._rng = np.random.default_rng([settings.training.seed, self.simulator_steps])

    @property
    def steps(self) -> int:
        return self.live_steps + self.simulator_steps

    def poll(self) -> None:
        # APL's recent level is for the learner's own episodes. Live ones stand in only if it has none.
        recent = self._config.penalty == "incumbent" or self._simulators is None
        joined = self._joined.catch_up()
        if self._cursor is None:  # older episodes would only be pushed out of replay again
            extent = joined.checkpoint.extents[EPISODES]
            unwanted = extent.sealed_steps - self._replay.capacity
            start = joined.start_of(EPISODES, joined.file_with(EPISODES, lambda own: own.steps > unwanted))
            self._cursor, self.live_steps = Cursor(joined, EPISODES, start.rows, _COLUMNS), start.steps
        for rows in self._cursor.read():
            self.live_steps += self._add(self._episodes(rows), recent=recent)

    def _add(self, episodes: Episodes, *, recent: bool = True) -> int:
        return self._replay.add(plain_episodes(episodes, self._spec), recent=recent) if len(episodes.rewards) else 0

    def _episodes(self, rows: Table) -> Episodes:
        """As for the gate, an unknown reward is the worst. A recommender would otherwise learn from clicks alone."""
        task = self._workspace.settings.task
        outcomes = Outcomes(rows, task)
        episodes, worst = outcomes.episodes(Requirements()), np.where(outcomes.fragment, np.nan, self._worst_reward)
        rewards = np.where(np.isnan(episodes.rewards), np.repeat(worst, episodes.lengths), episodes.rewards)
        limits = task.reward_range or (task.horizon == 1 and task.return_range) or (-np.inf, np.inf)
        terminal = episodes.terminated | ((outcomes.decision | (task.horizon == 1)) & outcomes.ended)
        positions = map(position_metric, range(self._spec.spaces.slate_size or 0))
        metrics = {name: reported(rows, name) for name in positions}
        return replace(episodes, rewards=np.clip(rewards, *limits), terminated=terminal, metrics=metrics)

    def may_explore(self, explored_before: int) -> bool:
        budget = explored_before + self._workspace.settings.training.simulator_steps
        return self._simulators is not None and self.simulator_steps < budget

    def explore(self, player: Player) -> None:
        target = self.simulator_steps + self._config.collect_steps
        try:
            while self._simulators and self.simulator_steps < target:
                played = self._simulators.run(player, [int(self._rng.integers(len(seeds.TRAINING)))])
                self.simulator_steps += sum(max(len(episode), 1) for episode in played)
                if complete := [episode for episode in played if episode.complete]:
                    self._add(Episodes.of(complete))
                    self._unsaved += [own for own in complete if self._saves and own.masks is None]
                    self.returns.extend(episode.total(self._workspace.settings.task) for episode in complete)
        except SimulatorFault as fault:
            log.error("%s Training goes on without it.", fault)
            self._simulators = None

    def mean_return(self, policy: Policy) -> float | None:
        """On the same few seeds for every policy, if there is a simulator."""
        with suppress(SimulatorFault):
            if self._simulators:
                played = self._simulators.run(Runner(policy), range(1 if self._simulators.copies else 8))
                return float(np.mean([episode.total(self._workspace.settings.task) for episode in played]))
        return None

    def save(self) -> None:
        """Keep the new simulator episodes, and drop those that replay no longer has room for."""
        if self._unsaved:
            write_d4rl(self._workspace.explored / f"{self.simulator_steps}.v1.hdf5", self._unsaved)
            self._unsaved = []
        for steps, path in self._saved():
            if steps < self.simulator_steps - self._replay.capacity:
                path.unlink()

    def _saved(self) -> list[tuple[int, Path]]:
        """Each file is named for the count of simulator steps at its end."""
        return sorted((int(path.name.partition(".")[0]), path) for path in self._workspace.explored.glob("*.v1.hdf5"))
