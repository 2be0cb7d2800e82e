"""Loads the models that run whole."""

import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx

from inference.backend.folders import blaming_the_model
from inference.backend.trust import allow_remote_code
from inference.failure import Failure, Kind
from inference.jobs import Job, JobResult, LoadedWorker
from inference.kinds import ModelKind
from inference.spec import Dtype

# Imported on demand: each library takes seconds.
_LOADERS = {
    ModelKind.EMBEDDING: ("embedding", "Embedder"),
    ModelKind.RERANK: ("reranking", "load_reranker"),
    ModelKind.TRANSCRIPTION: ("speech", "Transcriber"),
    ModelKind.SPEECH: ("speech", "Speaker"),
    ModelKind.AUDIO: ("speech", "Enhancer"),
}


class _Worker:
    def __init__(self, kind: ModelKind, run: Callable[[Any], JobResult]) -> None:
        self._kind, self._run = kind, run

    def work(self, job: Job) -> JobResult:
        if job.kind != self._kind:
            raise Failure(Kind.INVALID, f"This model's kind is {self._kind}.", "model")
        began = time.perf_counter()
        return replace(self._run(job), seconds=time.perf_counter() - began)

    def close(self) -> None:
        del self._run


def load_worker(
    path: Path, kind: ModelKind, dtype: Dtype | None = None, trust_remote_code: bool = False
) -> LoadedWorker:
    with blaming_the_model():
        allow_remote_code(trust_remote_code)
        module, name = _LOADERS[kind]
        load = getattr(import_module(f"inference.backend.{module}"), name)
        worker = _Worker(kind, load(path, dtype, trust_remote_code))
        mx.clear_cache()
        return worker
