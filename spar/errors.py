"""The exceptions that carry every error message meant for a user."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class SparError(Exception):
    """Something that the user can act on. Commands print it without a traceback."""

    exit_code = 1


class Refused(SparError):
    """A well-formed request that the rules do not allow."""


class BadInput(SparError, ValueError):
    """A file, setting or argument that spar cannot use."""

    exit_code = 2


class Unavailable(SparError):
    """The ledger, a store or a remote controller cannot be used just now. It says nothing of any policy."""


class SimulatorFault(SparError):
    """The simulator crashed, hung or returned nonsense, so nothing can be concluded."""

    exit_code = 3


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Names the file in any `BadInput` that is raised inside."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{subject}: {error}") from None


def require_extra(module: str, extra: str, otherwise: str = "") -> None:
    if find_spec(module) is None:
        raise BadInput(
            f"This needs {module}, which is not installed. "
            f"Install spar's `{extra}` extra: pip install '.[{extra}]' in spar's folder. {otherwise}".strip()
        )


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote, and with no URL's password."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r"://[^/\s]*@", "://", line)[:300]


def listed(names: Iterable[object], most: int = 200) -> str:
    """With commas between them, and cut after a whole name if they are too long."""
    text = ", ".join(map(str, names))
    return text if len(text) <= most else f"{text[:most].rpartition(', ')[0] or text[:most]} and more"
