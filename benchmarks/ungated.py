"""What spar's rules never do: deploying a candidate with no certificate."""

from spar.ledger import Change, Stage, State


def deploy_unexamined(state: State, _: float) -> Change:
    candidate = state.candidates[0]
    rows = state.incumbent.becomes(Stage.RETIRED), candidate.becomes(Stage.DEPLOYED)
    return Change("promoted", candidate.number, "ungated", (state.head.replace(incumbent=candidate.number), *rows))
