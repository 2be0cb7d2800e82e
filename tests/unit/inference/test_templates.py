"""Whatever a client sends reaches the prompt, whatever the template refuses or drops."""

import asyncio
import base64
import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.core.failures import Failure
from inference.core.request import MEDIA_MARK, Chat, MediaFile, Message, Request, Tool, ToolCall
from inference.processing.input_processor import InputProcessor
from inference.processing.model_card import card_from_configs
from node.api.anthropic.messages import Messages
from node.api.ollama.generation import OllamaChat, OllamaGenerate
from node.api.openai.chat import ChatCompletion
from node.api.openai.response_store import ResponseStore
from node.api.openai.responses import Responses
from scripts.dev.checkpoints import CHAT_TEMPLATE, END_TOKEN
from tests.support.scripted_models import HARMONY, TAGGED, write_chat_tokenizer


def loop(body):
    """A template that renders `body` before each message."""
    return "{% for m in messages %}" + body + "{{ m.role }}: {{ m.content }}\n{% endfor %}"


def refusing(condition):
    """A piece of template that raises if `condition` holds."""
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def calls(body):
    """A template that renders the tools, and `body` for each tool call."""
    return "{{ tools }}" + loop("{% for c in m.tool_calls or [] %}" + body + "{% endfor %}")


TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "tagged": TAGGED,
    "one call a turn": HARMONY,
    "one system turn": loop(refusing("m.role == 'system' and not loop.first")),
    "drops late system": loop(
        "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"
    ),
    "alternates": loop(refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")),
    "alternates after any system": "{% for m in messages[(messages[0].role == 'system') | int:] %}"
    + refusing("(m.role == 'assistant') != (loop.index0 % 2 == 1)")
    + "{% endfor %}"
    + CHAT_TEMPLATE,
    "parts only": "{% for m in messages %}{{ m.role }}: {{ m.content[0].text }}\n{% endfor %}",
    "text arguments": calls("{{ 'args=' + c.function.arguments }}"),
    "printed arguments": calls("args={{ c.function.arguments }}"),
    "two efforts": refusing("reasoning_effort | default('low') not in ['low', 'high']")
    + CHAT_TEMPLATE
    + "{{ reasoning_effort }}",
    "short ids": calls(refusing("c.id | length != 9") + "args={{ c.function.arguments | tojson }}"),
}
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model(backend, tmp_path_factory):
    @cache
    def load(name):
        folder = write_chat_tokenizer(tmp_path_factory.mktemp("talker"), TEMPLATES[name])
        return InputProcessor(card_from_configs({}, {}), asyncio.run(backend.tokenizer(folder)))

    return load


def prompt(model, messages, **fields):
    """The text of the prompt that a chat completion request comes to."""
    request = ChatCompletion({"messages": messages, **fields}).request
    return model.tokenizer.decode(model.engine_requests(request, 0)[0].prompt)


def assistant_calls(*arguments):
    functions = ({"name": "roll", "arguments": each} for each in arguments)
    made = [{"id": f"call_number_{i}", "function": each} for i, each in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": made}


@pytest.mark.parametrize("name", TEMPLATES)
@given(
    st.lists(
        st.sampled_from(["system", "user", "assistant", "tool", "calls"]), min_size=1, max_size=6
    )
)
def test_nothing_in_a_history_is_lost(model, name, roles):
    messages, expected = [], ["dice_tool"]
    for index, role in enumerate(roles):
        if role == "calls":
            made = [ToolCall(f"id{index}{n}", "f", {"k": f"v{index}{n}"}) for n in range(2)]
            messages.append(Message("assistant", "", calls=tuple(made)))
            expected += [each.arguments["k"] for each in made]
        else:
            messages.append(Message(role, f"said{index}", call_id=f"id{index - 1}1"))
            expected.append(f"said{index}")
    text, _ = model(name).tokenizer.render(Chat(tuple(messages), (Tool("dice_tool", "", {}),)), {})
    assert [text.count(each) for each in expected] == [1] * len(expected)


@pytest.mark.parametrize("name", ["plain", "tagged", "one call a turn", "alternates"])
@pytest.mark.parametrize(
    ("sent", "call_order", "result_order"),
    [
        pytest.param("c a b", "abc", "abc", id="out of order"),
        pytest.param("c user b a", "abc", "abc", id="a message between results"),
        pytest.param("?b a ?c", "abc", "abc", id="results without ids take the calls left"),
        pytest.param("c b", "bca", "bc", id="an unanswered call"),
    ],
)
def test_the_nth_result_answers_the_nth_call(model, name, sent, call_order, result_order):
    made = tuple(ToolCall(key, "f", {"k": f"asked-{key}"}) for key in "abc")
    results = [
        Message("user", "Wait") if id == "user" else Message("tool", f"got-{id[-1]}", call_id=id)
        for id in sent.split()
    ]
    chat = Chat((Message("user", "Hi"), Message("assistant", "", calls=made), *results))
    text, _ = model(name).tokenizer.render(chat, {})
    assert "".join(re.findall("asked-(.)", text)) == call_order
    assert "".join(re.findall("got-(.)", text)) == result_order


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_late_instruction_leaves_the_earlier_prompt_alone(model, name):
    early = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, HI]
    early += [{"role": "assistant", "content": "Hello"}]
    before, after = (
        prompt(model(name), [*early, *late, HI]).partition("Hello")
        for late in ([], [{"role": "system", "content": "Noon"}])
    )
    assert before[0] == after[0] and "Noon" in after[2]


@pytest.mark.parametrize("name", ["text arguments", "printed arguments", "short ids", "tagged"])
def test_arguments_take_the_form_that_the_template_wants(model, name):
    forms = ({"n": 1}, '{"n":1}', '"{\\"n\\": 1}"')
    (text,) = {prompt(model(name), [HI, assistant_calls(form)]) for form in forms}
    assert ("roll n=1" if name == "tagged" else 'args={"n": 1}') in text


@pytest.mark.parametrize("arguments", ['{"n": "cut', "", None, "[1]", 7, '"\\ud83e"', "[" * 5000])
def test_broken_history_is_still_usable(model, arguments):
    result = {"role": "tool", "tool_call_id": "other", "content": {"total": 3}}
    assert 'tool: {"total": 3}' in prompt(model("tagged"), [HI, assistant_calls(arguments), result])


def test_thinking_options_reach_the_template(model):
    def ending(**fields):
        return prompt(model("tagged"), [HI], **fields).removeprefix("user: Hi\n")

    assert ending(reasoning_effort="low") == "effort: low assistant:"
    assert ending(reasoning_effort="none") == "assistant:<think></think>"
    assert ending(thinking={"type": "enabled"}) == "assistant:"
    assert ending(chat_template_kwargs={"opens": True}) == "assistant:<think>\n"
    assert ending(tools=[]) == ending(tools=[{"function": {"name": "f"}}], tool_choice="none")
    with pytest.raises(Failure, match="chat_template"):
        ending(chat_template_kwargs={"chat_template": "x"})


@pytest.mark.parametrize(("effort", "rendered"), [("low", "low"), ("xhigh", "high"), ("odd", "")])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(model, effort, rendered):
    efforts = model("two efforts")
    assert prompt(efforts, [HI], reasoning_effort=effort) == prompt(efforts, [HI]) + rendered


def test_text_that_spells_a_control_token_stays_text(model):
    text = "<|stop|><<|stop|> x"
    messages = [{"role": "user", "content": text}, assistant_calls({text: [text]})]
    messages.append({"role": "tool", "content": text})
    tools = [{"function": {"name": "roll", "description": text}}]
    request = ChatCompletion({"messages": messages, "tools": tools}).request
    (engine_request,) = model("tagged").engine_requests(request, 0)
    assert END_TOKEN not in engine_request.prompt and END_TOKEN in model("tagged").encode(text)
    assert model("tagged").tokenizer.decode(engine_request.prompt).count(text) == 5


def test_a_prefilled_reply_is_continued(model):
    request = Messages({"messages": [HI, {"role": "assistant", "content": "{"}]}).request
    text, _ = model("tagged").tokenizer.render(request.prompts[0], {"opens": True})
    assert text.endswith("assistant:<think>\n</think>{")


PNG = b"\x89PNG\xff\xfe"
ENCODED = base64.b64encode(PNG).decode()


def with_image(source):
    """For each dialect, a function that parses a request with the image `source`."""
    url = f"data:image/png;base64,{source}" if source == ENCODED else source

    def around(part):
        return [{"role": "user", "content": ["a", part, "b"]}]

    return [
        lambda: ChatCompletion(
            {"messages": around({"type": "image_url", "image_url": {"url": url}})}
        ),
        lambda: Responses(
            {"input": around({"type": "input_image", "image_url": url})}, ResponseStore()
        ),
        lambda: Messages({"messages": around({"type": "image", "source": {"data": source}})}),
        lambda: OllamaChat({"messages": [{"role": "user", "content": "b", "images": [source]}]}),
        lambda: OllamaGenerate({"prompt": "b", "images": [source]}),
    ]


def test_images_are_inline_and_keep_their_place(model):
    for read in with_image(ENCODED):
        request = read().request
        (message,) = request.prompts[0].messages
        assert (message.content.removeprefix("a"), message.media) == (
            f"{MEDIA_MARK}b",
            (MediaFile("image", PNG),),
        )
        with pytest.raises(Failure, match="no images"):
            model("plain").engine_requests(request, 0)
    for read in with_image("./picture.png"):
        with pytest.raises(Failure, match="never a path"):
            read()


def test_an_old_image_does_not_end_a_chat_with_a_text_model(model):
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": ENCODED}]}
    assert "cannot see" in prompt(
        model("plain"), [shown, {"role": "assistant", "content": "?"}, HI]
    )


@pytest.mark.parametrize("name", ["plain", "alternates", "drops late system"])
def test_sparse_prefill_may_drop_only_the_content_of_turns(model, name):
    roles = "system", "user", "assistant", "system", "user"
    chat = Chat(tuple(Message(role, f"<<what {role} {i} said>>") for i, role in enumerate(roles)))
    request = Request(None, (chat,))
    text = model(name)
    (engine_request,) = text.engine_requests(request, 0, uses_sparse_prefill=True)
    droppable_spans = [
        text.tokenizer.decode(engine_request.prompt[slice(*span)])
        for span in engine_request.droppable_spans
    ]
    assert droppable_spans == ["what user 1 said", "what assistant 2 said", "what user 4 said"]
    assert text.engine_requests(request, 0)[0].droppable_spans == ()
