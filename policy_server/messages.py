"""The bodies of requests and replies."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Observation = Annotated[Any, Field(description="Numbers, nested to the shape that the policy takes.")]


class Request(BaseModel):
    # A misspelt `reward` must be an error, not a reward that silently goes missing.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Act(Request):
    observation: Observation
    episode_id: Name | None = None
    """Without one, a new episode starts and the reply names it."""
    step: Count | None = None
    """Counted from 0. Sending it makes a retry safe, and lets the episode outlive a restart of the server."""
    reward: float | None = None
    """The reward for the step before."""
    version: Count | None = None
    """The version in the last reply. It is honoured if it has been deployed and is not revoked."""
    context: Name | None = None
    """At step 0: the episode's context, where contexts have floors of their own."""


class Action(BaseModel):
    action: Any
    version: int
    episode_id: str
    step: int
    log_prob: float | None = Field(description="Null unless the policy explores.")


class End(Request):
    reward: float | None = None
    """The reward for the last step."""
    observation: Observation = None
    terminated: bool = False
    """True for a terminal state, false for running out of time."""
    step: Count | None = None
    """The number of actions taken. Sending it lets the episode outlive a restart of the server."""


class Ended(BaseModel):
    episode_id: str
    steps: int
