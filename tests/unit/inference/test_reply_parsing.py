"""From a model's text to reasoning, content and calls, and grammars at the head."""

import asyncio
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from inference.core.failures import Failure
from inference.core.outputs import EngineOutput, ToolCallFinished
from inference.core.request import Chat, Message, Request, Tool, ToolChoice
from inference.processing.input_processor import InputProcessor
from inference.processing.model_card import card_from_configs, read_card
from inference.processing.output_processor import OutputProcessor
from inference.processing.reply_format import BARE_CALL, ReplyFormat
from inference.scheduler.scheduler import SchedulerConfig
from scripts.dev.checkpoints import END_TOKEN
from scripts.dev.local_ring import local_ring
from tests.support.replies import read_reply
from tests.support.scripted_models import (
    CHANNELS,
    HARMONY,
    TAGGED,
    TAGS,
    call,
    write_chat_tokenizer,
)

TEXT = {"type": "string", "maxLength": 12}
TOOLS = (Tool("f", "", {"properties": {"n": {"type": "integer"}, "s": TEXT}}),)
CALLED = ("f", {"n": 1})


def parsed(reply_format, chunks, **options):
    return read_reply(reply_format, chunks, TOOLS, **options)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" a <b> \n", {}, [" a <b> \n"]),
        ("\n<think>\nx\n</think>\n\na", {}, ["(x)", "a"]),
        ("x</think>a", {"prompt": "<think>\n"}, ["(x)", "a"]),
        ("<think>\n\n</think>a", {}, ["a"]),
        ("Write <think> here", {}, ["Write <think> here"]),
        ("<think>x</thi", {"truncated": True}, ["(x)"]),
        (f"a\n{call('f', n=1)}\n{call('f', n=1)}\n", {}, ["a", CALLED, CALLED]),
        (call("f", s='"</tool_call>'), {}, [("f", {"s": '"</tool_call>'})]),
        (call("f", n=1).removesuffix("</tool_call>"), {}, [CALLED]),
        (call("f", n=1).removesuffix("</tool_call>"), {"truncated": True}, [("f", '{"n": 1')]),
        (call("f", n=1) + "<tool_", {"truncated": True}, [CALLED]),
        (f"<think>x {call('f', n=1)}", {}, ["(x)", CALLED]),
        ("<think>x <tool_call>y</think>a", {}, ["(x <tool_call>y)", "a"]),
        (f"<think>{call('f', n=1)}", {"truncated": True}, [f"({call('f', n=1)})"]),
        ("<tool_call>{oops}</tool_call>", {}, ["{oops}"]),
        ('["<tool_call>"]', {"is_json": True}, ['["<tool_call>"]']),
    ],
)
def test_a_reply_is_split_into_reasoning_content_and_calls(text, options, expected):
    assert (
        parsed(ReplyFormat(), [text], **options)
        == parsed(ReplyFormat(), text, **options)
        == expected
    )


def deepseek(text):
    names = {"ALL": "calls▁begin", "ONE": "call▁begin", "SEP": "sep", "END": "call▁end"}
    return re.sub("|".join(names), lambda found: f"<\uff5ctool▁{names[found[0]]}\uff5c>", text)


@pytest.fixture(scope="module")
def reply_format_of(backend, tmp_path_factory):
    def load(template):
        folder = write_chat_tokenizer(tmp_path_factory.mktemp("talker"), template)
        return asyncio.run(backend.tokenizer(folder)).reply_format

    return load


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "<tool_call>\n<function=",
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
        ("<arg_key>", "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>"),
        ("[TOOL_CALLS]", '[TOOL_CALLS]f[ARGS]{"n": 1}'),
        ("<|tool_list_start|>", "<|tool_call_start|>[f(n=1)]<|tool_call_end|>"),
        ("<|python_tag|>", '<|python_tag|>{"name": "f", "parameters": {"n": 1}}'),
        (
            "tools <|START_ACTION|>",
            '<|START_ACTION|>[{"tool_name": "f", "parameters": {"n": 1}}]<|END_ACTION|>',
        ),
        (deepseek("SEP"), deepseek('ALLONEfSEP{"n": 1}END')),
        (deepseek("SEP"), deepseek('ALLONEfunctionSEPf\n```json\n{"n": 1}\n```END')),
        ("<|tool_call|>", '<|tool_call|>[{"name": "f", "arguments": {"n": 1}}]'),
        (HARMONY, '<|channel|>commentary to=functions.f json<|message|>{"n": 1}<|call|>'),
    ],
    ids=[
        "qwen3-coder",
        "glm",
        "mistral",
        "pythonic",
        "llama",
        "cohere",
        "v3.1",
        "v3",
        "granite",
        "harmony",
    ],
)
def test_each_family_of_calls_as_written_and_as_forced(reply_format_of, template, text):
    reply_format = reply_format_of(template)
    assert (
        parsed(reply_format, text)
        == parsed(reply_format, reply_format.format_call("f", '{"n": 1}'))
        == [CALLED]
    )


def test_json_that_is_no_bare_call_stays_content():
    text = 'See {"name": "Ada"}'
    assert parsed(ReplyFormat(call_start=BARE_CALL, call_end=""), text) == [text]


PIECES = [*TAGS, *CHANNELS, call("f", n=1), "analysis", "to=f", "<", "</t", " ", "\n", "a", '{"']
PIECES += ['{"name": "f", "arguments": {"s": "', '"}}', "\\", "[", "]", "```", "1", ","]
PIECES += ["<function=f>", "</function>", "<parameter=s>", "<parameter=n>", "</parameter>"]
FORMATS = [
    ReplyFormat(),
    ReplyFormat().as_harmony(),
    ReplyFormat(call_start=BARE_CALL, call_end=""),
    ReplyFormat(call_end="", ignored_markers=("<|end|>",)),
]


@pytest.mark.parametrize("reply_format", FORMATS, ids=["tags", "harmony", "bare", "no end marker"])
@given(
    text=st.lists(st.sampled_from(PIECES), max_size=14).map("".join),
    breaks=st.lists(st.integers(0, 200)).map(sorted),
    prompt=st.sampled_from(["", "<think>"]),
    truncated=st.booleans(),
)
def test_where_chunks_break_changes_nothing(reply_format, text, breaks, prompt, truncated):
    chunks = [text[start:stop] for start, stop in pairwise([0, *breaks, None])]
    results = [
        parsed(reply_format, each, prompt=prompt, truncated=truncated)
        for each in ([text], chunks, text)
    ]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("markers", [TAGS, []], ids=["special tokens", "spelled out"])
@pytest.mark.parametrize("strict", [True, False], ids=["strict", "allowed"])
def test_limits_bind_a_call_wherever_it_begins(backend, tmp_path, markers, strict):
    tokenizer = asyncio.run(backend.tokenizer(write_chat_tokenizer(tmp_path, TAGGED, markers)))
    tools = (replace(TOOLS[0], strict=True),) if strict else (*TOOLS, Tool("g", "", {}))
    chat, choice = Chat((Message("user", "Hi"),), tools), ToolChoice(names=() if strict else ("f",))
    request = Request(None, (chat,), template_arguments={"opens": True}, tool_choice=choice)
    (engine_request,) = InputProcessor(card_from_configs({}, {}), tokenizer).engine_requests(
        request, 0
    )

    def accepts(text):
        matcher = LLMatcher(
            tokenizer.llguidance_tokenizer(engine_request.end_tokens, 0),
            engine_request.grammar,
            log_level=0,
        )
        return matcher.consume_tokens([*tokenizer.encode(f"Hm</think>{text}"), END_TOKEN])

    good, bad = call("f", n=1), call("f", n="one")
    assert all(map(accepts, ["No <tool> needed", good, f"\n\nLet me see. {good}\n{good}"]))
    assert not any(map(accepts, [bad, f"Let me see. {bad}", good + bad, call("g")]))


@pytest.mark.parametrize("bounds", [[0, 4], [0, 2, 4]], ids=["whole", "split"])
def test_a_grammar_survives_replay_and_fails_alone(backend, tiny, bounds):
    tool = Tool("f", "", {"properties": {"s": TEXT}, "required": ["s"]})
    chat, forced = Chat((Message("user", "Hi"),), (tool,)), ToolChoice("required", parallel=False)
    request = Request(None, (chat,), tool_choice=forced)

    async def run():
        processor = InputProcessor(read_card(tiny), await backend.tokenizer(tiny))
        (engine_request,) = processor.engine_requests(request, seed=1)
        async with local_ring(backend, tiny, bounds, SchedulerConfig()) as ring:
            whole = await ring.reply(engine_request)
            output_processor = OutputProcessor(0, engine_request, request, processor.tokenizer)
            early = output_processor.feed(EngineOutput(tokens=tuple(whole[:50])))
            assert not any(isinstance(event, ToolCallFinished) for event in early)
            broken = replace(engine_request, grammar='start: "ab" <[999]>')
            resumed, failed = await asyncio.gather(
                *map(ring.reply, (output_processor.engine_request(), broken))
            )
        assert [token.id for token in resumed] == [token.id for token in whole[50:]]
        *_, called, finished = output_processor.feed(EngineOutput(tokens=tuple(resumed)))
        assert isinstance(called, ToolCallFinished) and finished.finish == "tool_calls"
        assert len(called.call.arguments["s"]) <= 12
        with pytest.raises(Failure, match="schema"):
            OutputProcessor(0, broken, request, processor.tokenizer).feed(
                EngineOutput(tokens=tuple(failed))
            )

    asyncio.run(run())
