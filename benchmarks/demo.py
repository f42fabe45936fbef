"""`spar demo` on several seeds: its time, its memory, and what each version that it deployed is worth."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import table
from spar.controller.terminal import number


def resident_bytes(pid: int) -> int:
    """Of a process and all its descendants. Shared pages count once for each, so this errs high."""
    total = 0
    with suppress(OSError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def run(seed: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "spar", "demo", "--seed", str(seed), "--json", "--dir", folder]
        began, peak = time.monotonic(), 0
        demo = subprocess.Popen(command, stdout=output)
        while demo.poll() is None:
            peak = max(peak, resident_bytes(demo.pid))
            time.sleep(0.5)
        output.seek(0)
        result = json.load(output)
    start, final = result["start_return"], result["final_return"]
    promoted = [version for version in result["versions"][1:] if version["measured"] is not None]
    under = sum(version["measured"] < version["floor"] for version in promoted)
    figures = (
        f"{time.monotonic() - began:.0f}",
        f"{peak / 1e9:.2f}",
        number(start),
        number(final),
        f"{final / start:.1f}",
    )
    return [seed, *figures, len(promoted), under]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    header = ["Seed", "Seconds", "GB", "Start", "Final", "Ratio", "Promotions", "Under their floor"]
    table(header, map(run, parser.parse_args().seeds))


if __name__ == "__main__":
    main()
