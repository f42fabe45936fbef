"""spar with its metrics taken out, which no setting does."""

from spar.controller.cli.main import main
from spar.policy_server.http.metrics import Metrics

Metrics.answered = lambda *_: None  # type: ignore[method-assign]
main()
