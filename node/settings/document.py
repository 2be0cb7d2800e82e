"""The text of settings.toml: reading it, and changing values in it while the rest stays."""

import json
import secrets
import tomllib
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from node.settings.ledger import DELETED, Values, difference, encoded
from node.settings.schema import BadSetting, Key, checked, flattened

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


class Broken(Exception):
    """Says what is wrong with the file, and where."""


def read(text: str) -> Values:
    try:
        tables = tomllib.loads(text)  # Unlike tomlkit, it gives the line of a repeated key.
        if tables.pop("version", FORMAT) != FORMAT:
            raise BadSetting(("version",), f"this ringlet reads version {FORMAT}")
        checked(tables)
    except tomllib.TOMLDecodeError as error:
        last = f"line {len(text.splitlines())}"
        raise Broken(str(error).replace("end of document", last)) from error
    except BadSetting as error:
        raise Broken(f"{error} (at line {_line_of(text, error.key)})") from error
    return encoded(flattened(tables))


def rewritten(text: str, values: Values) -> str:
    """`text`, changed as little as it takes to say `values`."""
    with suppress(Broken, TOMLKitError, ValueError):
        if read(new := _changed(text, difference(read(text), values))) == values:
            return new
    # tomlkit cannot add to every mix of dotted keys and inline tables. The user's words stay.
    earlier = "".join(f"# {line}\n" for line in text.split("\n"))
    return f"{_changed(BLANK, values)}\n# This file was laid out anew. It read:\n{earlier}"


def _changed(text: str, changes: Values) -> str:
    for key, value in changes.items():
        # Parsed anew each time: tomlkit loses track of a table that is spread over the file.
        document = tomlkit.parse(text)
        if value == DELETED:
            del _table_of(document, key)[key[-1]]
        else:
            _put(document, key, json.loads(value))
        text = tomlkit.dumps(document)
    return text


def _table_of(table: Any, key: Key) -> Any:
    for name in key[:-1]:
        table = table[name]
    return table


def _put(table: Any, key: Key, value: object) -> None:
    while key[1:] and key[0] in table:
        table, key = table[key[0]], key[1:]
    for name in reversed(key[1:]):
        value = {name: value}
    table[key[0]] = value


def _line_of(text: str, key: Key) -> int:
    """Neither parser keeps positions, so the value is swapped for a mark that can be found."""
    document, mark = tomlkit.parse(text), secrets.token_hex()
    keys = flattened(document.unwrap())
    found = next((each for each in keys if each[: len(key)] == key[: len(each)]), key)
    _put(document, found, mark)
    return tomlkit.dumps(document).partition(mark)[0].count("\n") + 1
