"""Matching a batch of records to episodes, which then wait on disk until they are due."""

import numpy as np

from spar.arrays import Array
from spar.columns import Table, cells, numbers, present
from spar.joining.checkpoint import Checkpoint
from spar.joining.hashing import grouped, hash_texts
from spar.joining.id_state import IdState
from spar.joining.late_rewards import LateRewards
from spar.joining.requests import Limits, Requests
from spar.joining.waiting import Waiting


def match(records: Table, times: Array, waiting: Waiting, checkpoint: Checkpoint, limits: Limits) -> LateRewards:
    """`times` must rise strictly. The checkpoint's counts of episodes are moved on."""
    keys = hash_texts(cells(records, "episode_id"), checkpoint.seed)
    ids, order, groups = grouped(keys)
    late = present(records, "late_reward")[order]
    rows = np.cumsum(~late) + groups  # a request's own row, and for a reward the row that it follows
    sources = np.full(rows[-1] + 1, -1)
    sources[rows[~late]] = order[~late]
    made_here = numbers(records, "anonymous", False) & (numbers(records, "step") == 0)  # so it cannot have a past
    known = IdState.recall(waiting.ids, ids, ~made_here[order[np.diff(groups, prepend=-1) > 0]])

    requests = Requests(records, times, sources, known, limits)
    rewarded = requests.remembered(known.rewarded)
    rewarded[rows[late]] = True
    requests.match(rewarded)
    rewards = LateRewards(records, times, keys, requests, order[late], rows[late], limits.horizon)
    rewards.match(known, waiting.events)

    steps, heads = requests.steps(keys)
    waiting.steps.add(_numbered(steps, heads, checkpoint))
    waiting.agenda.add(requests.agenda())
    waiting.rewards.add(rewards.joined())
    waiting.doubts.add(rewards.doubts())

    lasts = np.append(requests.firsts[1:], len(sources)) - 1
    # Nothing depends on the rewards that an id of the server's own making has had, as no other episode takes that id.
    changed = requests.new[lasts] | ((requests.head[lasts] > 0) & ~requests.anonymous[lasts])
    columns = vars(rewards) | vars(requests) | {"heard": requests.time, "rewarded": rewarded}
    state = IdState(*(columns[name][lasts[changed]] for name in IdState._fields))
    waiting.ids.add(state._replace(lacking=state.lacking - 1).as_table(ids[changed]))
    return rewards


def _numbered(steps: Table, heads: Array, checkpoint: Checkpoint) -> Table:
    """Gives each new episode its place in the order that they began."""
    if not len(rows := np.flatnonzero(heads)):
        return steps
    starts, (number, previous) = numbers(steps, "episode")[rows], np.zeros((2, len(steps)), np.int64)
    number[rows], previous[rows] = (
        checkpoint.begun + np.arange(len(rows)),
        np.append(checkpoint.last_start, starts[:-1]),
    )
    checkpoint.begun, checkpoint.last_start = checkpoint.begun + len(rows), int(starts[-1])
    return steps.append_column("number", [number]).append_column("previous_start", [previous])
