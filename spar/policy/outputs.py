"""Telling which kind of action a graph's output gives: from the task, the settings and the graph, which must agree."""

from typing import NamedTuple

import onnx

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions import action_space, kind_of_output
from spar.policy.actions.base import ActionSpace
from spar.policy.actions.composite import BARE
from spar.policy.adapting import Shown, actions_of, choices_behind, stated_actions
from spar.policy.asking import unclear
from spar.policy.spec import Spaces
from spar.settings import PolicySettings


class Output(NamedTuple):
    name: str
    sample: Array
    mask_size: int | None
    shown: Shown


def actions_for(
    model: onnx.ModelProto, output: Output, settings: PolicySettings, seen: Spaces, task: Spaces | None
) -> tuple[ActionSpace, int]:
    """The action space, with the observations that are `seen`, and the steps of a chunk or zero."""
    name, sample, mask_size, shown = output
    known = task or stated_actions(settings) or shown.actions
    if shown.actions and known and _choices(shown.actions) != _choices(known) and not known.slate_size:
        raise BadInput(f"it gives {shown.actions.describe_actions()}, but the task takes {known.describe_actions()}.")
    if task is None and shown.actions:
        known = shown.actions
    if task and settings.n_actions and _choices(stated_actions(settings) or BARE)[:2] != _choices(task)[:2]:
        raise BadInput(f"policy.n_actions is {settings.n_actions}, but the task takes {task.describe_actions()}.")
    known = _as_chosen(known, settings, seen, fixed=bool(task and not task.negotiable))
    shape, steps = _of_one_step(sample.shape[1:], settings.chunk_steps, known)
    if settings.output_kind in ("action", "index", "logits") and not (shown.output or (known and known.components)):
        kind = type(action_space(BARE, "logits" if settings.slate_size else settings.output_kind))
    else:
        kind = kind_of_output(name, sample.dtype, bool(mask_size), known)
    if known is None:
        known = kind.of_output(BARE, shape, mask_size)
        if settings.slate_size:
            known = _as_chosen(BARE.replace(n_actions=shape[-1] if shape else 1), settings, seen, fixed=False) or known
        elif not (known.n_actions or known.action_shape) and settings.exploration != "none":
            known = known.replace(n_actions=choices_behind(model, name))
    if known.slate_size or known.items:
        if sample.dtype.kind != "f":
            raise BadInput("to choose among items or fill a slate, it must give scores and not an index.")
        kind = kind_of_output(name, sample.dtype, False, known)
    spaces = known.observing(seen)
    actions = kind(spaces, *shown.kinds) if shown.kinds else kind.for_output(spaces, sample.dtype, shape)
    actions.check_output(shape, mask_size)
    if steps and actions.name != "action":
        raise BadInput("spar serves chunks of continuous actions only.")
    return actions, steps


def _choices(spaces: Spaces) -> tuple[object, ...]:
    plain = spaces.labels in ((), tuple(range(spaces.n_actions or 0)))
    return spaces.n_actions, [_choices(own) for _, own in spaces.components], () if plain else spaces.labels


def _as_chosen(known: Spaces | None, settings: PolicySettings, seen: Spaces, fixed: bool) -> Spaces | None:
    """With items or a slate, a simulator's own space says only how many there can be. A workspace's is `fixed`."""
    size = settings.slate_size
    if fixed and known:
        if size not in (None, known.slate_size):
            raise BadInput(f"policy.slate_size is {size}, but the task takes {known.describe_actions()}.")
        return known
    if known and size and known.components:
        known = known.replace(**actions_of(known.components[0][1]))
    known = BARE.replace(items=seen.items) if seen.items else known
    return known.replace(slate_size=size, action_shape=(size,)) if known and size else known


def _of_one_step(shape: tuple[int, ...], stated: int | None, known: Spaces | None) -> tuple[tuple[int, ...], int]:
    """The shape of one step's action, and how many steps of a chunk are played."""
    if len(shape) < 2 or (known and known.action_shape == shape):
        return shape, 0
    if stated is None:
        if known and known.action_shape == shape[1:] and not known.components:
            choices = ({"chunk_steps": steps} for steps in dict.fromkeys((shape[0], 1)))
            raise unclear(f"how many of the {shape[0]} actions in each chunk are to be played", *choices, usual=True)
        return shape, 0
    if stated > shape[0]:
        raise BadInput(f"policy.chunk_steps is {stated}, and its chunks have only {shape[0]} actions.")
    return shape[1:], stated
