"""Settings: `spar.toml`, overridden by variables such as `SPAR_GATE__DELTA`."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, SecretStr, TypeAdapter, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from spar.errors import BadInput
from spar.record import Record
from spar.task import Requirements, Task, Terms

ExplorationKind = Literal["none", "gaussian", "epsilon_greedy", "softmax"]
BoundKind = Literal["betting", "hoeffding"]
Estimator = Literal["doubly_robust", "importance_sampling"]
Reset = Literal["none", "actor_head", "critic_head", "heads", "last_layers", "lora", "encoder", "full"]
Switch = Literal["hard", "polyak", "trust_region"]
Layer = Mapping[str, object]
"""Settings as a file, the environment or a command gave them, before they are checked."""


Margin = Annotated[float, Field(ge=0)] | Annotated[str, Field(pattern=r"^\d+(\.\d+)?%$")]
ActionCount = Annotated[int, Field(ge=1, le=1_000_000)]
Share = Annotated[float, Field(gt=0, le=0.5)]


class SourceTraits(NamedTuple):
    simulated: bool = False
    """It uses the ledger's seeds and can read the simulator's `info`. Otherwise it reads the experience log."""
    weighted: bool = False
    """Its episodes are another policy's, and count by their importance weights."""
    serves: bool = False
    """The candidate itself answers a share of live episodes."""
    budget: int = 2000


SOURCES = {
    "shadow": SourceTraits(simulated=True),
    "off_policy": SourceTraits(weighted=True, budget=1_000_000),
    "canary": SourceTraits(serves=True),
}
"""A workspace's sources of evidence, each by the name of its module in `spar.certification.evidence`."""
if TYPE_CHECKING:
    Source = str
else:
    Source = Literal[*SOURCES]


class PolicySettings(Record):
    """How a submitted graph becomes a policy. Versions that already exist keep what they were given."""

    output: str | None = None
    """The graph's output that holds the action, where it has several."""
    outputs: tuple[str, ...] = ()
    """For an action with several parts: the output for each."""
    output_kind: Literal["action", "logits", "probabilities", "index", "items"] | None = None
    """What the output holds, where the graph does not show it. With items, the graph scores an item in each row."""
    n_actions: ActionCount | Annotated[tuple[ActionCount, ...], Field(min_length=1, max_length=1024)] | None = None
    """The number of discrete actions, or a list with that of each branch, where the graph does not show it."""
    items: tuple[str, ...] = ()
    """The inputs that have an entry for each of a request's items. The others describe the request."""
    slate_size: int | None = Field(None, ge=1, le=64)
    """Serve this many of the best items or actions, in order, in place of one."""
    chunk_steps: int | None = Field(None, ge=1)
    """If one inference gives several steps' actions: how many of them are played before the next."""
    inputs: tuple[str, ...] = ()
    """The graph's inputs that take the observation. Each takes the part of the same name, or else in this order."""
    parts: tuple[str, ...] = ()
    """For a graph with one flat input: the parts of a `Dict` observation that it takes, in their order."""
    mask: str | None = None
    """The graph's input that takes the action mask."""
    states: dict[str, str] = {}
    """Each recurrent input, with the output that it takes at the next step."""
    action_low: float | tuple[float, ...] | None = None
    """The least that an action may be, within the simulator's limits: one number, or one for each component."""
    action_high: float | tuple[float, ...] | None = None
    """Likewise, the most."""
    exploration: ExplorationKind = "none"
    """Randomness in served actions. Off-policy evaluation needs it; the certificate covers it."""
    exploration_scale: float = Field(0.1, gt=0)
    """The Gaussian's standard deviation, epsilon, or the softmax's temperature."""


class GateSettings(Record):
    """What a candidate must show, and how the evidence is drawn."""

    floor: float | None = None
    """A declared floor. Unset, a simulator's is calibrated: the better of version 1 and the data set, less epsilon."""
    epsilon: Margin = "5%"
    """The margin under the incumbent, and under the floor's baseline: a return, or a percentage of that mean."""
    delta: float = Field(0.05, gt=0, lt=1)
    """The risk of any false certificate over the workspace's life. Once any is spent, it cannot rise."""
    certifications: int | None = Field(None, ge=1)
    """Split the risk evenly over this many certifications and calibrations. Unset, there is no last one."""
    bound: BoundKind = "betting"
    """The confidence bound."""
    evidence: Source | Annotated[tuple[Source, ...], Field(min_length=1, max_length=8)] | None = None
    """One source, or stages such as ["shadow", "canary"]. Unset: shadow with a simulator, off_policy without."""
    estimator: Estimator = "doubly_robust"
    """The off-policy estimator."""
    max_episodes: int | None = Field(None, ge=1, le=100_000_000)
    """The candidate's budget of episodes. Unset: 2,000, or 1,000,000 off-policy or for live single decisions."""
    screening_steps: int = Field(40_000, ge=1)
    """Steps that screening may use to tell a candidate from the incumbent."""
    calibration_seconds: float = Field(30, gt=0)
    """How long a calibration may draw episodes."""
    workers: int | None = Field(None, ge=1, le=256)
    """Processes for shadow rollouts. Unset: one for each core, up to 8."""
    ray_address: str | None = None
    """Run those processes on the Ray cluster at this address, such as `auto` or `ray://HOST:10001`."""
    simulators_per_worker: int = Field(16, ge=1, le=1024)
    """Episodes that a worker runs side by side. Use 1 for a simulator that cannot share a process."""
    episode_seconds: float = Field(60, gt=0)
    """A simulator that takes longer than this for an episode counts as hung."""
    canary_share: Share | Annotated[tuple[Share, ...], Field(min_length=1, max_length=8)] = 0.05
    """The most of new live episodes that a canary gets, after 0.05 and 0.2 if they are less. Or a list."""
    canary_units: tuple[str, ...] = Field((), max_length=10_000)
    """If set, only these units can get a canary."""
    canary_contexts: tuple[str, ...] = Field((), max_length=10_000)
    """If set, only episodes in these contexts can get a canary."""
    min_duration: float = Field(0, ge=0)
    """Seconds of live traffic that a trial must cover before it can pass, such as 86400 for a whole day."""
    unit_window: float = Field(86_400, ge=1)
    """Seconds for which a unit stays with one side of a split. Each window gives one row of evidence for each unit."""
    unit_episodes: int | None = Field(None, ge=1)
    """How many of a unit's episodes count in a window. Unset, it is chosen from recent traffic."""
    recovery: bool = False
    """While the incumbent is under the floor, waive the floor."""
    rising_floor: bool = False
    """Raise the floor to each promoted version's lower bound, less epsilon."""

    def slack(self, baseline: float) -> float:
        """Epsilon as a return."""
        return margin_of(self.epsilon, baseline)

    @property
    def shares(self) -> tuple[float, ...]:
        """Those through which a canary climbs."""
        if isinstance(self.canary_share, tuple):
            return tuple(sorted(set(self.canary_share)))
        return (*(share for share in (0.05, 0.2) if share < self.canary_share), self.canary_share)


def parsed_margin(text: str) -> float | str:
    try:
        margin: float | str = TypeAdapter(Margin, config={"allow_inf_nan": False}).validate_python(text.strip())
    except ValidationError:
        raise BadInput(
            f"A margin is a return of zero or more, or a percentage such as 5%, and not {text[:40]!r}."
        ) from None
    return margin


def margin_of(margin: float | str, baseline: float) -> float:
    return abs(baseline) * float(margin[:-1]) / 100 if isinstance(margin, str) else margin


class PromotionSettings(Record):
    """What happens to a candidate that has passed."""

    approval: Literal["operator", "automatic"] = "operator"
    """Who approves it."""
    approvers: int = Field(1, ge=1, le=2)
    """How many different operators must approve it."""
    switch: Switch = "hard"
    """At once, or by a ladder of mixed policies that are each certified."""
    rungs: tuple[Annotated[float, Field(gt=0, le=1)], ...] = (0.25, 0.5, 1.0)
    """The candidate's share in each rung of a Polyak switch."""
    radius: float = Field(0.1, gt=0)
    """How far one rung of a trust-region switch may move the actions on recent live observations."""

    @field_validator("rungs")
    @classmethod
    def _climbing(cls, rungs: tuple[float, ...]) -> tuple[float, ...]:
        if list(rungs) != sorted(set(rungs)) or rungs[-1:] != (1,):
            raise ValueError("rungs must rise, and end at 1")
        return rungs

    @model_validator(mode="after")
    def _approvers_are_people(self) -> Self:
        if self.approvers > 1 and self.approval == "automatic":
            raise ValueError("automatic approval rules out two approvers")
        return self


class MonitorSettings(Record):
    """The watch on the deployed version's live returns."""

    rollback: bool = True
    """Whether an alarm may split traffic and roll back. If not, it only pauses promotion and alerts."""
    false_alarm_episodes: int | None = Field(None, ge=10)
    """The least mean episodes between false alarms, at a version's level. Unset: 20,000, or 10⁹ at horizon 1."""
    tripwire: int | None = Field(None, ge=1)
    """This many bad episodes in a row raise an alarm at once."""
    tripwire_under: float | None = None
    """An episode is bad if it returns less than this. Unset, if it ends in a terminal state, such as a fall."""
    reset_trainer: bool = True
    """Whether each alarm makes the trainer start afresh from the incumbent."""


class OperatorSettings(Record):
    """The controller's API, page and webhook."""

    host: str = "127.0.0.1"
    """The address to listen on. Any other than loopback needs a viewer or operator token."""
    port: int | None = Field(None, ge=1, le=65535)
    """Unset: 8400, or any free port if that is taken. `spar status` shows it."""
    webhook: SecretStr | None = None
    """A URL that is told of waiting approvals, promotions, rollbacks and alarms."""
    webhook_secret: SecretStr | None = Field(None, min_length=16)
    """The key that signs each call. Prefer the variable SPAR_OPERATOR__WEBHOOK_SECRET to this file."""

    @model_validator(mode="after")
    def _webhook_is_signed(self) -> Self:
        if self.webhook and not self.webhook.get_secret_value().startswith(("http://", "https://")):
            raise ValueError("webhook must begin with http:// or https://")
        if self.webhook and not self.webhook_secret:
            raise ValueError("a webhook needs a webhook_secret")
        return self


class StorageSettings(Record):
    """Where state lies, when several machines share it."""

    ledger: SecretStr | None = None
    """A postgresql:// URL. Unset, the ledger is SQLite in the workspace. Prefer the variable SPAR_STORAGE__LEDGER."""
    files: str | None = None
    """A shared folder, or s3://BUCKET/PREFIX, for policies and experience. Unset, they are in the workspace."""
    lag_seconds: float = Field(5, ge=0)
    """With `files`: the most that a step takes to reach the store, plus the most that two machines' clocks differ."""
    retention_days: float | None = Field(None, gt=0)
    """Experience that is older is deleted, unless an open trial needs it. Unset, all is kept."""

    @field_validator("files")
    @classmethod
    def _folder_or_bucket(cls, files: str | None) -> str | None:
        if files and "://" in files and not files.startswith("s3://"):
            raise ValueError("it must be a folder, or s3://BUCKET/PREFIX")
        return files


class ServerSettings(Record):
    """The policy server."""

    host: str = "127.0.0.1"
    """The address to listen on. Any other than loopback needs a client token."""
    port: int = Field(8000, ge=1, le=65535)
    """The port to listen on."""
    episode_timeout: float = Field(600, gt=0)
    """Seconds of silence after which an episode counts as abandoned."""
    reward_window: float = Field(60, ge=0)
    """Seconds after an episode's last request in which late rewards still count."""
    episode_limit: float | None = Field(None, gt=0)
    """Seconds after which an episode is cut off. Unset: none with a task.horizon, or else 10 × episode_timeout."""
    drain_seconds: float = Field(0.5, ge=0, le=20)
    """How long the server goes on answering after SIGTERM has turned readiness off."""


class TrainingSettings(Record):
    """The background trainer. A setting that is left unset takes its preset's value."""

    dataset: Path | None = None
    """An offline data set: D4RL, Minari, d3rlpy, RLlib, a NumPy archive, or a table."""
    columns: dict[str, str] = {}
    """For a table: its own name for each role, such as { observation = "x, y, speed_*", reward = "click" }."""
    preset: Literal["default", "rlpd", "gcql", "gctd3bc"] = "default"
    """The algorithm: spar's own, a larger one for a GPU, or one of the two in the APL paper."""
    reset: Reset | Literal["auto"] | None = None
    """Which weights train, and from what start. `auto` goes from lora to none to full as progress stalls."""
    reset_layers: int = Field(2, ge=1)
    """How many layers `last_layers` resets."""
    lora_rank: int = Field(16, ge=1)
    """The rank of each adapter."""
    penalty_weight: float | None = Field(None, ge=0)
    """How strongly the learner is held to the incumbent, or under APL to the data."""
    offline_share: float | None = Field(None, ge=0, le=1)
    """Alpha: the share of replay from the data set and all older episodes. The rest is from recent ones."""
    updates_per_step: float | None = Field(None, gt=0)
    """The update-to-data ratio."""
    pretraining_updates: int | None = Field(None, ge=1)
    """Updates that make a first policy from the data set."""
    hidden_size: int | None = Field(None, ge=4)
    """The width of the critics, and of a pretrained or distilled policy."""
    batch_size: int | None = Field(None, ge=2)
    """Transitions in each update."""
    learning_rate: float | None = Field(None, gt=0)
    """Adam's step size."""
    discount: float | None = Field(None, ge=0, lt=1)
    """The critics' discount. It has no bearing on certificates."""
    simulator_steps: int = Field(100_000, ge=0)
    """Steps that the learner may explore in the simulator for each incumbent."""
    checkpoint_updates: int = Field(5000, ge=1)
    """Updates between checkpoints. Each hands over a candidate, unless the last is still open."""
    replay_megabytes: int = Field(2048, ge=1)
    """The most memory that replay takes. It holds at most 3,000,000 transitions, and drops the oldest."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto` takes a CUDA GPU if there is one."""
    cuda_graphs: bool = True
    """On a GPU, run each round of updates as one CUDA graph."""
    threads: int = Field(1, ge=1)
    """Threads for torch. More would take cores from serving."""
    seed: int = Field(0, ge=0)
    """The trainer's random seed."""


class RegistrySettings(Record):
    """The MLflow registry that mirrors the ledger."""

    uri: str | None = None
    """A tracking URI. MLFLOW_TRACKING_URI overrides it. Unset, the store is embedded in the workspace."""
    model: str = Field("policy", pattern=r"^[\w. -]{1,200}$")
    """The registered model's name."""


class Settings(Record):
    format: Literal[1] = 1
    task: Task = Task()
    policy: PolicySettings = PolicySettings()
    gate: GateSettings = GateSettings()
    requirements: Requirements = Requirements()
    promotion: PromotionSettings = PromotionSettings()
    monitor: MonitorSettings = MonitorSettings()
    server: ServerSettings = ServerSettings()
    operator: OperatorSettings = OperatorSettings()
    training: TrainingSettings = TrainingSettings()
    registry: RegistrySettings = RegistrySettings()
    storage: StorageSettings = StorageSettings()

    @classmethod
    def read(cls, path: Path, content: bytes | None = None) -> Self:
        layer = from_file(path, content)
        try:
            return cls.layered(layer, from_environment())
        except BadInput as error:
            raise BadInput(f"Bad setting in {path} or a SPAR_ variable: {error}") from None

    @classmethod
    def layered(cls, *layers: Layer) -> Self:
        """Later layers win, setting by setting. None leaves a setting alone."""
        merged: dict[str, Any] = {}
        for layer in layers:
            for name, section in layer.items():
                if isinstance(section, dict) and isinstance(merged.get(name, {}), dict):
                    given = {key: value for key, value in section.items() if value is not None}
                    merged[name] = merged.get(name, {}) | given
                else:
                    merged[name] = section
        return cls.checked(**merged)

    @property
    def terms(self) -> Terms:
        return Terms(task=self.task, requirements=self.requirements)

    @property
    def stages(self) -> tuple[Source, ...]:
        evidence = self.gate.evidence or ("shadow" if self.task.env else "off_policy")
        return evidence if isinstance(evidence, tuple) else (evidence,)

    @property
    def simulated_stage(self) -> Source | None:
        """The source in which the floor is calibrated, if any stage uses the simulator."""
        return next((stage for stage in self.stages if self.task.env and SOURCES[stage].simulated), None)

    def episode_budget(self, source: Source) -> int:
        single_decisions = self.task.horizon == 1 and not SOURCES[source].simulated
        return self.gate.max_episodes or (1_000_000 if single_decisions else SOURCES[source].budget)

    def with_preset(self) -> Self:
        return self.replace(task=self.task.with_preset())

    def sections(self) -> Iterator[tuple[str, Record]]:
        return ((name, section) for name, section in self if isinstance(section, Record))

    def merged_into(self, path: Path) -> str:
        """The text of a user's own `spar.toml`, changed only where it differs from these settings."""
        import tomlkit

        document, theirs = tomlkit.parse(path.read_text(encoding="utf-8-sig")), self.layered(from_file(path))
        for name, section in self.sections():
            for key, value in section.model_dump(mode="json", exclude_none=True).items():
                if getattr(section, key) != getattr(getattr(theirs, name), key):
                    document.setdefault(name, {})[key] = value
        return tomlkit.dumps(document)

    def commented(self) -> str:
        """The text of a `spar.toml` in which defaults stand as comments."""
        import tomlkit

        def inline(value: Any) -> Any:
            if not isinstance(value, dict):
                return tomlkit.item(value)
            (table := tomlkit.inline_table()).update(
                {key: inline(own) for key, own in value.items() if own is not None}
            )
            return table

        def line(key: str, value: object) -> str:
            return f"{key} = {'' if value is None else inline(value).as_string()}".rstrip()

        lines = ["# A variable such as SPAR_GATE__DELTA overrides a setting here.", "format = 1"]
        for name, section in self.sections():
            lines += ["", f"# {section.__doc__}", f"[{name}]"]
            for key, value in section.model_dump(mode="json").items():
                field = type(section).model_fields[key]
                given = getattr(section, key)
                secret = isinstance(given, SecretStr)
                prefix = "# " if secret or given == field.default else ""
                lines += ["", f"# {field.description}", prefix + line(key, None if secret else value)]
        return "\n".join(lines) + "\n"


class _Environment(Settings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SPAR_", env_nested_delimiter="__")


def from_file(path: Path, content: bytes | None = None) -> Layer:
    try:
        return tomllib.loads((path.read_bytes() if content is None else content).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadInput(f"Bad setting in {path}: {error}") from None


def from_environment() -> Mapping[str, Layer]:
    try:
        return EnvSettingsSource(_Environment)()
    except SettingsError as error:
        raise BadInput(str(error)) from None
