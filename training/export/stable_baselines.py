"""Exporting a Stable-Baselines3 model, with its normaliser and its scaling of actions."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces, wrappers
from torch import Tensor, nn

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions.composite import BARE, Composite
from spar.training.export.module import Observations, Output, export

_EXAMPLES = 64


def export_sb3(
    model: Any,
    path: str | PathLike[str],
    *,
    normaliser: Any = None,
    observation_space: Any = None,
    wrapped: bool = False,
) -> Path:
    """What `model.predict(observation, deterministic=True)` does, on raw observations.

    `normaliser` is its `VecNormalize`, which a model that was loaded from a file does not bring along. False says
    that it had none.
    `observation_space` is the simulator's, for images whose channels come last there.
    `wrapped` says that the simulator and the clients apply the wrappers that rescaled values in training.
    """
    normaliser = model.get_vec_normalize_env() if normaliser is None else normaliser
    if normaliser is None and _was_normalised(model):
        raise BadInput("This model was trained with VecNormalize. Pass that as `normaliser`, or False if not.")
    if np.any(getattr(model.action_space, "start", 0)):
        raise BadInput(
            "Stable-Baselines3 counts actions from 0 whatever their start. Train it on a space that starts there."
        )
    normaliser = normaliser if normaliser and normaliser.norm_obs else None
    if model.num_timesteps and normaliser and _is_unused(normaliser):
        raise BadInput("This VecNormalize has no statistics. Load the one from training, with VecNormalize.load.")
    for wrapper in () if wrapped else _rescaling_wrappers(model.get_env()):
        raise BadInput(
            f"This model was trained under {wrapper}, which the graph would not apply. "
            "If your simulator and your clients apply it themselves, pass wrapped=True."
        )
    space = deepcopy(observation_space or (normaliser or model).observation_space)
    space.seed(0)
    samples = [space.sample() for _ in range(_EXAMPLES)]
    batch: Any
    if isinstance(space, spaces.Dict):
        batch = {key: _spread(np.array([sample[key] for sample in samples]), normaliser, key) for key in sorted(space)}
    else:
        batch = _spread(np.array(samples), normaliser, None)

    def original(steps: list[Observations]) -> list[Array]:
        state, actions = None, []
        for step in steps:
            action, state = model.predict(
                normaliser.normalize_obs(step) if normaliser else step, state, deterministic=True
            )
            actions.append(np.asarray(action))
        return actions

    network = (_Recurrent if hasattr(model.policy, "lstm_actor") else _Deterministic)(model, normaliser)
    training, branches = model.policy.training, Composite.of_gymnasium(BARE, model.action_space)
    try:
        output: Output = "logits" if network.scores else "action"
        return export(network, batch, Path(path), output, original, actions=branches, state_size=network.state_size)
    finally:
        model.policy.set_training_mode(training)


def _is_unused(normaliser: Any) -> bool:
    statistics = normaliser.obs_rms.values() if isinstance(normaliser.obs_rms, dict) else [normaliser.obs_rms]
    return any(moments.count < 1 for moments in statistics)


def _rescaling_wrappers(env: Any) -> list[str]:
    """The rescaling wrappers around `env`. They change no shape, so no other check would notice them missing."""
    names = "NormalizeObservation", "RescaleObservation", "RescaleAction"
    with suppress(OSError, EOFError):  # its processes have been closed
        return [name for name in names if env and any(env.env_is_wrapped(getattr(wrappers, name)))]
    return []


def _was_normalised(model: Any) -> bool:
    """An off-policy model keeps an "original" observation either way: with no normaliser, the one before the last.

    So for one from a file, all there is to go by is whether its last observation could have followed that one.
    """
    original, last = model._last_original_obs, model._last_obs
    if original is None or not hasattr(model, "replay_buffer"):
        return original is not None
    if last is not None and model.get_env() is not None:
        return False
    named = isinstance(model.observation_space, spaces.Dict)
    parts = model.observation_space.items() if named else [(None, model.observation_space)]
    for name, space in parts if last is not None else ():
        seen, raw = (np.asarray(rows[name] if named else rows) for rows in (last, original))
        if seen.dtype != raw.dtype or (_within(raw, space) and not _within(seen, space)):
            return True
        magnified = (np.abs(seen) > 0.3) & (np.abs(seen) > 4 * np.abs(raw)) & (seen.dtype == np.float32)
        if magnified.sum() >= max(2, 0.4 * seen.size) and not _just_reset(model):
            return True
    warnings.warn(
        "This model's file shows no sign of VecNormalize, but cannot rule it out. It is exported without. "
        "Pass its `normaliser`, or normaliser=False if it had none.",
        stacklevel=3,
    )
    return False


def _just_reset(model: Any) -> bool:
    lengths = [episode["l"] for episode in model.ep_info_buffer or ()]
    return bool(lengths) and (sum(lengths) == model.num_timesteps or model.num_timesteps % max(lengths) == 0)


def _within(rows: Array, space: Any) -> bool:
    return not isinstance(space, spaces.Box) or bool(((rows >= space.low) & (rows <= space.high)).all())


def _moments(normaliser: Any, name: str | None) -> tuple[Array, Array] | None:
    moments = normaliser and (normaliser.obs_rms if name is None else normaliser.obs_rms.get(name))
    return (moments.mean, np.sqrt(moments.var + normaliser.epsilon)) if moments else None


def _spread(samples: Array, normaliser: Any, name: str | None) -> Array:
    """The samples, plus as many near the normaliser's statistics, and as many far enough out to saturate it."""
    if samples.dtype.kind != "f":
        return np.concatenate([samples] * 3)
    mean, deviation = _moments(normaliser, name) or (0, 1)
    noise = np.random.default_rng(0).normal(size=samples.shape)
    parts = np.clip(samples, -100, 100), mean + deviation * noise, mean + 20 * deviation * noise
    return np.concatenate(parts, dtype=np.float32)


class _Deterministic(nn.Module):
    """The plain chain of layers, with no distribution in it, so that the trainer can convert the graph."""

    state_size = 0

    def __init__(self, model: Any, normaliser: Any) -> None:
        super().__init__()
        self.policy, self._normaliser, self._actions = model.policy, normaliser, model.action_space
        self._space = model.observation_space
        self.scores = not isinstance(self._actions, spaces.Box)

    def forward(self, observation: Any) -> Tensor:
        return self._as_action(self._outputs(self._seen(observation)))

    def _seen(self, observation: Any) -> Any:
        if isinstance(observation, Mapping):
            return {name: self._prepared(part, name) for name, part in observation.items()}
        return self._prepared(observation, None)

    def _as_action(self, outputs: Tensor) -> Tensor:
        if self.scores:
            return outputs
        low, high, outputs = self._actions.low, self._actions.high, outputs.reshape(-1, *self._actions.shape)
        if self.policy.squash_output:
            return outputs * self._constant((high - low) / 2) + self._constant((high + low) / 2)
        return outputs.maximum(self._constant(low)).minimum(self._constant(high))

    def _outputs(self, observation: Any) -> Any:
        policy = self.policy
        if hasattr(policy, "mlp_extractor"):  # PPO, A2C and their kin
            return self._head(self._features(observation))
        if hasattr(actor := getattr(policy, "actor", None), "latent_pi"):  # SAC and TQC
            outputs = actor.mu(actor.latent_pi(actor.extract_features(observation, actor.features_extractor)))  # type: ignore[union-attr]
            return outputs.tanh()
        if hasattr(policy, "quantile_net"):
            return policy.quantile_net(observation).mean(dim=1)
        return policy.q_net(observation) if self.scores else policy._predict(observation, deterministic=True)

    def _features(self, observation: Any) -> Any:
        features = self.policy.extract_features(observation)
        return features if self.policy.share_features_extractor else features[0]

    def _head(self, features: Tensor) -> Any:
        outputs = self.policy.action_net(self.policy.mlp_extractor.forward_actor(features))
        return outputs.tanh() if self.policy.squash_output else outputs

    def _prepared(self, part: Tensor, name: str | None) -> Tensor:
        if moments := _moments(self._normaliser, name):
            limit = self._normaliser.clip_obs
            part = ((part - self._constant(moments[0])) / self._constant(moments[1])).clamp(-limit, limit)
        wanted = (self._space if name is None else self._space[name]).shape
        return part.permute(0, 3, 1, 2) if part.ndim == 4 and part.shape[1:] != wanted else part

    def _constant(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.policy.device)


class _Recurrent(_Deterministic):
    """RecurrentPPO's actor. Its state is one vector: each layer's hidden state, and then that layer's cell."""

    def __init__(self, model: Any, normaliser: Any) -> None:
        super().__init__(model, normaliser)
        self.state_size = 2 * model.policy.lstm_actor.num_layers * model.policy.lstm_actor.hidden_size

    def forward(self, observation: Any, state: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        lstm, x, following = self.policy.lstm_actor, self._features(self._seen(observation)), []
        states = state.split(lstm.hidden_size, dim=1)  # type: ignore[no-untyped-call]
        for (inward, recurrent, *biases), hidden, cell in zip(lstm.all_weights, states[::2], states[1::2], strict=True):
            gates = x @ inward.T + hidden @ recurrent.T + sum(biases)
            admit, keep, new, show = gates.chunk(4, dim=1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
            following += [x := show.sigmoid() * cell.tanh(), cell]
        return self._as_action(self._head(x)), torch.cat(following, dim=1)
