"""What commands show. Results go to standard output; progress and notes go to standard error."""

import json
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
Report = dict[str, Any]
"""What a command prints with --json, or the API answers."""


def plain(text: object) -> str:
    """Escapes control characters, so that users' text cannot drive the terminal."""
    if (text := str(text)).isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(*lines: str) -> None:
    print("\n".join(map(plain, lines)), flush=True)


def note(*lines: str) -> None:
    print("\n".join(map(plain, lines)), file=sys.stderr, flush=True)


def emit(content: object) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{number(round(seconds, 1) or 0.1)} s"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [list(header), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


@contextmanager
def progress(
    what: str, unit: str | None, total: int | None = None, plain_seconds: float = 5
) -> Iterator[Callable[[int], None]]:
    """A live line on a terminal, and elsewhere a plain one every few seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        count, console = TextColumn(f"{{task.completed:,}} {unit}" if unit else ""), Console(stderr=True)
        columns = TextColumn(what), BarColumn(), count, TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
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
