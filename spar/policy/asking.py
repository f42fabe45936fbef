"""Asking the user what a graph does not show."""

import json
from collections.abc import Mapping

from spar.errors import BadInput


def unclear(what: str, *choices: Mapping[str, object], usual: bool = False, first: str = "") -> BadInput:
    """An error that lists the settings to choose from. All are commented out, except the first if it is `usual`."""
    error = BadInput(
        f"{first}spar cannot tell {what}. Say so in spar.toml, which `spar init` reads if it is there and "
        f"`spar certify` takes with --settings. Keep one of these choices, without a # before it:"
    )
    error.add_note("[policy]")
    for at, choice in enumerate(choices):
        if at:
            error.add_note("## or")
        for name, value in choice.items():
            line = f"{name} = {json.dumps(value, separators=(', ', ' = '), ensure_ascii=False)}"
            error.add_note(line if usual and not at else f"# {line}")
    return error
