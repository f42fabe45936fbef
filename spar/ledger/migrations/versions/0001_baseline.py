"""The ledger's first format. Nothing leads to it: a new ledger is made from `spar.ledger.schema`."""

revision, down_revision = "0001", None
