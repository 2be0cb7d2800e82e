"""settings.toml and its ledger, in a home that several nodes may share. These calls block."""

import fcntl
import logging
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from node.settings import document
from node.settings.document import Broken
from node.settings.ledger import Ledger, Values, difference, edited, merged, settings_of, values_of
from node.settings.schema import BadSetting, Key

log = logging.getLogger(__name__)

LEDGER_FORMAT = 1
MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class _Record:
    version: int = LEDGER_FORMAT
    ledger: Ledger = ()
    in_file: tuple[tuple[Key, str], ...] = ()  # When last read: what differs since is an edit.


_RECORDS = TypeAdapter(_Record)


class SettingsStore:
    def __init__(self, home: Path) -> None:
        self.path, self._record = home / "settings.toml", home / "settings.ledger.json"
        self.problem: str | None = None  # Why the file is not in use.

    def stamp(self) -> object:
        """Differs once either file has changed."""
        stats = []
        for path in (self.path, self._record):
            with suppress(OSError):
                stats.append(path.stat())
        return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in stats]

    def sync(self, heard: Ledger, changes: Values) -> Ledger:
        """Bring together the user's edits, what was `heard`, and `changes` made just now."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            record = self._read_record()
            ledger, in_file, problem = record.ledger, dict(record.in_file), None
            try:
                text = self._read_text()
                # An editor leaves the file empty or missing for a moment, which deletes nothing.
                if text.strip():
                    values = document.read(text)
                    saved_at = min(self.path.stat().st_mtime_ns, time.time_ns())
                    ledger = edited(ledger, difference(in_file, values), saved_at)
                    in_file = dict(values)
            except Broken as error:
                problem = str(error)
            ledger = edited(merged(ledger, heard), changes, time.time_ns())
            if not problem and self._write_text(text, values_of(ledger)):
                in_file = dict(values_of(ledger))
            if (now := _Record(ledger=ledger, in_file=tuple(sorted(in_file.items())))) != record:
                _replace(self._record, _RECORDS.dump_json(now))
        if problem and problem != self.problem:
            log.warning("%s is not in use, and earlier settings hold: %s", self.path, problem)
        self.problem = problem
        return ledger

    def _read_text(self) -> str:
        try:
            if self.path.stat().st_size > MAX_FILE_BYTES:
                raise Broken("it is larger than 1 MiB")
            return self.path.read_text("utf-8-sig")
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise Broken(f"it cannot be read: {error.strerror}") from error
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise Broken(f"save it as UTF-8 (at line {line})") from error

    def _write_text(self, text: str, values: Values) -> bool:
        """False if the user has saved meanwhile, and so has the last word."""
        start = text if text.strip() else document.BLANK
        new = document.rewritten(start, values)
        if new == text:
            return True
        if self._read_text() != text:
            return False
        _replace(self.path.resolve(), new.encode())
        return True

    def _read_record(self) -> _Record:
        try:
            record = _RECORDS.validate_json(self._record.read_bytes())
            if record.version > LEDGER_FORMAT:
                raise OSError(f"{self._record} was written by a newer ringlet. Upgrade this one.")
            settings_of(record.ledger)
        except FileNotFoundError:
            return _Record()
        except (ValueError, BadSetting):
            log.warning("%s is damaged, and is made again from settings.toml.", self._record)
            return _Record()
        return record


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)
