"""How the cost of a verdict and of a command grows as a workspace goes through thousands of certifications."""

import argparse
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import table
from benchmarks.serving.contestants import SPAR
from benchmarks.steering import linear_policy
from spar.certification import outcomes
from spar.certification.comparing import paired
from spar.certification.judge import judge
from spar.controller.actions import commit
from spar.controller.candidates.claiming import asked_of, claim_for
from spar.controller.rules import promotion, trials, workspaces
from spar.controller.terminal import say
from spar.controller.workspace.init import create_workspace
from spar.ledger import Change, audit
from spar.settings import PolicySettings, Settings
from spar.workspace import Workspace


def certify(workspace: Workspace, digest: str, rng: np.random.Generator) -> int:
    """A candidate whose returns are near 100, against 95 and a floor of 90. Returns the episodes that it took."""
    state = commit(workspace, workspaces.Submit(digest, "benchmark"))
    number, claim = len(state.versions), claim_for(state, workspace.settings, "shadow", digest, 90)
    ours, theirs = (outcomes.of_returns(rng.normal(mean, 3, 2008), (0, 200)) for mean in (100, 95))
    pairs = paired(ours, theirs, claim.terms)
    claim = asked_of(workspace.settings, "shadow", state.incumbent.digest).sized(claim, pairs[:8], 95)
    begin = trials.BeginCertification(number, state.head.incumbent, claim, 0)
    trial = workspace.ledger.trial(commit(workspace, begin).head.trials)
    judged = judge(claim, [pairs[8:]])
    workspace.ledger.add_evidence(trial.number, 0, judged.evidence)
    commit(workspace, trials.Judged(trial, judged.certificate()))
    return judged.episodes


def command_seconds(folder: str, *arguments: str, runs: int = 1) -> str:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        subprocess.run([*SPAR, *arguments, "--dir", folder], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return f"{np.median(times):.2f}"


def pad(workspace: Workspace, total: int) -> None:
    """Pauses and resumptions up to this many events, in one transaction."""
    state = workspace.ledger.state()
    with workspace.ledger.transaction(write=True) as connection:
        for revision in range(state.revision + 1, total + 1):
            head = state.head.replace(paused=bool((total - revision) % 2))
            change = Change("paused" if head.paused else "resumed", None, "", (head,))
            audit.append(connection, change, replace(state, revision=revision), "benchmark", time.time())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--marks", type=int, nargs="+", default=[1, 10, 100, 1000, 10_000])
    marks, rng, rows = parser.parse_args().marks, np.random.default_rng(0), []
    settings = Settings.layered({"task": {"return_range": (0, 200)}, "gate": {"floor": 90, "evidence": "shadow"}})
    with tempfile.TemporaryDirectory() as folder:
        (first := Path(folder, "first.onnx")).write_bytes(linear_policy([0], PolicySettings()).graph)
        workspace = create_workspace(Path(folder), settings, first)
        for k in range(1, max(marks) + 1):
            episodes = certify(workspace, f"{k:064x}", rng)
            commit(workspace, promotion.Approve(k + 1))
            if k in marks:
                pad(workspace, 100 * k)
                times = command_seconds(folder, "status", runs=7), command_seconds(folder, "audit", "verify")
                rows.append((f"{k:,}", f"{workspace.ledger.trial(k).delta:.2g}", episodes, f"{100 * k:,}", *times))
        table(["Certification", "Its risk", "Episodes", "Audit events", "status, s", "audit verify, s"], rows)
        say(f"A rollback then takes {command_seconds(folder, 'rollback', '--to', '1')} s.")


if __name__ == "__main__":
    main()
