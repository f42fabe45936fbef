"""Following a workspace's `spar.toml`. While it is broken or half written, the last good settings stay in force."""

import logging
import re
import threading
import time
import tomllib
from contextlib import suppress
from pathlib import Path

from spar.errors import BadInput
from spar.settings import Settings, StorageSettings, from_environment
from spar.system.files import write_durably

log = logging.getLogger(__name__)
SETTINGS_FILE, LAST_GOOD_FILE = "spar.toml", ".spar.toml.last-good"
_QUIET_SECONDS = 0.25
"""An edit counts once the file has been left alone for this long."""


class SettingsFile:
    def __init__(self, folder: Path) -> None:
        self._path, self._copy, self._lock = folder / SETTINGS_FILE, folder / LAST_GOOD_FILE, threading.Lock()
        self._seen: bytes | None = None
        self._good: Settings | None = None
        self.content = b""
        """The text of the settings that are in force."""
        self.problem: str | None = None
        """Why the file's current settings are not in force, or None if they are."""

    def read(self) -> Settings:
        """Raises `BadInput` only if there have never been good settings."""
        with self._lock:
            try:
                content = self._path.read_bytes()
                if content != self._seen or self._good is None:
                    self._take(content)
            except (BadInput, OSError) as error:
                if (self._good or self._load_last_good()) is None:
                    raise BadInput(str(error)) from None
                problem = f"{str(error).rstrip('.')}. The last good settings stay in force."
                if problem != self.problem:
                    log.warning("%s", problem)
                self._seen, self.problem = None, problem
            assert self._good is not None
            return self._good

    def storage_alone(self) -> Settings:
        """Defaults, with only what is needed to find the ledger: for when nothing else can be read."""
        section = {}
        with suppress(OSError, ValueError):
            text = re.search(r"^\[storage\][^[]*", self._path.read_text(encoding="utf-8-sig"), re.MULTILINE)
            section = tomllib.loads(text[0] if text else "").get("storage", {})
        with suppress(BadInput):
            section |= from_environment().get("storage", {})
        return Settings(storage=StorageSettings.checked(**{k: section[k] for k in ("ledger", "files") if k in section}))

    def _take(self, content: bytes) -> None:
        settings, before = Settings.read(self._path, content), self._good or self._load_last_good()
        if before is not None and content != self.content:
            self._require_complete(content, settings, before)
            time.sleep(min(max(self._path.stat().st_mtime + _QUIET_SECONDS - time.time(), 0), _QUIET_SECONDS))
            if self._path.read_bytes() != content:
                raise BadInput(f"{self._path} is being written.")
        if content != self.content:
            with suppress(OSError):  # the folder may be read-only
                write_durably(self._copy, content, mode=self._path.stat().st_mode & 0o666)
        self._good, self._seen, self.content, self.problem = settings, content, content, None

    def _load_last_good(self) -> Settings | None:
        with suppress(OSError, BadInput):
            self._good, self.content = Settings.read(self._copy, content := self._copy.read_bytes()), content
        return self._good

    def _require_complete(self, content: bytes, settings: Settings, before: Settings) -> None:
        """Some files are valid TOML, and yet cannot be what was meant."""
        limits, floor = settings.task.return_range, settings.gate.floor
        if not content.strip():
            raise BadInput(f"{self._path} is empty.")
        guards = [(own.requirements, own.promotion.approvers, own.promotion.approval) for own in (settings, before)]
        if self.content.startswith(content) and guards[0] != guards[1]:
            raise BadInput(
                f"{self._path} looks cut short, and drops a safeguard. If you mean that, add a comment to it."
            )
        if limits is None and (before.task.return_range or floor is not None):
            raise BadInput(f"{self._path} lacks task.return_range.")
        if limits and floor is not None and floor >= limits[1]:
            raise BadInput(f"In {self._path}, gate.floor must be under the top of task.return_range, {limits[1]:g}.")
        if before.storage.ledger and not settings.storage.ledger and not self._path.with_name("ledger.db").exists():
            raise BadInput(f"{self._path} lacks storage.ledger.")
