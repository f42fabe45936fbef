"""Evidence from users' tables: returns, or logged steps."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from certification import outcomes
from certification.off_policy import Log
from spar.arrays import Array
from spar.datasets import Dataset, format_of, read_dataset
from spar.datasets.steps import NAMES
from spar.errors import BadInput
from spar.policy import Spec
from spar.tables import Table, read_table
from spar.task import Requirements, Terms

RETURN_NAMES = {"return": ("returns", "episode_return", "r")}
"""The last is from Stable-Baselines3's monitor.csv."""


def read_returns(path: Path, terms: Terms, mapping: Mapping[str, str] | None = None) -> Array:
    table = read_table(path, ["return", *_requirement_columns(terms.requirements)], (), mapping, RETURN_NAMES)
    result = outcomes.of_returns(table.numbers("return"), terms.task.declared_range[1])
    result["bad"], result["context"] = _marks(table, terms.requirements)
    return result


def read_log(path: Path, spec: Spec, terms: Terms, mapping: Mapping[str, str] | None = None) -> Log:
    """Episodes count in the order of their first rows. Their rows may be interleaved."""
    if format_of(path) != "table":
        return _log_of(path, read_dataset(path, terms.task.horizon, mapping), spec, terms)
    required = ["observation", "action", "reward", *_requirement_columns(terms.requirements)]
    optional = ["probability", "log_prob", "action_mask"]
    (optional if terms.task.horizon == 1 else required).append("episode_id")
    table = read_table(path, required, optional, mapping, NAMES)
    episodes = table.episodes("episode_id") if "episode_id" in table.columns else np.arange(len(table))
    order, lengths = np.argsort(episodes, kind="stable"), np.bincount(episodes)
    starts = np.cumsum(lengths) - lengths
    horizon = terms.task.horizon or len(order)
    rows = order[np.arange(len(order)) - np.repeat(starts, lengths) < horizon]
    bad, contexts = _marks(table, terms.requirements)
    return Log(
        table.arrays("observation", spec.spaces.observation_shape)[rows],
        _actions(table, spec)[rows],
        table.numbers("reward", may_be_missing=True)[rows],
        _log_probs(table, discrete=spec.output_kind != "action")[rows],
        _masks(table, spec)[rows],
        lengths=np.minimum(lengths, horizon),
        whole=np.ones(len(lengths), bool),
        bad=np.bincount(episodes[rows], bad[rows]) > 0,
        contexts=contexts[order[starts]],
        versions=np.zeros(len(lengths), int),
    )


def _log_of(path: Path, dataset: Dataset, spec: Spec, terms: Terms) -> Log:
    dataset.check_fit(spec.spaces)
    log_probs = [episode.log_probs for episode in dataset.episodes if episode.log_probs is not None]
    if not log_probs:
        raise BadInput(f"{path} has no propensities, and importance sampling needs them.")
    if spec.output_kind == "action":
        raise BadInput(f"{path} does not say in what units its densities are. Write it as a table with `log_prob`.")
    if (np.concatenate(log_probs) > 0).any():
        raise BadInput(f"{path} has a probability over 1.")
    if terms.requirements.bad_event not in (None, "terminated") or terms.requirements.context_floors:
        raise BadInput(f"{path} has no place for the bad event or the contexts. Write it as a table.")
    return Log.of(dataset.episodes, spec.spaces, terms)


def _requirement_columns(requirements: Requirements) -> list[str]:
    return [*filter(None, [requirements.bad_event]), *["context"] * bool(requirements.context_floors)]


def _marks(table: Table, requirements: Requirements) -> tuple[Array, Array]:
    bad = table.numbers(requirements.bad_event) != 0 if requirements.bad_event else np.zeros(len(table), bool)
    if not requirements.context_floors:
        return bad, np.full(len(table), -1)
    return bad, np.array(outcomes.context_numbers(table.labels("context"), requirements))


def _actions(table: Table, spec: Spec) -> Array:
    if spec.output_kind == "action":
        return table.arrays("action", spec.spaces.action_shape)
    actions, choices = table.numbers("action"), spec.spaces.choices or 2**31
    for row in np.flatnonzero((actions != np.round(actions)) | (actions < 0) | (actions >= choices))[:1]:
        raise BadInput(f"{table.path}: action in row {row + 1} must be a whole number from 0 to {choices - 1}.")
    return actions.astype(np.int64)


def _masks(table: Table, spec: Spec) -> Array:
    if "action_mask" not in table.columns or not spec.spaces.choices:
        return np.ones((len(table), 0), bool)
    masks = table.arrays("action_mask", (spec.spaces.choices,)) != 0
    for row in np.flatnonzero(~masks[np.arange(len(masks)), _actions(table, spec)])[:1]:
        raise BadInput(f"{table.path}: action_mask in row {row + 1} does not allow the action that was taken.")
    return np.asarray(masks)


def _log_probs(table: Table, discrete: bool) -> Array:
    def refuse(name: str, wrong: Array, demand: str) -> None:
        for row in np.flatnonzero(wrong)[:1]:
            raise BadInput(f"{table.path}: {name} in row {row + 1} must be {demand}.")

    logs = table.numbers("log_prob") if "log_prob" in table.columns else None
    if discrete and logs is not None:
        refuse("log_prob", logs > 0, "at most 0: it is the natural logarithm of a probability")
    if discrete and "probability" in table.columns:
        chances = table.numbers("probability")
        refuse("probability", (chances <= 0) | (chances > 1), "over 0 and at most 1")
        if logs is not None:
            refuse("log_prob", np.abs(logs - np.log(chances)) > 0.01, "the natural logarithm of probability")
        return np.asarray(np.log(chances))
    if logs is None:
        column = "`probability` or `log_prob`" if discrete else "`log_prob`, the logarithm of the action's density"
        raise BadInput(f"{table.path} has no propensities, and importance sampling needs them: add {column}.")
    return logs
