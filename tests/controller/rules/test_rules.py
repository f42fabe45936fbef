"""The rules alone: no ledger, simulator or clock."""

from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from spar.certification import risk
from spar.certification.judge import Judge
from spar.claims import Claim
from spar.controller.rules import alarms, decide, floors, promotion, trials, workspaces
from spar.errors import BadInput, Refused, SparError
from spar.ledger import Stage, State, Trial
from spar.settings import Settings


class World:
    def __init__(self, **gate):
        self.settings = Settings.layered(
            {"task": {"return_range": (0, 10)}, "gate": {"floor": 5, "evidence": "shadow"} | gate}
        )
        self.state, self.trials, self.now = State(), {}, 0
        self.apply(workspaces.Created("w", "first", "test", 0))
        self.apply(floors.SettingsRead())

    def apply(self, event):
        self.now += 1
        if change := decide(self.state, event, self.settings, self.now):
            self.state = self.state.after(change)
            self.trials |= {row.version: row for row in change.rows if isinstance(row, Trial)}

    def edit(self, **sections):
        self.settings = Settings.layered(self.settings.model_dump(), sections)

    def submit(self, digest):
        self.apply(workspaces.Submit(digest, "test"))
        return len(self.state.versions)

    def begin(self, number):
        claim = {
            "digest": self.state.version(number).digest,
            "terms": self.settings.terms.model_dump(mode="json"),
            "floor": self.state.floor.value,
            "delta": risk.next_share(self.state.head, self.settings.gate),
            "source": self.settings.stages[len(self.state.version(number).passed or ())],
            "comparison": {"against": self.state.incumbent.digest, "margin": 0.1, "bets": [(1, 1)]},
            "rule": "floor",
            "max_episodes": 100,
        }
        self.apply(trials.BeginCertification(number, self.state.head.incumbent, Claim(**claim), 3))

    def judge(self, number, verdict="pass", bound=None):
        trial = self.trials[number]
        certificate = (
            Judge(trial.claim).certificate().replace(verdict=verdict, lower_bound=max(bound or 0, trial.claim.floor))
        )
        self.apply(trials.Judged(trial, certificate))

    def passed(self, digest, bound=None):
        self.begin(number := self.submit(digest))
        self.judge(number, bound=bound)
        return number

    def promoted(self, digest, bound=None):
        self.apply(promotion.Approve(number := self.passed(digest, bound)))
        return number

    def alarm(self):
        self.apply(alarms.Alarm(self.state.head.incumbent, self.state.head.watched_since, "Low."))

    def stages(self):
        return [version.state.value for version in self.state.versions.values()]


@pytest.fixture
def world():
    return World()


@pytest.mark.parametrize("verdict", [None, "fail", "inconclusive"])
def test_only_a_pass_can_be_approved(world, verdict):
    world.begin(number := world.submit("a"))
    if verdict:
        world.judge(number, verdict)
    with pytest.raises(Refused):
        world.apply(promotion.Approve(number))
    with pytest.raises(BadInput, match="no version 9"):
        world.apply(promotion.Approve(9))


def test_rollback_wins_over_certification_approval_a_ladder_and_a_pause(world):
    world.promoted("a")
    waiting, climbing = world.passed("b"), world.passed("c")
    world.apply(promotion.Approve(climbing, "polyak"))
    world.apply(promotion.AddRung(climbing, "c/4", 0.25))
    world.begin(certifying := world.submit("d"))
    world.apply(promotion.Pause(True))
    world.apply(promotion.Rollback())
    assert world.stages() == ["deployed", "revoked", *["cancelled"] * 4]
    world.apply(promotion.Pause(False))
    for late in (lambda: world.judge(certifying), lambda: world.apply(promotion.Approve(waiting))):
        with pytest.raises(Refused):
            late()


def test_rollback_leaves_a_whole_ladder(world):
    world.apply(promotion.Approve(candidate := world.passed("a"), "polyak"))
    world.apply(promotion.AddRung(candidate, "a/2", 0.5))
    world.begin(3)
    world.judge(3)
    world.apply(promotion.Approve(3))
    world.apply(promotion.Arrive(candidate))
    world.apply(promotion.Rollback())
    assert world.state.head.incumbent == 1


def test_rollback_never_lands_on_a_rejected_or_revoked_policy(world):
    world.apply(promotion.Reject(rejected := world.passed("no")))
    world.promoted("a")
    world.promoted("b")
    world.promoted("a")
    world.apply(promotion.Rollback())
    for target in (rejected, 3, 5):
        with pytest.raises(Refused):
            world.apply(promotion.Rollback(target))
    world.apply(promotion.Rollback())
    assert world.state.head.incumbent == 1
    with pytest.raises(Refused, match="no earlier version"):
        world.apply(promotion.Rollback())


def test_a_revoked_policy_stays_out_until_it_is_cleared(world):
    number = world.promoted("a")
    world.apply(promotion.Rollback())
    for event in (workspaces.Submit("a", "again"), promotion.Approve(number)):
        with pytest.raises(Refused, match="revoked"):
            world.apply(event)
    world.apply(promotion.Clear(number))
    world.apply(promotion.Approve(number))
    assert world.state.head.incumbent == number


@pytest.mark.parametrize(
    "edit",
    [
        {"gate": {"floor": 4}},
        {"task": {"horizon": 5}},
        {"task": {"return_range": (-1, 10)}},
        {"requirements": {"cvar_floor": 1}},
    ],
)
def test_a_certificate_is_stale_once_its_floor_or_setting_changes(world, edit):
    number, before = world.passed("a"), world.settings
    world.edit(**edit)
    with pytest.raises(Refused, match="stale"):
        world.apply(promotion.Approve(number))
    world.apply(floors.SettingsRead())
    world.settings = before
    world.apply(floors.SettingsRead())
    assert world.stages()[-1] == "stale"


def test_a_cleared_version_does_not_revive_a_stale_certificate(world):
    number = world.promoted("a")
    world.apply(promotion.Rollback())
    world.apply(floors.DeclareFloor(7))
    world.apply(promotion.Clear(number))
    with pytest.raises(Refused):
        world.apply(promotion.Approve(number))


def test_a_pause_stops_promotion_only(world):
    world.apply(promotion.Pause(True))
    with pytest.raises(Refused, match="paused"):
        world.promoted("a")
    assert world.stages()[-1] == "awaiting_approval"


def test_a_promotion_sends_the_others_back_to_screening(world):
    world.passed("a")
    world.begin(late := world.submit("b"))
    world.promoted("c")
    with pytest.raises(Refused):
        world.judge(late)
    assert world.stages() == ["retired", "screening", "screening", "deployed"]
    assert [world.state.versions[number].verdict for number in (2, 3)] == [None, None]


def test_each_stage_must_pass_and_spends_its_own_risk():
    world = World(evidence=["shadow", "off_policy"])
    number = world.passed("a")
    assert world.stages()[-1] == "certifying"
    with pytest.raises(Refused):
        world.apply(promotion.Approve(number))
    world.begin(number)
    world.judge(number)
    assert (world.stages()[-1], world.state.head.trials, world.state.versions[number].passed) == (
        "awaiting_approval",
        2,
        (1,),
    )


def test_a_drop_revokes_nothing_until_the_fallback_has_won_its_split(world):
    number = world.promoted("a")

    def drop():
        world.apply(alarms.Dropped(number, world.state.head.watched_since, "Low.", 1))
        return world.state.head.split.number

    world.apply(alarms.Kept(first := drop(), "No better."))
    assert (world.stages(), world.state.head.split, world.state.head.paused) == (["retired", "deployed"], None, False)
    second = drop()
    with pytest.raises(Refused):
        world.apply(alarms.Alarm(number, world.state.head.watched_since, "Late.", split=first))
    world.apply(alarms.Alarm(number, world.state.head.watched_since, "Better.", split=second))
    assert (world.stages(), world.state.head.split, world.state.head.alarms) == (["deployed", "revoked"], None, 2)


def test_resubmitting_spends_new_risk_on_new_seeds(world):
    world.begin(first := world.submit("a"))
    assert world.submit("a") == first
    world.judge(first, "fail")
    world.begin(second := world.submit("a"))
    assert world.state.head.risk_spent == pytest.approx(0.05 / 2 + 0.05 / 6)
    assert world.trials[second].first_seed >= world.trials[first].first_seed + 100


def test_a_rising_floor_follows_the_bound_and_voids_the_waiting():
    world = World(rising_floor=True, epsilon=0.5)
    world.passed("a")
    world.promoted("b", bound=8)
    assert (world.state.floor.value, world.stages()[1]) == (7.5, "screening")
    world.promoted("c", bound=7.6)
    assert world.state.floor.value == 7.5


def test_two_approvers_must_differ_and_an_approval_lapses_with_the_incumbent(world):
    first, second = world.passed("a"), world.passed("b")
    world.edit(promotion={"approvers": 2})
    world.apply(promotion.Approve(first, approver="one"))
    world.apply(promotion.Approve(second, approver="one"))
    for approver in ("one", None):
        with pytest.raises(Refused):
            world.apply(promotion.Approve(first, approver=approver))
    assert world.state.head.incumbent == 1
    world.apply(promotion.Approve(first, approver="other"))
    world.begin(second)
    world.judge(second)
    world.apply(promotion.Approve(second, approver="other"))
    assert world.state.head.incumbent == first


def test_an_alarm_goes_one_step_back_and_the_fallbacks_alarm_halts(world):
    good, bad = world.promoted("a"), world.promoted("b")
    world.alarm()
    assert (world.stages(), world.state.head.paused) == (["retired", "deployed", "revoked"], False)
    with pytest.raises(Refused):
        world.apply(alarms.Alarm(bad, 0, "late"))
    world.alarm()
    assert (world.state.head.incumbent, world.state.head.paused) == (good, True)
    assert "world has probably changed" in world.state.head.halt
    with pytest.raises(Refused):
        world.alarm()
    world.apply(promotion.Pause(False))
    assert (world.state.head.halt, world.state.head.watched_since) == (None, world.now)


def test_an_operators_rollback_after_a_halt_is_watched_and_stays_paused(world):
    world.promoted("a")
    world.apply(alarms.Alarm(2, world.state.head.watched_since, "Low.", may_roll_back=False))
    world.apply(promotion.Rollback())
    assert (world.state.head.halt, world.state.head.paused) == (None, True)
    world.alarm()
    assert world.state.head.halt


def test_a_second_successor_that_fails_live_pauses_promotion(world):
    for digest, paused in (("a", False), ("b", True)):
        world.promoted(digest)
        world.alarm()
        assert (world.state.head.incumbent, world.state.head.paused, world.state.head.halt) == (1, paused, None)


def recent_versions():
    return st.integers(0, 3)


class AnyOrder(RuleBasedStateMachine):
    @initialize(rising=st.booleans(), approvers=st.sampled_from([1, 1, 2]))
    def found(self, rising, approvers):
        self.world = World(rising_floor=rising)
        self.world.edit(promotion={"approvers": approvers})
        self.before, self.ever_deployed = self.world.state, {1}

    def attempt(self, *steps):
        for step in steps:
            with suppress(SparError, KeyError):
                step() if callable(step) else self.world.apply(step)
            self.only_a_valid_certificate_deploys()

    def number(self, back):
        return max(1, len(self.world.state.versions) - back)

    @rule(name=st.sampled_from("abcd"), bound=st.integers(6, 9), approvers=st.lists(st.sampled_from("xy"), max_size=3))
    def pass_a_candidate(self, name, bound, approvers):
        self.attempt(lambda: self.world.passed(name, bound))
        self.attempt(*(promotion.Approve(self.number(0), approver=approver) for approver in approvers))

    @rule(name=st.sampled_from("abcd"))
    def submit(self, name):
        self.attempt(workspaces.Submit(name, "test"))

    @rule(back=recent_versions(), verdict=st.sampled_from([None, "pass", "fail", "inconclusive"]))
    def evaluate(self, back, verdict):
        number = self.number(back)
        self.attempt(lambda: self.world.begin(number))
        self.attempt(lambda: verdict and self.world.judge(number, verdict))

    @rule(back=recent_versions(), switch=st.sampled_from(["hard", "polyak"]), approver=st.sampled_from("xy"))
    def approve(self, back, switch, approver):
        self.attempt(promotion.Approve(self.number(back), switch, approver=approver))

    @rule(
        back=recent_versions(),
        kind=st.sampled_from([promotion.Reject, promotion.Clear, promotion.Rollback, promotion.Arrive]),
    )
    def act(self, back, kind):
        self.attempt(kind(self.number(back)))

    @rule(back=recent_versions(), name=st.sampled_from("ar"))
    def add_a_rung(self, back, name):
        self.attempt(promotion.AddRung(self.number(back), name, 0.5))

    @rule(alarm=st.booleans())
    def go_back(self, alarm):
        self.attempt(self.world.alarm if alarm else promotion.Rollback())

    @rule(
        event=st.sampled_from(
            [promotion.Pause(True), promotion.Pause(False), floors.SettingsRead(), workspaces.Restored("", 9)]
        )
    )
    def steer(self, event):
        self.attempt(event)

    @rule(floor=st.integers(3, 6))
    def edit_the_floor(self, floor):
        self.world.edit(gate={"floor": floor})

    def only_a_valid_certificate_deploys(self):
        before, state = self.before, self.world.state
        incumbent = state.incumbent
        assert [v.number for v in state.versions.values() if v.state is Stage.DEPLOYED] == [incumbent.number]
        assert incumbent.digest not in state.revoked
        assert before.head.risk_spent <= state.head.risk_spent < 0.05
        for number in set(filter(state.may_serve, state.versions)) - {1}:
            trial = self.world.trials[number]
            assert (trial.result.verdict, trial.claim.digest) == ("pass", state.versions[number].digest)
        if incumbent.number not in self.ever_deployed:
            assert not before.head.paused
            assert incumbent.screened_against in (before.head.incumbent, incumbent.fallback)
            assert incumbent.lower_bound >= before.floor.value
            assert before.floor.setting == self.world.settings.gate.floor
        self.before = state
        self.ever_deployed.add(incumbent.number)


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=150, stateful_step_count=40)
