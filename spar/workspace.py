"""A workspace: the folder with `spar.toml`, and where its state lies."""

from functools import cached_property
from pathlib import Path

from spar.errors import BadInput
from spar.ledger import Ledger
from spar.policy import Policy, PolicyStore
from spar.settings import Settings

SETTINGS_FILE = "spar.toml"
LEDGER_FILE = "ledger.db"


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.resolve()
        if not (folder / SETTINGS_FILE).is_file():
            raise BadInput(f"{folder} is not a workspace. Make one with `spar init`, or name one with --dir.")
        self.settings = Settings.read(folder / SETTINGS_FILE)
        self.policies = PolicyStore(folder / "policies")
        self.experience = folder / "experience"
        self.metrics = folder / "training" / "metrics.v1.jsonl"
        self.checkpoint = folder / "training" / "checkpoint.npz"
        self.explored = folder / "training" / "explored"

    @cached_property
    def ledger(self) -> Ledger:
        path = self.folder / LEDGER_FILE
        if not path.is_file():
            raise BadInput(f"The workspace's ledger, {path}, is missing.")
        return Ledger(path)

    @property
    def dataset(self) -> Path | None:
        path = self.settings.training.dataset
        return path and self.folder / path

    def policy(self, version: int) -> Policy:
        return self.policies.get(self.ledger.state().version(version).digest)

    def reload(self) -> None:
        self.settings = Settings.read(self.folder / SETTINGS_FILE)
