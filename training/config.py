"""Presets: everything that tells one algorithm from another, as data."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from spar.settings import Reset, TrainingSettings


@dataclass(frozen=True)
class Config:
    """The defaults are spar's own.

    APL drops its penalty on recent data, because that data is the learner's own and corrects its errors.
    Behind a gate, live data is the incumbent's. So spar holds the learner near the incumbent on every row,
    and moves that anchor at each promotion.
    """

    objective: Literal["td3", "cql"] = "td3"
    penalty: Literal["incumbent", "offline"] = "incumbent"
    """`offline` is APL: a whole batch is either recent, with W = 0, or from the offline buffer, with W = 1."""
    penalty_weight: float = 0.03
    trusted_steps: int = 200_000
    """Critics with little data mislead the actor. The anchor's weight doubles for each halving of replay below this."""
    pretraining_weight: float = 0.4
    """TD3+BC's α = 2.5, as a weight on the cloning term."""
    reset: Reset | Literal["auto"] = "auto"
    offline_share: float = 0.5
    online_start: int = 0
    """The number of recent transitions needed before any is sampled."""
    updates_per_step: float = 3
    collect_steps: int = 200
    exploration_noise: float = 0.15
    pretraining_updates: int = 20_000
    critics: int = 2
    hidden_size: int = 64
    layer_norm: bool = True
    normalise_rewards: bool = True
    batch_size: int = 128
    learning_rate: float = 1e-3
    actor_learning_share: float = 1
    discount: float = 0.99
    n_step: int = 3
    """Rewards in each transition before it bootstraps."""
    round: int = 8
    """Updates between moves of the target networks. Their targets are computed in one pass."""
    tau: float = 0.08
    actor_delay: int = 2
    target_smoothing_sigma: float = 0.1
    sampled_actions: int = 10
    cuda_graphs: bool = True

    @staticmethod
    def of(settings: TrainingSettings) -> "Config":
        given = settings.model_dump(include={field.name for field in fields(Config)}, exclude_none=True)
        return replace(PRESETS[settings.preset], **given)


_APL = Config(
    penalty="offline",
    reset="none",
    online_start=10_000,
    updates_per_step=10,
    collect_steps=1000,
    pretraining_updates=100_000,
    hidden_size=256,
    layer_norm=False,
    normalise_rewards=False,
    batch_size=256,
    learning_rate=3e-4,
    n_step=1,
    tau=0.005,
)
PRESETS = {
    "default": Config(),
    "gctd3bc": replace(
        _APL, penalty_weight=0.4, offline_share=0.9, round=2, target_smoothing_sigma=0.2, exploration_noise=0.1
    ),
    "rlpd": Config(
        objective="cql",
        penalty_weight=0,
        pretraining_weight=5,
        reset="none",
        offline_share=0.5,
        updates_per_step=10,
        collect_steps=1000,
        critics=10,
        hidden_size=256,
        normalise_rewards=False,
        batch_size=256,
        learning_rate=3e-4,
        n_step=1,
        tau=0.04,
        actor_delay=8,
    ),
    "gcql": replace(
        _APL,
        objective="cql",
        penalty_weight=5,
        pretraining_weight=5,
        offline_share=0.5,
        critics=5,
        round=1,
        actor_delay=1,
        actor_learning_share=1 / 3,
    ),
}
