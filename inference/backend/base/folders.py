"""Helpers for loading a model from its folder: its config, its dtype and its errors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from inference.backend.base.arrays import is_float
from inference.backend.base.model_kinds import kind_of
from inference.backend.compat.model_conventions import cast_predicate, explain_load_error
from inference.core.failures import Failure, FailureKind, transient_kind
from inference.core.spec import Dtype, ModelKind


def read_json(path: Path) -> Any:
    """The file's content, or an empty dict if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def has_vision(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return kind_of(read_json(folder / "config.json"), names) is ModelKind.VISION


def cast(model: Any, dtype: Dtype | None) -> Any:
    """Lazily casts the model's float weights to `dtype`, but for those that it keeps precise."""
    may_narrow = cast_predicate(model)

    def converted(name: str, weight: mx.array) -> mx.array:
        if dtype and is_float(weight) and (dtype == "float32" or may_narrow(name)):
            return weight.astype(getattr(mx, dtype))
        return weight

    model.update(tree_map_with_path(converted, model.parameters()))
    return model


@contextmanager
def as_load_failure(subject: str = "The model") -> Iterator[None]:
    """Turns any error into a Failure that says why `subject` cannot be loaded.

    It is MODEL_UNUSABLE, unless memory, a disk or a timeout was the cause.
    """
    try:
        yield
    except Exception as error:  # A bad config or checkpoint can raise anything in a model's code.
        message = f"{subject} cannot be loaded: {_reason_for(error)}."
        kind = transient_kind(error) or FailureKind.MODEL_UNUSABLE
        raise Failure(kind, message, "model") from error


def _reason_for(error: Exception) -> str:
    """One clause for a user, from a library's error, which may list every tensor."""
    text = str(error).strip()
    if reason := explain_load_error(text):
        return reason
    for cause in (error, error.__cause__):
        if isinstance(cause, ModuleNotFoundError) and (package := cause.name):
            return f"it needs the Python package {package.split('.')[0]}, which is not installed"
    if isinstance(error, KeyError):
        return f"its config or weights lack {text[:100]}"
    return text.partition("\n")[0][:300].rstrip(".: ") or type(error).__name__
