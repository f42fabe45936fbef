"""Evidence from users' tables: returns, or logged steps."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from spar.arrays import Array, spans
from spar.certification import outcomes
from spar.certification.evidence.monitor_files import ran_side_by_side
from spar.certification.off_policy import Log
from spar.data.boundaries import Cut, cut
from spar.data.cells import Table
from spar.data.loading import Dataset, format_of, read_dataset
from spar.data.parts import column_order
from spar.data.steps import FLAGS, LABELS, NAMES, unread
from spar.data.table_features import actions_in, features_for
from spar.data.tables import read_table
from spar.data.tabular import positions_in
from spar.errors import BadInput, about
from spar.feature_types import TEXT
from spar.metrics import aggregated
from spar.policy.actions import action_space
from spar.policy.actions.base import ActionSpace
from spar.policy.actions.items import Items
from spar.policy.actions.slates import Slate
from spar.policy.spec import Spec
from spar.task import Requirements, Terms

log = logging.getLogger(__name__)
BY_POSITION = (
    "Each row of the log is one position of a slate, and returns are per position. This assumes that a position's "
    "reward depends only on its own item, and that its propensity is that of this item at this position."
)
RETURN_NAMES = {"return": ("returns", "episode_return", "r")}
"""Other names for the column of returns. Stable-Baselines3's monitor.csv uses `r`."""


def read_returns(path: Path, terms: Terms, mapping: Mapping[str, str] | None = None) -> Array:
    table = read_table(path, ["return", *requirement_columns(terms.requirements)], ["l", "t"], mapping, RETURN_NAMES)
    timed = all(len(table.columns.get(role, ())) == 1 for role in "lt")
    if timed and ran_side_by_side(table.numbers("l"), table.numbers("t")):
        raise BadInput(
            f"By the lengths and times in {path}, its episodes ran side by side and are in the order that they ended, "
            "as VecMonitor writes them. That favours short episodes. Record with Monitor on one environment, or "
            "certify with --env. If they did run one after another, delete the column t."
        )
    return outcomes_in(table, table.numbers("return"), terms)


def outcomes_in(table: Table, returns: Array, terms: Terms) -> Array:
    """For a table with a row for each episode."""
    metrics = _metrics(table, terms.requirements, np.arange(len(table)), np.ones(len(table), int))
    result = outcomes.of_returns(returns, terms.task.declared_range, list(metrics.T))
    result["bad"], result["context"] = _bad_events_and_contexts(table, terms.requirements)
    return result


def read_log(
    path: Path, spec: Spec, terms: Terms, mapping: Mapping[str, str] | None = None, ordered: bool = False
) -> Log:
    """Episodes count in the order of their first rows. `ordered` says that the user has stated the inputs' order."""
    horizon = terms.task.horizon
    if format_of(path) != "table":
        return _log_of(path, read_dataset(path, horizon, mapping).fitted(spec.spaces, ordered=ordered), spec, terms)
    required = ["observation", "action", "reward", *requirement_columns(terms.requirements)]
    optional = [
        "probability",
        "log_prob",
        "action_mask",
        "terminated",
        "truncated",
        "done",
        "environment",
        "step",
        "position",
    ]
    spaces, space = spec.spaces, action_space(spec.spaces, spec.output_kind)
    texts = ["observation"] * any(own.dtype == TEXT for own in spaces.features) + ["action"] * spaces.has_text_labels
    (optional if horizon == 1 else required).append("episode_id")
    synonyms = NAMES | {"action_mask": ("action_masks",)}
    table = read_table(path, required, optional, mapping, synonyms, parts=spaces.names, texts=texts)
    positions = positions_in(table, horizon)
    found = _episodes_in(table, horizon) if positions is None else _one_position_of_each(table)
    lengths = np.minimum(found.stops - found.starts, horizon or len(table))
    firsts = np.cumsum(lengths) - lengths
    rows = found.columns["row"][kept := spans(found.starts, lengths)]
    bad, contexts = _bad_events_and_contexts(table, terms.requirements)
    actions = actions_in(table, spaces.action_shape if positions is None else (), text=spaces.has_text_labels)
    propensities = [table.numbers(role) if role in table.columns else None for role in ("probability", "log_prob")]
    observations = _observations(table, spec, ordered)
    with about(path):
        if positions is not None and isinstance(space, Slate):
            actions = space.at_positions(actions, _from_zero(positions, spaces.slate_size or 0))
        else:
            actions = space.validated(actions)
        if spaces.items:
            Items(spaces).check_chosen(actions, observations)
        log_probs = space.read_log_probs(*propensities)
    _warn(path, [*found.notes, *unread(table.unread)], found.complete)
    return Log(
        observations[rows],
        actions[rows],
        found.columns["reward"][kept],
        log_probs[rows],
        _masks(table, space, actions)[rows],
        lengths=lengths,
        complete=found.complete,
        faulted=np.zeros(len(lengths), bool),
        bad=np.logical_or.reduceat(bad[rows], firsts),
        contexts=contexts[rows[firsts]],
        versions=np.zeros(len(lengths), int),
        metrics=np.where(found.complete[:, None], _metrics(table, terms.requirements, rows, lengths), np.nan),
        assumptions=() if positions is None else (BY_POSITION,),
    )


def _one_position_of_each(table: Table) -> Cut:
    """The rows of one slate depend on each other. So where ids tell slates apart, a random row stands for each."""
    rows, notes = np.arange(len(table)), []
    if "episode_id" in table.columns:
        shuffled = np.random.default_rng(0).permutation(len(table))
        rows = shuffled[np.unique(table.episodes("episode_id")[shuffled], return_index=True)[1]]
        notes = [f"One position is drawn from each of its {len(rows):,} slates."] * (len(rows) < len(table))
    starts, whole = np.arange(len(rows)), np.ones(len(rows), bool)
    columns = {"row": rows, "reward": table.numbers("reward", may_be_missing=True)[rows]}
    return Cut(columns, starts, starts + 1, whole, whole, notes)


def _from_zero(positions: Array, size: int) -> Array:
    first, last = positions.min(), positions.max()
    if last >= size + (first > 0) or (first > 0 and last < size):
        raise BadInput(
            f"its positions run from {first} to {last}. For slates of {size} they must start at 0, or end at {size}."
        )
    return np.asarray(positions - (first > 0))


def _episodes_in(table: Table, horizon: int | None) -> Cut:
    columns = {"reward": table.numbers("reward", may_be_missing=True)}
    columns |= {role: table.episodes(role) for role in LABELS if role in table.columns}
    columns |= {role: table.numbers(role) != 0 for role in FLAGS if role in table.columns}
    if "step" in table.columns:
        columns["step"] = table.numbers("step")
    with about(table.path):
        found = cut({"episode_id": np.arange(len(table))} | columns, horizon)
        if (longest := (found.stops - found.starts).max()) > 1 and not {"step", "environment"} & columns.keys():
            _require_unique_ids(table, found)
            found.notes.append(f"With no `step`, only its ids tell episodes apart. The longest has {longest:,} steps.")
    return found


def _require_unique_ids(table: Table, found: Cut) -> None:
    """Copies of an environment that each count from 0 give two episodes one id, and their rewards would be added up."""
    fix = "Name the copy's column with --column environment=NAME, or the step's with --column step=NAME."
    lengths = found.stops - found.starts
    for name, cells in table.unread.items() if not table.columns.keys() & {*FLAGS} else ():
        # A copy's number, like a step's, has few values, and changes within most ids.
        values, codes = np.unique(list(map(str, cells().to_pylist())), return_inverse=True)
        changes = np.cumsum(np.diff(codes[found.columns["row"]], prepend=-1) != 0)
        varies = changes[found.stops - 1] > changes[found.starts]
        if len(values) <= lengths.max() and varies[lengths > 1].mean() > 0.5:
            raise BadInput(f"spar cannot tell whether episodes share an id, and differ in {name}. {fix}")
    if len(np.unique(found.columns["episode_id"][found.starts])) < len(found.starts):
        raise BadInput(f"several episodes share an id, so their steps may be mixed. {fix}")


def _observations(table: Table, spec: Spec, ordered: bool) -> Array:
    if spec.spaces.features:
        return features_for(table, spec.spaces, ordered)
    observations = table.arrays("observation", spec.spaces.observation_shape)
    order = column_order(table.layout("observation"), spec.spaces.parts, ordered)
    return observations if order is None else observations[:, order]


def _warn(path: Path, notes: Sequence[str], complete: Array) -> None:
    partial = f"Episodes that lack their start or end, and count as the worst: {(~complete).sum():,}."
    for note in notes if complete.all() else (*notes, partial):
        log.warning("%s: %s", path.name, note)


def _log_of(path: Path, dataset: Dataset, spec: Spec, terms: Terms) -> Log:
    if (log_probs := dataset.episodes.log_probs) is None:
        raise BadInput(f"{path} has no propensities, and importance sampling needs them.")
    with about(path):  # such a file does not say in what units a density is, so only its probabilities count
        action_space(spec.spaces, spec.output_kind).read_log_probs(np.exp(log_probs), None)
    if terms.requirements.needed_metrics or terms.requirements.context_floors:
        raise BadInput(f"{path} has no place for metrics, the bad event or the contexts. Write it as a table.")
    _warn(path, dataset.notes, dataset.episodes.complete)
    return Log.of(dataset.episodes, spec, terms)


def requirement_columns(requirements: Requirements) -> list[str]:
    names = [*filter(None, [requirements.bad_event]), *requirements.limited_metrics]
    return [*dict.fromkeys(names), *["context"] * bool(requirements.context_floors)]


def _metrics(table: Table, requirements: Requirements, rows: Array, lengths: Array) -> Array:
    """[episodes, limited metrics], for episodes that take these rows in turn. A blank cell reports nothing."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    values = [
        aggregated(table.numbers(name, may_be_missing=True)[rows], owners, len(lengths), metric)
        for name, metric in requirements.limited_metrics.items()
    ]
    return np.reshape(values, (len(values), len(lengths))).T


def _bad_events_and_contexts(table: Table, requirements: Requirements) -> tuple[Array, Array]:
    bad = table.numbers(requirements.bad_event) != 0 if requirements.bad_event else np.zeros(len(table), bool)
    if not requirements.context_floors:
        return bad, np.full(len(table), -1)
    return bad, np.array(outcomes.context_numbers(table.labels("context"), requirements))


def _masks(table: Table, space: ActionSpace, actions: Array) -> Array:
    if "action_mask" not in table.columns or not space.mask_size:
        return np.ones((len(table), 0), bool)
    masks = table.arrays("action_mask", (space.mask_size,)) != 0
    for row in np.flatnonzero(space.forbidden(actions, masks))[:1]:
        raise BadInput(f"{table.path}: action_mask in row {row + 1} does not allow the action that was taken.")
    return np.asarray(masks)
