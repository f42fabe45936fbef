"""Backing up a workspace to one archive, whatever its storage, and restoring it."""

import io
import secrets
import tarfile
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from spar.controller import actions
from spar.controller.rules import workspaces
from spar.controller.workspace.installing import drafting, install, local, require_empty_storage, require_unused
from spar.errors import BadInput, first_line
from spar.experience.parquet import compact
from spar.ledger import Ledger, State
from spar.settings import Settings
from spar.settings_file import SETTINGS_FILE
from spar.workspace import LEDGER_FILE, Workspace


def back_up(workspace: Workspace, path: Path, experience: bool) -> State:
    """Safe while spar runs: the ledger is copied as one snapshot, and a policy is stored before any row names it."""
    if path.exists():
        raise BadInput(f"{path} already exists.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".spar-") as folder:
        with closing(Ledger(Path(folder, LEDGER_FILE))) as snapshot:
            workspace.ledger.copy_to(snapshot)
            state = snapshot.state()
        (draft := Path(folder, "backup")).touch(0o600)  # spar.toml may hold secrets
        with tarfile.open(draft, "w") as archive:

            def add(name: str, content: bytes) -> None:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

            archive.add(Path(folder, LEDGER_FILE), LEDGER_FILE)
            add(SETTINGS_FILE, workspace.file.content or (workspace.folder / SETTINGS_FILE).read_bytes())
            digests = {version.digest for version in state.versions.values()}
            for digest in sorted(digests | {name.partition(".")[0] for name in workspace.store.names("spares")}):
                add(*workspace.policies.get(digest).bundle)
            for file in filter(Path.is_file, workspace.checkpoint.parent.rglob("[!.]*")):
                with suppress(FileNotFoundError):
                    add(str(file.relative_to(workspace.folder)), file.read_bytes())
            done: set[str] = set()
            # A segment may become Parquet meanwhile. It then shows under its new name.
            for _ in range(2 * experience):
                for name in sorted(set(workspace.store.names("experience")) - done):
                    with suppress(FileNotFoundError):
                        add(f"experience/{name}", workspace.store.get(f"experience/{name}"))
                        done.add(name)
        draft.rename(path)
    return state


def restore(path: Path, folder: Path) -> Workspace:
    """A spar.toml that is already in the folder is used, in place of the archive's."""
    require_unused(folder, "experience", "episodes", "training")
    with drafting(folder) as draft:
        try:
            with tarfile.open(path) as archive:
                archive.extractall(draft, filter="data")
        except (tarfile.TarError, EOFError) as error:
            raise BadInput(f"{path} is an incomplete backup: {first_line(error).rstrip(':')}") from None
        if not ((draft / LEDGER_FILE).is_file() and (draft / SETTINGS_FILE).is_file()):
            raise BadInput(f"{path} is not a backup of a workspace.")
        if (folder / SETTINGS_FILE).exists():
            (draft / SETTINGS_FILE).write_bytes((folder / SETTINGS_FILE).read_bytes())
        require_empty_storage(folder, settings := Settings.read(draft / SETTINGS_FILE))
        workspace = local(draft, settings)
        with closing(workspace.ledger) as ledger:
            last = ledger.verify()
            for version in ledger.state().versions.values():
                if workspace.policies.bundle(version.digest) is None:
                    raise BadInput(f"{path} is an incomplete backup: version {version.number} is missing or damaged.")
            reason = f"From a backup that ends at {last['time'][:19]} UTC, and lacks later rollbacks and revocations."
            # The lost ledger may have used the seeds that come next.
            actions.commit(workspace, workspaces.Restored(reason, 2**22 + secrets.randbelow(2**22)), actions.operator())
        compact(workspace.experience)
        return install(draft, folder)
