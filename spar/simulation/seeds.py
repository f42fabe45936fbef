"""Simulator seeds. Each use has a range of its own, so evidence is never an episode seen before."""

import hashlib
import random

TRAINING = range(2**27)
SCREENING = range(2**27, 2**28)
EVIDENCE = range(2**28, 2**30)
"""Where evidence starts. A workspace counts upwards from there and never goes back."""
_EVIDENCE_SEEDS = range(EVIDENCE.start, 2**31 - 2**16)


def seed_of(number: int) -> int:
    """The seed that the simulator gets for the episode with this number.

    It is a hash, because neighbouring seeds need not give independent episodes: a simulator may take its seed as a
    position in recorded data.
    """
    own = next((seeds for seeds in (TRAINING, SCREENING) if number in seeds), _EVIDENCE_SEEDS)
    return own[int.from_bytes(hashlib.blake2b(number.to_bytes(8), digest_size=8).digest()) % len(own)]


def seeds_for_copies(seed: int, count: int) -> list[int]:
    """Seeds for the same use as this one, for copies that each take their own."""
    own = next((seeds for seeds in (TRAINING, SCREENING) if seed in seeds), _EVIDENCE_SEEDS)
    return random.Random(seed).sample(own, count)
