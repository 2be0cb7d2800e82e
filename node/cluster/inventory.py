"""What a node tells the others about its model files, and whose files the cluster uses."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

_HUB_PREFIX = "hub-"

Place = Literal["model-dir", "cache", "store"]
Completeness = Literal["none", "part", "whole"]  # How much of the weights is there and intact.


@dataclass(frozen=True)
class ModelRevision:
    """One exact set of a model's files, identified by a Hub commit or by hashes of the files."""

    model: str
    fingerprint: str

    @classmethod
    def on_hub(cls, repo: str, commit: str) -> "ModelRevision":
        return cls(repo, _HUB_PREFIX + commit)

    @classmethod
    def hashed(cls, model: str, weights_digest: str, files_digest: str) -> "ModelRevision":
        """The revision of a local folder, from digests of its weights and of all its files."""
        return cls(model, f"sha-{weights_digest}+{files_digest}")

    def has_weights_of(self, other: "ModelRevision") -> bool:
        """Whether the weights are the same, even if the config or the chat template differs."""
        return self.fingerprint.partition("+")[0] == other.fingerprint.partition("+")[0]

    @property
    def commit(self) -> str | None:
        """The Hub commit that has these files, or None for a local folder."""
        is_on_hub = self.fingerprint.startswith(_HUB_PREFIX)
        return self.fingerprint.removeprefix(_HUB_PREFIX) if is_on_hub else None


@dataclass(frozen=True)
class ModelCopy:
    """A model's files in one place on one node, whole or in part."""

    model: str
    place: Place
    share: Completeness
    stamp: str  # A version that changes with the files, and needs no hashing of their contents.
    fingerprint: str | None  # None until a folder is first used in a cluster.
    modified: float
    # For a folder that changed while its node ran: the fingerprints that were in use until then.
    replaces: tuple[str, ...] = ()
    size: int = 0  # Bytes of its files once it is whole.
    disk: int = 0  # Bytes of its files that are on disk.
    is_staged: bool = False  # It is an update's download, and that update has not finished.
    updated_at: float = 0.0  # When an update moved the cluster to these files, in Unix time.

    def has(self, fingerprint: str) -> bool:
        """Whether these are the files of `fingerprint`, which on a lone node is a stamp."""
        return fingerprint in (self.stamp, self.fingerprint)

    @property
    def on_hub(self) -> bool:
        return ModelRevision(self.model, self.stamp).commit is not None

    @property
    def may_be_completed(self) -> bool:
        """False for a partial copy in the store whose rest is only in another node's folder."""
        return self.place != "store" or self.share == "whole" or self.on_hub


@dataclass(frozen=True)
class Transfer:
    """The progress of weights on their way to a node. Sizes are bytes."""

    model: str
    done: int
    total: int
    seconds_left: float | None
    waiting: str | None = None  # Why nothing is arriving, and for how long.


@dataclass(frozen=True, order=True)
class SkippedPath:
    """Something in a --model-dir that looks like a model, and why it is not listed as one."""

    path: str  # It begins with the --model-dir's own name.
    reason: str


@dataclass(frozen=True)
class Inventory:
    """The model files that one node has, and those that it is downloading."""

    models: tuple[str, ...] = ()  # The names that this node adds to the list of models.
    transfers: tuple[Transfer, ...] = ()
    copies: tuple[ModelCopy, ...] = ()
    failures: dict[str, str] = field(default_factory=dict)  # By model: why its download failed.
    # By pipeline with a stage here: the furthest that its download has come, from 0 to 1.
    fetched: dict[str, float] = field(default_factory=dict)
    skipped: tuple[SkippedPath, ...] = ()
    version: int = 0  # Rises whenever a client should fetch the list of models again.

    def revised(self, **changes: Any) -> "Inventory":
        """This inventory with `changes`, and with the next version if they alter it."""
        changed = replace(self, **changes)
        return self if changed == self else changed.next_version()

    def next_version(self) -> "Inventory":
        return replace(self, version=self.version + 1)


def update_times(copies: Iterable[ModelCopy]) -> dict[str, float]:
    """By stamp: the latest time at which, by any copy, an update moved to those files, or 0."""
    return {c.stamp: c.updated_at for c in sorted(copies, key=lambda copy: copy.updated_at)}


def preferred(copies: Iterable[ModelCopy]) -> ModelCopy | None:
    """The copy to use: a user's folder, the latest update, whole before partial, then the newest.

    The download of an update that has not finished comes last.
    """
    copies = list(copies)
    times = update_times(copies)

    def rank(copy: ModelCopy) -> tuple[bool, float, bool, bool, int, float, str]:
        share = ("none", "part", "whole").index(copy.share)
        choice = copy.place == "model-dir", times[copy.stamp], not copy.is_staged
        return *choice, copy.may_be_completed, share, copy.modified, copy.stamp

    return max(copies, key=rank, default=None)


def are_same_files(one: str, other: str, copies: Iterable[ModelCopy]) -> bool:
    """Whether two fingerprints are known to name one revision, such as a stamp and its hash."""
    return one == other or any(copy.has(one) and copy.has(other) for copy in copies)


def is_outdated(fingerprint: str, copies: Collection[ModelCopy]) -> bool:
    """Whether a model that was loaded with `fingerprint` must be loaded again, given its copies.

    It must if an update or the preferred copy has replaced those files, or if no node has them any
    more. A copy that merely arrives with a node proves nothing: an equal folder has another
    fingerprint until it has been compared. A folder that is gone or half written leaves the model
    serving.
    """
    best = preferred(copies)
    if best and update_times(copies)[best.stamp] and fingerprint.startswith(_HUB_PREFIX):
        return not best.has(fingerprint)
    if not best or best.share != "whole" or best.has(fingerprint):
        return False
    return fingerprint in best.replaces or not any(copy.has(fingerprint) for copy in copies)
