"""Starting a server on one core, and loading it with `wrk` from another, over loopback."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

SERVER_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
STEPS = 100
"""Of each episode. Then a new id takes its turn."""
_SCRIPT = """
local body, sent = io.open("body", "rb"):read("*a"), 0
wrk.method = "POST"
{headers}
local fixed = wrk.format(nil, nil, nil, body)
function request()
  if not {named} then return fixed end
  sent = sent + 1
  local name = "{run}-" .. sent % {episodes} .. "-" .. math.floor(sent / {episodes} / {steps})
  return wrk.format(nil, nil, nil, (body:gsub("EPISODE", name)))
end
function done(summary, latency)
  local e = summary.errors
  print(string.format("[%f, %f, %f, %d]", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass(frozen=True)
class Post:
    path: str
    body: bytes
    """`EPISODE` stands for an id."""
    headers: dict[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})
    episodes: int = 64


class Measured(NamedTuple):
    per_second: float
    median_ms: float
    p99_ms: float
    failed: int


class Server(NamedTuple):
    pid: int
    port: int
    seconds_to_ready: float


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def status_of(port: int, path: str) -> int:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    with suppress(OSError):
        connection.request("GET", path)
        return connection.getresponse().status
    return 0


@contextmanager
def started(command: list[object], probe: str, environment: dict[str, str] | None = None) -> Iterator[Server]:
    """`PORT`, in the command or the environment, stands for a free one."""
    port, began = free_port(), time.monotonic()
    words = [str(port) if word == "PORT" else str(word) for word in ("taskset", "-c", SERVER_CORE, *command)]
    own = {name: str(port) if value == "PORT" else value for name, value in (environment or {}).items()}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(words, env=os.environ | own, stdout=output, stderr=output, start_new_session=True)
        try:
            while status_of(port, probe) != 200:
                if process.poll() is not None or time.monotonic() > began + 120:
                    output.seek(0)
                    raise SystemExit(f"{words} did not start:\n{output.read()}")
                time.sleep(0.01)
            yield Server(process.pid, port, time.monotonic() - began)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 15)
            process.wait()


def until_idle() -> None:
    """So that what one server leaves for later, as spar does its Parquet, takes nothing from the next."""

    def idle_ticks() -> int:
        lines = Path("/proc/stat").read_text().splitlines()
        return int(next(line for line in lines if line.startswith(f"cpu{SERVER_CORE} ")).split()[4])

    for _ in range(300):
        before = idle_ticks()
        time.sleep(0.2)
        if idle_ticks() - before >= 0.15 * os.sysconf("SC_CLK_TCK"):
            return


def load(port: int, post: Post, seconds: int, connections: int = 64) -> Measured:
    headers = "\n".join(f'wrk.headers["{name}"] = "{value}"' for name, value in post.headers.items())
    named, run = str(b"EPISODE" in post.body).lower(), os.urandom(3).hex()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(post.body)
        script = _SCRIPT.format(headers=headers, named=named, run=run, episodes=post.episodes, steps=STEPS)
        Path(folder, "post.lua").write_text(script)
        command = f"taskset -c {LOAD_CORE} wrk -t1 -c{connections} -d{seconds}s --timeout 20s -s post.lua".split()
        output = subprocess.check_output([*command, f"http://127.0.0.1:{port}{post.path}"], cwd=folder, text=True)
    return Measured(*json.loads(output.splitlines()[-1]))
