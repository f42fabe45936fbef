"""Updates a second with 2 × 256 networks and batches of 256, and the memory that replay takes."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import table
from spar.episodes import Episode, Episodes
from spar.policy.loading import make_policy
from spar.policy.spec import Spaces
from spar.settings import PolicySettings, TrainingSettings
from spar.training.config import PRESETS, Config
from spar.training.devices import configure_torch
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor
from spar.training.networks.dense import product
from spar.training.onnx.initial_graph import initial_graph
from spar.training.replay import Replay

SPACES = Spaces(observation_shape=(17,), action_shape=(6,), low=(-1,) * 6, high=(1,) * 6)
RNG = np.random.default_rng(0)
Work = Callable[[], float]
"""Does some, and returns how much."""


def episode(steps: int) -> Episode:
    observations, actions = RNG.normal(size=(steps, 17)).astype("f"), RNG.uniform(-1, 1, (steps, 6)).astype("f")
    return Episode(observations, actions, RNG.random(steps), terminated=True)


def ours(config: Config, phase: Phase, device: torch.device) -> Work:
    replay = Replay(SPACES, config, 64, device)
    replay.add(Episodes.of([episode(20_000)]))
    graph = initial_graph(SPACES, *replay.observation_moments(), config.hidden_size, RNG)
    policy = make_policy(graph, PolicySettings(), SPACES)
    learner = Learner(Actor(policy, device), replay, config)
    if config.penalty == "incumbent":
        learner.anchor_to(Actor(policy, device))

    def work() -> float:
        learner.train(phase)
        return config.round

    return work


def peer(name: str) -> Work:
    import d3rlpy

    data = episode(20_000)
    ends = np.arange(20_000) % 1000 == 999
    buffer = d3rlpy.dataset.MDPDataset(data.observations, data.actions, data.rewards, ends)
    algorithm: Any = getattr(d3rlpy.algos, name)(batch_size=256).create(device="cpu:0")
    algorithm.build_with_dataset(buffer)

    def work() -> float:
        algorithm.update(buffer.sample_transition_batch(256))
        return 1

    return work


def rates(contestants: dict[str, Work], seconds: float, device: torch.device) -> dict[str, float]:
    """They take turns: one to warm up, and then the median of three."""

    def rate(work: Work) -> float:
        began, done = time.perf_counter(), 0.0
        while time.perf_counter() - began < seconds:
            done += work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return done / (time.perf_counter() - began)

    turns = [{name: rate(work) for name, work in contestants.items()} for _ in range(4)]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in contestants}


def on_a_core(seconds: float, device: torch.device) -> None:
    # With layer normalisation it has the same products, and they go where the counter sees them.
    counted = ours(replace(PRESETS["gcql"], layer_norm=True), Phase.PRETRAIN, device)
    with FlopCounterMode(display=False) as counter:
        counted()
    left, right = torch.randn(2816, 256), torch.randn(256, 256)

    def bare() -> float:
        product(left, right)  # the fastest that torch has here
        return 2 * left.numel() * 256 / int(counter.get_total_flops())

    # d3rlpy's CQL has two critics and scores 30 actions for each state, so ours does the same here.
    like_theirs = replace(PRESETS["gcql"], critics=2, sampled_actions=30)
    contestants = {
        "TD3+BC, spar": ours(PRESETS["gctd3bc"], Phase.PRETRAIN, device),
        "TD3+BC, d3rlpy": peer("TD3PlusBCConfig"),
        "CQL, spar": ours(like_theirs, Phase.PRETRAIN, device),
        "CQL, d3rlpy": peer("CQLConfig"),
        "GCQL with its penalty, spar": ours(PRESETS["gcql"], Phase.PRETRAIN, device),
        "GCQL's matrix products alone": bare,
        "The default preset (2 × 64, batches of 128)": ours(PRESETS["default"], Phase.IMPROVE, device),
    }
    table(
        ["One core", "Updates/s"],
        [(name, f"{rate:,.1f}") for name, rate in rates(contestants, seconds, device).items()],
    )


def on_a_gpu(seconds: float, device: torch.device) -> None:
    rows = []
    for name, config in PRESETS.items():
        contestants = {
            str(capture): ours(replace(config, cuda_graphs=capture), Phase.IMPROVE, device) for capture in (False, True)
        }
        eager, captured = rates(contestants, seconds, device).values()
        rows.append((name, f"{eager:,.0f}", f"{captured:,.0f}", f"{captured / eager:.1f}"))
    table([torch.cuda.get_device_name(), "Eager", "CUDA graph", "Ratio"], rows)


def memory() -> None:
    def resident() -> int:
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    idle, replay = resident(), Replay(SPACES, Config(), TrainingSettings().replay_megabytes)
    for _ in range(1000):
        replay.add(Episodes.of([episode(1000)]))
    size = len(replay) * 4 * (17 + 6 + 1 + 17 + 1)
    print(
        f"{len(replay):,} transitions, {size / 1e6:.0f} MB as float32, take {(resident() - idle) / size:.2f} times that"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2)
    arguments = parser.parse_args()
    device = configure_torch(TrainingSettings(device=arguments.device))
    memory()
    (on_a_gpu if device.type == "cuda" else on_a_core)(arguments.seconds, device)


if __name__ == "__main__":
    main()
