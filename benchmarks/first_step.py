"""Hopper, which notes the time of its first step in the file that FIRST_STEP names, and then gives up."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium


class Noting(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        with Path(os.environ["FIRST_STEP"]).open("a") as file:
            file.write(f"{time.time()}\n")
        raise RuntimeError("That was the first step.")


def make() -> Noting:
    return Noting(gymnasium.make("Hopper-v5"))
