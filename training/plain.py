"""Every kind of policy as a plain one with the same weights, and its episodes as that one's.

| It gives | The plain policy gives |
|---|---|
| The index of its best score, or an action with its own noise | The scores, or the action without the noise |
| A chunk | One long action, for all the steps that are played |
| A score for each item | The score of one item, which is its observation |
| A slate | The choice for one position |
"""

import math
from dataclasses import replace

import numpy as np
import onnx

from spar.arrays import Array, spans
from spar.episodes import Episodes
from spar.features import batch_of, objects
from spar.policy.actions.composite import BARE
from spar.policy.actions.continuous import Continuous
from spar.policy.actions.discrete import Discrete, Indexed
from spar.policy.actions.slates import position_metric
from spar.policy.editing import Builder, editable, set_output
from spar.policy.graph import open_session
from spar.policy.probing import example_observations
from spar.policy.runner import Runner
from spar.policy.spec import Policy, Spec
from spar.training.onnx.encoder import pruned
from spar.training.onnx.unchoosing import scores_behind, without_noise

POSITION = "position"
"""The metric of a plain episode that says where in its slate it stood."""


def plain_spec(spec: Spec) -> Spec:
    spaces = spec.spaces
    own = spec.replace(output_kind=spec.output_kind.replace(Indexed.name, Discrete.name), chunk_steps=0, samples=False)
    own = own.replace(exploration="none", exploration_scale=None)
    if spaces.items:
        return _for_one_item(own)
    if spaces.slate_size:
        return own.replace(
            output_kind=Discrete.name, spaces=spaces.replace(slate_size=None, action_shape=(), labels=())
        )
    if steps := spec.chunk_steps:
        low, high = (limit and limit * steps for limit in (spaces.low, spaces.high))
        return own.replace(spaces=spaces.replace(action_shape=(steps, *spaces.action_shape), low=low, high=high))
    return own


def plain_policy(policy: Policy) -> Policy:
    spec, plain = policy.spec, plain_spec(policy.spec)
    discrete, indexed = plain.output_kind == Discrete.name, Indexed.name in spec.output_kind
    model, new = onnx.load_from_string(policy.graph), Builder("spar.plain")
    scores = scores_behind(model.graph, spec.output, discrete) if discrete or indexed else [spec.output]
    if scores == [spec.output] and not (spec.samples or spec.chunk_steps):
        return Policy(policy.graph, plain)
    model, first = editable(model), [0] * (spec.batching != "unbatched")
    without_noise(model.graph)
    result = new.add("Concat", *(new.reshape(new.cast(own, np.float32), *first, -1) for own in scores), axis=len(first))
    if spec.chunk_steps:
        result = new.add("Gather", result, np.arange(math.prod(plain.spaces.action_shape)), axis=len(first))
    set_output(model, new, result, None, [spec.output])
    return Policy(pruned(model, [result, *dict(spec.states).values()]), plain.replace(output=result))


def plain_episodes(episodes: Episodes, spec: Spec) -> Episodes:
    if spec.chunk_steps:
        return _in_chunks(episodes, spec.chunk_steps)
    return _as_choices(episodes, spec) if spec.spaces.items or spec.spaces.slate_size else episodes


def _in_chunks(episodes: Episodes, size: int) -> Episodes:
    """The last action of an episode stands for those of its chunk that were never played."""
    lengths = -(-episodes.lengths // size)
    firsts = np.repeat(episodes.starts, lengths) + size * spans(np.zeros_like(lengths), lengths)
    lasts = np.repeat(episodes.starts + episodes.lengths - 1, lengths)
    return replace(
        episodes,
        observations=episodes.observations[firsts],
        actions=episodes.actions[np.minimum(firsts[:, None] + np.arange(size), lasts[:, None])],
        rewards=np.add.reduceat(episodes.rewards, firsts),
        log_probs=None,
        lengths=lengths,
    )


def _as_choices(episodes: Episodes, spec: Spec) -> Episodes:
    """An episode for each filled position of each step. Positions share any reward that names none of them."""
    slates = episodes.actions.reshape(len(episodes.rewards), -1).astype(int)
    filled, named = slates >= 0, np.zeros(slates.shape)
    for at in range(slates.shape[1]):
        if (own := episodes.metrics.get(position_metric(at))) is not None:
            named[:, at] = np.repeat(np.nan_to_num(own) * (episodes.lengths == 1), episodes.lengths)
    (steps, positions), counts = np.nonzero(filled), filled.sum(axis=1)
    rewards = named[filled] + (episodes.rewards - (named * filled).sum(axis=1))[steps] / counts[steps]
    seen, actions, ones = episodes.observations[steps], slates[filled], np.ones(len(steps), int)
    if spec.spaces.items:
        seen, actions = _one_item(seen, actions, spec), np.zeros((len(steps), 1))
    return Episodes(
        *(seen, actions, rewards),
        None if episodes.log_probs is None else episodes.log_probs[steps] / counts[steps],
        None if episodes.masks is None else episodes.masks[steps],
        *(ones, seen, ones < 0, ones > 0, ones > 0, ones < 0, ones < 0),
        metrics={POSITION: positions},
    )


def _for_one_item(spec: Spec) -> Spec:
    """If all features are floats, they become one vector, and every layer can train."""
    listed, spaces = (1,) * (not spec.scores_rows), spec.spaces
    features = tuple(
        own.replace(ragged=False, shape=(*listed, *own.shape)) if own.name in spaces.items else own
        for own in spaces.features
    )
    one, kept = BARE.replace(observation_shape=spaces.observation_shape, features=features), spec.categories
    if not kept and all(own.dtype.startswith("float") and not own.ragged for own in features):
        parts = tuple((own.name, own.shape) for own in features)
        one = BARE.replace(observation_shape=(sum(own.size for own in features),), parts=parts)
    return spec.replace(
        output_kind=Continuous.name,
        spaces=one.replace(action_shape=(1,)),
        scores_rows=False,
        batching="row_by_row" if spec.scores_rows and spec.batching != "batched" else spec.batching,
    )


def _one_item(observations: Array, chosen: Array, spec: Spec) -> Array:
    features, columns = _for_one_item(spec).spaces.features, {}
    for own in spec.spaces.features:
        columns[own.name] = observations[own.name]
        if own.name in spec.spaces.items:
            picked = np.array([items[at] for items, at in zip(columns[own.name], chosen, strict=True)], own.value_type)
            columns[own.name] = picked if spec.scores_rows and not own.shape else objects(picked.reshape(-1, own.size))
    if features:
        return batch_of(columns)
    return np.column_stack([np.reshape(own.tolist(), (len(own), -1)) for own in columns.values()]).astype(np.float32)


def scores_items_apart(policy: Policy, plain: Policy) -> bool:
    """Whether an item's score is the same alone as among others."""
    runner, spec = Runner(policy), policy.spec
    seen = example_observations(open_session(policy.graph), spec, spec.spaces, 8)
    alone = Runner(plain).outputs(_one_item(seen, np.zeros(len(seen), int), spec))
    return np.allclose(runner.outputs(seen)[:, :1], alone, 1e-3, 1e-4, equal_nan=True)
