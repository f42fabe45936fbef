"""What the engine counts. Each constant is an index into the counters that it is given."""

from typing import TypeAlias

Counts: TypeAlias = "list[float] | memoryview[float]"
MEANINGS = {
    "spar_actions": "Actions served.",
    "spar_inferences": "Batches that were run through a policy.",
    "spar_episodes_ended": "Episodes that a client ended.",
    "spar_late_rewards": "Rewards that came through /v1/rewards or its batch form.",
    "spar_rewards_too_late": "Those that are known to have come after the reward window.",
    "spar_policy_faults": "Observations for which the policy gave no usable action.",
    "spar_records_lost": "Records that could not be written to the experience log.",
}
ACTIONS, INFERENCES, ENDS, LATE_REWARDS, TOO_LATE, FAULTS, LOST = range(len(MEANINGS))
