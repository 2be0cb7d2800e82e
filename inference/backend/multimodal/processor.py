"""Runs a model's mlx-vlm processor on one image, video or audio file at a time."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from inference.backend.base.folders import has_vision, read_json
from inference.backend.compat import vlm_media
from inference.backend.compat.kimi_tokenizer import with_standard_tokenizer
from inference.backend.compat.remote_code import allow_remote_code
from inference.backend.compat.vlm import load_vlm_processor, process_image_prompt
from inference.backend.multimodal.audio_files import decode_sound
from inference.backend.multimodal.video_files import MAX_FRAMES, VideoHeader, decode_video, evenly
from inference.core.failures import Failure, FailureKind
from inference.core.request import MediaFile, Modality
from inference.core.time_sharing import off_thread
from inference.processing.multimodal import Mark, MultiModalProcessor, Placeholder, decode_image

log = logging.getLogger(__name__)

MAX_AUDIO_SECONDS = 30  # Gemma's processors drop the rest without a word.

_FENCE = "@@"  # Put around a mark, to tell its text from what a processor adds to every prompt.
_TEXT = {"type": "text", "text": _FENCE}


class MediaProcessor:
    """An mlx-vlm processor, with its chat template and a mark for each modality that it takes."""

    def __init__(self, path: Path, trust_remote_code: bool) -> None:
        allow_remote_code(trust_remote_code)
        config = read_json(path / "config.json")
        with with_standard_tokenizer(path, trust_remote_code) as folder:
            self._processor = load_vlm_processor(folder, config, trust_remote_code)
        self.tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.template: str | None = self._processor.chat_template or None
        added = self.tokenizer.added_tokens_decoder.items()
        self._special = {token for token, entry in added if entry.content.strip()}
        self.marks: dict[Modality, Mark] = {"image": self._find_mark("image")}
        if vlm_media.takes_video(self._processor):
            self._add_mark("video")
        elif vlm_media.takes_video_as_images(self._processor):
            self.marks["video"] = self.marks["image"]
        if vlm_media.takes_audio(self._processor, config):
            self._add_mark("audio")

    def process(self, file: MediaFile) -> tuple[dict[str, Any], slice]:
        """The model's inputs for a prompt of just this file, and the span of its tokens."""
        try:
            inputs = self._inputs(file)
        except ValueError as error:
            kind = FailureKind.INVALID_IMAGE if file.modality == "image" else FailureKind.INVALID
            message = f"The model cannot take this {file.modality}: {error}"
            raise Failure(kind, message, "messages") from error
        tokens = inputs["input_ids"][0].tolist()
        fences = {token for token in set(tokens) if "@" in self.tokenizer.decode([token])}
        fenced = [at for at, token in enumerate(tokens) if token in fences]
        return inputs, self._special_span(tokens, fenced[0], fenced[-1])

    def make_placeholder(self, file: MediaFile) -> Placeholder:
        inputs, span = self.process(file)
        tokens = inputs["input_ids"][0].tolist()
        text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        cuts = _frame_ends(tokens[span]) if file.modality == "video" else ()
        return Placeholder(text.split(_FENCE)[1], tuple(tokens[span]), cuts)

    def needs_parts(self) -> bool:
        """Whether the chat template takes a message's content only as a list of parts."""
        try:
            return _FENCE not in self._render(_FENCE)
        except Exception:  # noqa: BLE001 (a template can fail in any way, which is the answer)
            return True

    def _inputs(self, file: MediaFile) -> dict[str, Any]:
        processor, mark = self._processor, self.marks[file.modality]
        prompt = _FENCE + mark.text + _FENCE
        if file.modality == "image":
            return process_image_prompt(processor, prompt, decode_image(file.data))
        if file.modality == "audio":
            rate = vlm_media.audio_rate(processor)
            sound = off_thread(decode_sound, file.data, rate, MAX_AUDIO_SECONDS, "messages")
            samples = np.frombuffer(sound.samples, np.float32)
            return vlm_media.process_audio_prompt(processor, prompt, samples)
        video = off_thread(decode_video, file.data, self._choose_frames)
        if mark.part_type == "image":
            prompt = _FENCE + mark.text * len(video.frames) + _FENCE
            return vlm_media.process_stills_prompt(processor, prompt, video.frames)
        metadata = _source_of(video.header).metadata(video.indices)
        return vlm_media.process_video_prompt(processor, prompt, video.frames, metadata)

    def _choose_frames(self, header: VideoHeader) -> list[int]:
        indices = vlm_media.frame_indices(self._processor, _source_of(header), MAX_FRAMES)
        is_stills = self.marks["video"].part_type == "image"
        return evenly(indices, vlm_media.MAX_STILLS) if is_stills else indices

    def _add_mark(self, modality: Modality) -> None:
        with suppress(Exception):  # The template has no such part, and can fail in any way.
            self.marks[modality] = self._find_mark(modality)

    def _find_mark(self, modality: Modality) -> Mark:
        """The text that the template writes for such a part: what a second one adds to a chat."""
        part = {"type": modality}
        one, two = (self.tokenizer.encode(self._render([*[part] * n, _TEXT])) for n in (1, 2))
        start = next((at for at, token in enumerate(one) if token != two[at]), 0)
        mark = two[self._special_span(two, start, start + len(two) - len(one))]
        return Mark(modality, self.tokenizer.decode(mark, clean_up_tokenization_spaces=False))

    def _render(self, content: Any) -> str:
        chat = [{"role": "user", "content": content}]
        render = self.tokenizer.apply_chat_template
        return str(render(chat, chat_template=self.template, tokenize=False))

    def _special_span(self, tokens: Sequence[int], start: int, stop: int) -> slice:
        """The span from the first special token in `tokens[start:stop]` to the last."""
        special = [at for at in range(start, stop) if tokens[at] in self._special]
        if not special:
            raise ValueError("its chat template and processor write no token for it")
        return slice(special[0], special[-1] + 1)


def _source_of(header: VideoHeader) -> vlm_media.VideoSource:
    return vlm_media.VideoSource(header.frames, header.fps, header.width, header.height)


def _frame_ends(tokens: Sequence[int]) -> tuple[int, ...]:
    """Where each frame ends in a video's tokens: after each run of its most common token."""
    ((patch, _),) = Counter(tokens).most_common(1)
    return tuple(at for at in range(1, len(tokens)) if tokens[at - 1] == patch != tokens[at])


def load_multimodal_processor(
    path: Path, trust_remote_code: bool = False
) -> MultiModalProcessor | None:
    """The ingress's processor. None for a text model, or if the processor cannot be loaded."""
    if not has_vision(path):
        return None
    try:
        processor = MediaProcessor(path, trust_remote_code)
    except Exception:  # The libraries raise every type.
        log.exception("The model in %s will take only text", path)
        return None
    config = read_json(path / "config.json")
    stated = (config.get("text_config") or config).get("vocab_size")
    return MultiModalProcessor(
        processor.template,
        processor.needs_parts(),
        processor.marks,
        processor.make_placeholder,
        vocabulary=stated or len(processor.tokenizer),
        filler_token=processor.tokenizer.pad_token_id,
    )
