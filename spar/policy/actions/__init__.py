"""Action spaces. Each kind is one class, which owns its validation, exploration, propensities and encoding."""

from pkgutil import resolve_name
from typing import Any

import numpy as np

from spar.policy.actions.base import ActionSpace
from spar.policy.spec import Spaces

_NAMES = "discrete:Indexed", "discrete:Discrete", "continuous:Continuous"
KINDS: list[type[ActionSpace]] = [resolve_name(f"{__name__}.{name}") for name in _NAMES]
"""Wherever several would fit, the first one counts."""


def action_space(spaces: Spaces, output_kind: str | None = None) -> ActionSpace:
    """The action space of a policy with this kind of output, or else that of the task alone."""
    return next(kind for kind in KINDS if (kind.name == output_kind if output_kind else kind.describes(spaces)))(spaces)


def kind_of_output(name: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> type[ActionSpace]:
    return next(kind for kind in KINDS if kind.recognises(name, dtype, masked, spaces))
