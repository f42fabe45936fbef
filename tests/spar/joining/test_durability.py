"""The table is the same however the log is cut into batches, and whatever crashes or steps meanwhile."""

import random
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from spar.experience import ExperienceWriter
from spar.experience.parquet import compact
from spar.joining import joiner, log_reader, runs, waiting
from spar.joining.joined import Joined
from spar.ledger import Ledger
from spar.system import clocks
from spar.system.store import Store

COMPARED = ("episode_id", "version", "ending", "rewards", "actions", "least", "most", "ambiguous", "metrics", "number")


def clumsy_clients(log, seed, meanwhile):
    """Clients that reuse ids, retry, skip steps, fault, go silent, and reward at any time. Returns the rewards."""
    rng, steps, sent = random.Random(seed), {}, set()
    for turn in range(1, 500):
        name, does = rng.choice("abcd"), rng.random()
        step, reward = steps.get(name, -1) + rng.choices([1, 0, 2], [20, 2, 1])[0], rng.choice([None, turn, turn])
        more = {"action": turn, "version": 1 + (rng.random() < 0.05), "metrics": rng.choice([None, [{"cost": turn}]])}
        if does < 0.25:
            log.late(name, rng.choice([None, 0, 0, 1]), turn, rng.choice([None, "same", str(turn)]))
            sent.add(turn)
        elif does < 0.4 and step > 0:
            log.step(name, step, reward, end=rng.choice(["terminated", "truncated", "unstated", "fault"]), **more)
            steps[name] = -1
        else:
            steps[name] = step = 0 if does > 0.9 else max(step, 0)
            log.step(name, step, reward if step or does > 0.97 else None, retry=rng.choice([None, None, False]), **more)
        log.clock.passes(rng.choices([0, 7, 101], [20, 5, 1])[0])
        meanwhile()
    log.clock.passes(1000)
    return sent


def without_fragments(log):
    """Where a fragment is cut depends on the clock."""
    return [[cell or None for cell in row] for *row, fragment in log.table(*COMPARED, "fragment") if not fragment]


@pytest.mark.parametrize(("horizon", "window"), [(None, 30), (1, 30), (3, 30), (3, 150)])
@pytest.mark.parametrize("seed", range(2))
def test_batches_restarts_and_crashes_change_nothing(site, monkeypatch, horizon, window, seed):
    settings = {"task": {"return_range": (0, 10**6)}, "server": {"episode_timeout": 100}}
    at_once, bit_by_bit, rng = site(horizon, window, **settings), site(horizon, window, **settings), random.Random(seed)
    sent = clumsy_clients(at_once, seed, lambda: None)
    expected, strays = without_fragments(at_once), sorted(at_once.strays("value", "fate"))

    def crash(*_):
        raise KeyboardInterrupt

    def sometimes_join():
        if rng.random() < 0.3:
            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                if rng.random() < 0.3:
                    patch.setattr(
                        *rng.choice([(Ledger, "swap_notes"), (Store, "put"), (joiner.Packs, "delete")]), crash
                    )
                bit_by_bit.joined.join(seal=rng.random() < 0.2)

    monkeypatch.setattr(waiting, "_CLOSING_BYTES", 500)
    monkeypatch.setattr(runs, "_PART_BYTES", 2000)
    clumsy_clients(bit_by_bit, seed, sometimes_join)
    assert without_fragments(bit_by_bit) == expected
    assert sorted(bit_by_bit.strays("value", "fate")) == strays
    assert len({row[2] for row in expected}) >= 3
    assert sent - {value for value, _ in strays}
    bit_by_bit.restart()
    while bit_by_bit.joined.join(seal=True):
        pass
    assert len(pd.read_parquet(bit_by_bit.folder / "episodes")) == len(bit_by_bit.table("steps"))
    assert {path.name for path in bit_by_bit.folder.glob("joining/*")} == bit_by_bit.joined.checkpoint.packs


def test_many_decisions_each_get_their_own_reward_through_every_merge(site, monkeypatch):
    monkeypatch.setattr(log_reader, "_BATCH_RECORDS", 3000)
    monkeypatch.setattr(runs, "_PART_BYTES", 2**16)
    monkeypatch.setattr(waiting, "_CLOSING_EPISODES", 2000)
    log, rng, unpaid = site(horizon=1, window=100), np.random.default_rng(0), []
    for turn in range(120):
        numbers = np.arange(turn * 500, (turn + 1) * 500)
        log.writer.append(
            episode_id=[f"visit {n}" for n in numbers], step=0, version=1, observation=numbers[:, None] * 1.0
        )
        unpaid = rng.permutation([*unpaid, *numbers]).tolist()
        paid = [n for at, n in enumerate(unpaid) if at < 100 or n < (turn - 20) * 500 or turn == 119]
        unpaid = list(set(unpaid) - set(paid))
        log.writer.append(episode_id=[f"visit {n}" for n in paid], step=0, late_reward=paid, event_id="click")
        log.clock.passes(2)
        log.joined.join()
    episodes = log.table("observations", "rewards", after=100)
    assert episodes == [([[n]], [n]) for n in range(60_000)]
    assert not log.joined.checkpoint.runs["steps"]


def test_two_joiners_at_once_count_nothing_twice(site):
    log, writing = site(horizon=1), threading.Event()

    def join():
        own = Joined(Ledger(log.folder / "ledger.db"), Store(log.folder), log.folder, log.settings)
        while not writing.is_set():
            own.join(seal=True)

    with ThreadPoolExecutor() as pool:
        joiners = [pool.submit(join) for _ in range(2)]
        for number in range(300):
            log.step(str(number), 0)
            log.step(str(number), 1, number, end="terminated")
            time.sleep(0.005)
        writing.set()
    assert [own.result() for own in joiners] == [None, None]
    assert log.table("return") == list(range(300))


@pytest.mark.parametrize("steps", [(86_400, -86_400), (-3600, 0), (86_400, 0)])
@pytest.mark.parametrize("joins_between", [False, True])
def test_rewards_count_though_the_clock_steps(site, steps, joins_between):
    log = site(horizon=1)
    for number, seconds in enumerate([0, *steps, 0]):
        log.step(str(number), 0)
        log.clock.steps(seconds)
        log.clock.passes(200 if number == 1 else 0)  # and so a new segment begins
        if joins_between:
            log.joined.join()
        log.late(str(number), 0, 1.0)
        log.clock.passes(120)
    assert log.table("rewards") == [[1], [None], [1], [1]]


@pytest.mark.parametrize("error", [0, -86_400, 86_400])
def test_after_a_reboot_it_goes_on_whatever_the_clock_says(site, monkeypatch, error):
    log = site(horizon=1)
    log.step("before", 0)
    log.late("before", 0, 1.0)
    log.joined.join()
    log.writer.close()
    steady = clocks.steady
    monkeypatch.setattr(clocks, "boot", lambda: "another")
    monkeypatch.setattr(clocks, "steady", lambda: steady() - 1000)
    log.clock.steps(error)
    log.writer = ExperienceWriter(log.folder / "experience")
    log.restart()
    log.joined.join()
    log.step("after", 0)
    log.late("after", 0, 2.0)
    assert log.table("rewards", after=61) == [[1], [2]]


def test_it_follows_a_segment_into_parquet_that_pandas_opens(site):
    log = site()
    log.step("a", 0, action_mask=np.array([[True, False]]), metrics=[{"cost": 1}])
    compact(log.folder / "experience")
    assert log.episodes() == []
    log.step("a", 1, 2.0)
    log.step("a", 2, 3.0, end="terminated")
    with next(log.folder.glob("experience/*.log")).open("ab") as file:
        file.write(b'\x40\0\0\0\0\0\0\0{"torn": ')
    log.writer.close()
    (episode,) = log.episodes()
    assert (episode.rewards.tolist(), episode.masks.tolist()) == ([2, 3], [[True, False], [True, True]])
    ExperienceWriter(log.folder / "experience").append(episode_id=["b"], step=0)
    assert pd.read_parquet(log.folder / "experience")["step"].tolist() == [0, 1, 2]


def test_many_records_join_the_same_from_parquet(site):
    log, rng, names = site(horizon=39), np.random.default_rng(0), list(map(str, range(300)))
    for number in range(40):
        arrays = {"observation": rng.random((300, 100), np.float32), "action": rng.integers(9, size=300)}
        rewards = rng.random(300).tolist() if number else None
        log.writer.append(episode_id=names, step=number, version=1, previous_reward=rewards, **arrays)
    before = log.episodes()
    log.writer.close()
    assert [path.suffix for path in (log.folder / "experience").iterdir()] == [".parquet"]
    shutil.rmtree(log.folder / "joining")  # so that it is joined again
    log.restart()
    assert len(before) == 300
    for one, other in zip(before, log.episodes(), strict=True):
        for name in ("observations", "actions", "rewards"):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name))


def test_a_damaged_frame_or_segment_costs_its_own_episodes_and_no_other(site, caplog):
    log = site()
    for name, reward in (("a", 1.0), ("b", 2.0), ("c", 3.0)):
        log.step(name, 0)
        log.step(name, 1, reward, end="terminated")
    segment = next(log.folder.glob("experience/*.log"))
    segment.write_bytes(segment.read_bytes().replace(b'reward":2.0', b'reward":9.0'))
    segment.with_name("1-1.v1.parquet").write_bytes(b"PAR1 and no more")
    assert log.table("ending", "return", after=601) == [("terminated", 1), ("abandoned", 0), ("terminated", 3)]
    assert caplog.text.count("is damaged") == 2


def test_an_open_segment_of_the_first_format_is_joined_and_compacted(site):
    log, head = site(), b'{"arrays":{},"time":1.0,"episode_id":["a"],"step":0,"version":1,"end":"fault"}'
    (folder := log.folder / "experience").mkdir()
    (folder / "_1000000000-7.v1.log").write_bytes(len(head).to_bytes(4, "little") + bytes(4) + head)
    assert [episode.faulted for episode in log.episodes()] == [True]
    compact(folder)
    assert pd.read_parquet(folder / "1000000000-7.v1.parquet")["episode_id"].tolist() == ["a"]
    assert len(log.episodes()) == 1


def test_a_full_disk_spoils_the_episodes_that_lost_a_step_and_no_others(site):
    log = site()
    log.step("hit", 0)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (next(log.folder.glob("experience/*")).stat().st_size + 20, limits[1]))
    try:
        written = [log.step("hit", number, -9.0, context="wide" * 1000) for number in (1, 2, 3)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert written == [False] * 3
    assert len(list(log.folder.glob("experience/*"))) == 1
    log.step("hit", 4, 1.0, end="terminated")
    log.step("later", 0)
    log.step("later", 1, 1.0, end="terminated")
    assert [episode.complete for episode in log.episodes(after=61)] == [False, True]
