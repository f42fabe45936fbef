import pytest

from tests.logs import Site


@pytest.fixture
def site(tmp_path, clock):
    """Makes a `Site` with these settings."""
    made = []

    def make(horizon=None, window=60, **sections):
        made.append(Site(tmp_path / str(len(made)), clock, horizon, window, **sections))
        return made[-1]

    yield make
    for own in made:
        own.writer._stop_compacting()
