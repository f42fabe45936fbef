"""Making and revoking tokens."""

import re

from spar.controller.rules.events import IssueToken, RevokeToken
from spar.errors import BadInput, Refused
from spar.ledger import Change, State, Token


def issue(state: State, event: IssueToken, now: float) -> Change:
    if not re.fullmatch(r"[\w.@+-]{1,64}", event.name):
        raise BadInput("A token's name is up to 64 letters, digits and the marks . @ + - _")
    if (namesake := state.tokens.get(event.name)) and not namesake.revoked:
        raise Refused(f"There is a token named {event.name}. Revoke it first, or choose another name.")
    token = Token(name=event.name, role=event.role, sha256=event.sha256, created_at=now)
    return Change("token_created", None, f"{token.name}, with the role {token.role}.", (token,))


def revoke(state: State, event: RevokeToken) -> Change:
    if (token := state.tokens.get(event.name)) is None or token.revoked:
        raise BadInput(f"No token named {event.name} is in use.")
    return Change("token_revoked", None, f"{token.name}. {event.reason}".strip(), (token.replace(revoked=True),))
