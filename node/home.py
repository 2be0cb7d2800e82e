"""The cluster key, in a node's home folder."""

import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from node.config import UsageError

KEY_FORMAT = 1


def new_key() -> str:
    return secrets.token_hex(24)


def stored_key(home: Path) -> str | None:
    path = home / "key.json"
    return _read(path)[0] if path.exists() else None


def cluster_key(home: Path) -> str:
    """Made on first use. Nodes that start at once in one home all get the same."""
    path = home / "key.json"
    if not path.exists():
        draft = _draft(home, new_key(), [])
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return _read(path)[0]


def set_cluster_key(home: Path, key: str) -> None:
    """Keys that it replaces stay in the file, so that a mistyped --key loses nothing."""
    if not (key := key.strip()):
        raise UsageError("--key is empty. Give it what `node key` prints on a member.")
    path = home / "key.json"
    earlier = _read(path) if path.exists() else []
    _draft(home, key, [other for other in earlier if other != key]).replace(path)


def _read(path: Path) -> list[str]:
    """The key, then earlier ones."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > KEY_FORMAT:
            raise UsageError(f"{path} was written by a newer ringlet. Upgrade this one.")
        return [str(stored["key"]), *stored.get("earlier", [])]
    except (ValueError, KeyError, TypeError) as error:
        message = f"{path} is damaged. Move it away, then start with --key to rejoin the cluster."
        raise UsageError(message) from error


def _draft(home: Path, key: str, earlier: list[str]) -> Path:
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=home, delete=False) as file:  # Mode 0600.
        json.dump({"version": KEY_FORMAT, "key": key, "earlier": earlier}, file)
        file.flush()
        os.fsync(file.fileno())
    return Path(file.name)
