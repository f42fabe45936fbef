"""What a return means, and what else a candidate must meet: the terms of every certificate."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from spar.errors import BadInput
from spar.record import Range, Record

MAX_METRICS = 64
MetricName = Annotated[str, Field(min_length=1, max_length=64)]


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
    default_reward: float | None = None
    """What a live step earned if no reward comes for it, such as 0 where only clicks are reported. Unset: unknown."""
    reward_aggregation: Literal["sum", "first", "max"] = "sum"
    """How several rewards for one live step combine."""

    @model_validator(mode="after")
    def _default_is_a_reward(self) -> Self:
        low, high = self.reward_range or (self.horizon == 1 and self.return_range) or (-math.inf, math.inf)
        if self.default_reward is not None and not low <= self.default_reward <= high:
            raise ValueError(f"default_reward must be within the declared range, {low:g} to {high:g}")
        return self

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
        aside = {"return_range", "reward_range", *(("default_reward", "reward_aggregation") if self.env else ())}
        return self.model_dump(exclude=aside) == other.model_dump(exclude=aside)


class Metric(Record):
    """A named number beside the reward. Each episode has one value of it."""

    aggregation: Literal["sum", "max", "mean"] = "sum"
    """How the values that an episode's steps report combine."""
    default: float | None = None
    """The value of a complete episode that never reports it. Unset, that is unknown, and counts as the worst."""
    range: Range | None = None
    """The least and the most that an episode's value can be. A limit on the mean rests on it."""
    max_mean: float | None = None
    min_mean: float | None = None
    max_rate: float | None = Field(None, gt=0, lt=1)
    """The largest share of episodes whose value may be other than zero."""
    max_increase: float | None = Field(None, ge=0)
    """The most by which its mean may be over the incumbent's."""
    max_decrease: float | None = Field(None, ge=0)
    """The most by which its mean may be under the incumbent's."""

    @model_validator(mode="after")
    def _means_have_a_range(self) -> Self:
        for limit in (limit for limit in (self.max_mean, self.min_mean) if limit is not None):
            if self.range is None or not self.range[0] < limit < self.range[1]:
                raise ValueError("a limit on the mean needs a `range = [LO, HI]` that it lies strictly within")
        if (self.max_increase, self.max_decrease) != (None, None) and self.range is None:
            raise ValueError("a limit on the change in the mean needs a `range = [LO, HI]`")
        if self.max_increase is not None and self.max_decrease is not None:
            raise ValueError("max_increase and max_decrease rule each other out")
        if self.max_mean is not None and self.min_mean is not None and self.min_mean >= self.max_mean:
            raise ValueError("min_mean must be under max_mean")
        return self

    @property
    def limited(self) -> bool:
        return (self.max_mean, self.min_mean, self.max_rate, self.tolerance) != (None,) * 4

    @property
    def tolerance(self) -> float | None:
        """How much worse than the incumbent's its mean may be, if it is held to that."""
        return self.max_decrease if self.max_increase is None else self.max_increase

    @property
    def assumed_range(self) -> tuple[float, float]:
        """The ends of the range that a limit rests on. A value beyond another end is only capped."""
        low, high = self.range or (0, 0)
        bottom = -math.inf if self.min_mean is None and self.max_decrease is None else low
        return bottom, math.inf if self.max_mean is None and self.max_increase is None else high


class Requirements(Record):
    """Optional demands beyond the mean. A candidate must meet all that are set."""

    cvar_floor: float | None = None
    """The floor for the mean of the worst episodes."""
    cvar_share: float = Field(0.1, gt=0, lt=1)
    """The share of episodes that count as the worst."""
    bad_event: str | None = None
    """`terminated` (a fall, in locomotion tasks), or the name of a metric that is not zero when it happens."""
    bad_event_rate: float | None = Field(None, gt=0, lt=1)
    """The largest share of episodes that may have the bad event."""
    context_floors: dict[str, float] = {}
    """A floor for the mean return in each named context."""
    metrics: dict[MetricName, Metric] = Field({}, max_length=MAX_METRICS)
    """Limits, such as { collision = { max_rate = 0.01 }, torque = { range = [0, 500], max_mean = 120 } }."""

    @model_validator(mode="after")
    def _event_has_a_rate(self) -> Self:
        if (self.bad_event is None) != (self.bad_event_rate is None):
            raise ValueError("bad_event and bad_event_rate go together")
        return self

    @property
    def limited_metrics(self) -> dict[str, Metric]:
        """In the order of their columns in the evidence."""
        return {name: metric for name, metric in sorted(self.metrics.items()) if metric.limited}

    @property
    def held_metrics(self) -> dict[int, Metric]:
        """Those that are held to the incumbent's, by their places among the limited ones."""
        return {at: metric for at, metric in enumerate(self.limited_metrics.values()) if metric.tolerance is not None}

    @property
    def needed_metrics(self) -> dict[str, Metric]:
        """Those that evidence must report: the limited ones, and the bad event."""
        event = self.bad_event
        own = {} if event is None or event == "terminated" else {event: self.metrics.get(event, Metric())}
        return self.limited_metrics | own


class Terms(Record):
    """All that a certificate speaks of, besides its policy and its floor."""

    task: Task
    requirements: Requirements = Requirements()
