"""mlx-audio's spoken-dialogue models, which share no way to be asked for a reply."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

INPUT_RATE = 16_000  # Hz.
MAX_REPLY_TOKENS = 2048  # Text tokens and audio frames.
DUPLEX_REPLY_SECONDS = 20  # A full-duplex model speaks only for as long as it is given audio.

# The system prompt with which LFM's models were trained to speak their replies.
_INTERLEAVED = "Respond with interleaved text and audio."

Answer = tuple[str, Any, int]  # The reply's text, its samples or None, and their rate.
Ask = Callable[[mx.array, str | None], Answer]  # Takes mono samples, and any instructions.


def dialogue_method(architecture: str, model: Any, path: Path) -> Ask:
    """The function that asks `model`, whose mlx-audio package is `architecture`, for a reply."""
    if architecture == "lfm_audio":
        from mlx_audio.sts.models.lfm_audio import LFM2AudioProcessor

        return partial(_ask_lfm2, model, LFM2AudioProcessor.from_pretrained(str(path)))

    def ask(samples: mx.array, instructions: str | None) -> Answer:
        reply = model.generate(samples, **generate_options(architecture, instructions))
        return reply.text or "", reply.audio, reply.sample_rate

    return ask


def generate_options(architecture: str, instructions: str | None) -> dict[str, Any]:
    """The keyword arguments with which `generate` gives a spoken reply."""
    prompt = {"system_prompt": instructions} if instructions else {}
    if architecture == "nemotron_voicechat":
        return {"extra_decoding_seconds": DUPLEX_REPLY_SECONDS, **prompt}
    common = {"sample_rate": INPUT_RATE, "max_new_tokens": MAX_REPLY_TOKENS}
    if architecture == "lfm3_audio":
        return {"task": "sts", "system_prompt": _interleaved_prompt(instructions), **common}
    return {"task": "spoken_dialogue", **common, **prompt}


def _interleaved_prompt(instructions: str | None) -> str:
    return f"{_INTERLEAVED} {instructions or ''}".strip()


def _ask_lfm2(model: Any, processor: Any, samples: mx.array, instructions: str | None) -> Answer:
    """LFM2-Audio has no `generate`. It yields text tokens and audio frames in turns."""
    from mlx_audio.sts.models.lfm_audio import ChatState, LFMModality
    from mlx_audio.sts.models.lfm_audio.model import AUDIO_EOS_TOKEN

    chat = ChatState(processor)
    chat.new_turn("system")
    chat.add_text(_interleaved_prompt(instructions))
    chat.end_turn()
    chat.new_turn("user")
    chat.add_audio(samples, sample_rate=INPUT_RATE)
    chat.end_turn()
    chat.new_turn("assistant")
    tokens, frames = [], []
    for output, modality in model.generate_interleaved(
        **dict(chat), max_new_tokens=MAX_REPLY_TOKENS, audio_temperature=1.0, audio_top_k=4
    ):
        if modality == LFMModality.TEXT:
            tokens.append(output.item())
        elif output[0].item() != AUDIO_EOS_TOKEN:
            frames.append(output)
    text = processor.tokenizer.decode(tokens, skip_special_tokens=True)
    audio = processor.decode_audio(mx.stack(frames, axis=1)[None]) if frames else None
    return text.removesuffix("<|text_end|>"), audio, model.sample_rate
