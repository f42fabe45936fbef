"""Learning single decisions. The real server, joiner, trainer and gate take turns, and only what is deployed counts.

`digits` names scikit-learn's digits, and the right answer is clicked 3% of the time. `banking` routes the texts of
Banking77 with all-MiniLM-L6-v2, and learns only whether that was right. It needs `tokenizers` 1 and `huggingface_hub`.
"""

import argparse
import importlib
import resource
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import pandas as pd
from fastapi.testclient import TestClient
from onnx import numpy_helper
from sklearn.datasets import load_digits

from benchmarks import table
from spar.arrays import Array
from spar.controller.loop import Controller
from spar.controller.workspace.init import create_workspace
from spar.policy.editing import Builder, set_output
from spar.policy.observations import observations_of
from spar.policy.runner import Runner
from spar.policy_server.http.app import create_app
from spar.settings import Settings
from spar.training.trainer import Trainer
from tests import tasks

BATCH, WINDOW = 500, 0.2


class Problem(NamedTuple):
    first: onnx.ModelProto
    exploration: tuple[str, float]
    click_rate: float
    observations: list[Any]
    answers: Array
    training: int
    """The observations after so many are held out."""


def digits(rng: np.random.Generator, _: Path) -> Problem:
    """The first policy compares an image with one example of each digit."""
    images, answers = load_digits(return_X_y=True)
    order = rng.permutation(len(answers))
    images, answers = (images[order] - images.mean(axis=0)) / 16, answers[order]
    examples = images[[int(np.argmax(answers == digit)) for digit in range(10)]]
    first = tasks.chain(("Gemm", 3 * examples.T / np.linalg.norm(examples, axis=1), np.zeros(10)), shape=(64,))
    return Problem(first, ("epsilon_greedy", 0.2), 0.03, images.tolist(), answers, 1300)


def banking(_: np.random.Generator, data: Path) -> Problem:
    """The first policy compares a text's embedding with that of each intent's name."""
    download, name = importlib.import_module("huggingface_hub").hf_hub_download, "Xenova/all-MiniLM-L6-v2"
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(download(name, "tokenizer.json"))
    tokenizer.padding = None
    tokenizer = tokenizer.compile()
    model, new = onnx.load(download(name, "onnx/model.onnx")), Builder("head")
    mean = new.add("ReduceMean", model.graph.output[0].name, axes=[1], keepdims=0)
    embedding = new.add("Div", mean, new.add("ReduceL2", mean, axes=[1]))
    set_output(model, new, embedding, ["batch", 384], [model.graph.output[0].name])

    training, test = (pd.read_csv(data / f"{part}.csv") for part in ("train", "test"))
    texts, intents = pd.concat([training, test]).to_numpy().T
    names, answers = np.unique(intents, return_inverse=True)
    session = importlib.import_module("onnxruntime").InferenceSession(model.SerializeToString())
    tokens = (np.array([tokenizer.encode(own.replace("_", " ")).ids]) for own in names)
    feeds = ({"input_ids": own, "attention_mask": 1 + 0 * own, "token_type_ids": 0 * own} for own in tokens)
    head = 20 * np.vstack([session.run(None, own)[0] for own in feeds]).T
    model.graph.initializer.extend([numpy_helper.from_array(head, "w"), numpy_helper.from_array(0 * head[0], "b")])
    new = Builder("scores")
    set_output(model, new, new.add("Gemm", embedding, "w", "b", output="logits"), ["batch", len(names)], [embedding])
    seen = [{"input_ids": own.ids} for own in tokenizer.encode_batch(texts.tolist())]
    return Problem(model, ("softmax", 1), 1, seen, answers, len(training))


def run(folder: Path, problem: Problem, seed: int, marks: list[int], evidence: str) -> list[str]:
    rng, (kind, scale) = np.random.default_rng([1, seed]), problem.exploration
    settings = {
        "task": {"horizon": 1, "return_range": (0, 1)},
        "policy": {"exploration": kind, "exploration_scale": scale, "output_kind": "logits"},
        "gate": {"evidence": evidence, "canary_share": [0.5]},
        "server": {"reward_window": WINDOW},
        "promotion": {"approval": "automatic"},
        "training": {"seed": seed},
    }
    workspace = create_workspace(folder, Settings.layered(settings), tasks.save(problem.first, folder / "first.onnx"))

    def accuracy() -> str:
        """Of the deployed version's best action, on what is held out."""
        runner = Runner(workspace.policy(workspace.ledger.state().head.incumbent))
        seen = observations_of(problem.observations[problem.training :], runner.spec.spaces)
        return f"{np.mean(runner.distribution(seen)[0].mode() == problem.answers[problem.training :]):.3f}"

    trainer, results = Trainer(workspace), [accuracy()]
    with TestClient(create_app(workspace)) as client, closing(Controller(workspace)) as controller:
        for decisions in range(BATCH, marks[-1] + 1, BATCH):
            shown = rng.integers(problem.training, size=BATCH)
            reply = client.post(
                "/v1/act/batch", json={"observations": [problem.observations[at] for at in shown]}
            ).json()
            clicks = (reply["actions"] == problem.answers[shown]) * (rng.random(BATCH) < problem.click_rate) * 1.0
            client.post("/v1/rewards/batch", json={"episode_ids": reply["episode_ids"], "values": clicks.tolist()})
            time.sleep(WINDOW)
            while trainer.tick():
                pass
            for _ in range(6):
                controller.tick()
            results += [accuracy()] if decisions in marks else []
    return [*results, str(sum(event["kind"] == "promoted" for event in workspace.ledger.events()))]


def main() -> None:
    problems = {problem.__name__: problem for problem in (digits, banking)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=problems)
    parser.add_argument("--data", type=Path, help="a folder with Banking77's train.csv and test.csv")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--marks", type=int, nargs="+", default=[10_000, 30_000])
    parser.add_argument("--evidence", default="off_policy")
    given, rows = parser.parse_args(), []
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            problem = problems[given.problem](np.random.default_rng(seed), given.data)
            rows.append((seed, *run(Path(folder), problem, seed, given.marks, given.evidence)))
    table(["Seed", "Start", *(f"{mark:,}" for mark in given.marks), "Promotions"], rows)
    print(f"The process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB.")


if __name__ == "__main__":
    main()
