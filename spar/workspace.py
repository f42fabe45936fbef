"""A workspace: the folder with `spar.toml`, and where its state lies."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from spar.errors import BadInput
from spar.ledger import Ledger
from spar.policy import Policy, PolicyStore
from spar.settings import Settings
from spar.store import Store

if TYPE_CHECKING:
    from spar.datasets import Dataset
    from spar.experience import ExperienceReader

SETTINGS_FILE = "spar.toml"
LEDGER_FILE = "ledger.db"


class Workspace:
    def __init__(self, folder: Path, settings: Settings | None = None) -> None:
        self.folder = folder = folder.resolve()
        if settings is None and not (folder / SETTINGS_FILE).is_file():
            raise BadInput(f"{folder} is not a workspace. Make one with `spar init`, or name one with --dir.")
        self.settings = settings or Settings.read(folder / SETTINGS_FILE)
        files = self.settings.storage.files
        self.shared = files is not None
        """Whether policies and experience lie elsewhere, so that this machine holds only copies."""
        if files and "://" in files and not files.startswith("s3://"):
            raise BadInput("storage.files must be a folder, or s3://BUCKET/PREFIX.")
        self.store = Store(files if files and files.startswith("s3://") else folder / (files or ""))
        self.policies = PolicyStore(folder / "policies", self.store)
        self.experience = folder / ("mirror" if self.shared else "experience")
        self.outbox = folder / "outbox" if self.shared else self.experience
        """Where a server on this machine logs."""
        self.metrics = folder / "training" / "metrics.v1.jsonl"
        self.checkpoint = folder / "training" / "checkpoint.npz"
        self.explored = folder / "training" / "explored"

    @cached_property
    def ledger(self) -> Ledger:
        url, path = self.settings.storage.ledger, self.folder / LEDGER_FILE
        if url is None and not path.is_file():
            raise BadInput(f"The workspace's ledger, {path}, is missing. For PostgreSQL, set SPAR_STORAGE__LEDGER.")
        ledger = Ledger(url.get_secret_value() if url else path)
        if url and not ledger.state().revision:
            ledger.close()
            raise BadInput("The ledger that storage.ledger names is empty. Fill it by `spar init` or `spar restore`.")
        return ledger

    def dataset(self) -> "Dataset | None":
        from spar.datasets import read_dataset

        training = self.settings.training
        if training.dataset is None:
            return None
        return read_dataset(self.folder / training.dataset, self.settings.task.horizon, training.columns)

    def policy(self, version: int) -> Policy:
        return self.policies.get(self.ledger.state().version(version).digest)

    def reader(
        self,
        *,
        since: float = 0,
        horizon: int | None,
        version: int | None = None,
        in_start_order: bool,
        rewards_only: bool = False,
    ) -> "ExperienceReader":
        """Of live episodes, wherever their servers run."""
        from spar.experience import ExperienceReader
        from spar.experience.sharing import Mirror

        mirror = Mirror(self.store, self.experience, self.settings.storage.lag_seconds, since) if self.shared else None
        return ExperienceReader(
            self.experience,
            self.settings.server,
            since=since,
            horizon=horizon,
            version=version,
            in_start_order=in_start_order,
            rewards_only=rewards_only,
            mirror=mirror,
        )

    def recently(self, segments: int) -> float:
        """A time to read from, for those who want the last few segments of experience and not all of it."""
        from spar.experience.segments import names_among, start_of

        starts = sorted(map(start_of, names_among(self.store.names("experience"))))
        return starts[-segments] if len(starts) > segments else 0.0

    def reload(self) -> None:
        self.settings = Settings.read(self.folder / SETTINGS_FILE)
