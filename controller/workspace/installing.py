"""Installing a workspace. It is built in a temporary folder with local storage, so a failure leaves nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from spar.errors import BadInput
from spar.ledger import Ledger
from spar.settings import Settings, StorageSettings, from_environment
from spar.settings_file import SETTINGS_FILE
from spar.workspace import LEDGER_FILE, Workspace

SHARED = ("spares", "experience")
"""The folders that a shared store holds in place of the workspace."""


def require_unused(folder: Path, *also: str) -> None:
    for taken in (folder / name for name in (LEDGER_FILE, "policies", "spares", *also) if (folder / name).exists()):
        raise BadInput(f"{taken} already exists. Name another folder with --dir.")


def require_empty_storage(folder: Path, settings: Settings) -> None:
    """Two workspaces in one store would take each other's episodes for evidence."""
    storage = Settings.layered({"storage": dict(settings.storage)}, {"storage": from_environment().get("storage", {})})
    if url := storage.storage.ledger:
        with closing(Ledger(url.get_secret_value())) as ledger:
            if ledger.state().revision:
                raise BadInput("The ledger that storage.ledger names already holds a workspace.")
    workspace = Workspace(folder, storage)
    if workspace.shared and any(map(workspace.store.names, (*SHARED, "open"))):
        raise BadInput(f"{storage.storage.files} already holds a workspace's files. Change storage.files.")


def local(draft: Path, settings: Settings) -> Workspace:
    return Workspace(draft, settings.replace(storage=StorageSettings()))


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    with tempfile.TemporaryDirectory(dir=existing, prefix=".spar-") as draft:
        yield Path(draft)


def install(draft: Path, folder: Path) -> Workspace:
    """The settings go last: until they are there, the folder is not a workspace."""
    workspace = Workspace(folder, Settings.read(draft / SETTINGS_FILE))
    for path in [path for name in SHARED for path in draft.glob(f"{name}/*")] if workspace.shared else []:
        workspace.store.put(str(path.relative_to(draft)), path.read_bytes())
        path.unlink()
    if url := workspace.settings.storage.ledger:
        with closing(Ledger(draft / LEDGER_FILE)) as own, closing(Ledger(url.get_secret_value())) as shared:
            own.copy_to(shared)
        (draft / LEDGER_FILE).unlink()
    for path in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path.name == SETTINGS_FILE):
        (target := folder / path.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    workspace.file.read()  # which keeps them as the last good settings
    return workspace
