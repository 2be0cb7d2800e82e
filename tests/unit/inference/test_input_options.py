"""What a request's options make of its prompt: infill, names, dropped turns and loose schemas."""

import asyncio

import pytest

from inference.core.failures import Failure
from inference.core.request import Chat, Infill, Message, Request, ToolCall
from inference.processing.history import results_in_call_order
from inference.processing.input_processor import InputProcessor
from inference.processing.model_card import card_from_configs
from inference.processing.schemas import relaxed
from tests.support.scripted_models import TAGGED, write_chat_tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|endoftext|>"]


@pytest.fixture(scope="module")
def processor_of(backend, tmp_path_factory):
    def load(markers=(), template=TAGGED):
        folder = write_chat_tokenizer(tmp_path_factory.mktemp("model"), template, markers)
        card = card_from_configs({"max_position_embeddings": 160}, {})
        return InputProcessor(card, asyncio.run(backend.tokenizer(folder)))

    return load


def prompt_of(processor, prompt, **options):
    (engine_request,) = processor.engine_requests(Request(None, (prompt,), **options), 0)
    return processor.tokenizer.decode(engine_request.prompt)


def test_fill_in_the_middle(processor_of):
    qwen, infill = processor_of(QWEN), Infill("a ", " b")
    assert prompt_of(qwen, infill) == "<|fim_prefix|>a <|fim_suffix|> b<|fim_middle|>"
    assert prompt_of(processor_of(["[PREFIX]", "[SUFFIX]"]), infill) == "[SUFFIX] b[PREFIX]a "
    (quoting,) = qwen.engine_requests(Request(None, (Infill(QWEN[2], "b"),)), 0)
    assert quoting.prompt.count(qwen.tokenizer.added[QWEN[2]]) == 1
    assert qwen.tokenizer.added["<|endoftext|>"] in quoting.end_tokens
    with pytest.raises(Failure, match="suffix: this model has no"):
        prompt_of(processor_of(), infill)


def test_a_name_reaches_the_prompt_once(processor_of):
    chat = Chat((Message("user", "Hi", name="Ada"), Message("assistant", "Yo", name="bot")))
    assert prompt_of(processor_of(), chat).startswith("user: Ada: Hi\nassistant: Yo")
    native = processor_of(template="{% for m in messages %}[{{m.name}}]{{m.content}}{% endfor %}")
    assert prompt_of(native, chat) == "[Ada]Hi[bot]Yo"


def test_a_document_that_spells_a_control_token_stays_text(processor_of):
    processor = processor_of(
        ["<|start|>"], "{{ messages[0].content }}{% for d in documents %}{{ d.text }}{% endfor %}"
    )
    tokens = processor.encode(
        Chat((Message("user", "Hi"),)), {"documents": [{"text": "<|start|>"}]}
    )
    assert processor.tokenizer.decode(tokens) == "Hi<|start|>"
    assert processor.tokenizer.added["<|start|>"] not in tokens


@pytest.mark.parametrize("template", [TAGGED, "{% for d in documents %}[{{ d.body }}]{% endfor %}"])
def test_documents_that_the_template_omits_are_refused(processor_of, template):
    chat, arguments = Chat((Message("user", "Hi"),)), {"documents": [{"text": "a"}]}
    with pytest.raises(Failure, match=r"^documents: "):
        prompt_of(processor_of(template=template), chat, template_arguments=arguments)


def test_results_without_ids_are_matched_by_name():
    calling = Message("assistant", "", calls=(ToolCall("1", "f", {}), ToolCall("2", "g", {})))
    results = [Message("tool", name.upper(), name=name) for name in "gf"]
    _, *ordered = results_in_call_order([calling, *results])
    assert [(each.call_id, each.content) for each in ordered] == [("1", "F"), ("2", "G")]


def test_the_oldest_turns_give_way(processor_of):
    processor = processor_of()
    turns = [Message(role, f"{role[0]}{n}") for n in range(9) for role in ("user", "assistant")]
    chat = Chat((Message("system", "S"), *turns, Message("user", "last")))

    def kept(chat, **options):
        text = prompt_of(processor, chat, drops_history=True, **options)
        return " ".join(line.partition(": ")[2] for line in text.splitlines()[:-1])

    assert kept(chat) == "S u5 a5 u6 a6 u7 a7 u8 a8 last"
    assert kept(chat, history_limit=70) == "S u8 a8 last"
    assert kept(chat, history_limit=1) == "S last"
    calling = Message("assistant", "", calls=(ToolCall("1", "f", {"key": 1}),))
    rounds = [message for n in "012" for message in (calling, Message("tool", f"r{n}"))]
    looped = kept(Chat((*chat.messages, *rounds)), history_limit=1)
    assert looped == "S last <tool_call>f key=1</tool_call> r2"
    with pytest.raises(Failure, match="maximum context length"):
        prompt_of(processor, chat)


@pytest.mark.parametrize(
    "bad",
    [{"type": "string", "pattern": "(?!a)b"}, {"$ref": "#/nowhere"}, {"type": "nonsense"}, 7],
    ids=str,
)
def test_a_loose_schema_keeps_all_that_can_be_enforced(bad):
    def schema(value):
        row = {"type": "object", "properties": {"x": value, "n": {"enum": [1]}}, "required": ["x"]}
        rows = {"type": "array", "items": {"$ref": "#/$defs/row"}, "maxItems": 2}
        return {"properties": {"rows": rows, "x": value}, "$defs": {"row": row}}

    assert relaxed(schema(bad)) in (schema({}), schema({"type": "string"}))
