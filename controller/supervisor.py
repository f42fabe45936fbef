"""Running the server, the controller and the trainer as child processes."""

import logging
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from spar.errors import BadInput, require_extra
from spar.ledger.access import ACTING, OPERATING, listen
from spar.system.processes import stopping
from spar.workspace import Workspace

log = logging.getLogger(__name__)
_STOP_SECONDS = 25
_LONGEST_PAUSE = 30


@dataclass
class _Child:
    arguments: list[str]
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    restart_at: float = 0
    pause: float = 0.5


class Supervisor:
    """Children share this process's group. One that dies is started again, after a growing pause."""

    def __init__(
        self, folder: Path, port: int, train: bool, output: IO[bytes] | None = None, operator_port: int | None = None
    ) -> None:
        control = ["control", "--port", str(operator_port)] if operator_port else ["control"]
        commands = [["serve", "--port", str(port)], control, *[["train"]] * train]
        self._children = {command[0]: _Child([*command, "--dir", str(folder)]) for command in commands}
        self._output = output

    def __enter__(self) -> Self:
        self.tend()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self._children)

    def tend(self) -> None:
        now = time.monotonic()
        for name, child in list(self._children.items()):
            if child.process is None:
                if now >= child.restart_at:
                    child.process, child.started_at = self._start(child), now
            elif (status := child.process.poll()) == BadInput.exit_code:
                # It has said what is wrong, and starting it again would not mend that.
                del self._children[name]
                if name == "serve":
                    raise BadInput("The server could not start.")
                log.warning("Going on without `spar %s`.", name)
            elif status is not None:
                child.pause = 1 if now - child.started_at > 60 else min(2 * child.pause, _LONGEST_PAUSE)
                child.process, child.restart_at = None, now + child.pause
                log.warning("`spar %s` ended with status %d. It starts again in %g s.", name, status, child.pause)

    def stop(self, *names: str) -> None:
        children = [self._children.pop(name) for name in names if name in self._children]
        processes = [child.process for child in children if child.process]
        try:
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning("A process did not stop within %d s, and is killed.", _STOP_SECONDS)
        finally:
            for process in processes:
                process.kill()
                process.wait()

    def _start(self, child: _Child) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "spar", *child.arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
        )


def run_all(workspace: Workspace, port: int | None, operator_port: int | None, train: bool) -> None:
    """Until a signal. What would stop a child from starting is refused first."""
    state, settings = workspace.ledger.state(), workspace.settings
    workspace.policy(state.head.incumbent)
    listen(settings.server.host, port := port or settings.server.port, state, ACTING).close()
    listen(settings.operator.host, operator_port or settings.operator.port or 0, state, OPERATING).close()
    if train:
        require_extra("torch", "train", otherwise="Or run with --no-train.")
    with Supervisor(workspace.folder, port, train, operator_port=operator_port) as supervisor:
        while not stopping.is_set():
            time.sleep(0.2)
            supervisor.tend()
