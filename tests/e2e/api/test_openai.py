"""OpenAI's completions and the tokenizer routes, on two nodes with tiny models."""

import json

import pytest

from scripts.dev.checkpoints import END_TOKEN, NEVER_END
from tests.support.nodes import chunks, complete, sdk, send

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "tiny", "messages": HELLO, "max_tokens": 24, "seed": 1, **NEVER_END}
TEXT = {"model": "tiny", "prompt": "Once", "max_tokens": 6, "temperature": 0, **NEVER_END}


def chat(node, **fields):
    return node.ask("/v1/chat/completions", CHAT | fields)


def tokens_of(node, **fields):
    return node.ask("/tokenize", {"model": "tiny", **fields})["tokens"]


def test_models(pair):
    assert [model.id for model in sdk(pair[0]).models.list()] == ["long", "tiny"]
    assert sdk(pair[1]).models.retrieve("tiny").id == "tiny"


def test_a_stored_response_is_found_from_any_node(pair):
    def respond(node, items, **fields):
        body = {"model": "tiny", "input": items, "max_output_tokens": 2, "temperature": 0}
        return node.ask("/v1/responses", body | fields)

    first = respond(pair[0], HELLO)
    second = respond(pair[1], HELLO, previous_response_id=first["id"])
    said = [first["output"][0], second["output"][0]]
    references = [{"type": "item_reference", "id": item["id"]} for item in said]
    thirds = [
        respond(pair[0], HELLO, previous_response_id=second["id"]),
        *(respond(pair[0], [*HELLO, a, *HELLO, b, *HELLO]) for a, b in (said, references)),
    ]
    assert len({third["usage"]["input_tokens"] for third in thirds}) == 1
    path = f"/v1/responses/{first['id']}"
    assert send(pair[1], path) == (200, first)
    assert send(pair[1], path, method="DELETE")[1]["deleted"]
    assert [send(node, path)[0] for node in pair] == [404, 404]
    status, answer = send(pair[1], "/v1/responses", {"model": "tiny", "input": references})
    assert (status, answer["error"]["code"]) == (404, "item_not_found")


def test_streamed_and_whole_replies_agree_from_either_node(pair):
    whole = sdk(pair[0]).chat.completions.create(**CHAT, n=2)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *parts, last = sdk(pair[1]).chat.completions.create(**CHAT, n=2, **options)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        own = [part.choices[0] for part in parts if part.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own if each.finish_reason] == ["length"]
    assert {part.id for part in parts} == {last.id} and last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.prompt_tokens == len("user: Hello\nassistant:")
    assert whole.usage.completion_tokens == 48
    assert last.timings["tokens_per_second"] > 0


def test_without_a_seed_replies_differ(pair):
    assert chat(pair[0], seed=None)["choices"] != chat(pair[0], seed=None)["choices"]


def test_loose_bodies_equal_clean_ones(pair):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": None}]
    loose = CHAT | {"messages": parts, "max_tokens": None, "max_completion_tokens": 24}
    loose |= {"stop": None, "top_p": None, "n": None, "top_k": -1, "future": {"x": 1}}
    raw = json.dumps(loose, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    status, answer = send(pair[0], "/v1/chat/completions", raw=raw)
    assert (status, answer["choices"]) == (200, chat(pair[0])["choices"])
    assert tokens_of(pair[0], prompt="a\ud83e") == tokens_of(pair[0], prompt="a\ufffd")


def test_the_end_token_stops_and_is_no_text(pair):
    answer = chat(pair[0], logit_bias={str(END_TOKEN): 100})
    (choice,) = answer["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")


def test_a_stop_string_across_tokens(pair):
    text = complete(pair[0], temperature=1, seed=3, max_tokens=40)
    stop = text[10:19]
    body = TEXT | {"temperature": 1, "seed": 3, "max_tokens": 40, "stop": stop, "stream": True}
    with pair[1].open("/v1/completions", body) as response:
        choices = [chunk["choices"][0] for chunk in chunks(response)]
    assert "".join(choice["text"] for choice in choices) == text[: text.index(stop)]
    assert choices[-1]["finish_reason"] == "stop"


def test_a_reply_ends_at_the_context(pair):
    answer = pair[0].ask("/v1/completions", TEXT | {"prompt": "x" * 509, "max_tokens": 10**30})
    assert answer["usage"]["total_tokens"] == 512


def test_chat_logprobs(pair):
    options = CHAT | {"temperature": 0, "logprobs": True, "top_logprobs": 3}
    (choice,) = sdk(pair[0]).chat.completions.create(**options).choices
    entries = choice.logprobs.content
    spelled = b"".join(bytes(entry.bytes) for entry in entries)
    assert len(entries) == 24 and spelled.decode(errors="replace") == choice.message.content
    for entry in entries:
        scores = [other.logprob for other in entry.top_logprobs]
        assert len(scores) == 3 and scores == sorted(scores, reverse=True)
        assert entry.logprob in scores


def test_prompts_as_text_ids_and_lists(pair):
    texts = [complete(pair[0], prompt=prompt, max_tokens=6) for prompt in ("Once", "Z")]
    ids = [tokens_of(pair[1], prompt=prompt) for prompt in ("Once", "Z")]
    assert complete(pair[0], prompt=ids[0], max_tokens=6) == texts[0]
    for prompts in (["Once", "Z"], ids):
        answer = sdk(pair[1]).completions.create(**TEXT | {"prompt": prompts}, n=2)
        assert [choice.text for choice in answer.choices] == [texts[0]] * 2 + [texts[1]] * 2
        assert answer.usage.prompt_tokens == 5


def test_echo_scores_a_prompt_as_decoding_would(pair):
    create, prompt = sdk(pair[0]).completions.create, "a long prompt " * 12
    letter = {str(tokens_of(pair[0], prompt="q")[0]): 100}
    (made,) = create(**TEXT | {"prompt": prompt, "logit_bias": letter}, logprobs=1).choices
    options = TEXT | {"prompt": prompt + made.text, "max_tokens": 0}
    (scored,) = create(**options, echo=True, logprobs=1).choices
    assert scored.text == prompt + "qqqqqq" == "".join(scored.logprobs.tokens)
    assert scored.logprobs.text_offset == list(range(len(scored.text)))
    first, *rest = scored.logprobs.token_logprobs
    assert first is None and rest[-6:] == pytest.approx(made.logprobs.token_logprobs, abs=1e-4)
    assert complete(pair[0], echo=True) == "Once" + complete(pair[0])


def test_tokenize_and_back(pair):
    def text_of(tokens):
        return pair[1].ask("/detokenize", {"model": "tiny", "tokens": tokens})["prompt"]

    assert text_of(tokens_of(pair[0], prompt=" 🦉 鬱")) == " 🦉 鬱"
    assert text_of(tokens_of(pair[0], messages=HELLO)) == "user: Hello\nassistant:"


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/v1/chat/completions", CHAT | {"messages": []}, 400, "messages"),
        ("/v1/chat/completions", CHAT | {"messages": "Hi"}, 400, "messages"),
        ("/v1/chat/completions", CHAT | {"messages": IMAGE}, 400, "messages.0.content"),
        ("/v1/chat/completions", CHAT | {"max_tokens": -5}, 400, "max_tokens"),
        ("/v1/chat/completions", CHAT | {"temperature": float("nan")}, 400, "temperature"),
        ("/v1/chat/completions", CHAT | {"logit_bias": {"320": 1}}, 400, "logit_bias"),
        ("/v1/chat/completions", CHAT | {"n": 129}, 400, "n:"),
        ("/v1/chat/completions", CHAT | {"model": "tinny", "stream": True}, 404, "'tiny'?"),
        ("/v1/chat/completions", CHAT | {"model": "../tiny"}, 404, "model_not_found"),
        ("/v1/completions", TEXT | {"prompt": "x" * 512}, 400, "context_length_exceeded"),
        ("/v1/completions", TEXT | {"prompt": [1, -1]}, 400, "-1 is not a token"),
        ("/v1/completions", TEXT | {"prompt": ""}, 400, "prompt"),
        ("/v1/completions", TEXT | {"prompt": [1, "a"]}, 400, "prompt"),
        ("/v1/completions", TEXT | {"suffix": "end"}, 400, "suffix: this model has no"),
        ("/v1/completions", [], 400, "JSON object"),
        ("/detokenize", {"model": "tiny", "tokens": [2**70]}, 400, "tokens"),
        ("/v1/cluster/load", {"model": "tiny", "min_nodes": 0}, 400, "min_nodes"),
        ("/v1/cluster/unload", {"model": "nothing"}, 404, "nothing"),
        ("/v1/completions", None, 405, "POST"),
        ("/v2/nothing", None, 404, "/v2/nothing"),
    ],
)
def test_bad_input(pair, path, body, status, named):
    got, answer = send(pair[0], path, body)
    assert got == status and named in str(answer["error"].values()).replace("\\", "")


@pytest.mark.parametrize("raw", [b'{"model":', b"\xff\xfe\xfd", b"[" * 100_000])
def test_bad_json(pair, raw):
    status, answer = send(pair[0], "/v1/completions", raw=raw)
    assert status == 400 and "JSON" in answer["error"]["message"]


def test_bad_input_loads_nothing(pair):
    pair[0].ask("/v1/cluster/unload", {"model": "long"})
    assert send(pair[0], "/v1/completions", {"model": "long", "prompt": [999]})[0] == 400
    assert not pair[0].ask("/v1/cluster/unload", {"model": "long"})["was_loaded"]
