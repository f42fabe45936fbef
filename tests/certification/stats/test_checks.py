import numpy as np
import pytest

from spar.certification import folder, outcomes
from spar.certification.drawing import draw
from spar.certification.judge import Judge, judge
from spar.certification.stats.projection import episodes_to_pass, rising_target
from spar.claims import Claim
from spar.controller.terminal import follow
from spar.errors import Refused
from spar.task import Requirements, Task, Terms


def claim(floor=5.0, **requirements):
    terms = Terms(task=Task(return_range=(0, 10)), requirements=Requirements(**requirements))
    return Claim(terms=terms, floor=floor, delta=0.05, source="returns")


def evidence(disasters, seed=0, size=4000):
    """Returns of 9, but for a share that are 0 and marked as bad."""
    bad = np.random.default_rng(seed).random(size) < disasters
    result = outcomes.of_returns(np.where(bad, 0.0, 9.0), (0, 10))
    result["bad"] = bad
    return result


def verdict(claim, outcomes):
    return judge(claim, [outcomes]).certificate()


@pytest.mark.parametrize("requirement", [{"cvar_floor": 6}, {"bad_event": "fall", "bad_event_rate": 0.05}])
def test_a_good_mean_does_not_excuse_a_bad_tail(requirement):
    assert verdict(claim(), evidence(0.2)).verdict == "pass"
    assert verdict(claim(**requirement), evidence(0.2)).verdict == "fail"
    assert verdict(claim(**requirement), evidence(0.005)).verdict == "pass"


@pytest.mark.parametrize(
    ("requirement", "disasters"), [({"cvar_floor": 4.5}, 0.05), ({"bad_event": "fall", "bad_event_rate": 0.02}, 0.02)]
)
def test_a_requirement_met_only_just_passes_no_more_than_delta(requirement, disasters):
    judges = [judge(claim(**requirement), [evidence(disasters, seed, 600)]) for seed in range(300)]
    assert sum((judge.decision or ("",))[0] == "pass" for judge in judges) <= 0.05 * 300 + 8


def test_findings_bound_the_truth_from_the_safe_side():
    cvar, rate = verdict(claim(cvar_floor=5, bad_event="fall", bad_event_rate=0.06), evidence(0.01)).findings
    assert 5 <= cvar.bound < 9 * (1 - 0.01 / 0.1)
    assert 0.01 < rate.bound <= 0.06


def test_each_context_must_clear_its_own_floor():
    mixed = evidence(0)
    mixed["context"] = np.arange(len(mixed)) % 10 == 0
    for name in ("return", "low", "high"):
        mixed[name][mixed["context"] == 1] = 3
    assert verdict(claim(context_floors={"dry": 8, "wet": 2}), mixed).verdict == "pass"
    assert "context wet" in verdict(claim(context_floors={"dry": 8, "wet": 4}), mixed).reason
    assert verdict(claim(context_floors={"dry": 8, "wet": 2, "zero g": 1}), mixed).verdict == "inconclusive"


def test_a_target_lifts_the_bound_and_missing_it_costs_no_pass():
    ambitious = rising_target(claim(), evidence(0, size=8))
    assert (
        verdict(claim(), evidence(0)).lower_bound < 6 < ambitious.target <= verdict(ambitious, evidence(0)).lower_bound
    )
    missed = verdict(ambitious, evidence(0.2))
    assert (missed.verdict, missed.lower_bound < ambitious.target) == ("pass", True)


def test_a_candidate_right_at_the_floor_does_not_use_the_whole_budget():
    def drawn(floor):
        batches = (batch for batch in np.split(evidence(0), 250))
        return follow(draw(Judge(claim(floor).replace(max_episodes=4000)), batches, lambda *_: None), "", "")

    assert (drawn(8.999).verdict, drawn(8.999).episodes < 300) == ("inconclusive", True)
    assert (drawn(8.98).verdict, drawn(8.98).episodes > 1000) == ("pass", True)


def test_the_projection_is_near_the_median_cost():
    costs = [judge(claim(6.5), [evidence(0.2, seed)]).episodes for seed in range(100)]
    assert episodes_to_pass(claim(6.5), evidence(0.2, size=50_000)) == pytest.approx(np.median(costs), rel=0.5)
    assert episodes_to_pass(claim(8), evidence(0.2)) == np.inf


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("evidence.csv", "9.0", "9.5"),
        ("certificate.json", '"pass"', '"fail"'),
        ("certificate.json", '"floor": 5.0', '"floor": 8.9'),
        ("certificate.json", '"delta": 0.05', '"delta": 0.0001'),
        ("certificate.json", '"lower_bound": ', '"lower_bound": 1'),
    ],
)
def test_an_exported_certificate_verifies_until_it_is_edited(tmp_path, file, old, new):
    judged = judge(claim(cvar_floor=4), [evidence(0.01)])
    folder.export(tmp_path, judged.certificate(), judged.evidence, None)
    assert folder.verify(tmp_path) == judged.certificate()
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    with pytest.raises(Refused):
        folder.verify(tmp_path)
