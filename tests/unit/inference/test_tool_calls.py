"""Tool calls: the ways in which models write them, and their arguments as they stream."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.tool_parsers import glm47

from inference.core.request import Tool
from inference.processing.call_parser import CallArguments
from inference.processing.reply_format import BARE_CALL, GRANITE_CALLS, ReplyFormat
from inference.processing.reply_parser import ReplyParser, ReplySection, initial_section
from inference.processing.scanner import Scanner
from tests.support.replies import read_reply

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "x": {"type": "number"},
    "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "note": {"type": ["string", "null"]},
    "level": {"enum": [1, 2]},
    "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
    "loop": {"$ref": "#/properties/loop"},
}
ROW = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = (Tool("f", "", {"properties": PROPERTIES, "$defs": {"row": ROW}}), Tool("g", "", {}))

TAGS, HARMONY, DEEPSEEK = ReplyFormat(), ReplyFormat().as_harmony(), ReplyFormat().as_deepseek()
LLAMA = ReplyFormat(call_start=BARE_CALL, call_end="", ignored_markers=("<|python_tag|>",))
GRANITE = ReplyFormat(call_start=GRANITE_CALLS, call_end="")
MISTRAL = ReplyFormat(call_start="[TOOL_CALLS]", call_end="")
GLM = replace(TAGS, parse=glm47.parse_tool_call)
KIMI = ReplyFormat(call_start="<|tool_calls_section_begin|>", call_end="<|tool_calls_section_end|>")
GEMMA = ReplyFormat(call_start="<|tool_call>", call_end="<tool_call|>")

F = '{"name": "f", "arguments": {"n": 1}}'
XML = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>"
NO_TOOL = '{"arguments": {}, "name": "h"} and so on'
PROSE = "The <tool_call> tag wraps it: `<tool_call>`, or <tool_call> and </tool_call>. <tool_call>"
ONE, NONE = ("f", {"n": 1}), ("g", {})


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def with_json(arguments):
    return tagged(f'{{"name": "f", "arguments": {arguments}}}')


def with_xml(**values):
    tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return tagged(f"<function=f>\n{tags}</function>")


def f(**arguments):
    return [("f", arguments)]


# Most are kinds of fault that users of Ollama, vLLM, SGLang, llama.cpp and MLX servers report.
CASES = {
    "no wrapper": (TAGS, XML, [ONE]),
    "only the wrapper's end": (TAGS, f"I will.\n\n{XML}\n</tool_call>", ["I will.", ONE]),
    "no wrapper, twice, then text": (TAGS, f"{XML}\n{XML}\nDone.", [ONE, ONE, "Done."]),
    "no wrapper and no such tool": (TAGS, "See <function=h> a", ["See <function=h> a"]),
    "a tag in prose": (TAGS, "Write <function=f> first", ["Write <function=f> first"]),
    "the marker in prose": (TAGS, PROSE, [PROSE]),
    "the marker in GLM's prose": (GLM, PROSE, [PROSE]),
    "the marker first": (GLM, "<tool_call> f is a call.", ["<tool_call> f is a call."]),
    "the marker, then a call": (
        TAGS,
        f"A <tool_call> tag: {tagged(F)}",
        ["A <tool_call> tag:", ONE],
    ),
    "GLM's plain calls": (GLM, f"So {tagged('g')}{tagged('f n=1')}", ["So", NONE, ONE]),
    "no wrapper, in code": (TAGS, f"As in\n```\n{XML}\n```", [f"As in\n```\n{XML}\n```"]),
    "no wrapper, after code": (TAGS, f"See `a`:\n```\n``` {XML}", ["See `a`:\n```\n```", ONE]),
    "in unclosed reasoning": (TAGS, f"<think>Hm. {tagged(XML)}", ["(Hm.)", ONE]),
    "no wrapper, in unclosed reasoning": (TAGS, f"<think>Hm. {XML}", ["(Hm.)", ONE]),
    "in closed reasoning": (TAGS, f"<think>Hm. {XML}</think>No.", [f"(Hm. {XML})", "No."]),
    "a list": (TAGS, tagged(f"[{F}, {F}]"), [ONE, ONE]),
    "two in one wrapper": (TAGS, tagged(f'{F}\n{{"name": "g"}}'), [ONE, NONE]),
    "no end marker between two": (TAGS, f"<tool_call>{F}\n{tagged(F)}", [ONE, ONE]),
    "bare JSON": (TAGS, F, [ONE]),
    "a code fence": (TAGS, f"```json\n{F}\n```", [ONE]),
    "a code fence in the wrapper": (TAGS, tagged(f"```json\n{F}\n```"), [ONE]),
    "another wrapper": (TAGS, f"<tools>\n{F}\n</tools>", [ONE]),
    "JSON as an example": (TAGS, f"Write {F}", [f"Write {F}"]),
    "JSON that names no tool": (TAGS, ' {"name": "Bo", "age": 3}', [' {"name": "Bo", "age": 3}']),
    "code": (TAGS, "```python\nx = [1]\n```", ["```python\nx = [1]\n```"]),
    "arguments first": (TAGS, tagged('{"arguments": {"n": "1"}, "name": "f"}'), [ONE]),
    "arguments as a string": (TAGS, with_json(json.dumps('{"n": 1}')), [ONE]),
    "arguments beside the name": (TAGS, tagged('{"name": "f", "n": 1}'), [ONE]),
    "null arguments": (TAGS, tagged('{"name": "g", "arguments": null}'), [NONE]),
    "OpenAI's envelope": (TAGS, tagged(f'{{"type": "function", "function": {F}}}'), [ONE]),
    "a namespace": (TAGS, tagged(F.replace('"f"', '"functions.f"')), [ONE]),
    "a brace too few": (TAGS, tagged(F[:-1]), [ONE]),
    "two braces too few": (TAGS, tagged(F[:-2]), [ONE]),
    "a brace too many": (TAGS, tagged(F + "}"), [ONE]),
    "Python": (TAGS, with_json("{'s': 'a\\'b\"', 'flag': True,}"), f(s="a'b\"", flag=True)),
    "a raw line break": (TAGS, with_json('{"s": "a\n\tb"}'), f(s="a\n\tb")),
    "an unknown escape": (TAGS, with_json(r'{"s": "\d+ C:\users"}'), f(s=r"\d+ C:\users")),
    "surrogates": (TAGS, with_json(r'{"s": "\ud83e\udd89\ud83e!"}'), f(s="🦉\ufffd!")),
    "quoted scalars": (TAGS, with_json('{"n": "1", "flag": "false"}'), f(n=1, flag=False)),
    "a quoted list": (TAGS, with_json(r'{"rows": "[{\"n\": \"2\"}]"}'), f(rows=[{"n": 2}])),
    "a number for a string": (TAGS, with_json('{"s": 1.10}'), f(s="1.10")),
    "a word for a number": (TAGS, with_json('{"n": "one"}'), f(n="one")),
    "XML scalars": (TAGS, with_xml(n="5.0", x=2, flag="True"), f(n=5, x=2, flag=True)),
    "XML types by enum": (TAGS, with_xml(level=2, loop=3), f(level=2, loop=3)),
    "XML strings stay strings": (TAGS, with_xml(s="null", note="021"), f(s="null", note="021")),
    "XML nulls": (TAGS, with_xml(note="null", n="None"), f(note=None, n=None)),
    "XML empty tags": (TAGS, with_xml(n="", s=""), f(s="")),
    "XML holding Python": (TAGS, with_xml(rows="[{'n': 1}]"), f(rows=[{"n": 1}])),
    "XML indentation": (TAGS, with_xml(s="  a\n"), f(s="  a\n")),
    "XML quoting its tags": (
        TAGS,
        with_xml(s="</parameter>, </tool_call>\n<parameter=q>"),
        f(s="</parameter>, </tool_call>\n<parameter=q>"),
    ),
    "XML values left open": (
        TAGS,
        tagged("<function=f>\n<parameter=s>\na\n<parameter=n>\n1\n</function>"),
        f(s="a", n=1),
    ),
    "XML closed twice": (
        TAGS,
        with_xml(s="a\n</parameter>", n="1\n</parameter>", rows="[]\n</parameter>"),
        f(s="a", n=1, rows=[]),
    ),
    "XML ending in its tag": (TAGS, with_xml(s="<a></parameter>"), f(s="<a></parameter>")),
    "XML value and function left open": (
        TAGS,
        tagged("<function=f>\n<parameter=s>\na") * 2,
        f(s="a") * 2,
    ),
    "XML function left open": (TAGS, tagged(XML.removesuffix("</function>")), [ONE]),
    "JSON in a function tag": (LLAMA, '<function=f>{"n": 1}</function>', [ONE]),
    "semicolons": (LLAMA, f"<|python_tag|>{F}; {F}", [ONE, ONE]),
    "a type first": (LLAMA, '{"type": "function", "name": "f", "parameters": {"n": "1"}}', [ONE]),
    "Granite's list": (GRANITE, f"{GRANITE_CALLS}[{F}, {F}]", [ONE, ONE]),
    "Granite's other marker": (GRANITE, f"<tool_call>[{F}]", [ONE]),
    "Granite's name last": (GRANITE, '<tool_call>[{"arguments": {"n": 1}, "name": "f"}]', [ONE]),
    "a name last that is no tool's": (TAGS, NO_TOOL, [NO_TOOL]),
    "an id last, then text": (MISTRAL, f'[TOOL_CALLS][{F[:-1]}, "id": "a1"}}] So', [ONE, "So"]),
    "a marker each": (MISTRAL, '[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[ARGS]{}', [ONE, NONE]),
    "text after a string": (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "a"} So "b"', [*f(s="a"), 'So "b"']),
    "an id after the name": (MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"n": 1}', [ONE]),
    "on the analysis channel": (
        HARMONY,
        '<|channel|>analysis to=functions.f<|channel|>commentary<|message|>{"n":1}',
        [ONE],
    ),
}
# Calls whose arguments cannot be known, and what is streamed of them before that shows.
BROKEN = {
    '{"s": "say "hi" now"}': '{"s": "say "',
    '{"s": "a"} b"}': '{"s": "a"',
    '{"rows": []}, "s": "a"}': '{"rows": []',
    '{"x": NaN}': '{"x": ',
    '{"x": 1e999}': '{"x": ',
    '{"rows": ' + "[" * 2000: '{"rows": ' + "[" * 64,
}


@pytest.mark.parametrize(("reply_format", "text", "expected"), CASES.values(), ids=CASES)
def test_calls_as_models_write_them(reply_format, text, expected):
    assert read_reply(reply_format, [text], TOOLS) == expected
    assert read_reply(reply_format, text, TOOLS) == expected


@pytest.mark.parametrize(("arguments", "streamed"), BROKEN.items(), ids=range(len(BROKEN)))
def test_a_broken_call_is_never_whole_and_its_text_is_kept(arguments, streamed):
    body = f'{{"name": "f", "arguments": {arguments}}}'
    assert read_reply(TAGS, tagged(body) + tagged(F), TOOLS) == [("f", streamed), body, ONE]


@pytest.mark.parametrize(
    ("reply_format", "text"),
    [
        (LLAMA, '{"name": "f", "parameters": {"s": "a"} b"}}'),
        (MISTRAL, r'[TOOL_CALLS]f[ARGS]{"s": "a"}\nb"}'),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "a"} b"}'),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "a"}else b", "n": 1}'),
    ],
)
def test_a_stray_quote_does_not_end_a_call_that_has_no_end_marker(reply_format, text):
    assert read_reply(reply_format, text, TOOLS)[0] == ("f", '{"s": "a"')


def each(pattern, arguments):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    return "".join(pattern.format(key, text) for key, text in texts.items())


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def wrapped(reply_format, write):
    return reply_format, lambda a: reply_format.call_start + write(a) + reply_format.call_end


def as_json(reply_format):
    return reply_format, lambda arguments: reply_format.format_call("f", json.dumps(arguments))


# Each format, and how it writes a call of `f`.
WRITERS = {
    "hermes": as_json(TAGS),
    "llama": as_json(LLAMA),
    "granite": as_json(GRANITE),
    "harmony": as_json(HARMONY),
    "mistral": wrapped(MISTRAL, lambda a: f"f[ARGS]{json.dumps(a, indent=1)}"),
    "deepseek": wrapped(DEEPSEEK, lambda a: f"f<\uff5ctool▁sep\uff5c>{json.dumps(a)}"),
    "kimi": wrapped(
        KIMI,
        lambda a: (
            "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
            f"{json.dumps(a, ensure_ascii=False)}<|tool_call_end|>"
        ),
    ),
    "gemma": wrapped(GEMMA, lambda a: f"call:f{as_gemma(a)}"),
    "qwen3-coder": wrapped(
        TAGS, lambda a: "\n<function=f>\n" + each("<parameter={}>\n{}\n</parameter>\n", a)
    ),
    "glm": wrapped(
        TAGS, lambda a: "f\n" + each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", a)
    ),
    "minimax": wrapped(
        ReplyFormat(call_start="<minimax:tool_call>", call_end="</minimax:tool_call>"),
        lambda a: (
            '<invoke name="f">' + each('<parameter name="{}">{}</parameter>', a) + "</invoke>"
        ),
    ),
}
every_format = pytest.mark.parametrize(("reply_format", "write"), WRITERS.values(), ids=WRITERS)
PIECES = ["\n", " ", '"', "\\", "<", "</", "}", "🦉", "\x01", "a", "1", "</tool_call>", "<think>"]
ARGUMENTS = st.fixed_dictionaries(
    {"s": st.lists(st.sampled_from(PIECES), max_size=8).map("".join)},
    optional={
        "n": st.integers(),
        "flag": st.booleans() | st.none(),
        "rows": st.lists(st.fixed_dictionaries({"n": st.integers(0, 9)}), max_size=2),
    },
)


@every_format
@settings(max_examples=15)
@given(arguments=ARGUMENTS, random=st.randoms(use_true_random=True))
def test_joined_deltas_are_the_call_and_a_cut_one_is_not_json(
    reply_format, write, arguments, random
):
    text = write(arguments)
    breaks = sorted(random.sample(range(len(text)), random.randrange(len(text))))
    chunks = [text[start:stop] for start, stop in pairwise([0, *breaks, None])]
    assert read_reply(reply_format, chunks, TOOLS) == [("f", arguments)]
    cut = read_reply(reply_format, [text[: random.randrange(len(text))]], TOOLS, truncated=True)
    for _, streamed in (part for part in cut if isinstance(part, tuple)):
        assert json.dumps(arguments, ensure_ascii=False)[:-1].startswith(streamed)


@every_format
def test_a_long_argument_streams_and_is_read_once(monkeypatch, reply_format, write):
    held, feed = [], Scanner.feed
    monkeypatch.setattr(Scanner, "feed", lambda s, c: (held.append(len(s.unread)), feed(s, c)))
    content = 'if a < b:\n    print("</p>\\n")\n' * 150
    text, sent = write({"s": content}), []
    parser = ReplyParser(reply_format, initial_section("", reply_format), TOOLS)
    for at in range(0, len(text), 16):
        parts = parser.feed(text[at : at + 16])
        sent.append("".join(part.text for part in parts if isinstance(part, CallArguments)))
    assert "".join(sent).startswith(json.dumps({"s": content})[:-2])
    assert max(map(len, sent)) < 64 and max(held) < 80


def test_only_the_named_tools_are_called_without_a_marker():
    parser = ReplyParser(TAGS, ReplySection.OPENING, TOOLS, unmarked=["g"])
    assert parser.feed(XML) == [(ReplySection.CONTENT, XML)]
