"""spar with its metrics taken out, which no setting does."""

from controller.commands import main
from policy_server.metrics import Metrics

Metrics.answered = lambda *_: None  # type: ignore[method-assign]
main()
