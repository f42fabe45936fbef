"""Action spaces. Each kind is one class, which owns its validation, exploration, propensities and encoding."""

from pkgutil import resolve_name
from typing import Any

import numpy as np

from spar.policy.actions.base import ActionSpace
from spar.policy.spec import Spaces

_NAMES = (
    "slates:Slate",
    "items:Items",
    "composite:Composite",
    "discrete:Indexed",
    "discrete:Discrete",
    "continuous:Continuous",
)
KINDS: list[type[ActionSpace]] = [resolve_name(f"{__name__}.{name}") for name in _NAMES]
"""Wherever several would fit, the first one counts."""


def action_space(spaces: Spaces, output_kind: str | None = None) -> ActionSpace:
    """The action space of a policy with this kind of output, or else that of the task alone."""
    name, *details = (output_kind or "").split() or [""]
    return next(kind for kind in KINDS if (kind.name == name if name else kind.describes(spaces)))(spaces, *details)


def spaces_of_gymnasium(base: Spaces, space: Any) -> Spaces | None:
    return next(filter(None, (kind.of_gymnasium(base, space) for kind in KINDS)), None)


def kind_of_output(name: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> type[ActionSpace]:
    return next(kind for kind in KINDS if kind.recognises(name, dtype, masked, spaces))
