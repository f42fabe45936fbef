"""The policy server serves the deployed policy over HTTP, and logs each step. `process.serve` is its entry point."""
