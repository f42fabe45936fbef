"""A policy: an ONNX graph with its mapping, limits and exploration, under one digest."""

import hashlib
import json
import logging
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import AliasChoices, ConfigDict, Field

from spar.errors import BadInput
from spar.feature_types import Features
from spar.record import Record
from spar.settings import ExplorationKind, PolicySettings
from spar.system.files import write_durably
from spar.system.store import Store

log = logging.getLogger(__name__)
_MAX_ROWS_FILE = "max_rows.v1"

Parts = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and shape of each part of a vector, in order."""


class Spaces(Record):
    """What a task gives a policy, and what it takes back."""

    model_config = ConfigDict(serialize_by_alias=True)  # stored policies and their digests have `choices`

    observation_shape: tuple[int, ...]
    parts: Parts = ()
    """The parts of a dictionary observation. Inside spar they are joined into one vector."""
    action_shape: tuple[int, ...] = ()
    n_actions: int | None = Field(
        None, validation_alias=AliasChoices("choices", "n_actions"), serialization_alias="choices"
    )
    """The number of actions, if they are discrete."""
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    features: Features = ()
    """Where an observation has text or lists of any length, these stand in place of its shape and parts."""
    ignored: tuple[str, ...] = ()
    """The parts of the simulator's observations that are not kept."""
    labels: tuple[int, ...] | tuple[str, ...] = ()
    """What the discrete actions are called, if they are not counted from 0."""
    other_labels: bool = False
    """Whether the labels are only the classes that a classifier knows, so that a log may have more."""
    components: tuple[tuple[str, "Spaces"], ...] = ()
    container: Literal["array", "dict", "tuple"] = "array"
    """The parts of a composite action, and what holds them. Inside spar they are joined into one vector."""
    items: tuple[str, ...] = ()
    """If the action is one of the request's own items: the features that have an entry for each."""
    slate_size: int | None = None
    gymnasium_order: tuple[str, ...] = Field((), exclude=True)
    """The order in which Gymnasium flattens the parts. Only a simulator's spaces have it, and it is never stored."""
    negotiable: bool = Field(False, exclude=True)
    """Whether they are a simulator's and not yet a workspace's, so that a policy may leave parts of them out."""

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the observation's parts or features."""
        return tuple(feature.name for feature in self.features) or tuple(name for name, _ in self.parts)

    @property
    def has_text_labels(self) -> bool:
        return any(isinstance(label, str) for label in self.labels[:1])

    def observing(self, other: "Spaces") -> Self:
        """These actions, with the other's observations."""
        names = "observation_shape", "parts", "features", "ignored", "items"
        return self.replace(**{name: getattr(other, name) for name in names}, gymnasium_order=(), negotiable=False)

    def describe_actions(self) -> str:
        if self.slate_size:
            return f"a slate of {self.slate_size}"
        if self.items:
            return "one of the request's items"
        if self.components:
            sizes = [own.n_actions for _, own in self.components]
            parts = ", ".join(f"{name} ({own.describe_actions()})" for name, own in self.components)
            return f"discrete actions of the sizes {sizes}" if self.container == "array" else f"the parts {parts}"
        count = self.n_actions
        return f"one of {count} discrete actions" if count else f"actions of shape {list(self.action_shape)}"

    def ordered_for(self, settings: PolicySettings) -> Self:
        """A first policy's `parts` or `inputs` set the order of the parts in the workspace's vectors."""
        return self.in_order(settings.parts or settings.inputs)

    def in_order(self, names: tuple[str, ...]) -> Self:
        """With its parts in this order, if these are their names."""
        shapes = dict(self.parts)
        return self.replace(parts=tuple((n, shapes[n]) for n in names)) if sorted(names) == sorted(shapes) else self


class Mapping(Record):
    """What a graph's inputs and outputs are for. An input that is not named gets zeros."""

    inputs: tuple[str, ...]
    """The one that takes the observation, or one for each of its parts."""
    dtype: str
    output: str
    mask: str | None = None
    states: tuple[tuple[str, str], ...] = ()
    """Each recurrent input, with the output that it takes at the next step."""
    batching: Literal["batched", "row_by_row", "unbatched"] = "batched"
    samples: bool = False
    """Whether the graph itself draws random numbers for its action."""
    flattened: tuple[str, ...] = ()
    """The parts that its one input takes, joined in this order, unless it takes them all in their own order."""
    taken: tuple[str, ...] = ()
    """The part that each input takes, where they do not take them all."""
    categories: tuple[tuple[str, int, tuple[int, ...] | tuple[str, ...]], ...] = ()
    """Values outside which the graph has no answer: for a feature's name or none, at a position in it or the vector."""
    scores_rows: bool = False
    """Whether the graph's rows are items, and not requests."""
    chunk_steps: int = 0
    """For how many steps one inference gives the actions, if it gives a chunk."""

    @property
    def stateful(self) -> bool:
        return bool(self.states or self.chunk_steps)


class Spec(Mapping):
    """Everything besides the graph that decides which action is served."""

    format: Literal[1] = 1
    output_kind: str
    """The name of its kind of action space."""
    spaces: Spaces
    exploration: ExplorationKind = "none"
    exploration_scale: float | None = None


@dataclass(frozen=True)
class Policy:
    graph: bytes
    spec: Spec

    @cached_property
    def digest(self) -> str:
        # Defaults are left out, so that a field added later changes no stored digest.
        spec = self.spec.model_dump(mode="json", exclude_defaults=True) | {"format": self.spec.format}
        return hashlib.sha256(json.dumps(spec, sort_keys=True).encode() + b"\n" + self.graph).hexdigest()

    @property
    def bundle(self) -> tuple[str, bytes]:
        """The name and content of its bundle, which is the spec and the graph in one file."""
        return _bundle(self.digest), self.spec.model_dump_json().encode() + b"\n" + self.graph

    def exploring(self, kind: ExplorationKind, scale: float) -> Self:
        return type(self)(self.graph, self.spec.replace(exploration=kind, exploration_scale=scale))

    def save(self, folder: Path) -> None:
        write_durably(folder / "policy.onnx", self.graph)
        write_durably(folder / "policy.json", self.spec.model_dump_json(indent=2).encode())

    @classmethod
    def load(cls, folder: Path, digest: str, graph: str = "policy.onnx") -> Self:
        """The policy that `save` wrote, provided that it is still the one with this digest."""
        try:
            spec = Spec.model_validate_json((folder / "policy.json").read_bytes())
            policy = cls((folder / graph).read_bytes(), spec)
        except (OSError, ValueError):
            raise BadInput(f"The policy in {folder} is missing or unreadable.") from None
        if policy.digest != digest:
            raise BadInput(f"The policy in {folder} does not match its digest: it was changed or damaged.")
        return policy


class PolicyStore:
    """Policies by digest, so that serving and rollback need no registry.

    Each also has a one-file bundle, from which a missing or damaged policy is restored. With a shared
    store the bundle is kept there, and that is how a policy reaches other machines.
    """

    def __init__(self, folder: Path, store: Store) -> None:
        self._folder, self._store = folder, store

    def put(self, policy: Policy) -> str:
        from spar.policy.cost import safe_batch_size

        self._store.put(*policy.bundle)
        policy.save(self._folder / policy.digest)
        write_durably(self._folder / policy.digest / _MAX_ROWS_FILE, b"%d" % safe_batch_size(policy.graph))
        return policy.digest

    def max_rows(self, policy: Policy) -> int:
        """The policy's `safe_batch_size`. A subprocess computes it, as importing ONNX would stall a server."""
        path = self._folder / policy.digest / _MAX_ROWS_FILE
        with suppress(OSError, ValueError):
            return int(path.read_bytes())
        command = [sys.executable, "-P", "-m", "spar.policy.cost"]
        rows = subprocess.run(command, input=policy.graph, stdout=subprocess.PIPE).stdout
        with suppress(OSError):
            write_durably(path, rows)
        return int(rows or 0)

    def get(self, digest: str) -> Policy:
        try:
            return Policy.load(self._folder / digest, digest)
        except BadInput as error:
            if (policy := self.bundle(digest)) is None:
                raise
            if (self._folder / digest / "policy.json").exists():
                log.warning("%s It is restored from its bundle.", error)
            with suppress(OSError):
                policy.save(self._folder / digest)
            return policy

    def bundle(self, digest: str) -> Policy | None:
        """The policy in the bundle with this digest, or None if the bundle is missing or damaged."""
        with suppress(FileNotFoundError, ValueError):
            spec, _, graph = self._store.get(_bundle(digest)).partition(b"\n")
            if (policy := Policy(graph, Spec.model_validate_json(spec))).digest == digest:
                return policy
        return None


def _bundle(digest: str) -> str:
    return f"spares/{digest}.v1"
