"""What commands show. Results go to standard output; progress and notes go to standard error."""

import json
import logging
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TypeVar

T = TypeVar("T")


def plain(text: object) -> str:
    """Users' text with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def say(*lines: str) -> None:
    print("\n".join(map(plain, lines)), flush=True)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def emit(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say(*("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in lines))


def start_logging(role: str, level: int = logging.INFO) -> None:
    class Plain(logging.Formatter):
        def formatMessage(self, record: logging.LogRecord) -> str:
            return plain(super().formatMessage(record))

    handler = logging.StreamHandler()
    handler.setFormatter(Plain(f"%(asctime)s {role:<7} %(message)s", "%H:%M:%S"))
    for package in ("spar", "policy_server", "certification", "training", "controller"):
        logging.getLogger(package).handlers = [handler]
        logging.getLogger(package).setLevel(level)
        logging.getLogger(package).propagate = False


@contextmanager
def progress(
    what: str, unit: str | None, total: int | None = None, plain_seconds: float = 5
) -> Iterator[Callable[[int], None]]:
    """A live line on a terminal, and elsewhere a plain one every few seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = (
            TextColumn(what),
            BarColumn(),
            TextColumn(f"{{task.completed:,}} {unit}" if unit else ""),
            TimeElapsedColumn(),
        )
        with Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            task = bar.add_task(what, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    due = time.monotonic() + plain_seconds

    def advance(done: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            note(f"{what}: {done:,}{f' of {total:,}' if total else ''} {unit}")
            due = time.monotonic() + plain_seconds

    yield advance


def follow(counts: Generator[int, None, T], what: str, unit: str) -> T:
    """Run work that yields its count to the end, and return its result."""
    with progress(what, unit) as advance, closing(counts):
        while True:
            try:
                advance(next(counts))
            except StopIteration as end:
                result: T = end.value
                return result
