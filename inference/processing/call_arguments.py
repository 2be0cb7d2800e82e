"""Rewrites a tool call's arguments as JSON while they are generated, typed by the tool's schema.

The output is always in `json.dumps`'s style, and an escape is never split between two writes.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import regex

from inference.core.request import Schema
from inference.processing.scanner import END, SPACE, Malformed, Parser, Scanner, Write

MAX_DEPTH = 64
MAX_ALTERNATIVES = 64  # Of one value's schema. It also ends a cycle of references.

_GEMMA_QUOTES = ('<|"|>', "<escape>")  # Nothing between these is escaped.
_QUOTE = regex.compile("|".join(['"', "'", *map(regex.escape, _GEMMA_QUOTES)]))
_STRING_STOPS = {
    '"': regex.compile(r'["\\]'),
    "'": regex.compile(r"['\\]"),
    **{quote: regex.compile(regex.escape(quote)) for quote in _GEMMA_QUOTES},
}
_BACKSLASH = regex.compile(r"\\")
_UNICODE_ESCAPES = (
    regex.compile(r"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"),
    regex.compile(r"\\u[0-9a-fA-F]{4}"),
)
_ESCAPE = regex.compile(r"""\\(["'\\/bfnrt])""")
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_WORD = regex.compile(r"[\w.+-]{1,400}(?=[^\w.+-])")
_NOT_SPACE, _NOT_SEPARATOR = regex.compile(r"\S"), regex.compile(r"[^\s,]")
_OPEN, _CLOSE, _COLON = regex.compile(r"[{\[]"), regex.compile(r"[}\]]"), regex.compile(":")
_AFTER_VALUE = regex.compile(r"[,}\]]")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}

# The tags of XML-style calls. Some models put a namespace before each name.
NAMESPACE = r"(?:\w{1,12}[:_]|\uff5cDSML\uff5c)?"
_PARAMETER = regex.compile(
    rf"""<{NAMESPACE}parameter(?:(?P<padded>=)| name=)["']?(?P<key>[^<>"'\n]{{1,256}})["']?"""
    r"""(?P<string> string="true")?(?: string="false")?>"""
    rf"|<{NAMESPACE}arg_key>(?P<key>[^<>]{{1,256}})</{NAMESPACE}arg_key>{SPACE}"
    rf"<{NAMESPACE}arg_value>"
)
FUNCTION_END = rf"</{NAMESPACE}(?:function|invoke)>"
_VALUE_END = rf"</{NAMESPACE}(?:parameter|arg_value)>"
_NEWLINE = regex.compile(r"\n")
_CONTAINER = regex.compile(rf"{SPACE}[{{\[]")
_NULL = regex.compile(rf"(?:null|None)\n?{_VALUE_END}")


class ValueType:
    """What a tool's schema says of one value: its JSON types, and those of its members."""

    def __init__(self, root: Schema, *schemas: Any) -> None:
        """The value fits one of `schemas`. `root` is what their references point into."""
        self._root, self._schemas, pending = root, list[Schema](), list(schemas)
        while pending and len(self._schemas) < MAX_ALTERNATIVES:
            if isinstance(schema := pending.pop(), dict):
                self._schemas.append(schema)
                pending += self._alternatives(schema)
        self.names = {name for schema in self._schemas for name in _stated_types(schema)}

    def _alternatives(self, schema: Schema) -> Iterator[Any]:
        for keyword in ("anyOf", "oneOf", "allOf"):
            yield from _as_list(schema.get(keyword))
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = self._root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            yield target

    def member(self, key: str) -> "ValueType":
        tables = (schema.get("properties") for schema in self._schemas)
        return ValueType(self._root, *(t.get(key) for t in tables if isinstance(t, dict)))

    def item(self) -> "ValueType":
        return ValueType(self._root, *(schema.get("items") for schema in self._schemas))

    def from_text(self, text: str) -> Any:
        """The value that `text` spells, if that is of this type, or else `text` itself."""
        with suppress(Malformed):
            value = parse_json(text, self if text.lstrip()[:1] in ("{", "[") else UNTYPED)
            if "integer" in self.names and isinstance(value, float) and value.is_integer():
                return int(value)
            name = _TYPE_NAMES[type(value)]
            fits = name in self.names or (name == "integer" and "number" in self.names)
            is_unset = value is None and "string" not in self.names
            if name != "string" and (fits or is_unset or not self.names):
                return value
        return text


UNTYPED = ValueType({})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _stated_types(schema: Schema) -> Iterator[str]:
    yield from (name for name in _as_list(schema.get("type")) if name in _TYPE_NAMES.values())
    listed = [schema["const"]] if "const" in schema else schema.get("enum", [])
    yield from (_TYPE_NAMES[type(value)] for value in _as_list(listed))


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parse_json(text: str, kind: ValueType = UNTYPED) -> Any:
    """The one value in `text`, read as leniently as arguments are. Raises Malformed."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text)
    scanner.close()
    # With all of the text there, the parser never yields.
    next(JsonReader(scanner, pieces.append, closes_at="(?!)").value(kind), None)
    if scanner.unread.strip() != END:
        raise Malformed
    return json.loads("".join(pieces))


class JsonReader:
    """Reads JSON as models write it.

    That includes Python's and Gemma's quotes, keys with none, raw line breaks, unknown escapes,
    trailing commas and missing last brackets. A stray quote is an error: a guess at where its
    string ends could hand a tool half a file.
    """

    def __init__(self, scanner: Scanner, write: Write, closes_at: str) -> None:
        """`closes_at` is a pattern for what follows the JSON, and closes any brackets left open."""
        self._scanner, self._write, self._closes_at = scanner, write, regex.compile(closes_at)

    def value(self, kind: ValueType, depth: int = 0) -> Parser[None]:
        scanner, write = self._scanner, self._write
        yield from scanner.until(_NOT_SPACE)
        if bracket := (yield from scanner.take(_OPEN)):
            write(bracket[0])
            yield from self.members(bracket[0], kind, depth + 1)
            write("}" if bracket[0] == "{" else "]")
        elif not (quote := (yield from scanner.take(_QUOTE))):
            word = (yield from scanner.expect(_WORD))[0]
            value = _scalar(word)
            write(dumps(word if kind.names == {"string"} and value is not None else value))
        elif kind.names and "string" not in kind.names:
            write(dumps(kind.from_text((yield from self.whole_string(quote[0])))))
        else:
            write('"')
            yield from self._string(quote[0], lambda text: write(dumps(text)[1:-1]))
            write('"')

    def members(self, bracket: str, kind: ValueType, depth: int = 1) -> Parser[None]:
        """Reads on from the opening `bracket`, and writes what is between the two brackets."""
        if depth > MAX_DEPTH:
            raise Malformed
        scanner, separator, item = self._scanner, "", kind.item()
        while True:
            yield from scanner.until(_NOT_SEPARATOR)
            if closing := (yield from scanner.take(_CLOSE)):
                if bracket + closing[0] not in ("{}", "[]"):
                    raise Malformed
                return
            if bracket == "{":
                key = yield from self._key()
                self._write(f"{separator}{dumps(key)}: ")
                yield from self.value(kind.member(key), depth)
            else:
                self._write(separator)
                yield from self.value(item, depth)
            separator = ", "
            yield from scanner.until(_NOT_SPACE)
            if (yield from scanner.peek(self._closes_at)):
                return
            if not (yield from scanner.peek(_AFTER_VALUE)):
                raise Malformed

    def whole_string(self, quote: str) -> Parser[str]:
        """The rest of a string that `quote` has opened."""
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return "".join(pieces)

    def _key(self) -> Parser[str]:
        scanner = self._scanner
        if quote := (yield from scanner.take(_QUOTE)):
            key = yield from self.whole_string(quote[0])
        else:
            key = (yield from scanner.expect(_WORD))[0]
        yield from scanner.until(_NOT_SPACE)
        yield from scanner.expect(_COLON)
        return key

    def _string(self, quote: str, write: Write) -> Parser[None]:
        while (yield from self._scanner.until(_STRING_STOPS[quote], write))[0] != quote:
            write((yield from self._escape()))
        yield from self._scanner.take(_STRING_STOPS[quote])

    def _escape(self) -> Parser[str]:
        if found := (yield from self._scanner.take(_ESCAPE)):
            return _CONTROLS.get(found[1], found[1])
        for pattern in _UNICODE_ESCAPES:
            if found := (yield from self._scanner.take(pattern)):
                units = bytes.fromhex(found[0].lower().replace("\\u", ""))
                return units.decode("utf-16-be", "replace")
        # As in a regular expression or a Windows path, whose backslash the model did not double.
        return (yield from self._scanner.expect(_BACKSLASH))[0]


def _scalar(word: str) -> Any:
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    with suppress(ValueError):
        if not isinstance(number := json.loads(word), float) or math.isfinite(number):
            return number
    raise Malformed


class XmlReader:
    """Reads arguments that are each in a tag, as Qwen3-Coder, GLM, MiniMax and DeepSeek V4 write.

    Values are not escaped, so a closing tag counts only before what may follow a value.
    """

    def __init__(self, scanner: Scanner, write: Write, call_end: str) -> None:
        """`call_end` is a pattern for what ends the call."""
        self._scanner, self._write = scanner, write
        following = rf"<{NAMESPACE}(?:parameter[= ]|arg_key>)|{FUNCTION_END}|{call_end}"
        closed = rf"{_VALUE_END}(?={SPACE}(?:{following}))"
        repeated = rf"(?:{_VALUE_END}{SPACE}){{0,3}}{closed}"
        self._closed, self._repeated = regex.compile(closed), regex.compile(repeated)
        next_call = rf"(?:{call_end}){SPACE}<function="
        # Qwen's values are on lines of their own. It sometimes repeats the closing tag, or leaves
        # it out, and the function's too. One tag at the end of a value's last line is its text.
        self._padded_end = regex.compile(
            rf"\n{repeated}|(?:{_VALUE_END})?{closed}|\n(?=<parameter=(?P<next>[\w.-]{{1,256}})>)"
            rf"|\n(?=</function>{SPACE}(?:{call_end}))"
            rf"|\n?(?=(?:{call_end}){SPACE}{next_call})|\n(?=(?:{call_end}){SPACE}{END})"
        )

    def members(self, kind: ValueType) -> Parser[None]:
        """Writes what is between the braces of the arguments' object."""
        scanner, separator, seen = self._scanner, "", set[str]()
        while True:
            yield from scanner.until(_NOT_SPACE)
            if not (tag := (yield from scanner.take(_PARAMETER))):
                return
            seen.add(key := tag["key"].strip())
            member = ValueType({}, {"type": "string"}) if tag["string"] else kind.member(key)
            if is_padded := bool(tag["padded"]):
                yield from scanner.take(_NEWLINE)
            label, types = f"{separator}{dumps(key)}: ", member.names - {"null"}
            is_null = "null" in member.names and (yield from scanner.peek(_NULL))
            if types == {"string"} and not is_null:
                self._write(f'{label}"')
                yield from self._text(self._write_escaped, is_padded, kind, seen)
                self._write('"')
            elif types in ({"array"}, {"object"}) and (yield from scanner.peek(_CONTAINER)):
                self._write(label)
                yield from JsonReader(scanner, self._write, _VALUE_END).value(member)
                yield from scanner.until(_NOT_SPACE)
                yield from scanner.take(self._repeated)
            else:
                pieces: list[str] = []
                yield from self._text(pieces.append, is_padded, kind, seen)
                if not (text := "".join(pieces)).strip() and types and "string" not in types:
                    continue  # An empty tag is how a model leaves an argument out.
                self._write(label + dumps(member.from_text(text)))
            separator = ", "

    def _text(self, write: Write, is_padded: bool, kind: ValueType, seen: set[str]) -> Parser[None]:
        """Reads a value's text and its closing tag. The next key is in `kind`, and not `seen`."""
        end = self._padded_end if is_padded else self._closed
        while True:
            following = (yield from self._scanner.until(end, write)).groupdict().get("next")
            yield from self._scanner.take(end)
            if not following or (following not in seen and kind.member(following).names):
                return
            write("\n")

    def _write_escaped(self, text: str) -> None:
        self._write(dumps(text)[1:-1])
