"""Each vendor's SDK, validating strictly, against a split model whose replies are scripted."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Literal
from urllib.request import Request

import anthropic
import ollama
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from node.base.process import DIRECT_OPENER, wait_for
from scripts.dev.checkpoints import END_TOKEN, NEVER_END
from tests.support.nodes import Nodes, chunks, send
from tests.support.scripted_models import (
    CHANNELS,
    CONFIG,
    HARMONY,
    SCRIPTED,
    TAGGED,
    TAGS,
    call,
    say,
    write_chat_tokenizer,
)

DICE = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
ROLL = {"name": "roll", "description": "Roll dice", "parameters": DICE}
TOOLS = [{"type": "function", "function": ROLL}]
TURN = f"<think>\nTwo dice.\n</think>\n\nRolling 🎲.\n{call('roll', n=1)}\n{call('roll', n=2)}"
SCRIPT = [{"role": "user", "content": say(TURN, "Seven.")}]
HI = [{"role": "user", "content": "Hi"}]
LETTER_A, THINK, UNTHINK, CALL, HARMONY_END = 64, 257, 258, 259, 262  # Token ids.
MODELS = ["harmony", "plain", "short", "tagged"]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}

both_ways = pytest.mark.parametrize("streamed", [False, True])


class Pet(BaseModel, extra="forbid"):
    kind: Literal["cat", "鬱"]
    legs: int = Field(ge=0, le=8)
    name: str = Field(max_length=5)


PET = Pet.model_json_schema()
AS_PET = {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}}


@pytest.fixture(scope="module")
def node(tmp_path_factory, make_model):
    root = tmp_path_factory.mktemp("talkers")
    write_chat_tokenizer(make_model(root / "models/tagged", CONFIG), TAGGED, TAGS)
    write_chat_tokenizer(make_model(root / "models/harmony", CONFIG), HARMONY, CHANNELS)
    make_model(root / "models/plain", CONFIG)
    make_model(root / "models/short", CONFIG | {"max_position_embeddings": 24})
    options = ("--model-dir", root / "models", "--min-nodes", 2, "--model", "tagged")
    with Nodes(root) as nodes:
        yield nodes.cluster(2, *options, environment=SCRIPTED)[0]


def strict(maker, client, url):
    """A client of the SDK `maker` that validates every response, and never retries."""
    http = maker.DefaultHttpxClient(trust_env=False)
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return client(base_url=url, http_client=http, **options)


@pytest.fixture(scope="module")
def gpt(node):
    return strict(openai, openai.OpenAI, f"{node.url}/v1")


@pytest.fixture(scope="module")
def claude(node):
    return strict(anthropic, anthropic.Anthropic, node.url)


@pytest.fixture(scope="module")
def llama(node):
    return ollama.Client(node.url, trust_env=False)


def chat(node, **fields):
    body = {"model": "tagged", "messages": HI, "max_tokens": 400, "seed": 1} | fields
    return node.ask("/v1/chat/completions", body)["choices"][0]


def calls_of(choice):
    functions = (each["function"] for each in choice["message"].get("tool_calls", []))
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


@both_ways
def test_chat_completions(gpt, streamed):
    def ask(messages, **options):
        if not streamed:
            return gpt.chat.completions.create(model="tagged", messages=messages, **options)
        with gpt.chat.completions.stream(model="tagged", messages=messages, **options) as stream:
            return stream.get_final_completion()

    (choice,) = ask(SCRIPT, tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Two dice.", "Rolling 🎲.")
    assert [each.function.arguments for each in message.tool_calls] == ['{"n": 1}', '{"n": 2}']
    assert choice.finish_reason == "tool_calls"
    results = [{"role": "tool", "tool_call_id": c.id, "content": "3"} for c in message.tool_calls]
    (choice,) = ask([*SCRIPT, message.model_dump(), *results], tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == ("Seven.", "stop")
    pet = ask(HI, response_format=AS_PET, extra_body=NO_THINKING)
    Pet.model_validate_json(pet.choices[0].message.content)


@both_ways
def test_responses(gpt, streamed):
    def ask(**options):
        if not streamed:
            return gpt.responses.create(model="tagged", **options)
        with gpt.responses.stream(model="tagged", **options) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
            done = [e.item.id for e in events if e.type == "response.output_item.done"]
            assert done == [item.id for item in events[-1].response.output]
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == events[-1].response.output_text
            return stream.get_final_response()

    tools = [{"type": "function", **ROLL, "strict": False}]
    first = ask(input=SCRIPT, tools=tools)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Two dice.", "Rolling 🎲.")
    assert [each.arguments for each in calls] == ['{"n": 1}', '{"n": 2}']
    assert first.usage.output_tokens_details.reasoning_tokens == len("\nTwo dice.\n") + 1
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "3"} for c in calls]
    stored = ask(input=results, tools=tools, previous_response_id=first.id)
    for past in (first.output, [{"type": "item_reference", "id": i.id} for i in first.output]):
        resent = ask(input=[*SCRIPT, *past, *results], tools=tools, store=False)
        assert resent.output_text == "Seven."
        assert resent.usage.input_tokens == stored.usage.input_tokens
    assert gpt.responses.retrieve(stored.id).output_text == "Seven."
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        ask(input="More", previous_response_id=resent.id)
    form = {"format": {"type": "json_schema", "name": "pet", "schema": PET}}
    Pet.model_validate_json(ask(input="Hi", text=form, reasoning={"effort": "none"}).output_text)


def test_responses_restore_namespaces_and_custom_tools(gpt):
    group = {"type": "namespace", "name": "games", "description": ""}
    group["tools"] = [{"type": "function", **ROLL}]
    tools = [group, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
    script = say(call("games__roll", n=1) + call("patch", input="a\nb"))
    *_, last = gpt.responses.create(model="tagged", input=script, tools=tools, stream=True)
    rolled, patched = last.response.output
    assert (rolled.namespace, rolled.name) == ("games", "roll")
    assert (patched.type, patched.input) == ("custom_tool_call", "a\nb")


@both_ways
def test_anthropic_messages(claude, streamed):
    def ask(messages, **options):
        options = {"model": "claude-x", "max_tokens": 400, "messages": messages} | options
        if not streamed:
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    tools = [{"name": "roll", "input_schema": DICE}]
    system = ["x-anthropic-billing-header: cch=1;", "Be brief."]
    first = ask(SCRIPT, tools=tools, system=[{"type": "text", "text": text} for text in system])
    thought, text, *uses = first.content
    assert (thought.thinking, text.text) == ("Two dice.", "Rolling 🎲.")
    assert ([use.input for use in uses], first.stop_reason) == ([{"n": 1}, {"n": 2}], "tool_use")
    count = claude.messages.count_tokens(
        model="tagged", messages=SCRIPT, tools=tools, system=system[1]
    )
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == count.input_tokens
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "3"} for use in uses]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = ask([*SCRIPT, *turns], tools=tools, stop_sequences=["dice", "en"])
    assert (last.content[0].text, last.stop_reason) == ("Sev", "stop_sequence")
    form = {"format": {"type": "json_schema", "schema": PET}}
    pet = ask(HI, output_config=form, thinking={"type": "disabled"})
    Pet.model_validate_json(pet.content[0].text)


@both_ways
def test_ollama(llama, streamed):
    def ask(method, **options):
        answer = method("tagged:latest", stream=streamed, **options)
        parts = list(answer) if streamed else [answer]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        assert parts[-1].eval_count and parts[-1].done_reason == "stop"
        return parts

    messages = [part.message for part in ask(llama.chat, messages=SCRIPT, tools=TOOLS, think=True)]
    assert "".join(each.thinking or "" for each in messages) == "Two dice."
    assert "".join(each.content for each in messages) == "Rolling 🎲."
    calls = [call for each in messages for call in each.tool_calls or []]
    assert [each.function.arguments for each in calls] == [{"n": 1}, {"n": 2}]
    turns = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "3"}]
    last = ask(llama.chat, messages=[*SCRIPT, *turns], tools=TOOLS)
    assert "".join(part.message.content for part in last) == "Seven."
    pet = ask(llama.generate, prompt="Hi", format=PET, think=False, options={"num_predict": -1})
    Pet.model_validate_json("".join(part.response for part in pet))


@both_ways
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "ollama"])
def test_a_changing_header_or_tool_choice_leaves_the_prompt_cached(
    node, gpt, claude, dialect, streamed
):
    functions = [ROLL, {"name": "ping", "parameters": {}}]
    tools = [{"type": "function", "function": each} for each in functions]

    def ask(system, name):
        """The prompt's tokens, and how many of them were cached."""
        messages = [{"role": "system", "content": system}, *HI]
        if dialect == "chat":
            choice = {"type": "function", "function": {"name": name}}
            options = {"tools": tools, "tool_choice": choice, "max_tokens": 1, "stream": streamed}
            answer = gpt.chat.completions.create(
                model="plain", messages=messages, stream_options={"include_usage": True}, **options
            )
            usage = (list(answer)[-1] if streamed else answer).usage
            return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
        if dialect == "responses":
            options = {"tools": [{"type": "function", **each} for each in functions]}
            options |= {"tool_choice": {"type": "function", "name": name}, "stream": streamed}
            answer = gpt.responses.create(
                model="plain", instructions=system, input="Hi", max_output_tokens=1, **options
            )
            usage = (list(answer)[-1].response if streamed else answer).usage
            return usage.input_tokens, usage.input_tokens_details.cached_tokens
        if dialect == "messages":
            options = {"model": "plain", "system": system, "messages": HI, "max_tokens": 1}
            options |= {"tools": functions, "tool_choice": {"type": "tool", "name": name}}
            if streamed:
                with claude.messages.stream(**options) as stream:
                    usage = stream.get_final_message().usage
            else:
                usage = claude.messages.create(**options).usage
            return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens
        body = {"model": "plain", "messages": messages, "tools": tools, "stream": streamed}
        with node.open("/api/chat", body | {"options": {"num_predict": 1}}) as response:
            last = json.loads(list(response)[-1])
        return last["prompt_eval_count"], last["prompt_eval_cached_count"]

    rules = f"{streamed} {dialect}: be brief."
    total, cached = ask(f"x-anthropic-billing-header: cch=1;\n{rules}", "roll")
    assert cached < 30 < total
    assert ask(f"x-anthropic-billing-header: cch=22;\n{rules}", "ping") == (total, total - 1)


def test_ollama_models(node, llama):
    def loaded():
        return {each.model: each for each in llama.ps().models}

    assert [each.model for each in llama.list().models] == MODELS
    assert (datetime.now(UTC) - llama.list().models[0].modified_at).days == 0
    llama.copy("plain", "twin")
    assert llama.list().models[-1].model == "twin"
    for name, refusal in (("plain", "'twin'"), ("gpt-4", "404"), ("tagged", "never deletes")):
        with pytest.raises(ollama.ResponseError, match=refusal):
            llama.delete(name)
    assert llama.delete("twin:latest").status == "success" and len(llama.list().models) == len(
        MODELS
    )
    shown = llama.show("tagged")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == 4096
    assert re.fullmatch(r"[\d.]+", node.ask("/api/version")["version"])
    assert [part.status for part in llama.pull("plain", stream=True)][-1] == "success"
    assert llama.generate("plain", keep_alive="99h30m").done_reason == "load"
    wait_for(lambda: (loaded()["plain"].expires_at - datetime.now(UTC)).days == 4, "the expiry")
    assert llama.chat("plain", keep_alive=0).done_reason == "unload"
    assert "plain" not in loaded()
    with pytest.raises(ollama.ResponseError, match="nothing"):
        llama.show("nothing")


def test_anthropic_limits_and_models(claude):
    ask = partial(claude.messages.create, model="plain", extra_body=NEVER_END)
    warmed = ask(messages=[{"role": "user", "content": "Warm " * 9}], max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    full = ask(model="short", messages=HI, max_tokens=99)
    assert full.stop_reason == "model_context_window_exceeded"
    assert [each.display_name for each in claude.models.list(limit=2)] == MODELS
    assert claude.models.retrieve("plain").max_input_tokens == 4096


def test_a_thinking_budget_in_each_dialect(node, claude):
    letters = {"logit_bias": {LETTER_A: 99}, "chat_template_kwargs": {"opens": True}}
    message = chat(node, thinking_budget=3, max_tokens=6, **letters)["message"]
    assert (message["reasoning_content"], message["content"]) == ("aaa", "aa")
    thinking = {"type": "enabled", "budget_tokens": 3}
    thought, text = claude.messages.create(
        model="tagged", messages=HI, max_tokens=6, thinking=thinking, extra_body=letters
    ).content
    assert (thought.thinking, text.text) == ("aaa", "aa")


def test_older_and_other_servers_fields(node, gpt, llama):
    script = [{"role": "user", "content": say(call("roll", n=1))}]
    with gpt.chat.completions.stream(model="tagged", messages=script, functions=[ROLL]) as stream:
        (choice,) = stream.get_final_completion().choices
    assert choice.finish_reason == "function_call"
    assert choice.message.function_call.arguments == '{"n": 1}'
    chosen = chat(node, guided_choice=["a/b.", "c+"], **NO_THINKING)
    assert chosen["message"]["content"] in ("a/b.", "c+")
    ending = {"logit_bias": {END_TOKEN: 99, LETTER_A: 50}}
    assert chat(node, min_tokens=3, **ending)["message"]["content"] == "aaa"
    scored = llama.chat("plain", HI, logprobs=True, top_logprobs=2, options={"num_predict": 2})
    assert [len(each.top_logprobs) for each in scored.logprobs] == [2, 2]
    begun = [*HI, {"role": "assistant", "content": "So"}]
    body = {"model": "tagged", "messages": begun, "tools": TOOLS, "continue_final_message": True}
    tokens = node.ask("/tokenize", body)["tokens"]
    text = node.ask("/detokenize", {"model": "tagged", "tokens": tokens})["prompt"]
    assert "Roll dice" in text and text.endswith("assistant:So")


def test_harmony_channels(node):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for header in (
        "<|channel|>commentary to=functions.roll <|constrain|>json",
        " to=functions.roll<|channel|>commentary json",
    ):
        script = [{"role": "user", "content": say(f'{thought}{header}<|message|>{{"n":1}}')}]
        choice = chat(node, model="harmony", messages=script, tools=TOOLS)
        assert calls_of(choice) == [("roll", {"n": 1})]
        assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
            "Hm.",
            None,
        )
    brief = {HARMONY_END: 9}  # Makes the analysis channel end soon.
    pet = chat(node, model="harmony", response_format=AS_PET, logit_bias=brief)
    Pet.model_validate_json(pet["message"]["content"])


@pytest.mark.parametrize("model", ["tagged", "harmony", "plain"])
def test_a_forced_call_and_one_cut_off(node, model):
    tools = [{"type": "function", "function": {"name": "ping"}}, *TOOLS]
    options = {
        "model": model,
        "tools": tools,
        "logit_bias": {END_TOKEN: 20, HARMONY_END: 9},
        **NO_THINKING,
    }
    named = {"type": "function", "function": {"name": "roll"}}
    ((name, arguments),) = calls_of(chat(node, tool_choice=named, **options))
    assert name == "roll" and arguments in ({"n": 1}, {"n": 2})
    assert chat(node, tool_choice="required", **options)["finish_reason"] == "tool_calls"
    for limit in (4, 30):
        cut = chat(node, tool_choice=named, max_tokens=limit, **options)
        assert (cut["finish_reason"], cut["message"]["content"], calls_of(cut)) == (
            "length",
            "",
            [],
        )


def test_strict_tools_bind_calls_and_leave_text_free(node):
    tools = [{"type": "function", "function": ROLL | {"strict": True}}]
    options = {"tools": tools, "parallel_tool_calls": False, **NO_THINKING}
    assert (
        chat(node, **options, max_tokens=3, logit_bias={LETTER_A: 99})["message"]["content"]
        == "aaa"
    )
    assert calls_of(chat(node, **options, logit_bias={CALL: 5}))[0][1] in ({"n": 1}, {"n": 2})


@pytest.mark.parametrize("opens", [False, True])
def test_a_schema_holds_after_reasoning(node, opens):
    options = {"chat_template_kwargs": {"opens": opens}, "logit_bias": {THINK: 50, UNTHINK: 2}}
    message = chat(node, response_format=AS_PET, **options)["message"]
    assert message["reasoning_content"] and Pet.model_validate_json(message["content"])


def test_schemas_share_a_batch_with_free_requests(node):
    requests = [{"response_format": AS_PET, "seed": seed, **NO_THINKING} for seed in range(3)]
    requests += [{"max_tokens": 50, "seed": 9}]
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda fields: chat(node, **fields), requests))
    assert together == [chat(node, **fields) for fields in requests]
    assert len({Pet.model_validate_json(c["message"]["content"]).name for c in together[:3]}) > 1


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "nonsense"},
        {"$ref": "other.json"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
)
def test_an_unsupported_schema_is_refused_unless_nothing_was_promised(node, schema):
    wrapped = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    form = {"type": "json_schema", "json_schema": {"schema": wrapped}}
    tool = {"name": "f", "parameters": wrapped}
    for fields, status in (
        ({"response_format": form}, 200),
        ({"response_format": form | {"strict": True}}, 400),
        ({"tools": [{"function": tool | {"strict": True}}]}, 400),
        ({"tools": [{"function": tool}], "tool_choice": "required"}, 200),
    ):
        body = {"messages": HI, "max_tokens": 1} | fields
        assert send(node, "/v1/chat/completions", body)[0] == status


def test_an_overlong_prompt_is_worded_for_each_agent(node, gpt, claude, llama):
    long = [{"role": "user", "content": "word " * 1_000_000}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as refusal:
        gpt.chat.completions.create(model="tagged", messages=long, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 50\d{5} tokens > 4095 maximum"):
        claude.messages.create(model="tagged", messages=long, max_tokens=1)
    with pytest.raises(ollama.ResponseError, match="context length is 4096 "):
        llama.chat("tagged", [{"role": "user", "content": "x" * 5000}])
    history = [*HI, {"role": "assistant", "content": "x" * 5000}, *HI]
    trimmed = llama.chat("tagged", history, options={"num_ctx": 9, "num_predict": 1})
    alone = gpt.responses.create(input=history, truncation="auto", max_output_tokens=1)
    assert trimmed.prompt_eval_count == alone.usage.input_tokens == len("user: Hi\nassistant:")
    body = json.dumps({"input": "x" * 5000, "stream": True}).encode()
    assert send(node, "/v1/responses", raw=body)[0] == 400
    codex = Request(f"{node.url}/v1/responses", body, {"Originator": "codex_exec"})
    with DIRECT_OPENER.open(codex) as response:
        *_, last = chunks(response)
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_the_openapi_description(node):
    described = node.ask("/openapi.json")
    schemas = described["components"]["schemas"]
    assert set(re.findall(r'schemas/([^"]+)"', json.dumps(described))) <= set(schemas)
    for path, kind, field in (
        ("/v1/messages", "application/json", "system"),
        ("/v1/cluster/load", "application/json", "min_nodes"),
        ("/v1/embeddings", "application/json", "dimensions"),
        ("/v1/audio/transcriptions", "multipart/form-data", "language"),
    ):
        body = described["paths"][path]["post"]["requestBody"]["content"][kind]
        assert field in schemas[body["schema"]["$ref"].rpartition("/")[2]]["properties"]


PAST = {"id": "1", "function": {"name": "roll", "arguments": "{}"}}
HISTORY = [*HI, {"role": "assistant", "tool_calls": [PAST]}, {"role": "tool", "content": "3"}]
USE = {"type": "tool_use", "id": "1", "name": "roll", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "3"}]}
BODIES = {
    "/v1/chat/completions": {"messages": HISTORY, "tools": TOOLS, "response_format": AS_PET}
    | {"tool_choice": {"type": "function", "function": {"name": "roll"}}, "stop": ["x"], "n": 1}
    | {"logit_bias": {"1": 1}, "top_logprobs": 1, "seed": 1, **NO_THINKING},
    "/v1/completions": {"prompt": ["a", [1]], "echo": True, "logprobs": 1, "temperature": 1},
    "/v1/responses": {"input": [*HI, {"type": "function_call", "name": "roll", "arguments": "{}"}]}
    | {"tools": [ROLL, {"type": "namespace", "name": "g", "tools": [ROLL]}], "tool_choice": "auto"}
    | {"text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low"}},
    "/v1/messages": {"system": "S", "tools": [ROLL], "tool_choice": {"type": "any"}}
    | {
        "messages": [
            *HI,
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [RESULT]},
        ]
    },
    "/api/chat": {"messages": HISTORY, "tools": TOOLS, "format": PET, "think": "low"},
    "/api/generate": {"prompt": "Hi", "system": "S", "images": [], "raw": False, "format": "json"},
}
SHORT = {"model": "tagged", "stream": False, "max_tokens": 2, "max_output_tokens": 2}
SHORT["options"] = {"num_predict": 2}
WORDS = st.sampled_from(["type", "text", "role", "tool", "name", "image_url", "$ref", "\ud83e", ""])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def mutated(value, data):
    """A copy of `value` with one part, at any depth, replaced by arbitrary JSON."""
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    copy, inner = value.copy(), value[key]
    deeper = inner and isinstance(inner, dict | list) and data.draw(st.integers(0, 3))
    copy[key] = mutated(inner, data) if deeper else data.draw(JUNK)
    return copy


@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=40)
@given(data=st.data())
def test_no_body_breaks_the_server(node, path, data):
    status, answer = send(node, path, mutated(BODIES[path], data) | SHORT)
    assert status in (200, 400), answer
    if status == 400:
        assert isinstance(answer["error"], str if path.startswith("/api") else dict)
        assert (answer.get("type") == "error") == (path == "/v1/messages")
