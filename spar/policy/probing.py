"""Learning how a graph behaves by running it on made-up observations."""

import numpy as np

from spar.arrays import Array
from spar.feature_types import TEXT
from spar.features import batch_of, column_from
from spar.policy.graph import Graph, Rows
from spar.policy.graphs import graph_for
from spar.policy.noise import random_keys
from spar.policy.sessions import PolicyFault, Session
from spar.policy.spec import Mapping, Spaces

LENGTH = 5


def example_observations(
    session: Session, mapping: Mapping, spaces: Spaces, count: int, *, blank: bool = False, length: int = LENGTH
) -> Array:
    """Random ones, or zeros. They hold only categories that the graph knows, and lists of this length."""
    rng = np.random.default_rng(0)

    def drawn(name: str, dtype: str, *shape: int) -> Array:
        values = rng.random(shape) if dtype.startswith("float") else rng.integers(2, size=shape)
        values = (values * (not blank)).astype(str).astype(object) if dtype == TEXT else values * (not blank)
        for _, at, known in (own for own in mapping.categories if own[0] == name):
            values[..., at] = rng.choice(np.array(known[: 1 if blank else None], values.dtype), shape[:-1])
        return values

    if not spaces.features:
        dtype = "int" if any(session.inputs[name].dtype.kind != "f" for name in mapping.inputs) else "float"
        flat = drawn("", dtype, count, int(np.prod(spaces.observation_shape)))
        return flat.reshape(count, *spaces.observation_shape).astype(mapping.dtype)
    columns = {}
    for own in spaces.features:
        values = drawn(own.name, own.dtype, count, *[length] * own.ragged, own.size)
        columns[own.name] = column_from(
            own, (values if own.fill is None else np.full(values.shape, own.fill)).astype(own.value_type)
        )
    return batch_of(columns)


def example_rows(graph: Graph, mapping: Mapping, spaces: Spaces, *, blank: bool = False, length: int = LENGTH) -> Rows:
    """There are many, because discrete actions can agree by chance. Blank ones are two that are the same."""
    rng, count = np.random.default_rng(0), 1 if blank else min(max(graph.session.max_rows, 2), 64)
    observations = example_observations(graph.session, mapping, spaces, count, blank=blank, length=length)
    states, keys = rng.random((count, graph.state_size), np.float32) * (not blank), random_keys(rng, count)
    masks = np.ones((count, length), bool) if spaces.items else None
    rows = Rows(observations, masks, states, keys if mapping.samples else None)
    return rows.take(np.zeros(2, int)) if blank else rows


def rows_are_independent(session: Session, mapping: Mapping, spaces: Spaces, *, only_shapes: bool = False) -> bool:
    """Whether a batch gives what its rows give alone. If not, one client's request would change another's action."""
    ways = (mapping.replace(batching=how, chunk_steps=0) for how in ("batched", "row_by_row"))
    together, alone = (graph_for(session, way, spaces) for way in ways)
    rows = example_rows(together, mapping, spaces)
    try:
        results = [graph.run(rows) for graph in (together, alone)]
    except PolicyFault:
        return False
    return all(
        one.shape == other.shape and (only_shapes or np.allclose(one, other, 1e-3, 1e-4, equal_nan=True))
        for one, other in zip(*results, strict=True)
    )
