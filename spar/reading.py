"""A workspace's live episodes as arrays, for trainers of the user's own."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from spar.columns import concatenated
from spar.episodes import Episodes
from spar.joining.checkpoint import EPISODES
from spar.joining.joined import Cursor
from spar.joining.outcomes import Outcomes, under_terms
from spar.policy.actions import action_space
from spar.workspace import Workspace


def read_episodes(folder: str | PathLike[str] = ".", *, after: int = 0, limit: int = 1_000_000) -> tuple[Episodes, int]:
    """Up to `limit` episodes in the order that they ended, and the position to give as `after` for the next ones.

    A reward that is unknown is NaN, and so is the log-propensity of a version that did not explore.
    """
    workspace = Workspace(Path(folder))
    terms, spec = workspace.settings.terms, workspace.policy(workspace.ledger.state().head.incumbent).spec
    joined = workspace.joined().catch_up()
    first = max(after, joined.start_of(EPISODES, joined.first_file(EPISODES, lambda _: True)).rows)
    rows = concatenated((cursor := Cursor(joined, EPISODES, first)).read(first + limit))
    workspace.ledger.close()
    episodes, spaces = Outcomes(under_terms(rows, terms), terms.task).episodes(terms.requirements), spec.spaces
    steps, finals = len(episodes.rewards), episodes.final_observations
    shaped = replace(
        episodes,
        observations=episodes.observations.reshape(steps, *spaces.observation_shape),
        actions=episodes.actions.reshape(steps, *spaces.action_shape).astype(action_space(spaces).dtype),
        final_observations=finals.reshape(len(rows), *spaces.observation_shape)
        if finals.size
        else np.zeros((len(rows), *spaces.observation_shape)),
    )
    return shaped, cursor.row
