"""The rules alone: no ledger, simulator or clock."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from certification import risk
from controller.rules import decide, events
from spar.errors import BadInput, Refused, SparError
from spar.ledger import Stage, State, Trial
from spar.settings import Settings


class World:
    def __init__(self, **gate):
        self.settings = Settings.layered({"task": {"return_range": (0, 10)}, "gate": {"floor": 5} | gate})
        self.state, self.trials = State(), {}
        self.apply(events.Found("w", "first", "test", 0))
        self.apply(events.SettingsRead())

    def apply(self, event):
        if change := decide(self.state, event, self.settings, 0):
            self.state = self.state.after(change)
            self.trials |= {row.version: row for row in change.rows if isinstance(row, Trial)}

    def edit(self, **sections):
        self.settings = Settings.layered(self.settings.model_dump(), sections)

    def submit(self, digest):
        self.apply(events.Submit(digest, "test"))
        return len(self.state.versions)

    def begin(self, number):
        claim = {
            "digest": self.state.version(number).digest,
            "terms": self.settings.terms.model_dump(mode="json"),
            "floor": self.state.floor.value,
            "delta": risk.next_share(self.state.head, self.settings.gate),
            "source": "shadow",
            "rule": "floor",
            "max_episodes": 100,
        }
        self.apply(events.BeginCertification(number, self.state.head.incumbent, claim, 3))

    def judge(self, number, verdict="pass", bound=None):
        trial = self.trials[number]
        certificate = {
            "claim": trial.claim,
            "verdict": verdict,
            "reason": "",
            "lower_bound": bound or trial.claim["floor"],
        }
        self.apply(events.Judged(trial, certificate))

    def passed(self, digest, bound=None):
        self.begin(number := self.submit(digest))
        self.judge(number, bound=bound)
        return number

    def promoted(self, digest, bound=None):
        self.apply(events.Approve(number := self.passed(digest, bound)))
        return number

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
        world.apply(events.Approve(number))
    with pytest.raises(BadInput, match="no version 9"):
        world.apply(events.Approve(9))


def test_rollback_wins_over_certification_approval_a_ladder_and_a_pause(world):
    world.promoted("a")
    waiting, climbing = world.passed("b"), world.passed("c")
    world.apply(events.Approve(climbing, "polyak"))
    world.apply(events.AddRung(climbing, "c/4", 0.25))
    world.begin(certifying := world.submit("d"))
    world.apply(events.Pause(True))
    world.apply(events.Rollback())
    assert world.stages() == ["deployed", "revoked", *["cancelled"] * 4]
    world.apply(events.Pause(False))
    for late in (lambda: world.judge(certifying), lambda: world.apply(events.Approve(waiting))):
        with pytest.raises(Refused):
            late()


def test_rollback_leaves_a_whole_ladder(world):
    world.apply(events.Approve(candidate := world.passed("a"), "polyak"))
    world.apply(events.AddRung(candidate, "a/2", 0.5))
    world.begin(3)
    world.judge(3)
    world.apply(events.Approve(3))
    world.apply(events.Arrive(candidate))
    world.apply(events.Rollback())
    assert world.state.head.incumbent == 1


def test_rollback_never_lands_on_a_rejected_or_revoked_policy(world):
    world.apply(events.Reject(rejected := world.passed("no")))
    world.promoted("a")
    world.promoted("b")
    world.promoted("a")
    world.apply(events.Rollback())
    for target in (rejected, 3, 5):
        with pytest.raises(Refused):
            world.apply(events.Rollback(target))
    world.apply(events.Rollback())
    assert world.state.head.incumbent == 1
    with pytest.raises(Refused, match="no earlier version"):
        world.apply(events.Rollback())


def test_a_revoked_policy_stays_out_until_it_is_cleared(world):
    number = world.promoted("a")
    world.apply(events.Rollback())
    for event in (events.Submit("a", "again"), events.Approve(number)):
        with pytest.raises(Refused, match="revoked"):
            world.apply(event)
    world.apply(events.Clear(number))
    world.apply(events.Approve(number))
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
        world.apply(events.Approve(number))
    world.apply(events.SettingsRead())
    world.settings = before
    world.apply(events.SettingsRead())
    assert world.stages()[-1] == "stale"


def test_a_cleared_version_does_not_revive_a_stale_certificate(world):
    number = world.promoted("a")
    world.apply(events.Rollback())
    world.apply(events.DeclareFloor(7))
    world.apply(events.Clear(number))
    with pytest.raises(Refused):
        world.apply(events.Approve(number))


def test_a_pause_stops_promotion_only(world):
    world.apply(events.Pause(True))
    with pytest.raises(Refused, match="paused"):
        world.promoted("a")
    assert world.stages()[-1] == "awaiting_approval"


def test_a_promotion_sends_the_others_back_to_screening(world):
    world.passed("a")
    world.begin(late := world.submit("b"))
    world.promoted("c")
    world.judge(late)
    assert world.stages() == ["retired", "screening", "screening", "deployed"]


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
    assert (world.state.floor.value, world.stages()[1]) == (7.5, "stale")
    world.promoted("c", bound=7.6)
    assert world.state.floor.value == 7.5


KINDS = ["submit", "begin", "pass", "fail", "approve", "polyak", "rung", "arrive", "screened", "passed"]
KINDS += ["reject", "rollback", "to", "clear", "pause", "floor", "read"]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 3)), min_size=20, max_size=60), st.booleans())
def test_no_order_of_events_deploys_a_version_without_its_own_pass(moves, rising):
    world = World(rising_floor=rising)
    for kind, back in moves:
        before, number = world.state, max(1, len(world.state.versions) - back)
        direct = {
            "submit": lambda: world.submit(f"p{back}"),  # noqa: B023
            "passed": lambda: world.passed(f"p{back}", 6 + back),  # noqa: B023
            "begin": lambda: world.begin(number),  # noqa: B023
            "floor": lambda: world.edit(gate={"floor": 3 + back}),  # noqa: B023
        }
        event = {
            "approve": events.Approve(number),
            "polyak": events.Approve(number, "polyak"),
            "rung": events.AddRung(number, f"r{back}", 0.5),
            "arrive": events.Arrive(number),
            "screened": events.Screened(number, before.head.incumbent),
            "reject": events.Reject(number),
            "rollback": events.Rollback(),
            "to": events.Rollback(number),
            "clear": events.Clear(number),
            "pause": events.Pause(back == 0),
            "read": events.SettingsRead(),
        }.get(kind)
        with suppress(SparError):
            if event:
                world.apply(event)
            elif kind in direct:
                direct[kind]()
            elif number in world.trials:
                world.judge(number, kind)

        state, incumbent = world.state, world.state.incumbent
        assert [v.number for v in state.versions.values() if v.state is Stage.DEPLOYED] == [incumbent.number]
        assert incumbent.digest not in state.revoked
        assert before.head.risk_spent <= state.head.risk_spent < 0.05
        if incumbent.number != 1:
            trial = world.trials[incumbent.number]
            assert (trial.result["verdict"], trial.claim["digest"]) == ("pass", incumbent.digest)
        if incumbent.number != before.head.incumbent and kind not in ("rollback", "to"):
            assert not before.head.paused
            assert incumbent.lower_bound >= before.floor.value
