"""Loads embedding, rerank and audio models, or checks that they would load."""

import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx

from inference.backend.base.folders import as_load_failure, read_json
from inference.backend.compat.audio_models import enhance_method, import_audio_architecture
from inference.backend.compat.remote_code import allow_remote_code
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import Job, JobResult, TaskModel
from inference.core.spec import Dtype, ModelKind

# By kind: a module of this package, and its loader. Each takes seconds to import, so is on demand.
_LOADERS = {
    ModelKind.EMBEDDING: ("embedding", "Embedder"),
    ModelKind.RERANK: ("reranking", "load_reranker"),
    ModelKind.TRANSCRIPTION: ("speech", "Transcriber"),
    ModelKind.SPEECH: ("speech", "SpeechSynthesizer"),
    ModelKind.AUDIO: ("speech", "SpeechEnhancer"),
    ModelKind.DIALOGUE: ("speech", "DialogueModel"),
}
_AUDIO_FAMILIES = {
    ModelKind.TRANSCRIPTION: "stt",
    ModelKind.SPEECH: "tts",
    ModelKind.AUDIO: "sts",
    ModelKind.DIALOGUE: "sts",
}


class _TaskRunner:
    """The TaskModel around a loaded model: it checks each job's kind, and times the job."""

    def __init__(self, kind: ModelKind, run: Callable[[Any], JobResult]) -> None:
        self._kind, self._run = kind, run

    def work(self, job: Job) -> JobResult:
        if job.kind != self._kind:
            raise Failure(FailureKind.INVALID, f"This model's kind is {self._kind}.", "model")
        began = time.perf_counter()
        return replace(self._run(job), seconds=time.perf_counter() - began)

    def close(self) -> None:
        del self._run


def load_task_model(
    path: Path, kind: ModelKind, dtype: Dtype | None = None, trust_remote_code: bool = False
) -> TaskModel:
    """Loads the model and its weights. Raises a Failure that says why it cannot be loaded."""
    with as_load_failure():
        run = _build(path, kind, dtype, trust_remote_code)
        if kind not in _AUDIO_FAMILIES:
            run.load()
        mx.clear_cache()
        return _TaskRunner(kind, run)


def check_task_model(
    path: Path, kind: ModelKind, dtype: Dtype | None = None, trust_remote_code: bool = False
) -> None:
    """Raises the Failure that loading would, as far as file headers tell. Reads no weights."""
    with as_load_failure():
        if kind in _AUDIO_FAMILIES:
            _check_audio(path, kind)
        else:
            _build(path, kind, dtype, trust_remote_code)


def _build(path: Path, kind: ModelKind, dtype: Dtype | None, trust_remote_code: bool) -> Any:
    allow_remote_code(trust_remote_code)
    module, name = _LOADERS[kind]
    build = getattr(import_module(f"inference.backend.tasks.{module}"), name)
    return build(path, dtype, trust_remote_code)


def _check_audio(path: Path, kind: ModelKind) -> None:
    """Checks only that the model's code imports: building it reads weights, and may download."""
    module = import_audio_architecture(_AUDIO_FAMILIES[kind], read_json(path / "config.json"))
    if kind is ModelKind.AUDIO:
        enhance_method(getattr(module, "Model", None))
