"""An example of a kind of action: Gymnasium's `MultiBinary`. The graph gives a score for each switch."""

import numpy as np

from spar.errors import BadInput, Refused
from spar.policy.actions.base import ActionSpace


class Certain:
    def __init__(self, actions):
        self._actions = actions

    def mode(self):
        return self._actions

    def sample(self, rng):
        return self._actions


def no_propensities(*_):
    raise Refused("Switches have no exploration, so they cannot be certified from logs.")


class Switches(ActionSpace):
    name, explorations, dtype = "switches", (), np.int64
    require_propensities = read_log_probs = lacks_support = weight_growth = expectation_points = no_propensities

    def __init__(self, spaces):
        super().__init__(spaces)
        self.output_shape, self.scale = spaces.action_shape, np.ones(spaces.action_shape, np.float32)
        self.n_features, self.n_values = self.scale.size, 1

    @staticmethod
    def describes(spaces):
        return spaces.n_actions == 2 and bool(spaces.action_shape)

    @staticmethod
    def recognises(output, dtype, masked, spaces):
        return Switches.describes(spaces) if spaces else output == "switches"

    @staticmethod
    def of_output(base, shape, mask_size):
        return base.replace(n_actions=2, action_shape=shape)

    @staticmethod
    def of_gymnasium(base, space):
        return Switches.of_output(base, space.shape, None) if type(space).__name__ == "MultiBinary" else None

    @staticmethod
    def of_data(base, actions):
        return None

    def check_output(self, shape, mask_size):
        if shape != self.output_shape:
            raise BadInput("it must give a score for each switch.")

    def chooser(self, exploration, scale, dtype):
        return lambda scores, masks: (Certain((scores > 0).astype(np.int64)), ~np.isfinite(scores).all(axis=1))

    def served_output(self, name, dtype, explores):
        return "action", np.dtype(np.int64)

    def export(self, graph, output, dtype, mask):
        return graph.cast(graph.add("Greater", output, graph.zero_if_finite(output, dtype)), np.int64)

    def distance(self, actions, others):
        return float(np.mean(actions != others))

    def encode(self, actions):
        return actions

    def value_index(self, actions):
        return np.zeros(len(actions), int)
