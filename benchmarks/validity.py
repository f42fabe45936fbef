"""How often a policy at or just under the floor passes, beside bootstrap and t intervals."""

import argparse
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks import table
from benchmarks.steering import Steering, linear_policy
from spar.arrays import Array
from spar.certification import outcomes, risk
from spar.certification.judge import judge
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.simulator.pool import RolloutPool
from spar.claims import Claim
from spar.columns import numbers
from spar.experience import ExperienceWriter
from spar.joining.checkpoint import EPISODES
from spar.joining.joined import Cursor, Joined
from spar.joining.outcomes import Outcomes
from spar.joining.start_order import StartOrder
from spar.ledger import Head, Ledger
from spar.policy.runner import Runner
from spar.settings import GateSettings, PolicySettings, Settings
from spar.simulation import seeds
from spar.system.store import Store
from spar.task import Task, Terms

DELTA = 0.05
Rates = tuple[float, ...]


def spar_passes(claim: Claim, runs: Array) -> Array:
    """spar looks after every episode."""
    return np.array([(judge(claim, [run]).decision or [""])[0] == "pass" for run in runs])


def peers_pass(values: Array, floor: float) -> tuple[Array, Array, Array]:
    """A percentile bootstrap and a t interval, each looked at once; and a t interval looked at every 10 episodes."""
    size = values.shape[1]
    resamples = np.random.default_rng(0).multinomial(size, [1 / size] * size, 1000) / size
    bootstrap = np.quantile(values @ resamples.T, DELTA, axis=1) >= floor
    looks = [
        values[:, :n].mean(axis=1) - stats.t.isf(DELTA, n - 1) * values[:, :n].std(axis=1, ddof=1) / np.sqrt(n) >= floor
        for n in (*range(10, size, 10), size)
    ]
    return bootstrap, looks[-1], np.any(looks, axis=0)


def rates(claim: Claim, runs: Array, peers_see: Array | None = None) -> Rates:
    values = runs["low"] if peers_see is None else peers_see
    return tuple(float(passes.mean()) for passes in (spar_passes(claim, runs), *peers_pass(values, claim.floor or 0)))


def claim_of(task: Task, floor: float, source: str = "returns") -> Claim:
    return Claim.checked(terms=Terms(task=task), floor=floor, delta=DELTA, source=source)


def tabled(returns: Array, floor: float, limits: tuple[float, float]) -> Rates:
    runs = outcomes.of_returns(returns.ravel(), limits).reshape(returns.shape)
    return rates(claim_of(Task(return_range=limits), floor), runs)


def coin(count: int, rng: np.random.Generator) -> Rates:
    return tabled(rng.random((count, 1000)) < 0.5, 0.5, (0, 1))


def disaster(count: int, rng: np.random.Generator) -> Rates:
    returns = np.where(rng.random((count, 300)) < 1 / 500, -10_000, rng.uniform(90, 110, (count, 300)))
    return tabled(returns, 100 * 499 / 500 - 20, (-10_000, 110))


def skewed(count: int, rng: np.random.Generator) -> Rates:
    return tabled(-1000 * rng.beta(0.05, 2, (count, 200)), -1000 * 0.05 / 2.05, (-1000, 0))


def first_to_finish(runs: Array) -> Array:
    return np.take_along_axis(runs["low"], np.argsort(runs["steps"], axis=1, kind="stable")[:, :20], axis=1)


def tied_in_a_simulator(count: int, _: np.random.Generator) -> Rates:
    task = Task(env="benchmarks.steering:SlowFailures", return_range=(0, 1))
    with RolloutPool(Terms(task=task), GateSettings(), Path.cwd()) as shadow:
        batches = shadow.outcomes(linear_policy([0], PolicySettings()), seeds.EVIDENCE.start, range(count * 64))
        runs = np.concatenate(list(batches)).reshape(count, 64)
    return rates(claim_of(task, 0.7, "shadow"), runs, first_to_finish(runs))


def tied_in_live_traffic(count: int, rng: np.random.Generator) -> Rates:
    """64 episodes at once go through the real experience log and its joiner, and the winners end first."""
    terms, runs, spec = Terms(task=Task(return_range=(0, 1))), [], linear_policy([0.0], PolicySettings()).spec
    with tempfile.TemporaryDirectory() as name:
        writer, order = ExperienceWriter((folder := Path(name)) / "experience"), StartOrder(0)
        for wins in rng.random((count, 64)) < 0.7:
            for number in range(3):
                keys = np.flatnonzero(number <= 2 - wins)
                ends, zeros = number == 2 - wins[keys], np.zeros((len(keys), 1))
                writer.append(
                    episode_id=keys.astype(str).tolist(),
                    step=number,
                    version=1,
                    observation=zeros,
                    action=zeros,
                    previous_reward=(ends * wins[keys]).astype(float).tolist(),
                    end=["terminated" if end else None for end in ends],
                )
        joined = Joined(Ledger(folder / "ledger.db"), Store(folder), folder, Settings()).catch_up()
        for rows in Cursor(joined, EPISODES).read():
            log = Log.of(Outcomes(rows, terms.task).episodes(terms.requirements), spec, terms)
            runs.append(order.add(numbers(rows, "number"), own_outcomes(log, terms.task)))
        writer.close()
    trials = np.concatenate(runs).reshape(count, 64)
    return rates(claim_of(terms.task, 0.7, "canary"), trials, first_to_finish(trials))


def weighted(steering: Steering, margin: float, count: int, rng: np.random.Generator) -> Rates:
    """The logging policy steers the wrong way, so the weights are heavy."""
    logging, candidate = steering.policy(-0.5), steering.policy(2)
    mean, error = steering.truth(candidate)
    runner = Runner(logging)
    evaluator = Evaluator(candidate, steering.task, lambda _: runner)
    evaluator.fit(steering.play(logging, 2000, rng))
    runs = evaluator.outcomes(steering.play(logging, count * 200, rng), margin).reshape(count, 200)
    return rates(claim_of(steering.task, mean + 3 * error, "off_policy").replace(margin=margin), runs)


def life(count: int, rng: np.random.Generator) -> Rates:
    """Twenty candidates, all at the floor. A life fails if any passes. The peers test each one at δ."""
    head, failed = Head(), np.zeros((4, count), bool)
    for _ in range(20):
        share = risk.next_share(head, GateSettings(delta=DELTA))
        head = head.replace(trials=head.trials + 1, risk_spent=head.risk_spent + share)
        returns = (rng.random((count, 60)) < 0.8).astype(float)
        runs = outcomes.of_returns(returns.ravel(), (0, 1)).reshape(returns.shape)
        claim = claim_of(Task(return_range=(0, 1)), 0.8).replace(delta=share)
        failed |= [spar_passes(claim, runs), *peers_pass(returns, 0.8)]
    return tuple(failed.mean(axis=1))


FALLING = Steering("discrete", horizon=3, falls=True)
CASES: dict[str, Callable[[int, np.random.Generator], Rates]] = {
    "Coin flips, 1,000 episodes": coin,
    "A 1-in-500 disaster, 300 episodes": disaster,
    "Skewed negative returns, 200 episodes": skewed,
    "Length tied to return, shadow rollouts": tied_in_a_simulator,
    "Length tied to return, canary": tied_in_live_traffic,
    "Heavy weights, importance sampling": partial(weighted, FALLING, 0),
    "Heavy weights, doubly robust": partial(weighted, FALLING, 3),
    "Heavy Gaussian weights, importance sampling": partial(weighted, Steering("gaussian", horizon=1), 0),
    "Heavy Gaussian weights, doubly robust": partial(weighted, Steering("gaussian", horizon=1), 1),
    "A workspace's life": life,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    runs = parser.parse_args().runs
    with ProcessPoolExecutor() as pool:
        jobs = {name: pool.submit(case, runs, np.random.default_rng(0)) for name, case in reversed(CASES.items())}
        rows = [(name, *(f"{rate:.2%}" for rate in jobs[name].result())) for name in CASES]
    table([f"False passes at δ = {DELTA}", "spar", "Bootstrap", "t", "t, peeking"], rows)


if __name__ == "__main__":
    main()
