"""Loads a stage's part of any mlx-lm model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map, tree_map_with_path
from mlx_lm.utils import load_config, load_model

from inference.backend.anatomy import dissect, weights_of
from inference.backend.forward import Section
from inference.backend.shard import ModelShard
from inference.backend.values import is_float, placeholder
from inference.failure import Failure, Kind
from inference.spec import Dtype, ModelProfile, Shard


def profile_model(
    path: Path, dtype: Dtype | None = None, *, trust_remote_code: bool = False
) -> ModelProfile:
    with _blaming_the_model():
        return dissect(_build(path, dtype, trust_remote_code)).profile


def load_model_shard(path: Path, shard: Shard, *, trust_remote_code: bool = False) -> ModelShard:
    """Build the unmodified model lazily, and read only the weights that `shard` needs."""
    with _blaming_the_model():
        anatomy = dissect(_build(path, shard.dtype, trust_remote_code))
        cuts, count = anatomy.profile.cuts, len(anatomy.profile.layers)
        start, stop = shard.start, shard.stop
        if not (start < stop and start in (0, *cuts) and stop in (*cuts, count)):
            raise ValueError(f"layers [{start}, {stop}) of {count} are no stage; cuts are {cuts}")
        model = _build(path, shard.dtype, trust_remote_code)
        weights = weights_of(model)
        needed = anatomy.wiring.weights(start, stop) if anatomy.wiring else weights.keys()
        # By identity, since a shared module's weights have several paths.
        ours = {id(weights[name]): weights[name] for name in sorted(needed)}
        del weights
        model.update(
            tree_map(
                lambda w: w if id(w) in ours else placeholder(w.shape, w.dtype), model.parameters()
            )
        )
        # One by one, so that converting never holds much more than the result.
        for weight in ours.values():
            mx.eval(weight)
        mx.clear_cache()
        section = Section(model, anatomy.wiring, start, stop)
        return ModelShard(section, anatomy)


def _build(path: Path, dtype: Dtype | None, trust_remote_code: bool) -> Any:
    if not trust_remote_code and load_config(path).get("model_file"):
        raise ValueError("it brings code of its own, which runs only with --trust-remote-code")
    model, _ = load_model(path, lazy=True, trust_remote_code=trust_remote_code)
    if dtype:
        # Models name the weights that must not be narrowed.
        may_narrow = getattr(model, "cast_predicate", lambda _: True)

        def cast(name: str, weight: mx.array) -> mx.array:
            converts = is_float(weight) and (dtype == "float32" or may_narrow(name))
            return weight.astype(getattr(mx, dtype)) if converts else weight

        model.update(tree_map_with_path(cast, model.parameters()))
    return model


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A bad config or checkpoint can raise anything in a model's code.
        # mlx-lm lists every missing tensor.
        message = f"The model cannot be loaded: {str(error)[:500]}"
        raise Failure(Kind.INVALID, message, "model", "model_unusable") from error
