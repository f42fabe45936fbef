"""Measurements behind the figures in docs/benchmarks.md. Run one as `python -m benchmarks.NAME`."""

from collections.abc import Iterable, Sequence

from spar.controller import terminal


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    terminal.say(*terminal.table(header, rows))
