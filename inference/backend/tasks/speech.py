"""Speech models, run by mlx-audio.

They share little but a method named `generate`, so each is given only the options that its
signature names.
"""

import inspect
from pathlib import Path
from typing import Any

import mlx.core as mx

from inference.backend.base.arrays import as_numpy
from inference.backend.base.folders import cast, read_json
from inference.backend.base.turns import load_weights, yield_between_blocks
from inference.backend.compat.audio_models import (
    enhance_method,
    is_whisper,
    load_audio_model,
    run_whisper_in_float32,
    voice_options,
    whisper_languages,
)
from inference.backend.compat.dialogue_models import INPUT_RATE, dialogue_method
from inference.backend.compat.families import DIALOGUE_ARCHITECTURES, audio_model_type
from inference.backend.multimodal.audio_files import resampled
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import Converse, JobResult, ProcessAudio, Segment, Sound, Speak, Transcribe
from inference.core.spec import Dtype


class Transcriber:
    """Answers a Transcribe job with timed segments of text."""

    def __init__(self, path: Path, dtype: Dtype | None, trust_remote_code: bool) -> None:
        self._model = load_audio_model("stt", path)
        self._options: dict[str, Any] = {}
        self._is_whisper = is_whisper(self._model)
        if self._is_whisper and dtype == "float32":  # It loads as float16, which a CPU lacks.
            self._options = run_whisper_in_float32(cast(self._model, dtype))
        load_weights(self._model)
        yield_between_blocks(self._model)

    def __call__(self, job: Transcribe) -> JobResult:
        model, accepted = self._model, _generate_parameters(self._model)
        if job.translate and "task" not in accepted:
            raise Failure(
                FailureKind.INVALID, "This model transcribes, but cannot translate.", "model"
            )
        if self._is_whisper and job.language:
            _check_language(job.language)
        requested = {
            "task": job.translate and "translate",
            "language": job.language,
            "initial_prompt": job.prompt,
            "temperature": job.temperature,
        }
        options = {name: value for name, value in requested.items() if value and name in accepted}
        rate = getattr(model, "sample_rate", 16_000)
        samples = mx.array(resampled(job.sound, rate))
        result, seconds = model.generate(samples, **options, **self._options), samples.size / rate
        timed = [s for s in getattr(result, "segments", None) or () if s.get("end")]
        segments = [
            Segment(min(s["start"], seconds), min(s["end"], seconds), s["text"]) for s in timed
        ] or [Segment(0, seconds, f" {result.text}")]
        language = getattr(result, "language", None)
        return JobResult(
            segments=tuple(segment for segment in segments if segment.text.strip()),
            language=language if isinstance(language, str) else None,
        )


class SpeechSynthesizer:
    """Answers a Speak job with audio. It rejects an option that the model lacks."""

    def __init__(self, path: Path, dtype: Dtype | None, trust_remote_code: bool) -> None:
        self._model = load_audio_model("tts", path)
        yield_between_blocks(self._model)

    def __call__(self, job: Speak) -> JobResult:
        accepted = _generate_parameters(self._model)
        options: dict[str, Any] = voice_options(self._model, job.voice)
        for field, name, value in (
            ("voice", "voice", job.voice),
            ("speed", "speed", job.speed != 1 and job.speed),
            ("instructions", "instruct", job.instructions),
        ):
            if value and name not in accepted:
                raise Failure(
                    FailureKind.INVALID, f"{field}: this model has no such setting.", field
                )
            options |= {name: value} if value else {}
        try:
            parts = [
                _float32_bytes(part.audio) for part in self._model.generate(job.text, **options)
            ]
        except (ValueError, FileNotFoundError) as error:  # Mostly a voice that it does not have.
            raise Failure(FailureKind.INVALID, f"The model cannot say this: {error}") from error
        except ImportError as error:  # Kokoro imports its text front end only when it speaks.
            message = f"The model needs a Python package that is not installed: {error}"
            raise Failure(FailureKind.MODEL_UNUSABLE, message, "model") from error
        return JobResult(sound=Sound(b"".join(parts), self._model.sample_rate))


class SpeechEnhancer:
    """Answers a ProcessAudio job with enhanced audio, at the model's sample rate."""

    def __init__(self, path: Path, dtype: Dtype | None, trust_remote_code: bool) -> None:
        self._model = load_audio_model("sts", path)
        yield_between_blocks(self._model)
        self._enhance = enhance_method(self._model)

    def __call__(self, job: ProcessAudio) -> JobResult:
        rate = self._model.config.sample_rate
        return JobResult(
            sound=Sound(_float32_bytes(self._enhance(resampled(job.sound, rate))), rate)
        )


class DialogueModel:
    """Answers a Converse job with a spoken reply and its text. It keeps no history."""

    def __init__(self, path: Path, dtype: Dtype | None, trust_remote_code: bool) -> None:
        model = load_audio_model("sts", path)
        if dtype == "float32":  # LFM2-Audio loads as float16, which a CPU lacks.
            load_weights(cast(model, dtype))
        yield_between_blocks(model)
        architecture = DIALOGUE_ARCHITECTURES[audio_model_type(read_json(path / "config.json"))]
        self._ask = dialogue_method(architecture, model, path)

    def __call__(self, job: Converse) -> JobResult:
        text, audio, rate = self._ask(mx.array(resampled(job.sound, INPUT_RATE)), job.instructions)
        samples = b"" if audio is None else _float32_bytes(audio)
        return JobResult(sound=Sound(samples, rate), text=text.strip())


def _generate_parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.generate).parameters)


def _float32_bytes(audio: Any) -> bytes:
    return as_numpy(mx.array(audio).astype(mx.float32)).tobytes()


def _check_language(language: str) -> None:
    if language not in whisper_languages():
        message = f"language: this model knows no {language!r}. Give an ISO 639-1 code, such as en."
        raise Failure(FailureKind.INVALID, message, "language")
