"""Worker processes that run shadow rollouts."""
