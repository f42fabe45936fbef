"""Chooses actions and logs them. It knows nothing of HTTP, of shared memory or of the ledger."""
