"""Each running node leaves a note in its home, by which commands find it."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from networking.interfaces import addresses_of

NOTE_FORMAT = 1


@dataclass(frozen=True)
class Running:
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
    """How this machine reaches a server that was given these options."""
    if not host:
        host = next(iter(addresses_of(interface) if interface else ()), "127.0.0.1")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def noted(home: Path, node: Running) -> Iterator[None]:
    """The note counts while it is locked, and the lock ends with the process, however that ends."""
    (home / "running").mkdir(exist_ok=True)
    running_nodes(home)  # Clears away the notes of those that crashed.
    path = home / "running" / f"{node.id}.json"
    draft = path.with_suffix(".draft")
    with draft.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps({"version": NOTE_FORMAT, **asdict(node)}), file=file, flush=True)
        draft.replace(path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def running_nodes(home: Path) -> list[Running]:
    found = []
    for path in (home / "running").glob("*.json"):
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                note = json.load(file)
                if note.pop("version") == NOTE_FORMAT:
                    found.append(Running(**note))
    return sorted(found, key=lambda node: node.port)
