"""JSON schemas as llguidance takes them: whole, or with what it cannot enforce left out."""

import json
from typing import Any

from llguidance import LLMatcher

from inference.core.request import Schema

MAX_CHECKED_CHARACTERS = 2**22  # Of JSON compiled while relaxing a schema. Then the rest is free.
MAX_CHECKS = 512

# Whitespace is fixed: allowed any amount of it, small models write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DEFINITIONS = ("$defs", "definitions")
_STRUCTURE = ("type", "properties", "required", "additionalProperties", "items", *_DEFINITIONS)


def json_rule(schema: Schema, *, lenient: bool) -> str:
    """The Lark expression for `schema`. With `lenient`, llguidance skips keywords that it lacks."""
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE | {'lenient': lenient}})}"


def rule_error(rule: str) -> str:
    """Why llguidance cannot compile the Lark expression `rule`, or "" if it can."""
    return str(LLMatcher.validate_grammar(f"start: {rule}"))


def relaxed(schema: Schema) -> Schema:
    """`schema` without the parts that even a lenient llguidance refuses, such as a lookahead."""
    return _Relaxer(schema).run()


def _loosest(schema: Schema) -> Schema:
    return {"type": "object"} if schema.get("type") == "object" else {}


class _Relaxer:
    """Relaxes one schema from its leaves up, so that one bad value leaves the others bound."""

    def __init__(self, root: Schema) -> None:
        self._root, self._characters, self._checks = root, 0, 0
        tables = ((key, root.get(key)) for key in _DEFINITIONS)
        self._definitions = {key: dict(table) for key, table in tables if isinstance(table, dict)}

    def run(self) -> Schema:
        if not rule_error(json_rule(self._root, lenient=True)):
            return self._root
        # A definition is checked while those after it allow anything, so it fails only by itself.
        originals = {key: dict(table) for key, table in self._definitions.items()}
        for table in self._definitions.values():
            table.update(dict.fromkeys(table, True))
        for key, table in originals.items():
            for name, definition in table.items():
                self._definitions[key][name] = self._relax(definition)
        result = self._relax(self._root | self._definitions) | self._definitions
        return _loosest(result) if rule_error(json_rule(result, lenient=True)) else dict(result)

    def _relax(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        if self._compiles(schema):
            return schema
        schema = dict(schema)
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                schema[key] = {name: self._relax(each) for name, each in value.items()}
            elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
                schema[key] = list(map(self._relax, value))
            elif key in ("items", "additionalProperties"):
                schema[key] = self._relax(value)
        kept = (schema.keys(), _STRUCTURE, ("type", "properties"))
        attempts = ({key: schema[key] for key in schema if key in keys} for keys in kept)
        return next(filter(self._compiles, attempts), _loosest(schema))

    def _compiles(self, schema: Schema) -> bool:
        if self._characters > MAX_CHECKED_CHARACTERS or self._checks > MAX_CHECKS:
            return False
        rule = json_rule(schema | self._definitions, lenient=True)
        self._characters, self._checks = self._characters + len(rule), self._checks + 1
        return not rule_error(rule)
