"""Rollout speed and time to a verdict, beside Stable-Baselines3's `evaluate_policy` with the same weights."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from scipy import stats
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks import table
from benchmarks.episodes import hoeffding_episodes
from spar.certification.evidence.shadow import Shadow
from spar.certification.inquiry import Inquiry
from spar.certification.simulator.pool import RolloutPool
from spar.claims import Claim
from spar.controller.terminal import follow
from spar.policy.loading import read_policy
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.settings import GateSettings, PolicySettings
from spar.simulation.environment import spaces_of
from spar.simulation.rollouts import Simulators
from spar.task import Task, Terms
from spar.training.networks.actor import Actor

ENV = "HalfCheetah-v5"
TERMS = Terms(task=Task(env=ENV).with_preset())
STEPS = 1000
DELTA = 0.05


def as_peer(policy: Policy) -> Any:
    model = SAC("MlpPolicy", ENV, buffer_size=1, device="cpu")
    theirs = [*model.actor.latent_pi[::2], model.actor.mu]
    for ours, layer in zip(Actor(policy).layers, theirs, strict=True):
        layer.load_state_dict(ours.state_dict())
    observations = np.random.default_rng(0).normal(size=(64, 17))
    served = Runner(policy).distribution(observations)[0].mode()
    np.testing.assert_allclose(model.predict(observations, deterministic=True)[0], served, atol=1e-3)
    return model


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def speeds(policy: Policy, model: Any, cores: set[int], rounds: int) -> dict[str, float]:
    """Steps a second. The contestants take turns, and each one's median counts."""
    os.sched_setaffinity(0, cores)
    env = gymnasium.make(ENV, disable_env_checker=True).unwrapped
    played = [Simulators(TERMS.task, Path()).run(Runner(policy), [seed])[0] for seed in range(16)]

    def bare() -> None:
        for seed, episode in enumerate(played):
            env.reset(seed=seed)
            for action in episode.actions:
                env.step(action)

    peers = [(DummyVecEnv, n) for n in (8, 32, 64)] if len(cores) == 1 else [(SubprocVecEnv, 4)]
    vectors = {f"evaluate_policy, {kind.__name__} of {n}": make_vec_env(ENV, n, vec_env_cls=kind) for kind, n in peers}
    with RolloutPool(TERMS, GateSettings(workers=len(cores)), Path()) as pool:
        pool.wait_until_ready()
        count = 32 * len(cores)
        contestants: dict[str, Callable[[], float]] = {
            "spar": lambda: count / seconds(list, pool.outcomes(policy, 0, range(64, 64 + count))),
            "bare env.step, one core": lambda: len(played) / seconds(bare),
        }
        for name, vector in vectors.items():

            def peer(vector: Any = vector) -> float:
                episodes = int(vector.num_envs)
                return episodes / seconds(evaluate_policy, model, vector, episodes)

            contestants[name] = peer
        contestants["spar"]()  # makes its simulators, as the others already have
        results = [{name: STEPS * run() for name, run in contestants.items()} for _ in range(rounds)]
    for vector in vectors.values():
        vector.close()
    return {name: statistics.median(result[name] for result in results) for name in contestants}


def our_verdict(policy: Policy, floor: float) -> int:
    """From nothing: starting the workers counts."""
    claim = Claim(terms=TERMS, floor=floor, delta=DELTA, source="shadow", max_episodes=2000)
    with RolloutPool(TERMS, GateSettings(), Path()) as pool:
        certificate, _ = follow(Inquiry(Shadow(pool, 0), policy, claim).certify(), "spar", "episodes")
    assert certificate.verdict == "pass"
    return certificate.episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path, help="a 17-256-256-6 HalfCheetah policy with ReLU and a final tanh")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--floors", type=float, nargs="*", default=[0.8, 0.9, 0.95], help="as shares of its mean")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    policy = read_policy(arguments.policy, PolicySettings(), spaces_of(TERMS.task, Path()))
    model, cores = as_peer(policy), sorted(os.sched_getaffinity(0))
    found = {count: speeds(policy, model, set(cores[:count]), arguments.rounds) for count in (1, 2)}
    table(
        ["Cores", "Rollouts", "Steps/s"], [(n, name, f"{rate:,.0f}") for n in found for name, rate in found[n].items()]
    )

    best = max((rate, name) for rates in found.values() for name, rate in rates.items() if "evaluate" in name)[1]
    kind, width = SubprocVecEnv if "Subproc" in best else DummyVecEnv, int(best.rpartition(" ")[2])
    mean = evaluate_policy(model, make_vec_env(ENV, 32), 64)[0]
    rows, ratios = [], []
    for share in arguments.floors:
        floor = share * mean
        needed = hoeffding_episodes(mean, floor, TERMS.task.declared_range, DELTA)
        theirs = seconds(lambda n: evaluate_policy(model, make_vec_env(ENV, width, vec_env_cls=kind), n), needed)
        ours = statistics.median(seconds(our_verdict, policy, floor) for _ in range(3))
        ratios.append(theirs / ours)
        rows.append((f"{share:.0%}", f"{ours:.1f}", f"{theirs:.1f}", needed, f"{ratios[-1]:.1f}"))
    if rows:
        rows.append(("all", "", "", 0, f"{stats.gmean(ratios):.1f}"))
        table(["Floor", "spar, s", f"{best} and Hoeffding, s", "Its episodes", "Ratio"], rows)


if __name__ == "__main__":
    main()
