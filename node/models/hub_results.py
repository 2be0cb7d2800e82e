"""Searching the Hub: which repos to show, and the files needed to plan each. Calls block."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace

from inference.backend.base.model_kinds import kind_of
from inference.backend.compat.families import is_in_mlx_lm, is_in_mlx_vlm
from inference.core.failures import Failure, FailureKind
from inference.core.spec import ModelKind
from networking.transport import hub
from networking.transport.hub import FoundRepo, RepoListing
from node.models.storage import files
from node.models.storage.hub import Wait, read_manifest
from node.models.storage.manifest import ModelManifest, malformed_as_unusable

TAGS = ("mlx", "safetensors")  # Repos with the first come first: they were converted for MLX.
REPOS_PER_TAG = 100
TIMEOUT_SECONDS = 4.0  # For a connection, and for each read.


def find_repos(words: Sequence[str], tag: str) -> list[FoundRepo]:
    """The most downloaded repos with `tag` whose ids have `words`."""
    try:
        found = hub.search(" ".join(words), tag, REPOS_PER_TAG, TIMEOUT_SECONDS)
        if found or len(words) == 1:
            return found
        # The Hub promises only to match one string.
        found = hub.search(max(words, key=len), tag, REPOS_PER_TAG, TIMEOUT_SECONDS)
    except hub.RateLimited as error:
        raise cannot_search(str(error), may_be_offline=False) from error
    except hub.NoSuchRepo as error:
        why = "it refuses to search. Check HF_TOKEN and HF_ENDPOINT"
        raise cannot_search(why, may_be_offline=False) from error
    except (hub.HubUnavailable, hub.HubRefused) as error:
        raise cannot_search(str(error)) from error
    return [repo for repo in found if all(word.lower() in repo.id.lower() for word in words)]


def cannot_search(why: str, *, may_be_offline: bool = True) -> Failure:
    cause = ", so this node may be offline" if may_be_offline else ""
    brief = textwrap.shorten(re.sub(r"\?\S+=[^\s:]*", "", why), 200)  # Without a URL's query.
    message = (
        f"Hugging Face cannot be searched{cause}: {brief.rstrip('.')}. "
        "`node models` lists the models that the cluster has."
    )
    return Failure(FailureKind.HUB_UNAVAILABLE, message)


def may_load(repo: FoundRepo) -> bool:
    """False if its file names or its architecture rule it out. What the Hub omits does not."""
    if repo.names and not (files.CONFIG in repo.names and any(map(files.is_weights, repo.names))):
        return False
    if not isinstance(model_type := repo.config.get("model_type"), str):
        return True
    is_task_model = kind_of({"model_type": model_type}, repo.names, repo.id) is not ModelKind.TEXT
    return is_task_model or is_in_mlx_lm(model_type) or is_in_mlx_vlm(model_type)


def choose(found: Iterable[FoundRepo], query: str, limit: int) -> tuple[list[FoundRepo], int]:
    """The first `limit` repos that may load, and how many may not. An exact id comes first."""
    unique = {repo.id: repo for repo in found}.values()
    usable = sorted(filter(may_load, unique), key=lambda repo: repo.id.lower() != query.lower())
    return usable[:limit], len(unique) - len(usable)


def weights_size(listing: RepoListing) -> int | None:
    """The bytes of the weights, if the listing alone tells them."""
    try:
        names = files.weight_files(listing.repo, listing.files, None)
    except Failure:
        return None
    return sum(listing.files[name].size or 0 for name in names) or None


def manifest_to_plan(listing: RepoListing, repo: FoundRepo, wait: Wait) -> ModelManifest:
    """The manifest without the vocabulary, which is most of its bytes, unless the model needs it.

    A task model is built with its tokenizer.
    """
    with malformed_as_unusable():
        kind = kind_of(repo.config, listing.files, repo.id)
    if kind.generates:
        kept = {n: file for n, file in listing.files.items() if not files.has_vocabulary([n])}
        listing = replace(listing, files=kept)
    return read_manifest(listing, {}, wait)
