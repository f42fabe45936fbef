"""The bodies of requests and replies: one schema for validation and for OpenAPI."""

import struct
from contextlib import suppress
from itertools import starmap
from typing import Annotated, Any, Literal, Self

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictStr, model_validator
from typing_extensions import TypeAliasType

from spar.arrays import Array
from spar.policy_server.engine.steps import MAX_STEP, Conflict, Invalid, NotFound, Rejection, TooManyEpisodes, TryAgain
from spar.task import MAX_METRICS, MetricName

MAX_ROWS, MAX_REWARDS = 4096, 65_536
_LARGE_BYTES = 2048

_IN_TURN, _FAIL_FAST = Field(union_mode="left_to_right"), Field(fail_fast=True)
_Vector = Annotated[list[StrictFloat], _FAIL_FAST]
Tensor = TypeAliasType(
    "Tensor", "Annotated[_Vector | Annotated[list[Tensor], _FAIL_FAST] | StrictFloat | StrictBool, _IN_TURN]"
)
Texts = TypeAliasType("Texts", "Annotated[StrictStr | Annotated[list[Texts], _FAIL_FAST], _IN_TURN]")
Value = Annotated[Tensor | Texts, _IN_TURN]
Observation = Annotated[
    Tensor | dict[str, Value] | Texts,
    _IN_TURN,
    Field(description="Numbers or text, nested to the policy's shape, or its named parts."),
]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0, le=MAX_STEP)]
Mask = Annotated[list[bool], _FAIL_FAST]
State = _Vector
Metrics = Annotated[dict[MetricName, float], Field(max_length=MAX_METRICS)]
_REWARDS = Field(min_length=1, max_length=MAX_REWARDS, fail_fast=True)
_COLUMN = Field(min_length=1, max_length=MAX_ROWS, fail_fast=True)
_STATUSES = {Invalid: 422, Conflict: 409, NotFound: 404, TooManyEpisodes: 429, TryAgain: 503}


class HttpError(Rejection):
    """A request that is refused before it reaches the engine."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


def status_of(rejection: Rejection) -> int:
    return rejection.status if isinstance(rejection, HttpError) else _STATUSES[type(rejection)]


class Request(BaseModel):
    # A misspelt `reward` must be an error, not a reward that silently goes missing.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, cache_strings="keys")

    @classmethod
    def parse(cls, body: bytes, headers: dict[bytes, bytes]) -> Self:
        request: Self = cls.__pydantic_validator__.validate_json(body)
        return request


class Act(Request):
    observation: Observation
    episode_id: Name | None = None
    """Without one, the reply names a new episode, which is a single decision unless it is continued."""
    step: Count | None = None
    """Counted from 0. Sending it makes a retry safe, and lets the episode move to another server."""
    reward: float | None = None
    """The reward for the step before."""
    version: Count | None = None
    """The version in the last reply. It is honoured if it has been deployed and is not revoked."""
    context: Name | None = None
    """At step 0: the episode's context, where contexts have floors of their own."""
    action_mask: Mask | None = None
    """For each discrete action, whether it is allowed."""
    state: State | None = None
    """The state in the last reply. It lets a recurrent policy's episode move to another process."""
    unit: Name | None = None
    """At step 0: the user or the robot whose episode this is."""
    metrics: Metrics | None = None
    """Named numbers that go beside the reward."""

    @classmethod
    def parse(cls, body: bytes, headers: dict[bytes, bytes]) -> Self:
        """A large matrix, such as a list of items, goes straight into an array, which takes half the time."""
        if len(body) > _LARGE_BYTES:
            with suppress(ValueError, TypeError, LookupError, struct.error):  # the schema then names the fault
                seen = (fields := orjson.loads(body))["observation"]
                named = seen if type(seen) is dict else {"": seen}
                if matrices := {
                    name: _matrix(own) for name, own in named.items() if _has_rows(own) and "mask" not in name
                }:
                    request = cls.model_validate(fields | {"observation": named | dict.fromkeys(matrices, 0.0)})
                    named = vars(request)["observation"] | matrices
                    vars(request)["observation"] = named if type(seen) is dict else named[""]
                    return request
        return super().parse(body, headers)


def _has_rows(value: Any) -> bool:
    return type(value) is list and type(value[0]) is list and type(value[0][0]) in (float, int)


def _matrix(rows: list[list[float]]) -> Array:
    pack = struct.Struct(f"{len(rows[0])}d").pack
    return np.frombuffer(b"".join(starmap(pack, rows))).reshape(len(rows), -1)


class Action(BaseModel):
    action: Any
    version: int
    episode_id: str
    step: int
    log_prob: float | None = Field(description="Null unless the policy explores.")
    state: list[float] | None = Field(None, description="Only from a recurrent policy.")


class Batch(Request):
    """Columns of one length."""

    @model_validator(mode="after")
    def _of_one_length(self) -> Self:
        (first, rows), *others = vars(self).items()
        for name, column in others:
            if column is not None and len(column) != len(rows):
                raise ValueError(f"{name} must have one entry for each of the {len(rows)} {first}")
        return self


class ActBatch(Batch):
    """The fields of a single request, each as a list. It is answered whole or not at all."""

    observations: Annotated[list[Observation], _COLUMN]
    episode_ids: Annotated[list[Name | None], _COLUMN] | None = None
    steps: Annotated[list[Count | None], _COLUMN] | None = None
    rewards: Annotated[list[float | None], _COLUMN] | None = None
    versions: Annotated[list[Count | None], _COLUMN] | None = None
    contexts: Annotated[list[Name | None], _COLUMN] | None = None
    action_masks: Annotated[list[Mask | None], _COLUMN] | None = None
    states: Annotated[list[State | None], _COLUMN] | None = None
    units: Annotated[list[Name | None], _COLUMN] | None = None
    metrics: Annotated[list[Metrics | None], _COLUMN] | None = None


class Actions(BaseModel):
    actions: list[Any]
    versions: list[int]
    episode_ids: list[str]
    steps: list[int]
    log_probs: list[float | None]
    states: list[list[float] | None]


class End(Request):
    reward: float | None = None
    """The reward for the last step."""
    observation: Observation | None = None
    terminated: bool | None = None
    """True for a terminal state, false for running out of time."""
    step: Count | None = None
    """The number of actions taken. Sending it lets any server take the end."""
    metrics: Metrics | None = None


class Ended(BaseModel):
    episode_id: str
    steps: int


class Reward(Request):
    episode_id: Name
    step: Count | None = None
    """The step whose action earned it. Left out, it is the episode's only step that lacks a reward."""
    value: float
    event_id: Name | None = None
    """Events for one step combine by `task.reward_aggregation`, and one id counts once."""
    metrics: Metrics | None = None
    position: Count | None = None
    """In a slate: the position that earned it, counted from 0."""


class RewardBatch(Batch):
    """The fields of a single reward, each as a list. It is taken whole or not at all."""

    episode_ids: Annotated[list[Name], _REWARDS]
    values: Annotated[list[float], _REWARDS]
    steps: Annotated[list[Count | None], _REWARDS] | None = None
    event_ids: Annotated[list[Name | None], _REWARDS] | None = None
    metrics: Annotated[list[Metrics | None], _REWARDS] | None = None
    positions: Annotated[list[Count | None], _REWARDS] | None = None


class RewardsTaken(BaseModel):
    accepted: int
    too_late: list[int] = Field(description="The rows that are known to have come after their reward window.")


class Rewarded(BaseModel):
    status: Literal["accepted", "too_late"]


class Problem(BaseModel):
    detail: str
