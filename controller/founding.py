"""Making a workspace. It is built aside and moved into place, so a failure leaves nothing behind."""

import secrets
import uuid
from pathlib import Path

from certification.shadow import Shadow
from controller import terminal
from controller.acts import commit, operator
from controller.calibration import calibrate_incumbent
from controller.installing import drafting, install, local, require_empty_storage, require_unused
from controller.rules import events
from spar import seeds
from spar.datasets import Dataset
from spar.errors import BadInput
from spar.files import write_durably
from spar.graphs import read_policy
from spar.ledger import Ledger
from spar.policy import Policy, Spaces
from spar.settings import Settings
from spar.settings_file import SETTINGS_FILE
from spar.workspace import LEDGER_FILE, Workspace


def found(folder: Path, settings: Settings, policy_file: Path | None) -> Workspace:
    require_unused(folder)
    require_empty_storage(folder, settings)
    if policy_file is None and settings.training.dataset is None:
        raise BadInput("Give a policy with --policy, or a data set to pretrain one with --dataset.")
    with Shadow(settings.terms, settings.gate, folder) as shadow:
        return _found(folder, settings, policy_file, shadow)


def _found(folder: Path, settings: Settings, policy_file: Path | None, shadow: Shadow) -> Workspace:
    task = settings.task
    spaces = shadow.spaces().ordered_for(settings.policy) if task.env else None
    if task.env or settings.gate.floor is not None:
        task.declared_range  # noqa: B018  (refuse before anything slow)
    dataset = Workspace(folder, settings).dataset()
    checkpoint = None
    if policy_file:
        policy = read_policy(policy_file, settings.policy, spaces)
        spaces = policy.spec.spaces
    if dataset:
        if spaces:
            dataset = dataset.fitted(spaces, ordered=bool(settings.policy.inputs))
        dataset.require_in_range(task)
        for line in (
            f"The data set has {dataset.steps:,} steps in {len(dataset.episodes):,} episodes.",
            *dataset.remarks,
        ):
            terminal.note(line)
        if policy_file is None:
            policy, checkpoint = _pretrained(dataset, spaces, settings)

    with drafting(folder) as draft:
        origin = f"file {policy_file.name}" if policy_file else "pretraining"
        _build(draft, folder, settings, policy, origin, dataset.mean_return(task) if dataset else None, shadow)
        if checkpoint:
            write_durably(Workspace(draft, settings).checkpoint, checkpoint)
        return install(draft, folder)


def _pretrained(dataset: Dataset, spaces: Spaces | None, settings: Settings) -> tuple[Policy, bytes]:
    from training import Recipe, pretrain

    with terminal.progress("Pretraining", "updates", Recipe.of(settings.training).pretraining_updates) as advance:
        return pretrain(dataset, spaces, settings, advance)


def _build(
    draft: Path,
    folder: Path,
    settings: Settings,
    policy: Policy,
    origin: str,
    dataset_mean: float | None,
    shadow: Shadow,
) -> None:
    own = folder / SETTINGS_FILE
    (draft / SETTINGS_FILE).write_text(settings.merged_into(own) if own.exists() else settings.commented(), "utf-8")
    Ledger(draft / LEDGER_FILE).close()
    workspace, actor = local(draft, settings), operator()
    first_seed = seeds.EVIDENCE.start + secrets.randbelow(len(seeds.EVIDENCE))
    commit(workspace, events.Found(uuid.uuid4().hex, workspace.policies.put(policy), origin, first_seed), actor)
    if settings.gate.floor is not None:
        commit(workspace, events.DeclareFloor(settings.gate.floor), actor)
    elif settings.task.env and settings.source == "shadow":
        counts = calibrate_incumbent(workspace, shadow, actor, set_floor=True, dataset_mean=dataset_mean)
        terminal.follow(counts, "Calibrating the floor", "episodes")
    workspace.ledger.close()
