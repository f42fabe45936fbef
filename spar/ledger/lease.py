"""One process at a time in a role."""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from sqlalchemy import select

from spar.errors import Unavailable
from spar.ledger import engines, schema
from spar.ledger.database import Ledger

SECONDS = 10.0
"""How long a holder that is silent, or dead on another machine, keeps its role."""


class Lease:
    """Inside the `with` block, takes the role whenever it is free and keeps it renewed."""

    def __init__(self, ledger: Ledger, role: str) -> None:
        self._ledger, self._role, self._holder = ledger, role, f"{_machine()} {os.getpid()} {uuid.uuid4().hex}"
        self._until = 0.0
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    @property
    def held(self) -> bool:
        return time.monotonic() < self._until

    def __enter__(self) -> Self:
        self._renew()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join()
        with suppress(Unavailable), self._ledger.transaction(write=True) as connection:
            connection.execute(schema.leases.delete().where(schema.leases.c.holder == self._holder))

    def _keep(self) -> None:
        while not self._leaving.wait(SECONDS / 4 if self.held else 0.5):
            with suppress(Unavailable):
                self._renew()

    def _renew(self) -> None:
        table, asked_at = schema.leases, time.monotonic()
        with self._ledger.transaction(write=True) as connection:
            now = engines.clock(connection)
            mine = table.c.role == self._role
            holder = connection.scalar(select(table.c.holder).where(mine, table.c.expires_at > now))
            if holder not in (None, self._holder) and not _dead(holder):
                self._until = 0
                return
            connection.execute(table.delete().where(mine))
            connection.execute(table.insert().values(role=self._role, holder=self._holder, expires_at=now + SECONDS))
        self._until = asked_at + SECONDS


def roles_held(ledger: Ledger) -> list[str]:
    table = schema.leases
    with ledger.transaction() as connection:
        leases = connection.execute(select(table).where(table.c.expires_at > engines.clock(connection)))
        return [lease.role for lease in leases if not _dead(lease.holder)]


@cache
def _machine() -> str:
    """An identifier shared by the processes that can see each other's process ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{Path('/proc/self/ns/pid').readlink()}"
    except OSError:  # a system with no /proc has no namespaces of processes either
        return f"{uuid.getnode():x}/{''.join(socket.gethostname().split())}"


def _dead(holder: str) -> bool:
    machine, process, _ = holder.split()
    try:
        if machine == _machine():
            os.kill(int(process), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
