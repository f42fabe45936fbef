"""Tokens, backups and restores. These need the workspace itself."""

import secrets
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli.options import HERE, Dir, Json, Reason, workspace_in

app = typer.Typer()
tokens = typer.Typer(help="Make, list and revoke tokens.", no_args_is_help=True)


@tokens.command()
def create(
    name: Annotated[str, Argument(help="Whose it is. The audit log names it.")],
    role: Annotated[
        Literal["client", "viewer", "operator"],
        Option(help="A client asks for actions, a viewer reads, and an operator does all."),
    ],
    folder: Dir = HERE,
    as_json: Json = False,
) -> None:
    """Print a new token, once. From the first on, the server (for a client) or the controller needs one."""
    from spar.controller import actions
    from spar.controller.rules.tokens import IssueToken
    from spar.ledger.access import hashed

    secret = f"spar_{secrets.token_urlsafe(32)}"
    actions.commit(workspace_in(folder), IssueToken(name, role, hashed(secret.encode())), actions.operator())
    terminal.tell({"name": name, "role": role, "token": secret}, secret, as_json)


@tokens.command("list")
def list_tokens(folder: Dir = HERE, as_json: Json = False) -> None:
    """List the tokens' names and roles."""
    known = sorted(workspace_in(folder).ledger.state().tokens.values(), key=lambda token: token.created_at)
    if as_json:
        return terminal.emit([token.model_dump(exclude={"sha256"}) for token in known])
    return terminal.table(
        ["Name", "Role", "State"], [(t.name, t.role, "revoked" if t.revoked else "in use") for t in known]
    )


@tokens.command()
def revoke(name: str, reason: Reason = "", folder: Dir = HERE, as_json: Json = False) -> None:
    """Stop a token from working, everywhere."""
    from spar.controller import actions
    from spar.controller.rules.tokens import RevokeToken

    actions.commit(workspace_in(folder), RevokeToken(name, reason), actions.operator())
    terminal.tell({"name": name, "revoked": True}, f"The token {name} is revoked.", as_json)


@app.command()
def backup(
    file: Annotated[Path, Argument(help="A new tar archive.")],
    experience: Annotated[bool, Option(help="Take the experience log too.")] = True,
    folder: Dir = HERE,
    as_json: Json = False,
) -> None:
    """Write the ledger, the policies, the settings and the trainer's state to one file, while spar runs."""
    from spar.controller.workspace.backup import back_up

    state = back_up(workspace_in(folder), file, experience)
    result = {"file": str(file), "versions": len(state.versions), "events": state.revision}
    terminal.tell(result, f"Wrote {len(state.versions):,} versions and {state.revision:,} events to {file}.", as_json)


@app.command()
def restore(
    file: Annotated[Path, Argument(help="From `spar backup`.")], folder: Dir = HERE, as_json: Json = False
) -> None:
    """Make a workspace from a backup, in any storage. Promotion stays paused until you resume it."""
    from spar.controller.operator import status
    from spar.controller.workspace import backup

    report = status.status(backup.restore(file, folder.resolve()))
    message = (
        f"Restored, with version {report['deployed']['version']} deployed. Repeat any rollback or revocation that "
        "came after the backup, then run `spar resume`."
    )
    terminal.tell(report, message, as_json)
