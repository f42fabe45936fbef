import os
import random

import pytest
from hypothesis import settings

from tests import logs, rig, services

os.environ.setdefault("OMP_NUM_THREADS", "1")  # threads that spin for each other crawl on a busy machine
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    for name in [
        name for name in os.environ if name.startswith(("SPAR_", "OTEL_", "AWS_")) or name == "MLFLOW_TRACKING_URI"
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.chdir(rig.ROOT)


@pytest.fixture(autouse=True)
def _seeded_coins(request):
    """A split in this process draws from it. Early bad luck may stop even a good canary, at a stated risk."""
    random.seed(request.node.name)


@pytest.fixture
def workspace(tmp_path):
    return rig.make_workspace(tmp_path)


@pytest.fixture(scope="session")
def postgres():
    with services.postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, monkeypatch):
    """Workspaces that are made after this have their ledger in each kind of database in turn."""
    if request.param == "postgres":
        monkeypatch.setenv("SPAR_STORAGE__LEDGER", request.getfixturevalue("postgres").new_database())


@pytest.fixture
def clock(monkeypatch):
    """Lets time pass, for the servers and joiners in this process."""
    return logs.Clock(monkeypatch)
