"""A verdict's time and the server's throughput, beside those of another checkout of spar, in turns."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.serving import contestants
from benchmarks.serving.load import Post, load, started, until_idle

HERE = Path(__file__).parents[1]


def program(checkout: Path) -> list[str]:
    module = "spar" if (checkout / "spar" / "__main__.py").exists() else "controller"
    return ["env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-m", module]


def compare(what: str, turns: list[list[float]]) -> None:
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(own / other for other, own in turns)
    print(f"| {what} | {theirs:,.{2 * (theirs < 100)}f} | {ours:,.{2 * (ours < 100)}f} | {ratio:.3f} |", flush=True)


def verdicts(checkouts: list[Path], policy: Path, floor: float, rounds: int) -> None:
    def seconds(checkout: Path, seed: int) -> float:
        options = ["--env", "Hopper-v5", "--floor", str(floor), "--seed", str(seed)]
        began = time.perf_counter()
        subprocess.run([*program(checkout), "certify", policy, *options], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    compare(f"Seconds to pass {floor:,.0f}", [[seconds(own, seed) for own in checkouts] for seed in range(rounds)])


def first_steps(checkouts: list[Path], policy: Path, rounds: int) -> None:
    def seconds(checkout: Path) -> float:
        options = ["--env", "first_step:make", "--floor", "0", "--return-range", "-100", "4500"]
        with tempfile.NamedTemporaryFile("r") as noted:
            began, own = time.time(), os.environ | {"FIRST_STEP": noted.name}
            command = [*program(checkout), "certify", str(policy.resolve()), *options]
            subprocess.run(command, cwd=HERE / "benchmarks", env=own, capture_output=True, check=False)
            return min(map(float, noted)) - began

    compare("Seconds to the first step", [list(map(seconds, checkouts)) for _ in range(rounds)])


def throughput(checkouts: list[Path], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (policy := Path(folder, "policy.onnx")).write_bytes(contestants.perceptron())
        ports = []
        for at, checkout in enumerate(checkouts):
            own = ["--dir", os.fspath(Path(folder, str(at)))]
            subprocess.run([*program(checkout), "init", "--policy", policy, *own], check=True, capture_output=True)
            ports.append(stack.enter_context(started([*program(checkout), "serve", *own, "--port", "PORT"], "/readyz")))
        compare("Seconds until the server is ready", [[server.seconds_to_ready for server in ports]])
        for post in (contestants.act(), contestants.infer(), contestants.act_batch()):
            turns = [[_rate(server.port, post) for server in ports] for _ in range(rounds)]
            compare(f"Requests a second to `{post.path}`", turns)


def _rate(port: int, post: Post) -> float:
    until_idle()
    return load(port, post, 2).per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("policy", type=Path, help="For Hopper-v5.")
    parser.add_argument("--floors", type=float, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    checkouts = [arguments.checkout.resolve(), HERE]
    first_steps(checkouts, arguments.policy, arguments.rounds)
    for floor in arguments.floors:
        verdicts(checkouts, arguments.policy, floor, arguments.rounds)
    throughput(checkouts, arguments.rounds)


if __name__ == "__main__":
    main()
