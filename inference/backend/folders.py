"""Reading a model's folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from inference.backend.values import is_float
from inference.failure import Failure, Kind
from inference.kinds import ModelKind, kind_of
from inference.spec import Dtype


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def has_vision(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return kind_of(read_json(folder / "config.json"), names) is ModelKind.VISION


def cast(model: Any, dtype: Dtype | None) -> Any:
    """Lazily."""
    # Models name the weights that must not be narrowed.
    may_narrow = getattr(model, "cast_predicate", lambda _: True)

    def converted(name: str, weight: mx.array) -> mx.array:
        if dtype and is_float(weight) and (dtype == "float32" or may_narrow(name)):
            return weight.astype(getattr(mx, dtype))
        return weight

    model.update(tree_map_with_path(converted, model.parameters()))
    return model


@contextmanager
def blaming_the_model(which: str = "The model") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A bad config or checkpoint can raise anything in a model's code.
        # mlx-lm lists every missing tensor.
        message = f"{which} cannot be loaded: {str(error)[:500]}"
        raise Failure(Kind.INVALID, message, "model", "model_unusable") from error
