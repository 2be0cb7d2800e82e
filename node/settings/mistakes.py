"""Names the cause of a line that is not TOML, in the words of whoever typed it."""

import re
import unicodedata

MAX_QUOTED = 120  # Characters of a line.

_STRING_OR_COMMENT = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')|#.*""")
_BARE_VALUE = re.compile(r"""=\s*([^\s"'\[{=][^}\]=]*?)\s*(?=,\s*\S+\s*=|[}\]]|$)""")
_TOML_VALUE = re.compile(r"true|false|[+-]?(inf|nan|(0|[1-9][\d_]*)(\.\d+)?([eE][+-]?\d+)?)")
# A key that was put in the file by mistake: after a name that says so, or known by its form.
_SECRET = re.compile(
    r"""(?ix) ((?:token|key|secret|password) ["']? \s* [=:] \s* ["'\u2018-\u201f]?)
    (?!\d{1,6}\b) [^\s"'\u2018-\u201f]+ | \bhf_[a-z\d]{20,} | \b[\da-f]{48}\b"""
)
_BOOLEANS = {"true": "true", "yes": "true", "on": "true", "false": "false", "no": "false"}


def quoted_line(text: str, number: int) -> str:
    """The sentence that shows line `number` of `text`, with invisible characters spelt out."""
    line = line_at(text, number).strip(" \t\r")
    shown = (c if c.isprintable() or c == "\t" else f"<U+{ord(c):04X}>" for c in line[:MAX_QUOTED])
    return f"The line reads: {''.join(shown)}{'...' * (len(line) > MAX_QUOTED)}"


def line_at(text: str, number: int) -> str:
    """Line `number` of `text` without any key, since messages reach logs, peers and clients."""
    return _SECRET.sub(r"\1<hidden>", "".join(text.split("\n")[number - 1 : number]))


def syntax_cause(line: str) -> str | None:
    """Why `line` is not TOML, if it has a common mistake."""
    # What is inside quotes or a comment cannot be the cause.
    code = _STRING_OR_COMMENT.sub(lambda match: '""' if match[1] else "", line[:1000])
    code = code.strip(" \t\r")
    if re.search("[\u2018-\u201f\u00ab\u00bb]", code):
        return 'it has smart quotes. Use straight ones, like "this"'
    if odd := next((c for c in code if not c.isprintable() and c != "\t"), None):
        name = (
            "non-breaking space" if odd in "\xa0\u202f" else unicodedata.name(odd, "control code")
        )
        return f"it has a {name.lower()} (U+{ord(odd):04X}). Delete it, or type a plain space"
    if re.search("[\"']", code.replace('""', "")):
        return "a quote is not closed"
    if code.startswith("```"):
        return "a Markdown fence is no part of the file. Delete it"
    if code.startswith(("//", ";")):
        return "a comment begins with #"
    name = code.strip("[]") if code.startswith("[") else code.partition("=")[0]
    if code and not code.startswith("[") and "=" not in code:
        return "write a setting as name = value"
    if re.search(r"[/:*@]|\w \w|[^\x00-\x7f]", name):
        return 'a name with a slash, a space or another sign needs quotes, like "org/name"'
    if code.startswith("[") and not code.endswith("]"):
        return "a table's name stands alone on its line, between [ and ]"
    if code.endswith("="):
        return "the value is missing"
    values = (value for value in _BARE_VALUE.findall(code) if not _TOML_VALUE.fullmatch(value))
    return next(map(_value_cause, values), None)


def _value_cause(value: str) -> str:
    if boolean := _BOOLEANS.get(value.lower()):
        return f"{value} is not a value. Write {boolean}, in lower case"
    if value.lower() == "off":
        return f'{value} is not a value. Write false, or "off" for draft and kv_bits'
    if value.lower() in ("none", "null", "nil"):
        return f"{value} is not a value. Delete the line to use the default"
    if value.endswith((",", ";")):
        return f"a line does not end with {value[-1]!r}"
    return number_cause(value) or f'{value[:60]} needs quotes, like "{value[:60]}"'


def number_cause(value: str) -> str | None:
    """Why `value` is not a number, if it is meant as one. What it means is never guessed."""
    if match := re.fullmatch(r"(?i)(\d{1,9}) ?k", value):
        count = int(match[1])
        return f"{value} is not a number. Write it in full, like {count * 1024} or {count * 1000}"
    if re.fullmatch(r"-?\d+([, ]\d+)+(\.\d+)?", value):
        return f"{value[:60]} is not a number. Use no separators, and a point for decimals"
    if re.fullmatch(r"-?\.\d+|-?\d+\.|-?0\d+", value):
        return f"{value[:60]} is not a number here. Write it like 0.5 or 5"
    if re.fullmatch(r"[\d.]+ ?%", value):
        return f"{value[:60]} is not a number. Write a share like 0.5"
    return None
