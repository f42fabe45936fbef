"""All that the joiner needs to resume. It is a note in the ledger, and names files that never change.

Times are nanoseconds on the joiner's clock.
"""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from spar.ledger import Ledger
from spar.ledger.notes import JoinNote

CHECKPOINT, GENERATION = "joiner checkpoint", "joiner generation"
EPISODES, STRAY_REWARDS = "episodes", "stray_rewards"
"""The two tables, by the names of their folders."""


class Part(NamedTuple):
    """Rows that are sorted by their first column, as an Arrow stream within a pack."""

    pack: str
    offset: int
    size: int
    rows: int
    low: int
    high: int
    mark: int


Run = list[Part]
"""Parts with ranges of keys that follow one another."""


class Bookmark(NamedTuple):
    """How far a segment has been joined. Reading resumes at byte `offset`, which `before` records precede."""

    offset: int = 0
    before: int = 0
    joined: int = 0


class Extent(BaseModel):
    """How much of a table there is. The rows after the `sealed` ones are not yet in Parquet."""

    rows: int = 0
    files: int = 0
    sealed: int = 0
    sealed_steps: int = 0
    sealing: int = 0
    """Where the next file ends, once that is decided. Whoever then writes it writes the same rows."""
    unsealed_since: int = 0
    observed: str = ""
    """The Arrow schema of an observation in hexadecimal, once one has been seen that is not a list of doubles."""


class Checkpoint(BaseModel):
    format: Literal[1] = 1
    seed: int = 0
    """Keys the hashes, and tells this table from any that was joined before it."""
    generation: int = 0
    name: str = ""
    """Unique to this checkpoint. The names of the packs that came with it begin with this."""
    born: int = 0
    offsets: dict[str, int] = {}
    """For each boot of a machine, what turns its steady clock into the joiner's."""
    now: int = 0
    wall: int = 0
    """What the wall clock said at `now`."""
    joined: int = 0
    """Every record up to this time has been matched."""
    closed: int = 0
    """Every episode that was due by this time is in the table."""
    bookmarks: dict[str, Bookmark] = {}
    begun: int = 0
    last_start: int = 0
    runs: dict[str, list[Run]] = {}
    extents: dict[str, Extent] = {EPISODES: Extent(), STRAY_REWARDS: Extent()}
    health: JoinNote = JoinNote()

    @classmethod
    def latest(cls, ledger: Ledger, known: "Checkpoint | None" = None) -> "Checkpoint":
        """Cheap if it is still the `known` one."""
        if known is not None and (ledger.read_note(GENERATION, str) or "") == known.name:
            return known
        return ledger.read_note(CHECKPOINT, cls) or cls()

    def copied(self) -> "Checkpoint":
        """A copy whose counts can be changed."""
        extents = {name: extent.model_copy() for name, extent in self.extents.items()}
        return self.model_copy(update={"extents": extents})

    @property
    def packs(self) -> set[str]:
        return {part.pack for runs in self.runs.values() for run in runs for part in run}
