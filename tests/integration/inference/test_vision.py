"""Vision models give mlx-vlm's results when split, and image files decode as users expect."""

import asyncio
import gc
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

from inference.backend.compat.vlm import load_vlm
from inference.backend.multimodal.encoder_cache import EncoderCache
from inference.backend.multimodal.processor import MediaProcessor, load_multimodal_processor
from inference.core.concurrency import together
from inference.core.failures import Failure
from inference.core.request import EngineRequest, MediaFile, SamplingParams
from inference.processing.multimodal import decode_image
from scripts.check.architectures import TINY_SCHEDULER
from scripts.dev.local_ring import local_ring
from scripts.dev.media_checkpoints import VISION, write_vision
from tests.support.clips import sound_file, video_file
from tests.support.images import noise, saved

REPLY = 6
CHATS = [  # With # for an image.
    ("user: # What is it?\nassistant:", [noise(0)]),
    (
        "user: See\n## then.\nassistant: Yes.\nuser: and # too\nassistant:",
        [noise(1, 56, 112), noise(2), noise(0)],
    ),
    ("user: No image\nassistant:", []),
]


@pytest.fixture(scope="module")
def folder_of(on_mlx, tmp_path_factory):
    return cache(lambda name: on_mlx(write_vision, tmp_path_factory.mktemp(name), name))


def marked(text, files, mark_of):
    """`text` with each # replaced by the mark for the next of `files`."""
    for file in files:
        text = text.replace("#", mark_of(file.modality), 1)
    return text


def as_files(given):
    return [MediaFile("image", each) if isinstance(each, bytes) else each for each in given]


def request_of(folder, text, images):
    from transformers import AutoTokenizer

    mm_processor, tokenizer = (
        load_multimodal_processor(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    files = as_files(images)
    text = (tokenizer.bos_token or "") + marked(text, files, lambda m: mm_processor.marks[m].text)
    tokens, placed = mm_processor.encode(text, files, lambda whole: tuple(tokenizer.encode(whole)))
    return EngineRequest(tokens, REPLY, SamplingParams(temperature=0), media=placed)


def mlx_vlm_reply(folder, text, images):
    """The prompt's length, and the reply's tokens and logprobs."""
    from mlx_vlm import load, prepare_inputs
    from mlx_vlm.generate import generate_step

    model, processor = load(str(folder))
    files, marks = as_files(images), VISION[model.config.model_type][2]
    text = (processor.tokenizer.bos_token or "") + marked(text, files, marks.get)
    paths = defaultdict(list)
    for index, file in enumerate(files):
        (path := folder / f"sent-{index}").write_bytes(file.data)
        paths[{"image": "images", "video": "videos"}.get(file.modality, "audio")].append(str(path))
    inputs = prepare_inputs(processor, prompts=text, **paths)
    tokens, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values", None)
    mask = inputs.pop("attention_mask")
    if "audio" in paths:  # Or it reads the prompt in chunks, without an image's bidirectional mask.
        inputs["prefill_step_size"] = None
    steps = generate_step(tokens, model, pixels, mask, max_tokens=REPLY, temperature=0, **inputs)
    return tokens.size, [(token, logprobs[token].item()) for token, logprobs in steps]


def assert_same(reply, expected):
    assert [token.id for token in reply] == [token for token, _ in expected]
    assert [token.logprob for token in reply] == pytest.approx([p for _, p in expected], abs=1e-4)


@pytest.mark.parametrize("name", VISION)
def test_split_equals_mlx_vlm_alone_batched_and_replayed(
    backend, on_mlx, folder_of, monkeypatch, name
):
    folder = folder_of(name)
    requests = [on_mlx(request_of, folder, *chat) for chat in CHATS]
    lengths, expected = zip(*(on_mlx(mlx_vlm_reply, folder, *chat) for chat in CHATS), strict=True)
    assert [len(request.prompt) for request in requests] == list(lengths)
    compared = 2 if name == "mllama" else 3  # With no image, mlx-vlm's mllama is not causal.

    async def check(bounds):
        async with local_ring(backend, folder, bounds, TINY_SCHEDULER) as ring:
            assert ring.shards[0].supports_batching == (name != "mllama")
            alone = [await ring.reply(request) for request in requests]
            batched = await together(*map(ring.reply, requests))
            for index in range(compared):
                assert_same(alone[index], expected[index])
            for one, other in zip(alone, batched, strict=True):
                assert_same(other, [(token.id, token.logprob) for token in one])
            begun = tuple(token for token, _ in expected[1][:3])
            assert_same(await ring.reply(replace(requests[1], reply=begun)), expected[1][3:])

    asyncio.run(check((0, 4)))
    if not name.startswith("gemma"):  # Other models' large images may span several steps.
        monkeypatch.setattr("inference.core.request.MAX_UNSPLIT_TOKENS", 0)
    asyncio.run(check((0, 1, 2, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma4"])
def test_video_and_audio_equal_mlx_vlm(backend, on_mlx, folder_of, monkeypatch, name):
    folder, video = folder_of(name), MediaFile("video", video_file(0))
    chats = [("user: # What moves?\nassistant:", [video])]
    if name != "qwen2_5_vl":  # mlx-vlm cannot give that model a video and an image at once.
        chats += [
            ("user: # or ##?\nassistant:", [noise(0), video, MediaFile("video", video_file(1))])
        ]
    if name == "gemma4":
        sounds = [MediaFile("audio", sound_file(seed)) for seed in range(2)]
        chats += [("user: Hear # and #\nassistant:", sounds)]
        chats += [("user: Hear # by #\nassistant:", [sounds[0], noise(0)])]
    requests = [on_mlx(request_of, folder, *chat) for chat in chats]
    lengths, expected = zip(*(on_mlx(mlx_vlm_reply, folder, *chat) for chat in chats), strict=True)
    assert [len(request.prompt) for request in requests] == list(lengths)
    # Less than a whole video, and more than one of Gemma's frames, whose tokens see each other.
    monkeypatch.setattr("inference.core.request.MAX_UNSPLIT_TOKENS", 80 * (name == "gemma4"))

    async def check():
        async with local_ring(backend, folder, (0, 2, 4), TINY_SCHEDULER) as ring:
            for request, reply in zip(requests, expected, strict=True):
                assert_same(await ring.reply(request), reply)

    asyncio.run(check())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modality"),
    [
        *((name, "image") for name in VISION),
        *[("qwen2_5_vl", "video"), ("gemma4", "video"), ("gemma4", "audio")],
    ],
)
def test_the_memory_reserved_for_a_file_covers_its_encoding(on_mlx, folder_of, name, modality):
    folder = folder_of(name)
    make = {"image": lambda: noise(0, 112, 112), "video": lambda: video_file(0, 32)}
    file = MediaFile(modality, make.get(modality, lambda: sound_file(0, 10))())

    def measure():
        model, (placed,) = load_vlm(folder, False), request_of(folder, "#", [file]).media
        encoder = EncoderCache(model, lambda: MediaProcessor(folder, False))
        mx.eval(model.parameters())
        reserved, before = encoder.memory_needed([placed]).scratch, settled_memory()
        mx.reset_peak_memory()
        encoder.get(placed)
        return (mx.get_peak_memory() - before) / reserved

    assert 0.3 < on_mlx(measure) <= 1


def test_a_growing_chat_encodes_each_image_once_and_leaks_no_memory(
    backend, on_mlx, folder_of, monkeypatch
):
    folder, encodings, encode = folder_of("qwen3_vl"), [], EncoderCache._encode
    monkeypatch.setattr(
        EncoderCache, "_encode", lambda self, data: encodings.append(1) or encode(self, data)
    )
    images = [noise(seed) for seed in range(4)]
    turns = [on_mlx(request_of, folder, "# Hi\n" * n, images[:n]) for n in (1, 2, 3, 4)]

    async def chat():
        async with local_ring(backend, folder, (0, 2, 4), TINY_SCHEDULER) as ring:
            used = []
            for request in [*turns, *[turns[-1]] * 4]:
                await ring.reply(request)
                while any(shard.sequences for shard in ring.shards):
                    await asyncio.sleep(0.01)
                used.append(await backend.executor.run(settled_memory))
            return used

    used = asyncio.run(chat())
    assert len(encodings) == len(images)
    assert used[-1] <= used[-4]


def test_a_chat_that_outgrows_the_encoder_cache_encodes_only_its_new_image(
    backend, on_mlx, folder_of, monkeypatch
):
    folder, encodings, encode = folder_of("qwen3_vl"), [], EncoderCache._encode
    monkeypatch.setattr(
        EncoderCache, "_encode", lambda self, data: encodings.append(1) or encode(self, data)
    )
    monkeypatch.setattr("inference.backend.multimodal.encoder_cache.CACHE_BYTES", 1)
    images, turn = [noise(seed) for seed in range(4)], "# What is in this picture?\n"

    async def chat():
        async with local_ring(backend, folder, (0, 2, 4), TINY_SCHEDULER) as ring:
            for request in requests:
                await ring.reply(request)

    requests = [on_mlx(request_of, folder, turn * n, images[:n]) for n in (1, 2, 3, 4)]
    asyncio.run(chat())
    assert len(encodings) == len(images)


@pytest.mark.slow
def test_videos_that_take_turns_are_encoded_once_though_the_cache_holds_one(
    backend, on_mlx, folder_of, monkeypatch
):
    folder, encodings, encode = folder_of("qwen3_vl"), [], EncoderCache._encode
    monkeypatch.setattr(
        EncoderCache, "_encode", lambda self, data: encodings.append(1) or encode(self, data)
    )
    monkeypatch.setattr("inference.backend.multimodal.encoder_cache.CACHE_BYTES", 1)
    videos = [MediaFile("video", video_file(seed, 24 - 8 * seed)) for seed in range(2)]
    requests = [on_mlx(request_of, folder, "# What moves?", [video]) for video in videos]

    async def check():
        async with local_ring(backend, folder, (0, 4), TINY_SCHEDULER) as ring:
            head, (placed,) = ring.shards[0], requests[0].media
            assert (await backend.executor.run(head.encoder_memory, [placed])).held > 0
            await together(*map(ring.reply, requests))
            assert len(encodings) == len(videos)
            shorter = replace(placed, digest="ab" * 32, stop=placed.stop - 1)
            with pytest.raises(Failure, match="decode its video differently"):
                await ring.reply(replace(requests[0], media=(shorter,)))

    asyncio.run(check())


def settled_memory():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def test_text_that_contains_the_image_mark_is_refused(on_mlx, folder_of):
    with pytest.raises(Failure, match="2 places for media do not match its 1 files"):
        on_mlx(request_of, folder_of("gemma3"), "# <start_of_image>", [noise(0)])


GREY = Image.new("RGB", (16, 8), (128, 128, 128))


@pytest.mark.parametrize(
    ("data", "level"),
    [
        *((saved(GREY, name), 128) for name in ("PNG", "JPEG", "WEBP", "GIF")),
        (saved(GREY.convert("CMYK"), "JPEG"), 128),
        (saved(GREY.convert("L")), 128),
        (saved(Image.new("I;16", GREY.size, 128 * 257)), 128),
        (saved(Image.new("RGBA", GREY.size, (0, 0, 0, 0))), 255),
        (saved(Image.new("LA", GREY.size, (0, 127))), 128),
        (saved(Image.new("P", GREY.size), "GIF", transparency=0), 255),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_pictures_decode_alike(data, level):
    assert np.asarray(decode_image(data)) == pytest.approx(np.full((8, 16, 3), level), abs=2)


def test_a_heic_photo_is_upright():
    pixels = np.asarray(
        decode_image((Path(__file__).parents[2] / "support/turned.heic").read_bytes())
    )
    assert pixels.shape == (128, 64, 3)
    assert pixels[0, 0, 0] > 250 and pixels[-1, 0, 0] < 135


def test_exif_rotation_is_honoured():
    picture, exif = GREY.copy(), Image.Exif()
    picture.paste("white", (0, 0, 8, 8))
    exif[0x0112] = 6  # Turn clockwise: the left goes to the top.
    pixels = np.asarray(decode_image(saved(picture, "JPEG", exif=exif)))
    assert pixels.shape == (16, 8, 3)
    assert pixels[0, 0, 0] > 250 and pixels[-1, 0, 0] < 135


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (saved(Image.new("1", (8100, 8100)))[:200], "64 megapixels"),  # Only a header.
        (noise(0)[:300], "damaged"),
        (saved(GREY, "BMP"), "not PNG"),
        (b"", "damaged"),
    ],
    ids=["huge", "cut short", "other format", "empty"],
)
def test_bad_pictures_are_refused(data, reason):
    with pytest.raises(Failure, match=reason):
        decode_image(data)
