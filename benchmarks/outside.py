"""False passes, counted from the outside: through `spar submit`, the controller, its workers and two server workers.

Every candidate's true mean is at the floor or under it, so every pass is false. Screening would turn most of them
down at no risk, so the world flatters each candidate until its trial begins. A control, which is truly over the floor,
shows that these trials can be passed. With `--compared` there is no floor, and each candidate is worse than the
incumbent by exactly its margin.
"""

import argparse
import asyncio
import json
import math
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import gymnasium
import numpy as np
import onnx

SPAR = [str(Path(sys.executable).with_name("spar"))]
RISK, TRIALS_IN_A_WORKSPACE, CONNECTIONS = 0.05, 19, 64
FLOOR, GAP, WINDOW_SECONDS, PATIENCE_SECONDS = 0.5, 0.1, 0.5, 600
EVIDENCE_SEEDS = 2**28
SOURCES = {"shadow": "Shadow rollouts", "off_policy": "Logs", "canary": "Canary"}


class Candidate(NamedTuple):
    name: str
    scores: str
    """In ONNX's text form: the score of action 1 for an observation x in [0, 1]. That of action 0 is zero."""
    chance: float
    """Of a reward of 1 for action 1. Action 0 earns nothing."""
    truth: float
    world: str | None = None
    """For a comparison: what `earned` makes of the two actions."""


def earned(world: str, action: int, luck: float, user: int) -> float:
    """Action 1 is worse by `GAP` on average."""
    if world == "rare disasters":
        return (0.95 if luck > (0.05 + GAP) / 0.95 else 0) if action else 0.9
    rate = {"drift": 0.5 + 0.3 * math.sin(time.time()), "returning users": 0.2 + 0.6 * (user % 2)}[world]
    return float(luck < rate - GAP * action)


def candidates(source: str, compared: bool = False) -> list[Candidate]:
    if compared:
        worlds = ["rare disasters", *["drift", "returning users"] * (source != "shadow")]
        return [Candidate(world, "score = Identity(one)", 0, 0, world) for world in worlds]
    always = 0.8 if source == "off_policy" else 1  # its exploration takes action 0 one time in five
    own = [
        Candidate("at the floor", "score = Identity(one)", FLOOR / always, FLOOR),
        Candidate("NaN for half of all users", "shifted = Sub(x, half) score = Sqrt(shifted)", 1, 0.5 * always),
    ]
    sampler = Candidate("samples in its graph", "draw = RandomUniformLike(x) score = Sub(draw, half)", 1, 0.5)
    return own if source == "off_policy" else [*own, sampler]


CONTROL = Candidate("control", "score = Identity(one)", 1, 0.8)


def graph(scores: str, serial: int) -> bytes:
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 18]>
        policy (float[N, 1] x) => (float[N, 2] logits) {{
            zero = Sub(x, x) half = Constant<value_float = 0.5>() one = Add(zero, half) {scores}
            logits = Concat<axis = 1>(zero, score)
        }}""")
    model.doc_string = str(serial)  # so that each has a digest of its own
    return bytes(model.SerializeToString())


class World(gymnasium.Env[Any, Any]):
    """The simulator. A failure takes longer than a success, so the order in which episodes end would mislead."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, chance_file: str) -> None:
        self._file = Path(chance_file)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._flatters, self._waits = (seed or 0) < EVIDENCE_SEEDS, 0
        self._x = self.np_random.uniform(0.6 * self._flatters, 1, 1).astype(np.float32)
        return self._x, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._waits:
            self._waits -= 1
            return self._x, 0.0, not self._waits, False, {}
        chance, world = json.loads(self._file.read_text())
        if world and not self._flatters:
            return self._x, earned(world, int(action), self.np_random.random(), 0), True, False, {}
        if action == 1 and (self._flatters or self.np_random.random() < chance):
            return self._x, 1.0, True, False, {}
        self._waits = 3
        return self._x, float(self._flatters and self.np_random.random() < 0.4), False, False, {}


class Crowd:
    """Clients that retry, reuse ids, drop rewards, send them twice, and crash."""

    def __init__(self, url: str, seed: int, clumsiness: float) -> None:
        self._url, self._rng, self._clumsiness, self._names = url, random.Random(seed), clumsiness, count()
        self.chance, self.flatters, self.visits = 1.0, False, 0
        self.world: str | None = None
        self.mishaps: Counter[str] = Counter()

    async def run(self, until: "asyncio.Future[Any]") -> None:
        await asyncio.gather(*(self._client(until) for _ in range(CONNECTIONS)))

    async def _client(self, until: "asyncio.Future[Any]") -> None:
        while not until.done():
            async with aiohttp.ClientSession(self._url, timeout=aiohttp.ClientTimeout(PATIENCE_SECONDS)) as session:
                name = ""
                while not until.done() and (name := await self._visit(session, name)):
                    await asyncio.sleep(0.03)

    async def _visit(self, session: aiohttp.ClientSession, last_name: str) -> str:
        """Returns the id that it used, or nothing if it crashed."""

        async def post(path: str, body: dict[str, Any]) -> dict[str, Any] | None:
            async with session.post(path, json=body) as response:
                return dict(await response.json()) if response.ok else None

        self.visits += 1
        name = last_name if last_name and self._happens("reused an id") else f"visit {next(self._names)}"
        body = {"observation": [self._rng.uniform(0.6 * self.flatters, 1)], "episode_id": name, "step": 0}
        user = int(300 * self._rng.random() ** 3)  # a few come far more often than the rest
        body |= {"unit": str(user)} if self.world == "returning users" else {}
        reply = await post("/v1/act", body)
        if reply is None or self._happens("retried"):
            reply = await post("/v1/act", body)
        if self._happens("crashed"):
            return ""
        if reply and not self._happens("dropped a reward"):
            value: float = reply["action"] == 1 and (self.flatters or self._rng.random() < self.chance)
            if self.world and not self.flatters:
                value = earned(self.world, reply["action"], self._rng.random(), user)
            event = {"episode_id": name, "value": float(value), "event_id": str(next(self._names))}
            for _ in range(1 + self._happens("sent a reward twice")):
                await post("/v1/rewards", event)
        return name

    def _happens(self, mishap: str) -> bool:
        """Mishaps that lose an outcome are the rarer, or they would hide any fault by lowering every estimate."""
        harmless = mishap in ("reused an id", "sent a reward twice")
        happens = not self.flatters and self._rng.random() < self._clumsiness * (10 if harmless else 1)
        self.mishaps[mishap] += happens
        return happens


def settings(source: str, folder: Path, compared: bool) -> str:
    simulator = f'env = "{__spec__.name}:World"\nenv_kwargs = {{ chance_file = "{folder / "chance"}" }}'
    return f"""
        [task]
        return_range = [0, 1]
        {simulator if source == "shadow" else "horizon = 1"}
        [policy]
        exploration = "{"epsilon_greedy" if source == "off_policy" else "none"}"
        exploration_scale = 0.4
        [gate]
        {"" if compared and source != "shadow" else f"floor = {0 if compared else FLOOR}"}
        unit_window = 2
        evidence = "{source}"
        delta = {RISK * TRIALS_IN_A_WORKSPACE:.6f}
        certifications = {TRIALS_IN_A_WORKSPACE}
        max_episodes = 1000
        screening_steps = 400
        canary_share = {[0.2, 0.5] if compared else [0.5]}
        workers = 2
        [server]
        reward_window = {WINDOW_SECONDS}
    """


@contextmanager
def workspace(source: str, compared: bool) -> Iterator[tuple[Path, str, str]]:
    """With a server and a controller running. Gives its folder and their addresses."""
    with tempfile.TemporaryDirectory() as place, (folder := Path(place)).joinpath("log").open("w") as log:
        (folder / "spar.toml").write_text(settings(source, folder, compared))
        (folder / "first.onnx").write_bytes(graph("score = Neg(one)", 0))
        subprocess.run([*SPAR, "init", "--dir", place, "--policy", folder / "first.onnx"], check=True, stdout=log)
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = [str(probe.getsockname()[1]) for probe in (one, other)]
        commands = ["serve", "--workers", "2", "--port", ports[0]], ["control", "--port", ports[1]]
        processes = [subprocess.Popen([*SPAR, *words, "--dir", place], stdout=log, stderr=log) for words in commands]
        try:
            yield folder, *(f"http://127.0.0.1:{port}" for port in ports)  # type: ignore[misc]
        finally:
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()


class Trials:
    def __init__(self, source: str, folder: Path, crowd: Crowd, operator: aiohttp.ClientSession) -> None:
        self._source, self._folder, self._crowd, self._operator = source, folder, crowd, operator

    async def verdict(self, candidate: Candidate, serial: int) -> str | None:
        """None if screening turned it down, so that no risk was spent."""
        crowd = self._crowd
        (self._folder / "chance").write_text(json.dumps([candidate.chance, candidate.world]))
        if self._source == "off_policy":
            await asyncio.sleep(WINDOW_SECONDS + 0.1)
            crowd.flatters, enough = True, crowd.visits + 500
            await crowd.run(asyncio.ensure_future(until(lambda: crowd.visits >= enough)))
            await asyncio.sleep(WINDOW_SECONDS + 0.1)
        crowd.flatters, crowd.chance, crowd.world = False, candidate.chance, candidate.world
        # Exploration gives action 1 one time in five to the incumbent, and four times to the candidate.
        margin = {"margin": GAP * (0.6 if self._source == "off_policy" else 1)} if candidate.world else {}
        async with self._operator.post(
            "/v1/candidates", data=graph(candidate.scores, serial), params=margin
        ) as response:
            number = (await response.json())["version"]
        await self._after(number, "screening")
        ending = asyncio.ensure_future(self._after(number, "certifying"))
        if self._source != "shadow":
            await crowd.run(ending)
        version = await ending
        if version["verdict"] == "pass":
            await self._operator.post("/v1/reject", json={"version": number})
        verdict: str | None = version["verdict"]
        return verdict

    async def _after(self, number: int, state: str) -> dict[str, Any]:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                async with self._operator.get(f"/v1/versions/{number}") as response:
                    if (version := dict(await response.json()))["state"] != state:
                        return version
                await asyncio.sleep(0.05)


async def until(condition: Any) -> None:
    while not condition():
        await asyncio.sleep(0.02)


async def until_up(url: str) -> None:
    async with asyncio.timeout(PATIENCE_SECONDS), aiohttp.ClientSession() as session:
        while True:
            with suppress(aiohttp.ClientError):
                async with session.get(f"{url}/healthz"):
                    return
            await asyncio.sleep(0.1)


async def one_workspace(source: str, trials: int, seed: int, clumsiness: float, compared: bool) -> dict[str, Any]:
    """A control, and then this many trials of false claims."""
    verdicts, kinds = list[tuple[str, str]](), candidates(source, compared)
    with workspace(source, compared) as (folder, server, controller):
        await asyncio.gather(until_up(server), until_up(controller))
        async with aiohttp.ClientSession(controller) as operator:
            running = Trials(source, folder, crowd := Crowd(server, seed, clumsiness), operator)
            for serial in range(1, 4 * trials + 4):
                candidate = kinds[(seed + len(verdicts)) % len(kinds)] if verdicts else CONTROL
                if verdict := await running.verdict(candidate, serial):
                    verdicts.append((candidate.name, verdict))
                if len(verdicts) > trials:
                    break
    return {"source": source, "seed": seed, "verdicts": verdicts, "visits": crowd.visits, "mishaps": crowd.mishaps}


def measure(source: str, trials: int, seed: int, clumsiness: float = 0.002, compared: bool = False) -> dict[str, Any]:
    return asyncio.run(one_workspace(source, trials, seed, clumsiness, compared))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="A file of JSON lines. A run that was stopped goes on from it.")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--sources", nargs="+", default=list(SOURCES), choices=list(SOURCES))
    parser.add_argument("--compared", action="store_true", help="use a file of results of its own")
    arguments = parser.parse_args()
    arguments.results.touch()
    print("| Evidence | Trials | False passes | Failed | Inconclusive | Controls passed | Visits | Mishaps |")
    for source in arguments.sources:
        while True:
            runs = [run for run in map(json.loads, arguments.results.open()) if run["source"] == source]
            verdicts = Counter(verdict for run in runs for name, verdict in run["verdicts"] if name != CONTROL.name)
            if not (left := arguments.trials - verdicts.total()) > 0:
                break
            began, run = (
                time.monotonic(),
                measure(source, min(left, TRIALS_IN_A_WORKSPACE - 1), len(runs), compared=arguments.compared),
            )
            with arguments.results.open("a") as file:
                print(json.dumps(run | {"seconds": time.monotonic() - began}), file=file)
        controls = sum(run["verdicts"][0] == [CONTROL.name, "pass"] for run in runs)
        traffic = sum(run["visits"] for run in runs), sum(sum(run["mishaps"].values()) for run in runs)
        cells = verdicts.total(), *(verdicts[verdict] for verdict in ("pass", "fail", "inconclusive"))
        print("|", " | ".join(map(str, [SOURCES[source], *cells, f"{controls} of {len(runs)}", *traffic])), "|")


if __name__ == "__main__":
    main()
