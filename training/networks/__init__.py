"""The actor, the critics and their optimiser."""
