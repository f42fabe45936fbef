"""Short ways to ask what users ask."""

import asyncio
import csv
import json

import aiohttp

from tests import rig, tasks

BANDIT = {"task": {"return_range": (0, 1), "horizon": 1}, "server": {"reward_window": 1}}


def env_of(folder, name, **arguments):
    """A factory for `--env`, in a module of the user's own."""
    text = f"from tests.outside.simulators import {name}\n\ndef make():\n    return {name}(**{arguments!r})\n"
    (folder / "world.py").write_text(f"import sys; sys.path.append({str(rig.ROOT)!r})\n{text}")
    return "world:make"


def certify(folder, model, *options, floor, limits=(0, 1), policy=None):
    if policy:
        lines = [f"{key} = {json.dumps(value)}" for key, value in policy.items()]
        (folder / "policy.toml").write_text("\n".join(["[policy]", *lines]))
        options += ("--settings", "policy.toml")
    file = [tasks.save(model, folder / "candidate.onnx")] if model else []
    return rig.spar("certify", *file, *options, "--floor", floor, "--return-range", *limits, "--json", cwd=folder)


def table(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def crowd(url, visit, until, connections=64):
    """Call `visit(post)` again and again on each of many connections."""

    async def run():
        async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(300)) as session:

            async def post(path, **body):
                async with session.post(path, json=body) as response:
                    return response.status, await response.json()

            async def client():
                for _ in range(10_000):
                    if watcher.done():
                        return
                    await visit(post)

            watcher = asyncio.create_task(asyncio.to_thread(rig.eventually, until))
            await asyncio.gather(watcher, *(client() for _ in range(connections)))

    asyncio.run(run())


def canary_of(workspace, model):
    number = rig.offer(workspace, model)
    rig.eventually(lambda: rig.version(workspace, number).trial)
    return number


def metric(text, name):
    return float(dict(line.split(" ", 1) for line in text.splitlines())[name])
