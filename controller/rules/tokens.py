"""Making and revoking tokens."""

import re

from spar.controller.rules.event import Event
from spar.errors import BadInput, Refused
from spar.ledger import Change, State, Token
from spar.ledger.records import Role
from spar.settings import Settings


class IssueToken(Event):
    name: str
    role: Role
    sha256: str

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        if not re.fullmatch(r"[\w.@+-]{1,64}", self.name):
            raise BadInput("A token's name is up to 64 letters, digits and the marks . @ + - _")
        if (existing := state.tokens.get(self.name)) and not existing.revoked:
            raise Refused(f"There is a token named {self.name}. Revoke it first, or choose another name.")
        token = Token(name=self.name, role=self.role, sha256=self.sha256, created_at=now)
        return Change("token_created", None, f"{token.name}, with the role {token.role}.", (token,))


class RevokeToken(Event):
    name: str
    reason: str = ""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        if (token := state.tokens.get(self.name)) is None or token.revoked:
            raise BadInput(f"No token named {self.name} is in use.")
        return Change("token_revoked", None, f"{token.name}. {self.reason}".strip(), (token.replace(revoked=True),))
