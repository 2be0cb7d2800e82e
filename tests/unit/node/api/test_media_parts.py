"""Video and audio parts, in each form that clients send them."""

import base64

import pytest

from inference.core.failures import Failure
from inference.core.request import MEDIA_MARK, UNREAD_NOTES, MediaFile, Message
from inference.processing.history import without_unreadable_media
from inference.processing.multimodal import (
    Mark,
    MultiModalProcessor,
    Placeholder,
    check_modalities,
)
from node.api.common.content import Unreadable, parts_of
from tests.support.clips import sound_file

WAV, MP4 = sound_file(0), b"\0\0\0\x18ftypisom"
AUDIO, VIDEO = MediaFile("audio", WAV), MediaFile("video", MP4)
PCM = {"type": "audio/pcm", "sample_rate": 16_000}


def url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


@pytest.mark.parametrize(
    ("part", "file"),
    [
        ({"type": "input_audio", "input_audio": {"data": base64.b64encode(WAV).decode()}}, AUDIO),
        ({"type": "audio_url", "audio_url": {"url": url("audio/wav", WAV)}}, AUDIO),
        ({"type": "input_audio", "audio_url": url("audio/wav", WAV)}, AUDIO),
        ({"type": "input_audio", "audio_url": url("audio/pcm", WAV[44:]), "format": PCM}, AUDIO),
        ({"type": "input_file", "file_data": url("audio/wav", WAV)}, AUDIO),
        ({"type": "video_url", "video_url": {"url": url("video/mp4", MP4)}}, VIDEO),
        ({"type": "input_video", "video_url": url("video/mp4", MP4)}, VIDEO),
        ({"type": "file", "file": {"file_data": url("video/mp4", MP4)}}, VIDEO),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_each_form_gives_the_file(part, file):
    assert parts_of([part]) == (file,)


@pytest.mark.parametrize("kind", ["video_url", "audio_url"])
@pytest.mark.parametrize("source", ["/a.mp4", "https://example.com/a", url("a/b", b"#EXTM3U"), 7])
def test_only_an_inline_file_is_read(kind, source):
    (part,) = parts_of([{"type": kind, kind: {"url": source}, "format": PCM | {"sample_rate": 1}}])
    assert isinstance(part, Unreadable)


def processor_of(make_placeholder, *modalities):
    marks = {modality: Mark(modality, modality[0]) for modality in modalities}
    return MultiModalProcessor(None, False, marks, make_placeholder, 256, 0)


def test_a_modality_that_the_model_lacks_is_refused_only_while_it_is_new():
    processor, sent = processor_of(None, "image"), Message("user", MEDIA_MARK, (VIDEO,))
    chat = [sent, Message("assistant", "?"), sent]
    old, _, new = without_unreadable_media(chat, processor.unreadable([VIDEO]))
    assert old == Message("user", UNREAD_NOTES["video"])
    with pytest.raises(Failure, match=r"takes no video\. It takes: text, images"):
        check_modalities(processor, new.media)


def test_one_file_has_a_prefix_key_for_each_modality():
    processor = processor_of(lambda _: Placeholder("x", tuple(b"x")), "video", "audio")
    _, placed = processor.encode("va", [VIDEO, MediaFile("audio", MP4)], lambda t: (*t.encode(),))
    assert len({each.digest for each in placed}) == 2
    with pytest.raises(Failure, match="do not match"):
        processor.encode("av", [VIDEO, AUDIO], None)


def test_a_bad_file_is_decoded_once_and_too_many_never():
    decoded = []

    def refuse(file):
        decoded.append(file)
        check_modalities(None, [file])

    processor = processor_of(refuse, "video")
    with pytest.raises(Failure, match="16 video files"):
        processor.unreadable([VIDEO] * 17)
    assert processor.unreadable([VIDEO]) == processor.unreadable([VIDEO]) == {VIDEO}
    assert decoded == [VIDEO]
