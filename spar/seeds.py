"""Simulator seeds. Each use has a range of its own, so evidence is never an episode seen before."""

TRAINING = range(2**27)
SCREENING = range(2**27, 2**28)
EVIDENCE = range(2**28, 2**30)
"""Where evidence starts. A workspace counts upwards from there and never goes back."""
