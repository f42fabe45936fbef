"""Creating, backing up, restoring and pruning a workspace."""
