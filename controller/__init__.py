"""The controller: the promotion rules, the loop that applies them, the MLflow mirror and the `spar` command."""
