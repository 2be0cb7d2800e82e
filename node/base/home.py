"""The files in a node's home folder that both nodes and commands use.

key.json           the cluster key, and the keys that it replaced
key.undo.json      which of those --key may restore: the ones that --key itself replaced
api-keys.json      the hashes of the named API keys: see named_keys.py
running/ID.json    a record for each running node, by which commands find its HTTP port
"""

import fcntl
import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from networking.discovery.interfaces import addresses_of
from node.base.config import UsageError

KEY_FORMAT = 1
UNDO_FORMAT = 1
RUNNING_FORMAT = 1

KEY_IGNORED = (
    "Ignoring --key (or RINGLET_KEY), since this home has moved on from that key. Remove it. "
    "To return to its cluster, use `node join`, or first move key.json out of the home."
)
KEY_GUESSABLE = "The cluster key looks chosen, and could be guessed by anyone on this network."
ROTATE_ADVICE = "With every node running, run `node key --rotate` on one. The cluster stays whole."


def new_key() -> str:
    return secrets.token_hex(24)


def stored_key(home: Path) -> str | None:
    """The home's cluster key, or None if it has none yet."""
    path = home / "key.json"
    return _read_keys(path)[0] if path.exists() else None


def cluster_key(home: Path) -> str:
    """The home's cluster key, created on first use. Concurrent callers all get the same key."""
    path = home / "key.json"
    if not path.exists():
        with _temporary(home, _key_file(new_key(), [])) as temporary, suppress(FileExistsError):
            os.link(temporary, path)
    return _read_keys(path)[0]


def set_cluster_key(home: Path, key: str) -> None:
    """Replace the cluster key after a rotation or a pairing. No --key can undo this."""
    path = home / "key.json"
    known = _read_keys(path) if path.exists() else []
    with _temporary(home, _key_file(_trimmed(key), known)) as temporary:
        (home / "key.undo.json").unlink(missing_ok=True)
        temporary.replace(path)


def adopt_given_key(home: Path, key: str) -> bool:
    """Make the value of --key the cluster key. False if a rotation or a pairing has retired it.

    A key that only another --key replaced can be given again, so a mistyped one loses nothing.
    Raises UsageError for a guessable key that is new to this home.
    """
    # Too slow to import for every command.
    from networking.security.identity import is_guessable

    key, path, undo_path = _trimmed(key), home / "key.json", home / "key.undo.json"
    known = _read_keys(path) if path.exists() else []
    if known[:1] == [key]:
        return True
    restorable = _read_restorable(undo_path)
    if key in known and _digest(key) not in restorable:
        return False
    if key not in known and is_guessable(key):
        raise UsageError(
            "--key (or RINGLET_KEY) could be guessed. Give it what `node key` prints on a member, "
            "or 32 or more random hexadecimal digits. If the cluster has this key, first run "
            "`node key --rotate` on a member."
        )
    if known:
        undo = {"version": UNDO_FORMAT, "sha256": sorted(restorable | {_digest(known[0])})}
        write_private(undo_path, undo)
    write_private(path, _key_file(key, known))
    return True


def _trimmed(key: str) -> str:
    if not (key := key.strip()):
        raise UsageError("--key is empty. Give it what `node key` prints on a member.")
    return key


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _read_restorable(path: Path) -> set[str]:
    """The digests of the keys that --key may restore. A file that is unreadable allows none."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["version"] == UNDO_FORMAT:
            return set(map(str, stored["sha256"]))
    return set()


def _read_keys(path: Path) -> list[str]:
    """The current key, followed by the earlier ones, newest first."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > KEY_FORMAT:
            raise UsageError(f"{path} was written by a newer ringlet. Upgrade this one.")
        return [str(stored["key"]), *stored.get("earlier", [])]
    except (ValueError, KeyError, TypeError) as error:
        message = f"{path} is damaged. Move it away, then start with --key to rejoin the cluster."
        raise UsageError(message) from error


def _key_file(key: str, known: list[str]) -> dict[str, object]:
    """The content of key.json once `key` has replaced the `known` keys."""
    return {"version": KEY_FORMAT, "key": key, "earlier": [old for old in known if old != key]}


def write_private(path: Path, content: object) -> None:
    """Replace a JSON file in one step that outlasts a power cut. Only its owner can read it."""
    with _temporary(path.parent, content) as temporary:
        temporary.replace(path)


@contextmanager
def _temporary(home: Path, content: object) -> Iterator[Path]:
    """A complete JSON file for the block to move or link into place. Its own name never stays."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=home)  # Mode 0600.
    try:
        with os.fdopen(descriptor, "w") as file:
            json.dump(content, file)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
    folder = os.open(home, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(folder)
    finally:
        os.close(folder)


@dataclass(frozen=True)
class RunningNode:
    """A running node's record in `running/`. The fields are the stored format."""

    id: str
    name: str
    host: str | None
    interface: str | None
    port: int
    open: bool

    @property
    def url(self) -> str:
        return local_url(self.host, self.interface, self.port)


def local_url(host: str | None, interface: str | None, port: int) -> str:
    """The URL at which this machine reaches a node with this --host, --interface and --port."""
    if not host:
        host = next(iter(addresses_of(interface) if interface else ()), "127.0.0.1")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def register_running(home: Path, node: RunningNode) -> Iterator[None]:
    """Keep a record of `node` in the home until the block ends.

    A record is valid only while its file is locked. The lock ends with the process, so a crash
    leaves no valid record.
    """
    (home / "running").mkdir(exist_ok=True)
    running_nodes(home)  # Deletes the records of nodes that crashed.
    path = home / "running" / f"{node.id}.json"
    temporary = path.with_suffix(".draft")
    with temporary.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps({"version": RUNNING_FORMAT, **asdict(node)}), file=file, flush=True)
        temporary.replace(path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def running_nodes(home: Path) -> list[RunningNode]:
    """The nodes that run in `home`, sorted by port. Deletes the records that are not locked."""
    found = []
    for path in (home / "running").glob("*.json"):
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                record = json.load(file)
                if record.pop("version") == RUNNING_FORMAT:
                    found.append(RunningNode(**record))
    return sorted(found, key=lambda node: node.port)
