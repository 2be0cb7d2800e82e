"""Plans for hypothetical Macs, given only their memory, with no running node."""

import asyncio
import tempfile
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from inference.backend.base.model_kinds import kind_of
from inference.backend.gateway import Backend
from inference.core.footprint import ModelProfile
from inference.core.spec import ModelKind
from inference.processing.model_card import read_card, read_input_limit
from networking.transport.hub import is_repo_id
from node.base.config import UsageError
from node.base.process import allow_open_files
from node.cluster.inventory import preferred
from node.models.storage.entry import StoreEntry
from node.models.storage.folders import ModelFolder, find_folders
from node.models.storage.hub import download_manifest
from node.models.storage.manifest import loaded_size, summarize, unsplit_profile
from node.models.storage.store import WeightStore
from node.placement.policy.plans import PlacementSearch
from node.placement.policy.report import as_json, report_plan
from node.placement.policy.rings import Candidate, Link
from node.settings.names import without_hub_url

MAC_SPEED = 400e9  # Bytes a second that a Max chip reads, roughly.
ETHERNET = Link(latency=4e-4, bandwidth=1.1e8)
OPEN_FILES = 4096  # Profiling builds a model a few times, and each holds all of its files open.


def hypothetical_macs(budgets: Sequence[int]) -> tuple[PlacementSearch, dict[str, int]]:
    """A search over equally fast Macs on one gigabit switch, and the bytes available on each."""
    available = {f"mac{number}": budget for number, budget in enumerate(budgets, 1)}
    macs = [Candidate(name, size, True, MAC_SPEED) for name, size in available.items()]
    return PlacementSearch(macs, dict.fromkeys(permutations(available, 2), ETHERNET)), available


def plan_for(
    model: str, budgets: Sequence[int], model_dirs: Sequence[Path], home: Path
) -> dict[str, object]:
    """The JSON plan report of `model` on Macs with `budgets` bytes.

    A manifest from the Hub goes to a temporary folder, so nothing is left behind.
    """
    model = without_hub_url(model)
    allow_open_files(OPEN_FILES)
    with tempfile.TemporaryDirectory() as scratch:
        store = WeightStore(Path(scratch))
        found = _on_this_machine(model, model_dirs, home) or _from_hub(model, store)
        folder = store.without_code(found.path, found.names, found.stamp)
        summary = summarize(folder, found.names)
        if summary.is_adapter:
            raise UsageError(f"{model!r} is an adapter. Plan for its base, whose weights it uses.")
        kind = kind_of(summary.config, summary.files, model)
        profile, context = asyncio.run(_measure(folder, found.names, kind))
        download = 0 if found.copy.share == "whole" else summary.size
    return as_json(model, download, report_plan(profile, *hypothetical_macs(budgets), context))


def _on_this_machine(
    model: str, model_dirs: Sequence[Path], home: Path
) -> ModelFolder | StoreEntry | None:
    for folder in find_folders(model_dirs, ()):
        if folder.model == model:
            folder.check()
            return folder
    entries = {entry.copy: entry for entry in WeightStore(home).entries() if entry.model == model}
    return entries[best] if (best := preferred(entries)) else None


def _from_hub(model: str, store: WeightStore) -> StoreEntry:
    if not (is_repo_id(model) and (manifest := download_manifest(model, None))):
        raise UsageError(
            f"The model {model[:200]!r} is neither a folder in a --model-dir "
            "nor a Hugging Face repo that this machine may read."
        )
    return store.add(manifest)


async def _measure(folder: Path, names: Sequence[str], kind: ModelKind) -> tuple[ModelProfile, int]:
    """The model's profile, and its own context length."""
    backend = Backend()
    await backend.start()
    if kind.generates:
        return await backend.profile(folder, None), read_card(folder).context
    await backend.check_task_model(folder, kind, None)
    reads_text = kind in (ModelKind.EMBEDDING, ModelKind.RERANK)
    profile = unsplit_profile(loaded_size(folder, names, None))
    return profile, read_input_limit(folder) if reads_text else 0
