"""Making a workspace. It is built aside and moved into place, so a failure leaves nothing behind."""

import secrets
import uuid
from collections.abc import Mapping
from pathlib import Path

from spar.certification.simulator.pool import RolloutPool
from spar.controller import terminal
from spar.controller.actions import commit, operator
from spar.controller.candidates.calibration import calibrate_incumbent
from spar.controller.rules import floors, workspaces
from spar.controller.workspace.installing import drafting, install, local, require_empty_storage, require_unused
from spar.data.loading import Dataset
from spar.errors import BadInput
from spar.ledger import Ledger
from spar.policy.loading import read_policy
from spar.policy.spec import Policy, Spaces
from spar.settings import Layer, Settings, from_environment, from_file
from spar.settings_file import SETTINGS_FILE
from spar.simulation import seeds
from spar.system.files import write_durably
from spar.workspace import LEDGER_FILE, Workspace

_OF_THIS_MACHINE = ("server", "operator", "registry", "storage")


def first_settings(folder: Path, flags: Layer, dataset: Path | None, columns: Mapping[str, str]) -> Settings:
    """What shapes the floor is written down. Addresses and secrets stay in the environment."""
    if dataset and (dataset := dataset.resolve()).is_relative_to(folder):
        dataset = dataset.relative_to(folder)
    lasting = {name: section for name, section in from_environment().items() if name not in _OF_THIS_MACHINE}
    own = from_file(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).exists() else {}
    training = {"dataset": dataset, "columns": columns or None}
    return Settings.layered(own, lasting, flags, {"training": training}).with_preset()


def create_workspace(folder: Path, settings: Settings, policy_file: Path | None) -> Workspace:
    require_unused(folder)
    require_empty_storage(folder, settings)
    if policy_file is None and settings.training.dataset is None:
        raise BadInput("Give a policy with --policy, or a data set to pretrain one with --dataset.")
    with RolloutPool(settings.terms, settings.gate, folder) as pool:
        return _create(folder, settings, policy_file, pool)


def _create(folder: Path, settings: Settings, policy_file: Path | None, pool: RolloutPool) -> Workspace:
    task = settings.task
    spaces = pool.spaces().ordered_for(settings.policy) if task.env else None
    if task.env or settings.gate.floor is not None:
        task.declared_range  # noqa: B018  (refuse before anything slow)
    checkpoint = None
    if policy_file:
        policy = read_policy(policy_file, settings.policy, spaces)
        spaces = policy.spec.spaces
    if dataset := Workspace(folder, settings).dataset(spaces.names if spaces else ()):
        if spaces:
            dataset = dataset.fitted(spaces, ordered=bool(settings.policy.inputs))
        dataset.require_in_range(task)
        size = f"{dataset.steps:,} steps in {len(dataset.episodes):,} episodes"
        terminal.note(f"The data set has {size}.", *dataset.remarks)
        if policy_file is None:
            policy, checkpoint = _pretrained(dataset, spaces, settings)

    with drafting(folder) as draft:
        origin = f"file {policy_file.name}" if policy_file else "pretraining"
        own = folder / SETTINGS_FILE
        (draft / SETTINGS_FILE).write_text(settings.merged_into(own) if own.exists() else settings.commented(), "utf-8")
        Ledger(draft / LEDGER_FILE).close()
        workspace, actor = local(draft, settings), operator()
        first_seed = seeds.EVIDENCE.start + secrets.randbelow(len(seeds.EVIDENCE))
        digest = workspace.policies.put(policy)
        commit(workspace, workspaces.Created(uuid.uuid4().hex, digest, origin, first_seed), actor)
        if settings.gate.floor is not None:
            commit(workspace, floors.DeclareFloor(settings.gate.floor), actor)
        elif settings.simulated_stage:
            mean = dataset.mean_return(task) if dataset else None
            counts = calibrate_incumbent(workspace, pool, actor, dataset_mean=mean)
            terminal.follow(counts, "Calibrating the floor", "episodes")
        else:
            commit(workspace, floors.SettingsRead(), actor)
        workspace.ledger.close()
        if checkpoint:
            write_durably(workspace.checkpoint, checkpoint)
        return install(draft, folder)


def _pretrained(dataset: Dataset, spaces: Spaces | None, settings: Settings) -> tuple[Policy, bytes]:
    from spar.training.config import Config
    from spar.training.pretraining import pretrain

    with terminal.progress("Pretraining", "updates", Config.of(settings.training).pretraining_updates) as advance:
        return pretrain(dataset, spaces, settings, advance)
