"""The joiner and the readers of its table: pace, memory, restarts, idleness and delay."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks.faults import until, walker
from benchmarks.serving import contestants
from spar import Client
from spar.controller.monitor import Monitor
from spar.controller.terminal import say
from spar.controller.workspace.init import create_workspace
from spar.experience import ExperienceWriter
from spar.experience.parquet import compact
from spar.ledger import Change
from spar.ledger.notes import JOIN_TOPIC, MONITOR_TOPIC, JoinNote, MonitorNote
from spar.settings import Settings
from spar.system import clocks
from spar.workspace import Workspace

RATE, WIDTH = 3000, 6
"""The decisions in each second of a log, and the numbers in an observation."""


def shop(folder: Path, window: float, horizon: int = 1) -> Workspace:
    """Its version is held to a level, so that the detector runs."""
    own = {"task": {"horizon": horizon, "return_range": (0, horizon)}, "server": {"reward_window": window}}
    folder.mkdir()
    settings = Settings.layered(own, {"gate": {"floor": 0.2 * horizon}})
    workspace = create_workspace(folder, settings, walker(folder / "first.onnx", 0))
    workspace.ledger.apply(
        lambda state, _: Change("held", 1, "", (state.head.replace(fell_back_to=1, watched_since=0),)), "benchmark"
    )
    return workspace


@contextmanager
def in_the_past(workspace: Workspace, seconds: float) -> Iterator[tuple[ExperienceWriter, Callable[[float], None]]]:
    """A writer on a machine that booted that long ago, and a function that moves its clocks on."""
    now = [time.time() - seconds, 0.0]

    def passes(seconds: float) -> None:
        now[:] = now[0] + seconds, now[1] + seconds

    writer = ExperienceWriter(workspace.experience)
    with (
        patch("time.time", lambda: now[0]),
        patch.object(clocks, "steady", lambda: now[1]),
        patch.object(clocks, "boot", lambda: "earlier"),
        patch.object(writer, "_compact", lambda: None),
    ):
        yield writer, passes
        writer.close()


def log_decisions(workspace: Workspace, count: int, batch: int, ago: float = 0, parquet: bool = True) -> None:
    """Each has an id of 32 characters, and a reward with an event id that comes up to 30 s later."""
    rng, pending = np.random.default_rng(0), deque[list[str]]()
    with in_the_past(workspace, count / RATE + ago) as (writer, passes):

        def pay(ids: list[str]) -> None:
            for first in range(0, len(ids), batch):
                own = ids[first : first + batch]
                values = (rng.random(len(own)) < 0.3).astype(float).tolist()
                writer.append(episode_id=own, step=0, late_reward=values, event_id=[f"e{name[:19]}" for name in own])

        for first in range(0, count, RATE):
            text = rng.bytes(16 * min(RATE, count - first)).hex()
            ids = [text[at : at + 32] for at in range(0, len(text), 32)]
            for at in range(0, len(ids), batch):
                size = len(own := ids[at : at + batch])
                seen, actions = rng.random((size, WIDTH), np.float32), rng.integers(3, size=size)
                writer.append(
                    episode_id=own, step=[0] * size, version=1, observation=seen, action=actions, log_prob=[-1.1] * size
                )
            pending.append(ids)
            passes(1)
            if len(pending) == 30 or first + RATE >= count:
                waiting = [name for second in pending for name in second]
                pay([waiting[at] for at in rng.permutation(len(waiting)).tolist()])
                pending.clear()
    if parquet:
        compact(workspace.experience)


def watched(workspace: Workspace) -> int:
    return (workspace.ledger.read_note(MONITOR_TOPIC, MonitorNote) or MonitorNote(version=1)).episodes


def watch_all(workspace: Workspace) -> float:
    """The CPU seconds to join and watch the whole log, and to write it all as Parquet."""
    began, monitor = time.process_time(), Monitor(workspace)
    while monitor.tick():
        pass
    joined = workspace.joined()
    while joined.join(seal=True):
        pass
    return time.process_time() - began


def pace(folder: Path, arguments: argparse.Namespace) -> None:
    cases = {
        "Parquet": (1000, True, 3_000_000),
        "open, in batches": (1000, False, 3_000_000),
        "open, one by one": (1, False, 200_000),
    }
    for at, (name, (batch, parquet, count)) in enumerate(cases.items()):
        log_decisions(workspace := shop(folder / str(at), 60), count, batch, ago=100, parquet=parquet)
        seconds = watch_all(workspace)
        assert watched(workspace) == count
        say(f"Decisions joined and watched for each CPU second, from segments that are {name}: {count / seconds:,.0f}")
    workspace = shop(folder / "long", 60, horizon=1000)
    with in_the_past(workspace, 100) as (writer, passes):
        for first, step in product(range(0, 2000, 200), range(1001)):
            ids, seen = [f"robot {first + row}" for row in range(200)], np.zeros((200, 17), np.float32)
            reward, end = 0.5 if step else None, "truncated" if step == 1000 else None
            writer.append(
                episode_id=ids,
                step=step,
                version=1,
                observation=seen,
                action=seen[:, :6].copy(),
                previous_reward=reward,
                end=end,
            )
            passes(0.005)
    seconds = watch_all(workspace)
    assert watched(workspace) == 2000
    say(f"Steps for each CPU second, in episodes of 1,000 steps: {2_000_000 / seconds:,.0f}")


@contextmanager
def controller(workspace: Workspace) -> Iterator[psutil.Process]:
    process = psutil.Popen([*contestants.SPAR, "control", "--dir", workspace.folder], stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def caught_up(workspace: Workspace, since: float) -> None:
    while not ((note := workspace.ledger.read_note(JOIN_TOPIC, JoinNote)) and note.noted_at > since and note.lag < 1):
        time.sleep(0.05)


def busy_share(
    process: psutil.Process, seconds: float, meanwhile: Callable[[], object] = lambda: time.sleep(1)
) -> float:
    began, used = time.monotonic(), sum(process.cpu_times()[:2])
    while time.monotonic() < began + seconds:
        meanwhile()
    return (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - began)


def memory(folder: Path, arguments: argparse.Namespace) -> None:
    log_decisions(workspace := shop(folder / "shop", 86_400), arguments.open, 1000)
    with controller(workspace) as process, closing(ExperienceWriter(workspace.experience)) as writer:
        caught_up(workspace, time.time())
        seconds = sum(process.cpu_times()[:2])

        def traffic() -> None:
            ids = [os.urandom(16).hex() for _ in range(RATE // 10)]
            writer.append(episode_id=ids, step=0, version=1, observation=np.zeros((len(ids), WIDTH)))
            writer.append(episode_id=ids, step=0, late_reward=1.0, event_id="click")
            time.sleep(0.1)

        share = busy_share(process, 20, traffic)
        peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    disk = sum(path.stat().st_size for path in workspace.folder.glob("joining/*"))
    say(
        f"With {arguments.open:,} decisions open, the controller's memory peaked at {peak:.0f} MB.",
        f"{disk / 1e9:.1f} GB waited on disk.",
        f"It took them in at {arguments.open / seconds:,.0f} for each CPU second.",
        f"{RATE:,} more a second then took {share:.0%} of a core.",
    )


def restart(folder: Path, arguments: argparse.Namespace) -> None:
    log_decisions(workspace := shop(folder / "shop", 600), count := arguments.stored, 1000)
    with controller(workspace):
        caught_up(workspace, time.time())
    with closing(ExperienceWriter(workspace.experience)) as writer:
        writer.append(episode_id=["new"], step=0, version=1, end="fault", observation=np.zeros((1, WIDTH)))
    before, began = watched(workspace), time.monotonic()
    with controller(workspace):
        until(lambda: watched(workspace) > before)
        say(f"With {count:,} decisions stored, it watched again {time.monotonic() - began:.1f} s after a kill -9.")
    with patch.object(clocks, "steady", lambda: time.monotonic() + 700):
        watch_all(workspace)
    say(f"It then counted {watched(workspace):,} of {count + 1:,} episodes.")
    program = "import sys, pathlib, spar.training.trainer as t; "
    program += "print(len(t.Trainer(t.Workspace(pathlib.Path(sys.argv[1])))._replay))"
    began = time.monotonic()
    filled = int(subprocess.check_output([sys.executable, "-P", "-c", program, workspace.folder]))
    say(f"The trainer started in {time.monotonic() - began:.1f} s, with {filled:,} transitions in replay.")


def idle(folder: Path, arguments: argparse.Namespace) -> None:
    for count in (1, arguments.segments):
        log_decisions(workspace := shop(folder / str(count), 60), 1, 1, ago=100)
        (first,) = workspace.experience.iterdir()
        records = pq.read_table(first, columns=["episode_id", "step", "version", "observation", "late_reward"])
        for then in (time.time() - 300 * np.arange(1, count)).tolist():
            own = records.append_column("time", [[then] * len(records)])
            pq.write_table(own, first.with_name(f"{int(then * 1e9)}-1.v1.parquet"))
        with controller(workspace) as process:
            caught_up(workspace, time.time())
            time.sleep(20)
            say(f"Idle with {count:,} segments, the controller takes {busy_share(process, 30):.1%} of a core.")


def delay(folder: Path, _: argparse.Namespace) -> None:
    workspace, delays = shop(folder / "shop", 60), []
    with (
        controller(workspace),
        contestants.spar(workspace) as server,
        Client(f"http://127.0.0.1:{server.port}") as client,
    ):
        caught_up(workspace, time.time())
        time.sleep(10)
        for count in range(100):
            time.sleep(np.random.default_rng(count).random() / 4)
            client.end(client.start([0] * WIDTH), None, 1, terminated=True)
            began = time.monotonic()
            while watched(workspace) <= count:
                time.sleep(0.005)
            delays.append(time.monotonic() - began)
    say(f"From an end to the monitor: {np.median(delays):.2f} s at the median, and {max(delays):.2f} s at most.")


def rewards(folder: Path, _: argparse.Namespace) -> None:
    workspace = shop(folder / "shop", 600)
    with contestants.spar(workspace) as server, Client(f"http://127.0.0.1:{server.port}") as client:
        ids = [
            reply.episode_id for _ in range(100) for reply in client.step_many([None] * 4000, np.zeros((4000, WIDTH)))
        ]
        process = psutil.Process(server.pid)
        for size in (100, 1000, 50_000):
            used, began = sum(process.cpu_times()[:2]), time.monotonic()
            for first in range(0, len(ids), size):
                assert all(client.reward_many(ids[first : first + size], [1.0] * size))
            seconds, wall = sum(process.cpu_times()[:2]) - used, time.monotonic() - began
            say(
                f"Rewards in batches of {size:,}: {len(ids) / seconds:,.0f} for each CPU second of the server, "
                f"and {len(ids) / wall:,.0f} a second from one client."
            )


def main() -> None:
    parts = {part.__name__: part for part in (pace, memory, restart, idle, delay, rewards)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--open", type=int, default=30_000_000, help="decisions whose window is open")
    parser.add_argument("--stored", type=int, default=10_000_000, help="decisions before the restart")
    parser.add_argument("--segments", type=int, default=105_000)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments)


if __name__ == "__main__":
    main()
