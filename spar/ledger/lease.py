"""One process at a time in a role."""

import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from sqlalchemy import select

from spar.ledger import schema
from spar.ledger.database import Ledger, LedgerUnavailable

SECONDS = 10.0
"""How long a dead holder keeps its role."""


class Lease:
    """Inside the `with` block, takes the role whenever it is free and keeps it renewed."""

    def __init__(self, ledger: Ledger, role: str) -> None:
        self._ledger, self._role, self._holder = ledger, role, uuid.uuid4().hex
        self._until = 0.0
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    @property
    def held(self) -> bool:
        return time.time() < self._until

    def __enter__(self) -> Self:
        self._renew()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join()
        with suppress(LedgerUnavailable), self._ledger.transaction(write=True) as connection:
            connection.execute(schema.leases.delete().where(schema.leases.c.holder == self._holder))

    def _keep(self) -> None:
        while not self._leaving.wait(SECONDS / 4 if self.held else 0.5):
            with suppress(LedgerUnavailable):
                self._renew()

    def _renew(self) -> None:
        table = schema.leases
        with self._ledger.transaction(write=True) as connection:
            now = time.time()
            mine = table.c.role == self._role
            holder = connection.scalar(select(table.c.holder).where(mine, table.c.expires_at > now))
            if holder not in (None, self._holder):
                return
            connection.execute(table.delete().where(mine))
            connection.execute(table.insert().values(role=self._role, holder=self._holder, expires_at=now + SECONDS))
        self._until = now + SECONDS


def roles_held(ledger: Ledger) -> list[str]:
    table = schema.leases
    with ledger.transaction() as connection:
        return list(connection.scalars(select(table.c.role).where(table.c.expires_at > time.time())))
