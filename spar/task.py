"""What a return means, and what else a candidate must meet: the terms of every certificate."""

from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from spar.errors import BadInput
from spar.record import Range, Record


class Preset(NamedTuple):
    horizon: int
    return_range: tuple[float, float]
    reasoning: str


_FALLS = (
    "Each step upright earns 1 plus the forward speed, and a fall ends the episode. The minimum allows "
    "for a fall backwards, but not for a gait that travels backwards; the maximum is {speed} m/s throughout."
)
PRESETS = {
    "Hopper-v5": Preset(1000, (-100, 4500), _FALLS.format(speed=3.5)),
    "Walker2d-v5": Preset(1000, (-300, 8000), _FALLS.format(speed=7)),
    "HalfCheetah-v5": Preset(
        1000,
        (-2000, 18000),
        "Each step earns the forward speed less a control cost of at most 0.6. The minimum allows for that "
        "cost while drifting backwards at 1.4 m/s, but not for running backwards; the maximum is 18 m/s.",
    ),
    "CartPole-v1": Preset(500, (0, 500), "Each of at most 500 steps earns 1."),
    "Pendulum-v1": Preset(200, (-3255, 0), "Each of 200 steps costs between 0 and 16.274."),
    "Acrobot-v1": Preset(500, (-500, 0), "Each of at most 500 steps costs 1 or nothing."),
    "MountainCar-v0": Preset(200, (-200, 0), "Each of at most 200 steps costs 1."),
}


class Task(Record):
    """Where episodes come from, and how their rewards add up to a return."""

    env: str | None = None
    """The simulator: a Gymnasium id, or module:factory. Without one, evidence comes from live episodes."""
    env_kwargs: dict[str, Any] = {}
    """Keyword arguments for the simulator."""
    horizon: int | None = Field(None, ge=1)
    """Steps that count towards a return. Unset, an episode counts until it ends."""
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount of a return."""
    return_range: Range | None = None
    """The least and the most that an episode can return. The guarantee rests on the least."""
    reward_range: Range | None = None
    """The least and the most that one step can earn. It makes off-policy evaluation sharper."""

    def with_preset(self) -> Self:
        """Fill in what a well-known task leaves unsaid."""
        preset = PRESETS.get(self.env or "")
        if preset is None or self.env_kwargs or self.gamma != 1 or self.horizon not in (None, preset.horizon):
            return self
        low, high = self.return_range or preset.return_range
        return self.replace(horizon=preset.horizon, return_range=(float(low), float(high)))

    @property
    def declared_range(self) -> tuple[float, float]:
        if self.return_range is None:
            raise BadInput(
                "Declare the least and the most that an episode can return: --return-range LO HI, "
                "or task.return_range in spar.toml. spar never takes it from a sample."
            )
        return self.return_range

    @property
    def range_reasoning(self) -> str:
        preset = PRESETS.get(self.env or "")
        return preset.reasoning if preset and preset.return_range == self.return_range else "Declared."

    def same_returns(self, other: Self) -> bool:
        """Whether a return measured under one is a return under the other."""
        ranges = {"return_range", "reward_range"}
        return self.model_dump(exclude=ranges) == other.model_dump(exclude=ranges)


class Requirements(Record):
    """Optional demands beyond the mean. A candidate must meet all that are set."""

    cvar_floor: float | None = None
    """The floor for the mean of the worst episodes."""
    cvar_share: float = Field(0.1, gt=0, lt=1)
    """The share of episodes that count as the worst."""
    bad_event: str | None = None
    """`terminated` (a fall, in locomotion tasks), or a key of the simulator's `info` or a table's column."""
    bad_event_rate: float | None = Field(None, gt=0, lt=1)
    """The largest share of episodes that may have the bad event."""
    context_floors: dict[str, float] = {}
    """A floor for the mean return in each named context."""

    @model_validator(mode="after")
    def _event_has_a_rate(self) -> Self:
        if (self.bad_event is None) != (self.bad_event_rate is None):
            raise ValueError("bad_event and bad_event_rate go together")
        return self

    @property
    def unobservable_live(self) -> str | None:
        """Why live episodes cannot show these requirements, if they cannot."""
        if self.bad_event in (None, "terminated"):
            return None
        return (
            f"Live episodes cannot report the bad event {self.bad_event!r}, so they cannot certify its rate. Certify "
            'in a simulator, or have clients end such episodes as terminated and set bad_event = "terminated".'
        )


class Terms(Record):
    """All that a certificate speaks of, besides its policy and its floor."""

    task: Task
    requirements: Requirements = Requirements()
