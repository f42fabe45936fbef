import subprocess
import sys

import pytest

from spar.policy.runner import Runner
from spar.policy_server.engine.acting import Acting
from spar.policy_server.engine.counters import ACTIONS, LOST
from spar.policy_server.engine.deployment import Served, View
from spar.policy_server.engine.episode_table import EpisodeTable
from spar.policy_server.engine.rewards import Rewards
from spar.policy_server.engine.steps import Conflict, Invalid, Step
from spar.policy_server.http.messages import Act, ActBatch
from tests import tasks
from tests.logs import Site
from tests.rig import policy_of


class Fixed:
    view = View(Served(1, Runner(policy_of(tasks.linear(0.5)))), may_serve=lambda version: version == 1)

    def pinned(self, view, version):
        return view.incumbent


def test_it_plays_and_logs_an_episode_with_no_server_and_no_ledger(tmp_path, clock):
    counts, log = [0.0] * (LOST + 1), (site := Site(tmp_path / "site", clock)).writer
    parts = Fixed(), EpisodeTable(memoryview(bytearray(3200)), timeout=60), log, counts
    acting = Acting(*parts)

    def act(**fields):
        ((answer,),) = acting.answer(*acting.admit([[Step(episode_id="a", **fields)]]))
        return answer

    assert [act(observation=[1])[:4], act(observation=[-1], reward=2)[:4]] == [([0.5], 1, "a", 0), ([-0.5], 1, "a", 1)]
    with pytest.raises(Invalid, match="shape"):
        act(observation=[1, 2])
    assert Rewards(*parts, window=1).end("a", reward=3, terminated=True) == 2
    with pytest.raises(Conflict, match="has ended"):
        act(observation=[0], step=2)
    (episode,) = site.episodes()
    log.close()
    assert (episode.rewards.tolist(), episode.terminated, counts[ACTIONS]) == ([2, 3], True, 2)


def test_a_step_has_the_fields_of_a_request_in_their_order():
    assert Step._fields == tuple(Act.model_fields)
    assert [name.rstrip("s") for name in ActBatch.model_fields] == [name.rstrip("s") for name in Step._fields]


def test_it_loads_no_web_framework_and_no_database():
    program = "import sys, spar.policy_server.engine.acting, spar.policy_server.engine.rewards; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "numpy" in loaded
    assert not loaded & {"fastapi", "starlette", "uvicorn", "httpx", "sqlalchemy", "sqlite3", "mlflow", "torch"}
