"""The streaming tool-call parser.

A call streams if it begins with one of the headers here, which give its name. Any other is read
whole: as JSON, or by the model's parser from mlx-lm or mlx-vlm.
"""

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import regex

from inference.core.request import Tool, ToolCall
from inference.processing.call_arguments import (
    FUNCTION_END,
    NAMESPACE,
    UNTYPED,
    JsonReader,
    ValueType,
    XmlReader,
    dumps,
    parse_json,
)
from inference.processing.reply_format import (
    BARE_CALL,
    DEEPSEEK_SEPARATOR,
    ReplyFormat,
    tool_definition,
)
from inference.processing.scanner import END, SPACE, Malformed, Parser, Scanner

_NAME = r"(?P<name>[\w./:-]{1,256}?)"
_FENCE = rf"(?:```(?:json|xml)?{SPACE})?"
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LABEL_KEYS = ("type", "id", "tool_call_id")


# In this pattern a space stands for any whitespace, and a quote for either kind.
_JSON_HEADER = (
    (
        rf"{_FENCE}(?:\[ )?\{{ (?:'(?:{'|'.join(_LABEL_KEYS)})' : '[\w-]{{0,64}}' , ){{0,2}}"
        rf"(?:'function' : \{{ )?'(?:tool_)?name' : '{_NAME}' , "
        rf"'(?:{'|'.join(_ARGUMENT_KEYS)})' : (?=\{{|')"
    )
    .replace(" ", SPACE)
    .replace("'", "[\"']")
)
_XML_HEADER = rf"""{_FENCE}<{NAMESPACE}(?:function|invoke)(?:=| name=)["']?{_NAME}["']?[>\n]"""
_HEADER = regex.compile(
    "|".join(
        (
            rf"(?P<json>{_JSON_HEADER})",
            rf"(?P<xml>{_XML_HEADER})",
            rf"(?P<xml>{_NAME}{SPACE}(?=<{NAMESPACE}arg_key>))",  # GLM
            rf"{_NAME}{SPACE}(?:\[CALL_ID\]\w{{0,64}})?\[ARGS\]{SPACE}(?=\{{)",  # Mistral
            rf"{_NAME}<\|message\|>{SPACE}(?=\{{)",  # gpt-oss
            rf"function{DEEPSEEK_SEPARATOR}{_NAME}\n```json{SPACE}(?=\{{)",  # DeepSeek V3
            rf"{_NAME}{DEEPSEEK_SEPARATOR}{SPACE}(?=\{{)",  # DeepSeek V3.1
            rf"<\|tool_call_begin\|>{SPACE}{_NAME}:\d{{1,9}}{SPACE}"  # Kimi K2
            rf"<\|tool_call_argument_begin\|>{SPACE}(?=\{{)",
            rf"call:{_NAME}(?=\{{)",  # Gemma 4
        )
    )
)

# What models write around a call in place of their own markers.
_WRAPPERS = ("tool_call", "tools", "function_call")
_WRAPPER = rf"<(?:{'|'.join(_WRAPPERS)})>{SPACE}"
# A call without the model's own start marker may begin with these: anywhere in the text, or only
# where the answer begins, since JSON later on is more likely an example.
UNMARKED_ANYWHERE = ("<function=", *(f"<{name}>" for name in _WRAPPERS))
UNMARKED_AT_START = ("{", "[", "```")
_NAME_LAST = regex.compile(rf'{_FENCE}(?:\[{SPACE})?\{{{SPACE}"arguments"{SPACE}:')
_UNMARKED = regex.compile(
    rf"(?:{_WRAPPER})?(?:{_JSON_HEADER}|{_XML_HEADER}{SPACE}[<{{]|{_NAME_LAST.pattern})"
)
# What follows a start marker that a sentence only mentions. A tool's `name` there begins a call.
_WORD = r"\w[\w-]{0,63}"
_PROSE = (
    regex.compile(rf"""{SPACE}(?:[.,;:!?)*]|`[^`]|["']\W|</|{_WORD} {_WORD}[\s.,])"""),
    regex.compile(
        rf"{SPACE}(?P<name>{_WORD})(?:[.,;:!?]\s|[\u3002\uff0c]|\s{{1,64}}[^\s{{\[<]| </)"
    ),
)

_NOT_SPACE, _BRACE, _QUOTE = regex.compile(r"\S"), regex.compile(r"\{"), regex.compile("[\"']")
_JSON_START = regex.compile(rf"{_FENCE}(?=(?:\[{SPACE})?\{{)")
_ANY_WRAPPER = regex.compile(_WRAPPER)
_FIELD_NAME = regex.compile(rf',{SPACE}"(\w{{1,64}})"{SPACE}:')
_REST_OF_STRING = regex.compile(r"""[\\"')]""")  # No sentence after a call begins so.
_LAST_QUOTE = rf'"{SPACE}(?:[\]}}]|{_FIELD_NAME.pattern})'  # As ends a string among arguments.
# One piece of what closes a call or separates two, such as a field that follows the arguments.
_TRAILER = (
    regex.compile(rf',{SPACE}"\w{{1,64}}"{SPACE}:{SPACE}(?:"[^"]{{0,256}}"|\w{{1,64}}(?=\W))'),
    regex.compile(
        rf"[\]}},;]|```(?=\s|[<{END}])|{FUNCTION_END}|<\|tool_call_end\|>"
        rf"|</(?:{'|'.join(_WRAPPERS)})>"
    ),
)


@dataclass(frozen=True)
class CallStart:
    """A call has begun. Its arguments follow, and then the ToolCall unless it breaks off."""

    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next part of a call's arguments, as JSON text."""

    text: str


CallPart = CallStart | CallArguments | ToolCall | str  # A string is text that is no call after all.


def begins_call(text: str, at: int, names: Sequence[str]) -> bool | None:
    """Whether a call of one of `names` may begin at `at`. None if more text is needed to tell."""
    found = _UNMARKED.match(text, at, partial=True)
    if found and found.partial:
        return None
    return bool(found and (not found["name"] or found["name"].removeprefix("functions.") in names))


def follows_marker_as_call(text: str, at: int, names: Sequence[str]) -> bool | None:
    """False if the start marker that ends at `at` is part of a sentence. None if not yet known."""
    for pattern in _PROSE:
        if found := pattern.match(text, at, partial=True):
            return None if found.partial else found.groupdict().get("name") in names
    return True


class CallParser:
    """Reads the calls that follow one start marker.

    The closing brace of a call's arguments is held back until the call is known to be whole, so the
    arguments of one that breaks off are never valid JSON.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        tools: Sequence[Tool],
        *,
        only: Sequence[str] | None = None,
        header: str = "",
    ) -> None:
        """With `only`, the model left out its start marker, and only those tools' calls count.

        `header` is the start of the call, where the reply's parser has read that already.
        """
        self._reply_format, self._tools = reply_format, {tool.name: tool for tool in tools}
        self._only, self._is_marked = only, only is None
        self._needs_end = self._is_marked and bool(reply_format.call_end)
        ends = [*map(regex.escape, reply_format.call_ends), END]
        self._end = regex.compile("|".join(ends))
        if reply_format.call_start != BARE_CALL:
            ends.append(regex.escape(reply_format.call_start))
        self._boundary = regex.compile("|".join(ends))  # The end, or the next start marker.
        self._scanner, self._parts = Scanner(), list[CallPart]()
        self._scanner.feed(header)
        self._header, self._source = header, [header]  # The text since the last whole call.
        self._open: CallStart | None = None
        self._arguments: list[str] = []
        self._parser = self._read()
        self.rest: str | None = None  # Once the calls have ended: the text after them.

    def feed(self, chunk: str) -> list[CallPart]:
        self._source.append(chunk)
        self._scanner.feed(chunk)
        return self._resume()

    def finish(self) -> list[CallPart]:
        """The remaining parts, when the model itself has ended the reply."""
        self._source.append(END)
        self._scanner.close()
        return self._resume()

    def _resume(self) -> list[CallPart]:
        next(self._parser, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self) -> Parser[None]:
        scanner = self._scanner
        try:
            yield from self._read_calls()
        except Malformed:
            yield from scanner.until(self._boundary)
            text = self._take_source()
            if self._open or not self._parse_with_library(text):
                self._parts.append(text.removeprefix(self._header).strip())
        yield from scanner.take(self._end)
        self.rest = scanner.unread.removesuffix(END)

    def _read_calls(self) -> Parser[None]:
        scanner = self._scanner
        yield from scanner.until(_NOT_SPACE)
        if not self._is_marked:
            yield from scanner.take(_ANY_WRAPPER)
        while True:
            whole = None
            if header := (yield from scanner.take(_HEADER)):
                if not self._counts(header["name"]):
                    raise Malformed
                yield from self._stream_arguments(header["name"], is_xml=bool(header["xml"]))
            else:
                whole = yield from self._read_json()
            is_closed = yield from self._skip_trailer()
            is_last = bool((yield from scanner.peek(self._boundary)))
            if not is_last and not (yield from self._is_call_next()):
                # What seemed to end the arguments may be a stray quote.
                lacks_brace = header and header["json"] and not is_closed
                if self._needs_end or lacks_brace:
                    raise Malformed
                if not is_closed and (yield from scanner.peek(_REST_OF_STRING)):
                    raise Malformed
                if header and not (header["json"] or header["xml"]):
                    yield from self._check_last_string()
                is_last = True
            if header:
                self._close_call()
            else:
                self._add_whole(whole)
            self._take_source()
            if is_last:
                return

    def _check_last_string(self) -> Parser[None]:
        """Raises Malformed if the text that follows reads as the rest of the last string.

        Mistral's arguments have nothing after them, so a stray `"}` looks like their end.
        """
        if not "".join(self._arguments).rstrip("]}").endswith('"'):
            return
        passed: list[str] = []
        stop = regex.compile(f"(?P<quote>{_LAST_QUOTE})|{self._boundary.pattern}")
        if (yield from self._scanner.until(stop, passed.append))["quote"]:
            raise Malformed
        self._scanner.put_back("".join(passed))

    def _is_call_next(self) -> Parser[bool]:
        if (yield from self._scanner.peek(_JSON_START if self._needs_end else _NAME_LAST)):
            return True
        header = yield from self._scanner.peek(_HEADER)
        return bool(header and self._counts(header["name"]))

    def _counts(self, name: str) -> bool:
        return self._only is None or self._tool_name(name) in self._only

    def _stream_arguments(self, name: str, *, is_xml: bool) -> Parser[None]:
        scanner, boundary = self._scanner, self._boundary.pattern
        kind, reader = self._open_call(name), JsonReader(scanner, self._write, boundary)
        yield from scanner.until(_NOT_SPACE)
        if (yield from scanner.take(_BRACE)):  # Llama 3.1 puts JSON in a function tag.
            yield from reader.members("{", kind)
        elif is_xml:
            yield from XmlReader(scanner, self._write, boundary).members(kind)
            if not (yield from scanner.peek(regex.compile(f"{FUNCTION_END}|{boundary}"))):
                raise Malformed
        else:
            text = yield from reader.whole_string((yield from scanner.expect(_QUOTE))[0])
            self._write(dumps(_as_arguments(text, kind))[1:-1])

    def _read_json(self) -> Parser[Any]:
        pieces: list[str] = []
        yield from self._scanner.expect(_JSON_START)
        yield from JsonReader(self._scanner, pieces.append, self._boundary.pattern).value(UNTYPED)
        return json.loads("".join(pieces))

    def _skip_trailer(self) -> Parser[bool]:
        """Moves past what follows a call's arguments. False if nothing there closes the call."""
        scanner, (field, closing), is_closed = self._scanner, _TRAILER, False
        kind = self._type_of(self._open.name) if self._open else UNTYPED
        while True:
            yield from scanner.until(_NOT_SPACE)
            if (yield from scanner.peek(self._boundary)):
                return is_closed
            key = yield from scanner.peek(_FIELD_NAME)
            if key and key[1] not in (*_LABEL_KEYS, "name") and kind.member(key[1]).names:
                raise Malformed  # A brace came too early, and the call would lack this argument.
            if not (yield from scanner.take(field)):
                if not (piece := (yield from scanner.take(closing))):
                    return is_closed
                is_closed |= piece[0] not in ",;"

    def _parse_with_library(self, text: str) -> bool:
        """Adds the calls that the model's own parser finds in `text`. False if it finds none."""
        parse, tools = self._reply_format.parse, self._tools.values()
        if not (parse and self._is_marked):
            return False
        try:
            self._add_whole(parse(text.strip(), list(map(tool_definition, tools))))
        except Exception:  # noqa: BLE001 (the libraries' parsers raise anything at bad text)
            return False
        return True

    def _add_whole(self, parsed: Any) -> None:
        """Adds a call or a list of calls, from their JSON. Adds none if one is Malformed."""
        calls = []
        for each in parsed if isinstance(parsed, list) and parsed else [parsed]:
            name, arguments = _name_and_arguments(each)
            if not self._counts(name):
                raise Malformed
            calls.append((name, _as_arguments(arguments, self._type_of(name))))
        for name, arguments in calls:
            self._open_call(name)
            self._write(dumps(arguments)[1:-1])
            self._close_call()

    def _tool_name(self, name: str) -> str:
        return name if name in self._tools else name.removeprefix("functions.")

    def _type_of(self, name: str) -> ValueType:
        tool = self._tools.get(self._tool_name(name))
        return ValueType(tool.parameters, tool.parameters) if tool else UNTYPED

    def _open_call(self, name: str) -> ValueType:
        self._open = CallStart(f"call_{secrets.token_hex(12)}", self._tool_name(name))
        self._parts.append(self._open)
        self._arguments = []
        self._write("{")
        return self._type_of(name)

    def _write(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._parts.append(CallArguments(text))

    def _close_call(self) -> None:
        assert self._open
        self._write("}")
        arguments = json.loads("".join(self._arguments))
        self._parts.append(ToolCall(self._open.id, self._open.name, arguments))
        self._open = None

    def _take_source(self) -> str:
        """The text that has been read since this was last called."""
        text, unread = "".join(self._source), self._scanner.unread
        self._source = [unread]
        return text[: len(text) - len(unread)]


def _name_and_arguments(call: Any) -> tuple[str, Any]:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call | call["function"]
    if not isinstance(call, dict):
        raise Malformed
    naming = ("name", "tool_name", "function")
    name = next((call[key] for key in naming if key in call), None)
    if not (name and isinstance(name, str)):
        raise Malformed
    # Small models put the arguments beside the name.
    beside = {k: v for k, v in call.items() if k not in (*naming, *_LABEL_KEYS)}
    return name, next((call[key] for key in _ARGUMENT_KEYS if key in call), beside)


def _as_arguments(given: Any, kind: ValueType) -> dict[str, Any]:
    """Arguments that are an object or its text, as an object typed by `kind`."""
    # Python literals such as sets and infinities have no place in JSON.
    with suppress(TypeError, ValueError):
        text = (given or "{}") if isinstance(given, str) else json.dumps(given or {})
        if isinstance(arguments := parse_json(text, kind), dict):
            return arguments
    raise Malformed
