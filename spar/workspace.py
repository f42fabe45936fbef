"""A workspace: the folder with `spar.toml`, and where its state lies."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from spar.errors import BadInput
from spar.ledger import Ledger
from spar.policy.spec import Policy, PolicyStore
from spar.settings import Settings
from spar.settings_file import LAST_GOOD_FILE, SETTINGS_FILE, SettingsFile
from spar.system.store import Store

if TYPE_CHECKING:
    from spar.data.loading import Dataset
    from spar.joining.joined import Joined

LEDGER_FILE = "ledger.db"


class Workspace:
    """It never changes, so threads may share it. `reloaded` gives another when `spar.toml` has been edited."""

    def __init__(self, folder: Path, settings: Settings | None = None, *, rescue: bool = False) -> None:
        """With `rescue`, it opens even if it has no good settings: enough to show its status and to roll back."""
        self.folder = folder = folder.resolve()
        self.file = SettingsFile(folder)
        self.without_settings: str | None = None
        """Why its settings are only defaults, if they are."""
        marks = SETTINGS_FILE, LAST_GOOD_FILE, LEDGER_FILE
        if settings is None and not any((folder / name).is_file() for name in marks):
            raise BadInput(f"{folder} is not a workspace. Make one with `spar init`, or name one with --dir.")
        try:
            self._settings = settings or self.file.read()
        except BadInput as error:
            if not rescue:
                raise
            self._settings, self.without_settings = self.file.storage_alone(), str(error)
            if floor := self.ledger.state().floor:
                self._settings = self.settings.replace(task=floor.terms.task, requirements=floor.terms.requirements)
        files = self.settings.storage.files
        self.shared = files is not None
        """Whether policies and experience lie elsewhere, so that this machine holds only copies."""
        self.store = Store(files if files and files.startswith("s3://") else folder / (files or ""))
        self.policies = PolicyStore(folder / "policies", self.store)
        self.experience = folder / ("mirror" if self.shared else "experience")
        self.outbox = folder / "outbox" if self.shared else self.experience
        """Where a server on this machine logs."""
        self.metrics = folder / "training" / "metrics.v1.jsonl"
        self.checkpoint = folder / "training" / "checkpoint.npz"
        self.explored = folder / "training" / "explored"

    @property
    def settings(self) -> Settings:
        return self._settings

    def with_settings(self, settings: Settings) -> "Workspace":
        """A copy with other settings, which shares this workspace's ledger and store."""
        self.ledger  # noqa: B018  (opened now, so that both share it)
        (other := copy(self))._settings = settings
        return other

    def reloaded(self) -> "Workspace":
        settings = self.file.read()
        return self if settings == self.settings else self.with_settings(settings)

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

    def dataset(self, parts: Sequence[str] = ()) -> "Dataset | None":
        from spar.data.loading import read_dataset

        training = self.settings.training
        if training.dataset is None:
            return None
        return read_dataset(self.folder / training.dataset, self.settings.task.horizon, training.columns, parts)

    def policy(self, version: int) -> Policy:
        return self.policies.get(self.ledger.state().version(version).digest)

    def joined(self) -> "Joined":
        """Its live episodes, wherever their servers run. Each thread needs its own."""
        from spar.joining.joined import Joined

        return Joined(self.ledger, self.store, self.folder, self.settings)
