"""Tokens, backups and restores. These need the workspace itself."""

import secrets
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli.call import Call, commands
from spar.controller.cli.options import Reason

app = typer.Typer()
command = commands(app, "folder", "as_json")
tokens = typer.Typer(help="Make, list and revoke tokens.", no_args_is_help=True)
token_command = commands(tokens, "folder", "as_json")


@token_command
def create(
    call: Call,
    name: Annotated[str, Argument(help="Whose it is. The audit log names it.")],
    role: Annotated[
        Literal["client", "viewer", "operator"],
        Option(help="A client asks for actions, a viewer reads, and an operator does all."),
    ],
) -> None:
    """Print a new token, once. From the first on, the server (for a client) or the controller needs one."""
    from spar.controller.rules.tokens import IssueToken
    from spar.ledger.access import hashed

    secret = f"spar_{secrets.token_urlsafe(32)}"
    call.commit(IssueToken(name, role, hashed(secret.encode())))
    call.tell({"name": name, "role": role, "token": secret}, secret)


@token_command
def list_(call: Call) -> None:
    """List the tokens' names and roles."""
    known = sorted(call.workspace.ledger.state().tokens.values(), key=lambda token: token.created_at)
    rows = [(token.name, token.role, "revoked" if token.revoked else "in use") for token in known]
    call.tell([t.model_dump(exclude={"sha256"}) for t in known], *terminal.table(["Name", "Role", "State"], rows))


@token_command
def revoke(call: Call, name: str, reason: Reason = "") -> None:
    """Stop a token from working, everywhere."""
    from spar.controller.rules.tokens import RevokeToken

    call.commit(RevokeToken(name, reason))
    call.tell({"name": name, "revoked": True}, f"The token {name} is revoked.")


@command
def backup(
    call: Call,
    file: Annotated[Path, Argument(help="A new tar archive.")],
    experience: Annotated[bool, Option(help="Take the experience log too.")] = True,
) -> None:
    """Write the ledger, the policies, the settings and the trainer's state to one file, while spar runs."""
    from spar.controller.workspace.backup import back_up

    state = back_up(call.workspace, file, experience)
    result = {"file": str(file), "versions": len(state.versions), "events": state.revision}
    call.tell(result, f"Wrote {len(state.versions):,} versions and {state.revision:,} events to {file}.")


@command
def restore(call: Call, file: Annotated[Path, Argument(help="From `spar backup`.")]) -> None:
    """Make a workspace from a backup, in any storage. Promotion stays paused until you resume it."""
    from spar.controller.operator import status
    from spar.controller.workspace import backup

    report = status.status(backup.restore(file, call.folder.resolve()))
    message = (
        f"Restored, with version {report['deployed']['version']} deployed. Repeat any rollback or revocation that "
        "came after the backup, then run `spar resume`."
    )
    call.tell(report, message)
