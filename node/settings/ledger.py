"""When each setting last changed, so that all nodes come to agree, in any order of meeting."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from node.settings.schema import AllSettings, Key, checked, nested

Values = Mapping[Key, str]  # As JSON, which tells 1 from true and orders any two values.
DELETED = "null"


@dataclass(frozen=True, order=True)
class Entry:
    key: Key
    changed_at: int  # Nanoseconds since 1970.
    value: str


Ledger = tuple[Entry, ...]


def encoded(values: Mapping[Key, object]) -> Values:
    return {key: json.dumps(value, sort_keys=True) for key, value in values.items()}


def merged(*ledgers: Iterable[Entry]) -> Ledger:
    """The newest entry for each key. Deletions stay, or an absent node would undo them."""
    oldest_first = sorted(entry for ledger in ledgers for entry in ledger)
    return tuple({entry.key: entry for entry in oldest_first}.values())


def edited(ledger: Ledger, changes: Values, now: int) -> Ledger:
    """A change is newer than what it replaces, even where clocks disagree."""
    times = {entry.key: entry.changed_at for entry in ledger}
    entries = (Entry(key, max(now, times.get(key, 0) + 1), value) for key, value in changes.items())
    return merged(ledger, entries)


def difference(before: Values, after: Values) -> Values:
    changed = {key: value for key, value in after.items() if before.get(key) != value}
    return {key: DELETED for key in before if key not in after} | changed


def values_of(ledger: Ledger) -> Values:
    return {entry.key: entry.value for entry in ledger if entry.value != DELETED}


def settings_of(ledger: Ledger) -> AllSettings:
    return checked(nested({key: json.loads(value) for key, value in values_of(ledger).items()}))
