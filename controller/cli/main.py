"""The `spar` command. Each command imports what it needs as it runs, so that `--help` is instant."""

import os
import sys

import typer

from spar.controller import terminal
from spar.controller.cli import audit, gate, operate, run, setup, upkeep
from spar.errors import BadInput, SparError

app = typer.Typer(
    name="spar",
    help="Deploy reinforcement-learning policies behind a gate with a valid bound on their return.",
    epilog="Exit codes: 0 done or pass, 1 fail or refused, 2 bad usage or input, 3 inconclusive.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (setup, run, operate, gate, upkeep):
    app.add_typer(module.app)
app.add_typer(audit.app, name="audit")
app.add_typer(upkeep.tokens, name="token")


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # spar's matrices are small, and idle threads would spin
    try:
        app(prog_name="spar")
    except SparError as error:
        terminal.note(f"spar: {error}", *getattr(error, "__notes__", ()))
        sys.exit(error.exit_code)
    except OSError as error:
        terminal.note(f"spar: {error}")
        sys.exit(BadInput.exit_code)
