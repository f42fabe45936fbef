"""Statistical tests and projections. They take numbers, and know nothing of where those came from."""
