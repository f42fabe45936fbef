"""How servers divide new episodes between the incumbent and one other version."""

import hashlib

from spar.record import Record


class Split(Record):
    number: int
    """The audit event that began it."""
    version: int
    share: float
    """The chance that `version` gets an episode with no unit."""
    key: str = ""
    began_at: float = 0
    unit_window: float | None = None
    """The seconds for which a unit keeps its side. With None, each episode has a coin of its own."""
    unit_shares: tuple[tuple[int, float], ...] = ()
    """Each share for units, after the first window that has it. A share never changes within a window."""
    units: tuple[str, ...] = ()
    contexts: tuple[str, ...] = ()
    """If there are any, only these take part."""
    max_episodes: int | None = None
    min_duration: float = 0
    """A server stops giving `version` episodes once it has given that many, and this many seconds have passed."""

    def window_at(self, time: float) -> int:
        return max(int((time - self.began_at) // (self.unit_window or 1)), 0)

    def share_in(self, window: int) -> float:
        return next(share for first, share in reversed(self.unit_shares) if first <= window)

    def draw(self, unit: str, window: int) -> float:
        """From 0 to 1, and the same on every server. The unit gets `version` if it is under the share."""
        digest = hashlib.blake2b(f"{self.key} {window} {unit}".encode(), digest_size=7).digest()
        return int.from_bytes(digest) / 2**56

    def with_share(self, share: float, now: float) -> "Split":
        """Units get it from the next window that every server will hear of in time."""
        shares = (*self.unit_shares, (self.window_at(now + 2) + 1, share)) if self.unit_window else ()
        return self.replace(share=share, unit_shares=shares)
