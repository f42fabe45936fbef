"""Rollouts in vector environments on one core: CartPole's native form beside Stable-Baselines3, and EnvPool's own rate.

EnvPool is measured only if it is installed.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import table
from benchmarks.rollouts import seconds
from spar.certification.outcomes import with_columns
from spar.certification.simulator.pool import RolloutPool
from spar.policy.loading import read_policy
from spar.policy.runner import Runner
from spar.settings import GateSettings, PolicySettings
from spar.simulation.rounds import open_simulator
from spar.task import Task, Terms
from spar.training.networks.actor import Actor

Rate = Callable[[], float]


def pooled(seed: int = 0) -> Any:
    import envpool

    return envpool.make_gymnasium("HalfCheetah-v5", num_envs=64, num_threads=1, seed=seed)


def ours(pool: RolloutPool, path: Path, episodes: int) -> Rate:
    policy, firsts = read_policy(path, PolicySettings(), pool.spaces()), iter(range(0, 2**28, 2**14))
    list(pool.check(policy))

    def rate() -> float:
        batches: list[Any] = []
        took = seconds(batches.extend, pool.outcomes(policy, next(firsts), range(episodes)))
        return float(with_columns(*batches)["steps"].sum() / took)

    return rate


def evaluating(path: Path, copies: int) -> Rate:
    model, vector = PPO("MlpPolicy", "CartPole-v1", device="cpu"), make_vec_env("CartPole-v1", copies)
    theirs: list[Any] = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
    for own, layer in zip(Actor(read_policy(path, PolicySettings())).layers, theirs, strict=True):
        layer.load_state_dict(own.state_dict())

    def rate() -> float:
        lengths: list[Any] = []
        took = seconds(lambda: lengths.extend(evaluate_policy(model, vector, copies, return_episode_rewards=True)[1]))
        return float(sum(lengths) / took)

    return rate


def stepping(task: Task, path: Path) -> Rate:
    """EnvPool alone, on the actions that the policy took."""
    episodes, env = open_simulator(task, Path()).run(Runner(read_policy(path, PolicySettings())), [1]), pooled()
    actions = np.stack([episode.actions for episode in episodes], axis=1).astype(float)
    return lambda: actions[..., 0].size / seconds(lambda: (env.reset(), [env.step(own) for own in actions]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cartpole", type=Path, help="a 4-64-64-2 policy with tanh")
    parser.add_argument("cheetah", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, gate = parser.parse_args(), GateSettings(workers=1)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    cheetah = Task(env="benchmarks.vectors:pooled", return_range=(-2000, 18000))
    with (
        RolloutPool(Terms(task=Task(env="CartPole-v1").with_preset()), gate, Path()) as pool,
        RolloutPool(Terms(task=cheetah), gate, Path()) as other,
    ):
        rates = {"CartPole: spar": ours(pool, arguments.cartpole, 2048)}
        rates |= {f"CartPole: evaluate_policy on {n}": evaluating(arguments.cartpole, n) for n in (16, 64, 256)}
        if find_spec("envpool"):
            rates |= {
                "EnvPool: spar": ours(other, arguments.cheetah, 64),
                "EnvPool alone": stepping(cheetah, arguments.cheetah),
            }
        turns = [{name: rate() for name, rate in rates.items()} for _ in range(arguments.rounds)]
    table(["Rollouts", "Steps/s"], [(name, f"{statistics.median(own[name] for own in turns):,.0f}") for name in rates])


if __name__ == "__main__":
    main()
