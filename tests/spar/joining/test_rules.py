"""What a row holds, for each way in which clients behave."""

import numpy as np
import pytest

RANGES = {"return_range": (-10, 10), "reward_range": (-1, 2)}


def test_an_episode_is_in_the_table_as_soon_as_it_has_all_of_its_rewards(site):
    log = site()
    log.step("slow", 0, unit="robot 7", context="wet")
    log.step("quick", 0)
    log.step("quick", 1, 9.0, end="terminated")
    assert log.table("episode_id", "number") == [("quick", 1)]
    log.step("slow", 1, 1.0)
    log.step("slow", 2, 2.0, end="truncated")
    slow, quick = log.episodes()
    assert (slow.rewards.tolist(), slow.terminated, slow.final_observation, slow.context) == ([1, 2], False, 2, "wet")
    assert (quick.rewards.tolist(), quick.terminated) == ([9], True)
    assert log.table("unit", "return", "least", "most") == [("robot 7", 3, 3, 3), (None, 9, 9, 9)]


@pytest.mark.parametrize(
    ("rest", "ending", "limits"),
    [
        ({"number": 1, "version": 2}, "switched", (-2, 7)),
        ({"number": 2}, "abandoned", (-4, 8)),
        ({"number": 1, "end": "fault"}, "fault", (-10, -10)),
        ({"number": 1, "end": "truncated"}, "truncated", (-2, 7)),
        (None, "abandoned", (-4, 8)),
    ],
)
def test_the_rest_of_an_episode_that_breaks_off_or_is_cut_short_is_unknown(site, rest, ending, limits):
    log = site(horizon=4, task=RANGES)
    log.step("a", 0)
    if rest:
        log.step("a", reward=1.0, **rest)
    (episode,) = log.episodes(after=601)
    assert (episode.complete, len(episode), log.table("ending", "least", "most")[0]) == (False, 1, (ending, *limits))


def test_the_rest_of_an_episode_does_not_pass_for_a_whole_one(site):
    log = site()
    log.step("a", 0)
    log.step("a", 0, 1.0, observation=7)
    log.step("a", 1, 1.0, end="terminated")
    log.step("b", 5, 1.0)
    log.step("b", 6, 1.0, end="terminated")
    assert [episode.complete for episode in log.episodes(after=61)] == [False]
    assert log.table("fragment", "first_step", "steps")[1:] == [(True, 0, 1), (True, 5, 1)]


def test_a_step_that_two_servers_answered_counts_once_with_the_last_answer(site):
    log = site()
    for number, action in ((0, 0.1), (0, 0.2), (1, 0.3), (1, 0.4)):
        log.step("a", number, 1.0 if number else None, action=action)
    for _ in range(2):
        log.step("a", 2, 2.0, end="terminated")
    (episode,) = log.episodes()
    assert (episode.complete, episode.actions.ravel().tolist(), episode.rewards.tolist()) == (True, [0.2, 0.4], [1, 2])
    assert log.strays("fate") == []


@pytest.mark.parametrize(("how", "rewards"), [("sum", [1, 3]), ("first", [0, 5]), ("max", [1, 5])])
def test_late_rewards_come_in_any_order_combine_and_count_once(site, how, rewards):
    log = site(task={"reward_aggregation": how})
    log.step("a", 0)
    log.step("a", 1)
    log.late("a", 1, 5.0, "purchase")
    log.step("a", 2, end="terminated")
    for number, value, event in ((0, 0.0, None), (0, 1.0, None), (1, 5.0, "purchase"), (1, -2.0, "refund")):
        log.late("a", number, value, event)
    log.late("a", 7, 4.0)
    log.late("nobody", 0, 6.0)
    assert log.episodes(after=59) == []  # another penalty may yet come
    log.clock.passes(2)
    log.late("a", 0, 100.0, "after the window")
    log.late("a", 1, -2.0, "refund")
    (episode,) = log.episodes()
    assert (episode.complete, episode.rewards.tolist()) == (True, rewards)
    fates = {(5, "duplicate"), (-2, "duplicate"), (4, "no_such_step"), (6, "unmatched"), (100, "too_late")}
    assert set(log.strays("value", "fate")) == fates


def test_equal_rewards_with_no_event_id_may_be_a_retry_so_the_second_earns_no_certificate(site):
    log = site(horizon=1, task={"return_range": (-9, 9)})
    for name, value in (("gain", 2.0), ("loss", -2.0)):
        log.step(name, 0)
        log.late(name, 0, value)
        log.late(name, 0, value)
    log.step("with metrics", 0)
    for _ in range(2):
        log.late("with metrics", 0, 0.0, metrics=[{"revenue": 10}])
    assert log.table("return", "least", "most", after=61) == [(4, 2, 4), (-4, -4, -4), (0, -9, 9)]


@pytest.mark.parametrize(("default", "scores"), [(None, (1, 0, 3, 1)), (0.5, (1.5, 1.5, 1.5, 0))])
def test_a_reward_that_never_comes_is_the_default_or_else_unknown(site, default, scores):
    log = site(task=RANGES | {"default_reward": default})
    log.step("a", 0)
    log.step("a", 1)
    log.step("a", 2, 1.0, end="terminated")
    ((*found, missing),) = log.table("return", "least", "most", "missing_rewards", after=61)
    assert (*found, missing or 0) == scores


def test_the_default_is_not_given_for_the_step_at_which_a_client_went_silent(site):
    log = site(task={"default_reward": 0})
    log.step("a", 0)
    log.step("a", 1)
    np.testing.assert_equal(log.episodes(after=601)[0].rewards, [0, np.nan])


@pytest.mark.parametrize("joins_between", [False, True])
@pytest.mark.parametrize(
    ("story", "returns"),
    [
        ("visit 5 visit 7", [5, 7]),
        ("visit visit 5 7", [None, None]),
        ("visit visit 5", [None, None]),
        ("visit 5 visit 7 -9", [None, None]),
        ("visit wait visit 7", [None, 7]),
        ("visit 5 visit again 7", [5, 7]),
    ],
)
def test_a_late_reward_under_a_reused_id_counts_only_if_it_is_plain_whose_it_is(site, story, returns, joins_between):
    log = site()
    for at, event in enumerate(story.split()):
        if event == "visit":
            log.step("a", 0)
            log.step("a", 1, end="terminated")
        elif event == "wait":
            log.clock.passes(61)
        else:
            log.late("a", 0, *(5.0, "1") if event == "again" else (float(event), str(at)))
        if joins_between:
            log.episodes()
    rewards = [episode.rewards.item() for episode in log.episodes(after=61)]
    assert [None if np.isnan(reward) else reward for reward in rewards] == returns


@pytest.mark.parametrize(("sent", "rewards"), [((0, None), [0, 5]), ((None, 0), [5, 0]), ((None, None), [np.nan] * 2)])
def test_a_reward_that_names_no_step_goes_to_the_only_one_that_lacks_a_reward(site, sent, rewards):
    log = site()
    log.step("a", 0)
    log.step("a", 1, sent[0])
    log.step("a", 2, sent[1], end="terminated")
    log.late("a", None, 5.0)
    np.testing.assert_array_equal(log.episodes(after=61)[0].rewards, rewards)


@pytest.mark.parametrize(
    ("anonymous", "horizon", "rewarded", "whole"),
    [(True, None, True, True), (None, 1, True, True), (True, None, False, False), (True, 10, True, False)],
)
def test_a_single_decision_needs_no_end_unless_the_task_is_longer(site, anonymous, horizon, rewarded, whole):
    log = site(horizon)
    log.step("a", 0, anonymous=anonymous)
    if rewarded:
        log.late("a", 0, 1.0)
    (episode,) = log.episodes(after=61)
    assert (episode.complete, episode.terminated) == (whole, False)


def test_an_episode_that_goes_on_under_the_id_it_was_given_outlives_the_window(site):
    log = site()
    log.step("a", 0, anonymous=True)
    log.step("a", 1, 1.0)
    assert log.episodes(after=120) == []
    log.step("a", 2, 2.0, end="truncated")
    (episode,) = log.episodes()
    assert (episode.complete, episode.terminated, episode.rewards.tolist()) == (True, False, [1, 2])


def test_an_episode_counts_at_the_horizon_and_its_later_steps_are_kept_as_fragments(site):
    log = site(horizon=2)
    for number in range(6):
        log.step("a", number, number or None)
        log.clock.passes(11 * (number == 3))
    (episode,) = log.episodes()
    assert (episode.complete, episode.rewards.tolist()) == (True, [1, 2])
    rows = log.table("rewards", "fragment", after=601)
    assert [reward for rewards, fragment in rows if fragment for reward in rewards] == [3, 4, 5, None]


def test_an_episode_that_never_ends_is_cut_off(site):
    log = site(server={"episode_timeout": 10})
    for number in range(15):
        log.step("for ever", number, 1.0 if number else None)
        log.clock.passes(9)
    assert log.table("ending", "steps")[0] == ("cut_off", 12)
    assert not log.episodes()[0].complete


def test_a_faulting_request_that_is_retried_counts_once(site):
    log = site()
    for _ in range(80):
        log.step("a", 0, end="fault")
    log.step("b", 0)
    for _ in range(80):
        log.step("b", 1, 1.0, end="fault")
    assert (log.table("episode_id", "ending"), log.strays("fate")) == ([("a", "fault"), ("b", "fault")], [])


def test_an_end_that_comes_after_the_time_out_is_counted_as_too_late(site):
    log = site()
    log.step("a", 0)
    log.clock.passes(700)
    log.step("a", 1, -5.0, end="terminated")
    assert (log.table("ending"), log.strays("fate", "step", "value")) == (["abandoned"], [("too_late", 0, -5)])


def test_metrics_combine_over_an_episode_as_they_are_declared(site):
    declared = {"torque": {"aggregation": "max"}, "latency": {"aggregation": "mean"}}
    log = site(requirements={"metrics": declared})
    log.step("a", 0, metrics=[{"latency": 1}])
    log.step("silent", 0)
    for _ in range(2):  # a retry
        log.step("a", 1, 1.0, metrics=[{"torque": 5, "latency": 2, "cost": 1}])
    log.step("a", 2, metrics=[{"torque": 3}], end="terminated")
    log.late("a", 1, 1.0, metrics=[{"cost": 2, "latency": 6}])
    log.step("silent", 1, 1.0, end="terminated")
    reported, silent = log.table("metrics", after=61)
    assert (dict(reported), silent) == ({"torque": 5, "latency": 3, "cost": 3}, None)
