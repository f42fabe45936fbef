"""The uniform policy's click rate, bounded from the Open Bandit Dataset's Thompson-sampling log."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from scipy import stats

from benchmarks.steering import linear_policy
from spar.data.tables import read_table
from spar.settings import PolicySettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("thompson", type=Path)
    parser.add_argument("uniform", type=Path)
    arguments = parser.parse_args()
    uniform = read_table(arguments.uniform, ["item_id", "click"])
    clicks, items = int(uniform.numbers("click").sum()), int(uniform.numbers("item_id").max()) + 1
    rate, exact = clicks / len(uniform), stats.binomtest(clicks, len(uniform)).proportion_ci(0.9)
    print(f"The uniform log: {rate:.5f}, with an exact 90% interval from {exact.low:.5f} to {exact.high:.5f}")

    columns = {"observation": "position", "action": "item_id", "reward": "click", "probability": "propensity_score"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "uniform.onnx").write_bytes(linear_policy([0] * items, PolicySettings()).graph)
        question = ["uniform.onnx", "--exploration", "softmax:1", "--logs", str(arguments.thompson.resolve())]
        question += ["--horizon", "1", "--return-range", "0", "1", *(f"--column={a}={b}" for a, b in columns.items())]
        for command, share in (("certify", 0.8), ("plan", 0.8), ("plan", 0.5), ("plan", 0.25)):
            print(f"\nspar {command}, with the floor at {share:.0%} of that rate", flush=True)
            floor = ["--floor", f"{share * rate:.6g}"]
            subprocess.run([sys.executable, "-m", "spar", command, *question, *floor], cwd=folder, check=False)


if __name__ == "__main__":
    main()
