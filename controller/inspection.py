"""How spar reads a user's policy, data set or table of returns."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from spar.controller.terminal import Report
from spar.data.loading import read_dataset
from spar.data.roles import MissingColumns
from spar.data.tables import read_table
from spar.policy.spec import Spaces
from spar.settings import Settings
from spar.task import Task, Terms


def inspect(path: Path, settings: Settings, columns: dict[str, str]) -> Report:
    task, spaces = settings.task.with_preset(), None
    if task.env:
        from spar.certification.simulator.pool import RolloutPool

        with RolloutPool(Terms(task=task), settings.gate, Path.cwd()) as pool:
            spaces = pool.spaces()
    if path.suffix.lower() == ".onnx":
        return _policy(path, settings, spaces)
    if "return" in columns:
        return _returns(path, columns)
    try:
        return _dataset(path, task, spaces, columns)
    except MissingColumns as missing:
        with suppress(MissingColumns):
            return _returns(path, {})
        raise missing from None


def _policy(path: Path, settings: Settings, spaces: Spaces | None) -> Report:
    from spar.policy.graph import open_session
    from spar.policy.loading import SAMPLES, read_policy
    from spar.policy.sandbox import LIMITS, Sandbox

    policy = read_policy(path, settings.policy, spaces)
    spec, session = policy.spec, open_session(policy.graph)
    notes = [f"Off-policy evaluation is ruled out: {SAMPLES}."] * spec.samples
    if unused := [name for name in session.inputs if name not in (*spec.inputs, spec.mask, *dict(spec.states))]:
        notes.append(f"Inputs that get zeros, as the action does not depend on them: {', '.join(unused)}.")
    if unused := [name for name in session.outputs if name not in (spec.output, *dict(spec.states).values())]:
        notes.append(f"Outputs that are not used: {', '.join(unused)}.")
    if spec.batching != "batched":
        notes.append("It is run one row at a time.")
    if isinstance(session, Sandbox):
        notes.append(f"Its cost cannot be bounded from its shapes, so it runs in a sandbox. Its limits are {LIMITS}.")
    spaces = spec.spaces
    if spaces.ignored:
        notes.append(f"Parts of the observation that it does not take: {', '.join(spaces.ignored)}.")
    further = {
        "features": [f"{own.name} ({own.description})" for own in spaces.features],
        "actions": (spaces.components or spaces.items or spaces.slate_size) and spaces.describe_actions(),
        "labels": list(spaces.labels),
        "chunk_steps": spec.chunk_steps,
    }
    return {
        "format": "ONNX",
        "digest": policy.digest,
        "inputs": list(spec.inputs),
        "observation_shape": list(spec.spaces.observation_shape),
        "dtype": None if spec.spaces.features else spec.dtype,
        "mask": spec.mask,
        "states": dict(spec.states),
        "output": spec.output,
        "output_kind": spec.output_kind,
        "action_shape": list(spec.spaces.action_shape),
        "choices": spec.spaces.n_actions,
        **{name: value for name, value in further.items() if value},
        "notes": notes,
    }


def _dataset(path: Path, task: Task, spaces: Spaces | None, columns: dict[str, str]) -> Report:
    dataset = read_dataset(path, task.horizon, columns, spaces.names if spaces else ())
    if spaces:
        dataset = dataset.fitted(spaces)
    episodes = dataset.episodes
    return {
        "format": dataset.format,
        "episodes": len(episodes),
        "steps": dataset.steps,
        "mean_return": dataset.mean_return(task),
        "whole_episodes": int(episodes.complete.sum()),
        "terminated_episodes": int(episodes.terminated.sum()),
        "longest_episode": int(episodes.lengths.max()),
        "observation_shape": list(episodes.observations.shape[1:]),
        **({"features": list(names)} if (names := episodes.observations.dtype.names) else {}),
        "action_shape": list(episodes.actions.shape[1:]),
        "propensities": episodes.log_probs is not None,
        "dropped": dataset.dropped,
        "notes": dataset.remarks,
    }


def _returns(path: Path, columns: dict[str, str]) -> Report:
    from spar.certification.evidence.tables import RETURN_NAMES

    returns = read_table(path, ["return"], (), columns, RETURN_NAMES).numbers("return")
    mean = float(np.mean(returns))
    return {"format": "table of returns", "episodes": len(returns), "steps": None, "mean_return": mean, "notes": []}
