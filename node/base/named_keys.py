"""Named API keys, and the file api-keys.json that holds their hashes.

The records are a two-phase set: one may be added and then revoked, and none is ever dropped. So
copies merge in any order and need no clock, and a stale copy cannot undo a revocation.
"""

import fcntl
import hashlib
import json
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from node.base.config import UsageError
from node.base.home import write_private

FORMAT = 1
FILE_NAME = "api-keys.json"
PREFIX = "ringlet-"  # Tells a named key from the placeholder that a client sends if it has none.
DEFAULT_NAME = "default"  # Stands for the cluster's own API key, and for clients that need none.
MAX_KEYS = 1000  # That are not revoked.

_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,63}", re.ASCII)
_SECRET = re.compile(PREFIX + "[0-9a-f]{64}")


@dataclass(frozen=True, order=True)
class NamedKey:
    """The record of one key. The fields are the stored format."""

    created: int  # Unix time.
    id: str  # Owns the key's cached prefixes and stored responses. A reused name has another.
    name: str
    admin: bool
    sha256: str  # The key is 256 random bits, so a slow hash would add nothing.
    revoked: bool = False


Records = tuple[NamedKey, ...]  # Oldest first.


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def is_named_key(secret: str) -> bool:
    """Whether `secret` has the form of a named key."""
    return bool(_SECRET.fullmatch(secret))


def merged(*copies: Iterable[NamedKey]) -> Records:
    by_id: dict[str, NamedKey] = {}
    for record in sorted(record for copy in copies for record in copy):
        if record.revoked or record.id not in by_id:
            by_id[record.id] = record
    return tuple(sorted(by_id.values()))


def new_named_key(records: Records, name: str, *, admin: bool) -> tuple[str, NamedKey]:
    """A key, and the record to add to `records`."""
    if not _NAME.fullmatch(name):
        raise UsageError(
            "A key's name is up to 64 letters, digits and . _ @ -, and begins with a letter or "
            "a digit."
        )
    if name.lower() == DEFAULT_NAME:
        raise UsageError(f"{name!r} stands for the cluster's own API key. Choose another name.")
    if _valid_called(records, name):
        raise UsageError(f"There is a key called {name!r}. Revoke it, or choose another name.")
    if sum(not record.revoked for record in records) >= MAX_KEYS:
        raise UsageError(f"There may be {MAX_KEYS} keys. Revoke one first.")
    secret = PREFIX + secrets.token_hex(32)
    return secret, NamedKey(int(time.time()), secrets.token_hex(8), name, admin, hash_of(secret))


def revocations(records: Records, name: str) -> Records:
    """The records that revoke `name`. Nodes that were apart may each have made a key of it."""
    if not (called := _valid_called(records, name)):
        raise UsageError(f"No valid key is called {name[:64]!r}. `node key list` shows them.")
    return tuple(replace(record, revoked=True) for record in called)


def described(records: Records) -> list[dict[str, object]]:
    """The valid keys as JSON, without their hashes."""
    valid = (record for record in records if not record.revoked)
    return [{"name": key.name, "admin": key.admin, "created": key.created} for key in valid]


def _valid_called(records: Records, name: str) -> list[NamedKey]:
    return [key for key in records if not key.revoked and key.name.lower() == name.lower()]


def read_records(home: Path) -> Records:
    path = home / FILE_NAME
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > FORMAT:
            raise UsageError(f"{path} was written by a newer ringlet. Upgrade this one.")
        return merged(map(_record_of, stored["keys"]))
    except FileNotFoundError:
        return ()
    except (ValueError, KeyError, TypeError) as error:
        message = f"{path} is damaged. Move it away, and a running node writes what it knows."
        raise UsageError(message) from error


def _record_of(stored: dict[str, object]) -> NamedKey:
    record = NamedKey(**stored)  # type: ignore[arg-type]
    if tuple(map(type, vars(record).values())) != (int, str, str, bool, str, bool):
        raise TypeError("a field has the wrong type")
    return record


def store_records(home: Path, records: Records) -> Records:
    """Merge `records` into the home's file, and return all that it then holds. This blocks."""
    stored = read_records(home)
    if merged(stored, records) == stored:
        return stored
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Nodes and commands may share the home. Any user who could open the lock could hold it.
    (lock_path := home / "api-keys.lock").touch(mode=0o600)
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        both = merged(read_records(home), records)
        content = {"version": FORMAT, "keys": list(map(asdict, both))}
        write_private(home / FILE_NAME, content)
    return both
