"""Models of every kind, through two nodes."""

import base64
import io
import json
import shutil
import threading
import wave
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import mlx.core as mx
import numpy as np
import ollama
import openai
import pytest
from mlx_lm import load

from inference.backend.multimodal.processor import load_multimodal_processor
from inference.backend.tasks.reranking import PROMPT_PREFIX, PROMPT_SUFFIX
from inference.core.request import UNREAD_NOTES
from node.base.process import wait_for
from scripts.dev import media_checkpoints as write
from scripts.dev.checkpoints import NEVER_END
from tests.support.clips import audio_part, sound_file, video_file, video_part
from tests.support.images import image_part, noise
from tests.support.models import BASE
from tests.support.nodes import Nodes, cluster, holders, sdk, send

QWEN = BASE | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True}
TEXTS = ["a", "the longest of all these texts", "héllo", "middling one"]
MODULES = ("Transformer", "Pooling", "Normalize")
AS_WAV = {"model": "speaker", "response_format": "wav"}  # The default, MP3, needs ffmpeg.


@pytest.fixture(scope="module")
def models(tmp_path_factory, on_mlx, make_model):
    root = tmp_path_factory.mktemp("media")
    on_mlx(write.write_encoder, root / "raw", modules=MODULES[:2])
    on_mlx(write.write_encoder, root / "cross", ranks=True)
    write.write_pooling(make_model(root / "decoder", QWEN), "lasttoken", MODULES)
    write.write_tokenizer_with(make_model(root / "tiny-reranker", QWEN), ["yes", "no"])
    on_mlx(write.write_vision, root / "vision", "gemma3")
    on_mlx(write.write_tts_model, root / "speaker")
    on_mlx(write.write_enhancer, root / "enhancer")
    on_mlx(write.write_dialogue_model, root / "talker")
    on_mlx(write.write_vision, root / "omni", "gemma4")
    on_mlx(write.write_stt_model, root / "listener")
    # This architecture's processor trusts a folder's code, whatever it is told.
    config = shutil.copytree(root / "vision", root / "trusting") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "inkling"}))
    for name in ("vision", "speaker", "raw", "trusting"):
        add_remote_code(root / name, root / "code-ran")
    return root


def add_remote_code(folder, marker):
    """Points the folder's configs at code that creates the file `marker` if it runs."""
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass X: ...")
    classes = dict.fromkeys(("AutoConfig", "AutoProcessor", "AutoImageProcessor"), "custom.X")
    for path in folder.glob("*config.json"):
        code = {"auto_map": classes | {"AutoTokenizer": ["custom.X", "custom.X"]}}
        path.write_text(json.dumps(json.loads(path.read_text()) | code))


@pytest.fixture(scope="module")
def two(tmp_path_factory, models):
    """Two nodes, of which only the second fetches images from URLs."""
    with Nodes(tmp_path_factory.mktemp("two")) as nodes:
        options = ("--model-dir", models, "--min-nodes", 2)
        started = [
            nodes.start(*options),
            nodes.start(*options, "--allow-image-urls"),
        ]
        for node in started:
            node.wait_for_members(2)
        yield started
    assert not (models / "code-ran").exists()


def embed(node, model="decoder", **fields):
    answer = sdk(node).embeddings.create(model=model, **fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data])


def refusal(node, path, **body):
    status, answer = send(node, path, body)
    assert status == 400
    return answer["error"]["message"]


def last_hidden_and_logits(folder, text):
    model, tokenizer = load(str(folder))
    tokens = mx.array([tokenizer.encode(text)])
    yes, no = (tokenizer.convert_tokens_to_ids(word) for word in ("yes", "no"))
    logits = model(tokens)[0, -1]
    return np.array(model.model(tokens)[0, -1]), yes and (logits[yes] - logits[no]).item()


def test_decoder_embeddings_equal_a_direct_computation(two, models, on_mlx):
    hidden = np.array([on_mlx(last_hidden_and_logits, models / "decoder", t)[0] for t in TEXTS])
    for node, size, encoding in zip(two, (64, 8), ("float", "base64"), strict=True):
        expected = hidden[:, :size] / np.linalg.norm(hidden[:, :size], axis=1, keepdims=True)
        options = {"encoding_format": "float"} if encoding == "float" else {}  # The SDK's default.
        assert embed(node, input=TEXTS, dimensions=size, **options) == pytest.approx(
            expected, abs=1e-5
        )
    assert len(holders(two[0], "decoder")) == 1


def test_pooling_and_normalisation_come_from_the_files(two, models, on_mlx):
    def first_token():
        from mlx_vlm.embedding_loader import load_embedding_model

        model = load_embedding_model(models / "raw")
        return np.array(model(mx.array([[5, 6, 7]])).last_hidden_state[0, 0])

    expected = pytest.approx(on_mlx(first_token), abs=1e-5)
    assert embed(two[0], "raw", input=[5, 6, 7])[0] == expected
    assert embed(two[0], "raw", input=[[1] * 9, [5, 6, 7]])[1] == expected


def test_a_large_batch_keeps_its_order(two):
    assert embed(two[0], input=TEXTS * 80) == pytest.approx(
        np.tile(embed(two[0], input=TEXTS), (80, 1)), abs=1e-5
    )


def test_two_keys_embed_side_by_side_and_each_is_counted(two):
    def embed_as(name):
        body, headers = {"model": "decoder", "input": texts[name]}, {"X-Api-Key": keys[name]}
        answer = send(two[1], "/v1/embeddings", body, headers=headers)[1]
        vector = answer["data"][0]["embedding"]
        assert vector == pytest.approx(expected[name], abs=1e-5)
        return answer["usage"]["prompt_tokens"]

    def usage():
        rows = two[0].ask("/v1/cluster")["usage"]
        return [row["prompt_tokens"] for row in rows if row["key"] in keys]

    texts = {"batch": TEXTS[1], "chat": TEXTS[2]}
    expected = dict(zip(texts, embed(two[0], input=[*texts.values()]), strict=True))
    keys = {name: two[0].ask("/v1/keys", {"name": name})["key"] for name in texts}
    with ThreadPoolExecutor(9) as threads:
        *batch, chat = threads.map(embed_as, ["batch"] * 8 + ["chat"])
    for name in keys:
        two[0].ask("/v1/keys/revoke", {"name": name})
    wait_for(lambda: usage() == [sum(batch), chat], "each key's usage")


def test_overlong_input_is_refused_unless_truncated(two):
    inputs, client = ["short", "x" * 65], ollama.Client(two[0].url, trust_env=False)
    assert "input.1 is longer than this model's 64" in refusal(
        two[0], "/v1/embeddings", model="raw", input=inputs
    )
    start = pytest.approx(embed(two[0], "raw", input="x" * 64)[0], abs=1e-5)
    assert embed(two[0], "raw", input=inputs, extra_body={"truncate": True})[1] == start
    assert np.array(client.embed("raw", inputs).embeddings[1]) == start
    assert np.array(client.embeddings("raw", inputs[1], keep_alive="2h").embedding) == start
    wait_for(lambda: 7200 in [p["ttl"] for p in cluster(two[0])["placements"]], "the new TTL")


def test_decoder_reranking_equals_a_direct_computation(two, models, on_mlx):
    prompt = f"{PROMPT_PREFIX}<Instruct>: Be fair\n<Query>: q\n<Document>: {{}}{PROMPT_SUFFIX}"
    folder = models / "tiny-reranker"
    logits = np.array([on_mlx(last_hidden_and_logits, folder, prompt.format(t))[1] for t in TEXTS])
    body = {"model": folder.name, "query": "q", "documents": TEXTS, "instruction": "Be fair"}
    results = two[1].ask("/v1/rerank", body | {"top_n": 3, "return_documents": True})["results"]
    best = np.argsort(-logits)[:3]
    assert [(r["index"], r["document"]["text"]) for r in results] == [(i, TEXTS[i]) for i in best]
    scores = np.array([result["relevance_score"] for result in results])
    assert scores == pytest.approx(1 / (1 + np.exp(-logits[best])), abs=1e-5)


def test_a_cross_encoders_scores_do_not_depend_on_the_batch(two):
    def scores(documents):
        answer = two[0].ask("/v1/rerank", {"model": "cross", "query": "q", "documents": documents})
        return {result["index"]: result["logit"] for result in answer["results"]}

    together = scores([{"text": "a"}, "long " * 100])
    assert together[0] == pytest.approx(scores(["a"])[0], abs=1e-5)
    assert together[0] != pytest.approx(together[1], abs=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("embeddings", {"model": "vision", "input": "a"}, "Use it at /v1/chat/completions"),
        ("completions", {"model": "raw", "prompt": "a"}, "Use it at /v1/embeddings"),
        ("rerank", {"model": "speaker", "query": "a", "documents": []}, "/v1/audio/speech"),
        ("embeddings", {"model": "raw", "input": []}, "input"),
        ("embeddings", {"model": "raw", "input": ["a", [1]]}, "input"),
        ("embeddings", {"model": "raw", "input": [320]}, "0 to 319"),
        ("embeddings", {"model": "raw", "input": "a", "dimensions": 65}, "has 64"),
        ("audio/speech", {"model": "speaker", "input": "a", "voice": "../x.pt"}, "voice"),
        ("audio/speech", {**AS_WAV, "input": "a", "speed": 2}, "speed"),
        ("audio/speech", {"model": "talker", "input": "a"}, "Use it at /v1/audio/dialogue"),
        ("audio/speech", {**AS_WAV, "input": "A first sentence. " * 2, "speed": 2}, "speed"),
        ("audio/transcriptions", {"model": "listener"}, "multipart"),
    ],
)
def test_bad_requests_say_why(two, path, body, reason):
    assert reason in refusal(two[0], f"/v1/{path}", **body)


def logprobs_for(node, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    options = {"max_tokens": 3, "temperature": 0, "logprobs": True, **NEVER_END}
    answer = sdk(node).chat.completions.create(model="vision", messages=messages, **options)
    return [token.logprob for token in answer.choices[0].logprobs.content]


def test_a_split_model_takes_images_at_any_node(two):
    first = logprobs_for(two[0], image_part(noise(0)))
    assert len(holders(two[0], "vision")) == 2
    assert logprobs_for(two[1], image_part(noise(0))) == pytest.approx(first, abs=1e-5)
    assert logprobs_for(two[0], image_part(noise(1))) != pytest.approx(first, abs=1e-5)


def test_an_image_is_cached_for_each_key(two):
    def is_cached(key):
        message = {
            "role": "user",
            "content": [image_part(noise(7)), {"type": "text", "text": "What? " * 9}],
        }
        body = {"model": "vision", "messages": [message], "max_tokens": 1}
        usage = send(two[0], "/v1/chat/completions", body, headers={"X-Api-Key": key})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    one, other = (two[0].ask("/v1/keys", {"name": name})["key"] for name in "ab")
    assert list(map(is_cached, (one, one, other))) == [False, True, False]
    for name in "ab":
        two[0].ask("/v1/keys/revoke", {"name": name})


@pytest.mark.slow
def test_a_split_model_takes_video_and_audio_at_any_node(two):
    def reply(node, video, sound):
        parts = [video_part(video_file(video)), audio_part(sound_file(sound)), "What is this?" * 9]
        options = {"max_tokens": 3, "temperature": 0, "logprobs": True, **NEVER_END}
        answer = sdk(node).chat.completions.create(
            model="omni", messages=[{"role": "user", "content": parts}], **options
        )
        logprobs = [token.logprob for token in answer.choices[0].logprobs.content]
        return pytest.approx(logprobs, abs=1e-5), answer.usage.prompt_tokens_details.cached_tokens

    first, _ = reply(two[0], 0, 0)
    assert len(holders(two[0], "omni")) == 2
    again, cached = reply(two[1], 0, 0)
    assert again.expected == first and cached > 300
    for video, sound in [(1, 0), (0, 1)]:
        other, fewer = reply(two[0], video, sound)
        assert other.expected != first and fewer < cached


def test_a_model_says_what_media_it_takes(two):
    messages = [{"role": "user", "content": [audio_part(sound_file(0))]}]
    reason = refusal(two[0], "/v1/chat/completions", model="vision", messages=messages)
    assert "takes no audio. It takes: text, images." in reason


@pytest.mark.parametrize("bad", [noise(1)[:300], b"<svg/>" * 9], ids=["damaged", "no picture"])
def test_an_unreadable_image_from_a_tool_does_not_end_the_chat(two, bad):
    def tokens(role, part):
        shown = {"role": role, "content": [image_part(noise(0)), part]}
        return send(two[0], "/tokenize", {"model": "vision", "messages": [shown]})

    status, answer = tokens("tool", image_part(bad))
    assert (status, answer) == (200, tokens("tool", UNREAD_NOTES["image"])[1])
    assert tokens("user", image_part(bad))[0] == 400


def test_urls_are_fetched_only_by_option_and_paths_never_read(two, tmp_path):
    def named(url):
        return {"type": "image_url", "image_url": {"url": url}}

    path = tmp_path / "a.png"
    path.write_bytes(noise(0))
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        inline = pytest.approx(logprobs_for(two[1], image_part(noise(0))), abs=1e-5)
        assert logprobs_for(two[1], named(url)) == inline
        for node, bad in [(0, url), (1, f"{url}x"), (1, str(path)), (1, path.as_uri())]:
            with pytest.raises(openai.BadRequestError):
                logprobs_for(two[node], named(bad))
        server.shutdown()


def test_no_code_runs_though_a_processor_would_run_it(two, models, on_mlx, tmp_path, monkeypatch):
    messages = [{"role": "user", "content": [image_part(noise(0))]}]
    refusal(two[0], "/v1/chat/completions", model="trusting", messages=messages)
    assert not (models / "code-ran").exists()

    unguarded = shutil.copytree(models / "trusting", tmp_path / "unguarded")
    add_remote_code(unguarded, tmp_path / "code-ran")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    on_mlx(load_multimodal_processor, unguarded)
    assert not (tmp_path / "code-ran").exists()
    on_mlx(load_multimodal_processor, unguarded, trust_remote_code=True)
    assert (tmp_path / "code-ran").exists()


def samples_of(data):
    with wave.open(io.BytesIO(data)) as file:
        return np.frombuffer(file.readframes(-1), np.int16), file.getframerate()


def spoken(node, text="Hello there.", file_format="wav"):
    speech = sdk(node).audio.speech
    return speech.create(
        model="speaker", input=text, voice="alloy", response_format=file_format
    ).content


def test_speech_is_synthesised_and_processed(two):
    speech_file = spoken(two[0])
    samples, rate = samples_of(speech_file)
    assert rate == 32_000 and samples.std() > 100
    assert len(spoken(two[1], file_format="pcm")) / 2 / 24_000 == pytest.approx(len(samples) / rate)
    processed = sdk(two[1]).post(
        "/audio/process",
        cast_to=bytes,
        body={"model": "enhancer"},
        files={"file": ("a.wav", speech_file)},
        options={"headers": {"Content-Type": "multipart/form-data"}},
    )
    cleaned, new_rate = samples_of(processed)
    assert len(cleaned) / new_rate == pytest.approx(len(samples) / rate, abs=0.01)
    assert cleaned.std() > 0


def test_speech_is_streamed_as_bytes_or_as_events(two):
    create = partial(sdk(two[1]).audio.speech.create, voice="alloy", input="Hello to you all. " * 2)
    whole, streamed = create(**AS_WAV), create(**AS_WAV, extra_body={"stream": True})
    with wave.open(io.BytesIO(whole.content)) as file:
        assert file.getnframes() == len(samples_of(whole.content)[0])
    assert "content-length" not in create(model="speaker", response_format="pcm").response.headers
    assert "content-length" in whole.response.headers.keys() - streamed.response.headers.keys()
    assert len(samples_of(streamed.content)[0]) == len(samples_of(whole.content)[0])
    frames = create(**AS_WAV, stream_format="sse").text.split("\n\n")
    *deltas, done = (json.loads(each[5:]) for each in frames if each.startswith("data:"))
    assert len(deltas) == 2 and done["type"] == "speech.audio.done"
    assert sum(len(base64.b64decode(each["audio"])) for each in deltas) == len(whole.content)


@pytest.mark.slow
def test_a_dialogue_model_replies_with_speech_and_its_text(two):
    reply = sdk(two[1]).post(
        "/audio/dialogue",
        cast_to=object,
        body={"model": "talker", "response_format": "json", "instructions": "Be brief."},
        files={"file": ("a.wav", sound_file(0))},
        options={"headers": {"Content-Type": "multipart/form-data"}},
    )
    samples, rate = samples_of(base64.b64decode(reply["audio"]))
    assert reply["text"] and rate == 24_000 and samples.std() > 0


def test_speech_is_transcribed(two):
    transcribe = partial(sdk(two[0]).audio.transcriptions.create, model="listener")
    speech_file = spoken(two[0])
    transcription = transcribe(file=("a.wav", speech_file), response_format="verbose_json")
    assert transcription.duration == pytest.approx(
        len(samples_of(speech_file)[0]) / 32_000, abs=0.01
    )
    assert transcription.text
    assert transcribe(file=("a.wav", speech_file), response_format="vtt").startswith(
        "WEBVTT\n\n00:00:00.000 -->"
    )
    with pytest.raises(openai.BadRequestError, match="is not WAV"):
        transcribe(file=("a.wav", b"not a sound"))
