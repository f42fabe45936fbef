"""Periodic work on a background thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def repeating(work: Callable[[], None], seconds: float, patience: float) -> Iterator[None]:
    """Calls `work` every `seconds`, and once more on exit. The exit waits up to `patience` seconds for that call."""
    leaving = threading.Event()

    def repeat() -> None:
        last = False
        while not last:
            last = leaving.wait(seconds)
            work()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(patience)
