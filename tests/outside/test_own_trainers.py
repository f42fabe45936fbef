"""A trainer of the user's own reads episodes, and says what its candidate was trained from."""

import numpy as np

from spar import read_episodes
from spar.controller import actions
from tests import rig, tasks
from tests.outside import loops


def test_episodes_come_as_arrays_with_their_propensities_and_each_only_once(tmp_path, clock):
    workspace = rig.make_workspace(tmp_path, tasks.threshold(0), loops.SHOP, policy={"exploration": "epsilon_greedy"})
    nothing, position = read_episodes(tmp_path)
    assert (len(nothing), position, nothing.observations.shape) == (0, 0, (0, 1))
    with rig.served(workspace) as client:
        reply = loops.posted(client, "/v1/act/batch", observations=[[at] for at in range(50)])
        loops.posted(client, "/v1/rewards/batch", episode_ids=reply["episode_ids"][1:], values=[0.5] * 49)
    clock.passes(61)
    first, position = read_episodes(tmp_path, limit=20)
    rest, position = read_episodes(tmp_path, after=position)
    assert (len(first), len(rest), position, len(read_episodes(tmp_path, after=position)[0])) == (20, 30, 50, 0)
    columns = {
        name: np.concatenate([getattr(own, name) for own in (first, rest)])
        for name in ("observations", "actions", "log_probs", "rewards")
    }
    order = columns["observations"][:, 0].argsort()
    assert (columns["actions"][order].tolist(), columns["log_probs"][order].tolist()) == (
        reply["actions"],
        reply["log_probs"],
    )
    np.testing.assert_equal(columns["rewards"][order], [np.nan] + [0.5] * 49)


def test_a_parent_is_recorded_and_one_that_is_revoked_is_refused(workspace, tmp_path):
    rig.promote(workspace, 0.6)
    files = [tasks.save(tasks.linear(gain), tmp_path / f"{gain}.onnx") for gain in (0.8, 0.9)]
    assert rig.spar("submit", files[0], "--parent", 2, "--dir", tmp_path, "--json").json["parent"] == 2
    actions.rollback(workspace, None, "", "test")
    for parent, said in ((2, "which is revoked"), (9, "no version 9")):
        assert said in rig.spar("submit", files[1], "--parent", parent, "--dir", tmp_path).stderr
