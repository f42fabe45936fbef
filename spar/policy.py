"""A policy: an ONNX graph with its mapping, limits and exploration, under one digest."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from spar.errors import BadInput
from spar.files import write_durably
from spar.record import Record
from spar.settings import ExplorationKind

Parts = tuple[tuple[str, tuple[int, ...]], ...]
"""The name and shape of each part of a vector, in order."""


class Spaces(Record):
    """What a task gives a policy, and what it takes back."""

    observation_shape: tuple[int, ...]
    parts: Parts = ()
    """Of an observation that is a dictionary. Inside spar it is one vector."""
    action_shape: tuple[int, ...] = ()
    choices: int | None = None
    """The number of actions, if they are discrete."""
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None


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


class Spec(Mapping):
    """Everything besides the graph that decides which action is served."""

    format: Literal[1] = 1
    output_kind: Literal["action", "logits", "index"]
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

    def exploring(self, kind: ExplorationKind, scale: float) -> Self:
        return type(self)(self.graph, self.spec.replace(exploration=kind, exploration_scale=scale))

    def save(self, folder: Path) -> None:
        write_durably(folder / "policy.onnx", self.graph)
        write_durably(folder / "policy.json", self.spec.model_dump_json(indent=2).encode())

    @classmethod
    def load(cls, folder: Path, digest: str) -> Self:
        """The policy that `save` wrote, provided that it is still the one with this digest."""
        try:
            spec = Spec.model_validate_json((folder / "policy.json").read_bytes())
            policy = cls((folder / "policy.onnx").read_bytes(), spec)
        except (OSError, ValueError):
            raise BadInput(f"The policy in {folder} is missing or unreadable.") from None
        if policy.digest != digest:
            raise BadInput(f"The policy in {folder} does not match its digest: it was changed or damaged.")
        return policy


class PolicyStore:
    """Policies by digest, so that serving and rollback need no registry."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, policy: Policy) -> str:
        policy.save(self._folder / policy.digest)
        return policy.digest

    def get(self, digest: str) -> Policy:
        return Policy.load(self._folder / digest, digest)
