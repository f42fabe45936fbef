"""Evidence from users' tables: returns, or logged steps."""

from pathlib import Path

import numpy as np

from certification import outcomes
from certification.off_policy import Log
from spar.arrays import Array
from spar.errors import BadInput
from spar.policy import Spec
from spar.tables import Table, read_table
from spar.task import Requirements, Terms


def read_returns(path: Path, terms: Terms) -> Array:
    table = read_table(path, ["return", *_requirement_columns(terms.requirements)])
    result = outcomes.of_returns(table.numbers("return"), terms.task.declared_range[1])
    result["bad"], result["context"] = _marks(table, terms.requirements)
    return result


def read_log(path: Path, spec: Spec, terms: Terms) -> Log:
    """Episodes count in the order of their first rows. Their rows may be interleaved."""
    required = ["episode_id", "observation", "action", "reward", *_requirement_columns(terms.requirements)]
    table = read_table(path, required, ["probability", "log_prob", "action_mask"])
    ids = table.labels("episode_id")
    if None in ids:
        raise BadInput(f"{path}: episode_id in row {ids.index(None) + 1} is missing.")
    numbers: dict[str | None, int] = {}
    episodes = np.array([numbers.setdefault(name, len(numbers)) for name in ids])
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
