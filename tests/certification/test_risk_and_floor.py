import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spar.certification import outcomes, risk
from spar.certification.calibration import calibrate
from spar.controller.terminal import follow
from spar.errors import BadInput, Refused
from spar.ledger import Head
from spar.settings import GateSettings
from spar.task import Task, Terms


def spend(head, gate):
    share = risk.next_share(head, gate)
    return head.replace(trials=head.trials + 1, risk_spent=head.risk_spent + share, risk_budget=risk.budget(head, gate))


def test_the_kth_share_is_delta_over_k_k_plus_one():
    head, gate = Head(), GateSettings()
    for k in range(1, 5000):
        assert risk.next_share(head, gate) == pytest.approx(0.05 / (k * (k + 1)))
        head = spend(head, gate)


def test_a_declared_number_shares_evenly_and_then_ends():
    head, gate = Head(), GateSettings(certifications=4)
    for _ in range(4):
        assert risk.next_share(head, gate) == pytest.approx(0.0125)
        head = spend(head, gate)
    with pytest.raises(Refused, match="all of its risk"):
        risk.next_share(head, gate)


@given(st.lists(st.tuples(st.floats(0.001, 0.9), st.none() | st.integers(1, 20)), max_size=30))
def test_no_edit_of_the_settings_spends_more_than_the_first_budget(edits):
    head = spend(Head(), GateSettings())
    for delta, certifications in edits:
        if risk.left(head, gate := GateSettings(delta=delta, certifications=certifications)):
            head = spend(head, gate)
    assert head.risk_spent <= 0.05 * (1 + 1e-12)


def calibrated(returns, **gate):
    batches = np.array_split(outcomes.of_returns(returns, (0, 200)), len(returns) // 10)
    return follow(calibrate(batches, 1, Terms(task=Task(return_range=(0, 200))), 0.025, GateSettings(**gate)), "", "")


def test_calibration_runs_until_the_floor_is_under_a_healthy_policy():
    calibration = calibrated(np.random.default_rng(0).normal(100, 10, 5000))
    assert calibration.tight
    assert calibration.lower_bound < 100 < calibration.upper_bound
    assert 95 < calibration.floor(GateSettings()) < 100
    assert calibration.replace(dataset_mean=150).floor(GateSettings(epsilon=7)) == 143


def test_a_lucky_start_at_the_top_of_the_range_does_not_set_the_floor():
    returns = 200.0 * np.concatenate([np.ones(10), np.random.default_rng(0).random(20_000) < 0.6])
    assert calibrated(returns).floor(GateSettings()) < 120


def test_calibration_says_when_time_ran_out():
    assert not calibrated(np.full(5000, 100.0), calibration_seconds=1e-9).tight


def test_a_return_over_the_range_is_an_error_for_an_upper_bound():
    with pytest.raises(BadInput, match="returned 201"):
        calibrated(np.full(20, 201.0))
