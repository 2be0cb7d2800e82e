"""The text of settings.toml: parsing it, and changing values without losing comments or layout."""

import json
import re
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from node.settings.ledger import DELETED, Values, difference, encoded
from node.settings.mistakes import line_at, quoted_line, syntax_cause
from node.settings.schema import BadSetting, Key, flattened, nested, validate

FORMAT = 1
TEMPLATE = f"""\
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
# What tomlkit raises for a layout that it cannot edit.
_TOMLKIT_ERRORS = (TOMLKitError, ValueError, KeyError, TypeError)


class InvalidFile(Exception):
    """settings.toml cannot be used. The message says what is wrong, and at which line."""


def read(text: str) -> Values:
    """Parse and validate the text of settings.toml. Raises InvalidFile."""
    try:
        tables = tomllib.loads(text)  # Unlike tomlkit, it gives the line of a repeated key.
        if tables.pop("version", FORMAT) not in (FORMAT, str(FORMAT)):
            raise BadSetting(("version",), f"this ringlet reads only `version = {FORMAT}`")
        validate(tables)
    except tomllib.TOMLDecodeError as error:
        raise InvalidFile(_syntax_message(text, str(error))) from error
    except BadSetting as error:
        raise InvalidFile(
            _message(text, _line_of(text, error.key), error.problem, error.advice)
        ) from error
    except (RecursionError, ValueError) as error:
        raise InvalidFile("a value in it is nested too deeply or is too long") from error
    return encoded(flattened(tables))


def _syntax_message(text: str, error: str) -> str:
    """The message for tomllib's `error`, which ends with its position."""
    cause, _, position = error.rpartition(" (at ")
    match = re.match(r"line (\d+)", position)
    line = int(match[1]) if match else text.rstrip().count("\n") + 1
    if cause.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
        return _message(text, line, "this name is given twice in its table")
    return _message(text, line, syntax_cause(line_at(text, line)) or cause)


def _message(text: str, line: int | None, cause: str, advice: str = "") -> str:
    sentences = (
        [f"{cause} (at line {line})", advice, quoted_line(text, line)] if line else [cause, advice]
    )
    return ". ".join(filter(None, sentences))


def rewritten(text: str, values: Values) -> str:
    """`text`, changed as little as possible so that it holds exactly `values`."""
    if (new := _edit_preserving_layout(text, values)) is not None:
        return new
    # tomlkit cannot edit every mix of dotted keys and inline tables, so the file is written
    # afresh, with the user's text kept as a comment.
    commented_out = "".join(f"# {line}\n" for line in text.split("\n"))
    tables = tomlkit.dumps(nested({key: json.loads(value) for key, value in values.items()}))
    return f"{TEMPLATE}\n{tables}\n# This file was laid out anew. It read:\n{commented_out}"


def _edit_preserving_layout(text: str, values: Values) -> str | None:
    """`text` edited to hold `values`, all at once or else key by key. None if tomlkit cannot.

    Each edit is checked by parsing its result.
    """
    expected = dict(read(text))
    changes = difference(expected, values)
    with suppress(InvalidFile, *_TOMLKIT_ERRORS):
        if read(new := _apply_changes(text, changes)) == values:
            return new
    for key, value in changes.items():
        expected = {k: v for k, v in (expected | {key: value}).items() if v != DELETED}
        for new in _ways_to_change(text, key, value):
            with suppress(InvalidFile):
                if read(new) == expected:
                    text = new
                    break
        else:
            return None
    return text


def _ways_to_change(text: str, key: Key, value: str) -> Iterator[str]:
    """Texts that may make the change: in the value's table, then as a dotted key further out."""
    with suppress(*_TOMLKIT_ERRORS):
        yield _apply_changes(text, {key: value})
    for depth in range(len(key) - 2, 0, -1) if value != DELETED else ():
        with suppress(*_TOMLKIT_ERRORS):
            document = tomlkit.parse(text)
            _table_at(document, key[:depth])[tomlkit.key(key[depth:])] = json.loads(value)
            yield tomlkit.dumps(document)


def _apply_changes(text: str, changes: Values) -> str:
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
    """Set `key` to `value`, creating the tables that are missing."""
    while key[1:] and key[0] in table:
        table, key = table[key[0]], key[1:]
    for name in reversed(key[1:]):
        value = {name: value}
    table[key[0]] = value


def _line_of(text: str, key: Key) -> int | None:
    """The number of the line that has `key`, as a value or in a table's name, if it can be found.

    Neither parser keeps positions, so the value is swapped for a marker that can be searched for.
    """
    for number, line in enumerate(text.split("\n"), 1):
        with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):
            if line.lstrip().startswith("["):
                _table_at(tomllib.loads(line.strip()), key)
                return number
    with suppress(*_TOMLKIT_ERRORS):
        document, marker = tomlkit.parse(text), secrets.token_hex()
        keys = flattened(document.unwrap())
        _put(document, next((k for k in keys if k[: len(key)] == key[: len(k)]), key), marker)
        return tomlkit.dumps(document).partition(marker)[0].count("\n") + 1
    return None
