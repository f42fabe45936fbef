import os

import pytest
from hypothesis import settings

from tests import rig

os.environ.setdefault("OMP_NUM_THREADS", "1")  # threads that spin for each other crawl on a busy machine
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SPAR_") or name == "MLFLOW_TRACKING_URI"]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(rig.ROOT)


@pytest.fixture
def workspace(tmp_path):
    return rig.make_workspace(tmp_path)
