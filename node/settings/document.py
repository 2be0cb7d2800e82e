"""The text of settings.toml: reading it, and changing values in it while the rest stays."""

import json
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from node.settings.ledger import DELETED, Values, difference, encoded
from node.settings.schema import BadSetting, Key, checked, flattened, nested

FORMAT = 1
BLANK = f"""\
# Save this file, and what you changed holds on every node. For example:
#
#   [aliases]
#   fast = "mlx-community/Qwen3-4B-4bit"
#
#   [models."mlx-community/Qwen3-4B-4bit"]
#   ttl = "30m"
#   profiles.precise.temperature = 0

version = {FORMAT}
"""
_BALKS = (TOMLKitError, ValueError, KeyError, TypeError)  # tomlkit, at a layout that it lacks.


class Broken(Exception):
    """Says what is wrong with the file, and where."""


def read(text: str) -> Values:
    try:
        tables = tomllib.loads(text)  # Unlike tomlkit, it gives the line of a repeated key.
        if tables.pop("version", FORMAT) != FORMAT:
            raise BadSetting(("version",), f"this ringlet reads only `version = {FORMAT}`")
        checked(tables)
    except tomllib.TOMLDecodeError as error:
        last = f"line {len(text.splitlines())}"
        raise Broken(str(error).replace("end of document", last)) from error
    except BadSetting as error:
        raise Broken(f"{error}{_place_of(text, error.key)}") from error
    except (RecursionError, ValueError) as error:
        raise Broken("a value in it is nested too deeply or is too long") from error
    return encoded(flattened(tables))


def rewritten(text: str, values: Values) -> str:
    """`text`, changed as little as it takes to say `values`."""
    if (new := _changed(text, values)) is not None:
        return new
    # tomlkit cannot change every mix of dotted keys and inline tables. The user's words stay.
    earlier = "".join(f"# {line}\n" for line in text.split("\n"))
    tables = tomlkit.dumps(nested({key: json.loads(value) for key, value in values.items()}))
    return f"{BLANK}\n{tables}\n# This file was laid out anew. It read:\n{earlier}"


def _changed(text: str, values: Values) -> str | None:
    so_far = dict(read(text))
    changes = difference(so_far, values)
    with suppress(Broken, *_BALKS):
        if read(new := _in_place(text, changes)) == values:
            return new
    for key, value in changes.items():
        so_far = {k: v for k, v in (so_far | {key: value}).items() if v != DELETED}
        for new in _ways_to_change(text, key, value):
            with suppress(Broken):
                if read(new) == so_far:
                    text = new
                    break
        else:
            return None
    return text


def _ways_to_change(text: str, key: Key, value: str) -> Iterator[str]:
    """In the value's own table; failing that, as a dotted key of one further out."""
    with suppress(*_BALKS):
        yield _in_place(text, {key: value})
    for depth in range(len(key) - 2, 0, -1) if value != DELETED else ():
        with suppress(*_BALKS):
            document = tomlkit.parse(text)
            _table_at(document, key[:depth])[tomlkit.key(key[depth:])] = json.loads(value)
            yield tomlkit.dumps(document)


def _in_place(text: str, changes: Values) -> str:
    document = tomlkit.parse(text)
    for key, value in changes.items():
        if value == DELETED:
            del _table_at(document, key[:-1])[key[-1]]
        else:
            _put(document, key, json.loads(value))
    return tomlkit.dumps(document)


def _table_at(table: Any, key: Key) -> Any:
    for name in key:
        table = table[name]
    return table


def _put(table: Any, key: Key, value: object) -> None:
    while key[1:] and key[0] in table:
        table, key = table[key[0]], key[1:]
    for name in reversed(key[1:]):
        value = {name: value}
    table[key[0]] = value


def _place_of(text: str, key: Key) -> str:
    """Neither parser keeps positions, so the value is swapped for a mark that can be found."""
    with suppress(*_BALKS):
        document, mark = tomlkit.parse(text), secrets.token_hex()
        keys = flattened(document.unwrap())
        _put(document, next((k for k in keys if k[: len(key)] == key[: len(k)]), key), mark)
        line = tomlkit.dumps(document).partition(mark)[0].count("\n") + 1
        return f" (at line {line})"
    return ""
