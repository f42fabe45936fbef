"""The policy server beside other Python model servers. `python -m benchmarks.serving` runs it."""
