"""Work that repeats beside a process's own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def repeating(work: Callable[[], None], seconds: float, patience: float) -> Iterator[None]:
    """After each pause of `seconds`, and once more on leaving, which waits for it for up to `patience`."""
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
