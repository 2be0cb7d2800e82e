"""What mlx-lm's and mlx-vlm's models have in common by habit, rather than by any interface."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

_MODEL_MODULES = ("mlx_lm.models.", "mlx_vlm.models.")
# By model type: the modules whose weights `sanitize` multiplies or normalizes.
_RESCALED = {
    "falcon_h1": r".*",
    "baichuan_m1": "lm_head",
    "bailing_moe": "lm_head",
    "bailing_moe_linear": "lm_head",
}
_DERIVED_WEIGHT = "_qwen3_5_decode_conv_weight"  # In mlx-vlm's Qwen3.5, in 16 bits.

# The libraries' messages for a model that does not load, and what each means to a user.
_LOAD_ERRORS = {
    r"Model type (\S+) not supported": r"its architecture, \1, is not one that MLX runs",
    r"Received (\d+) parameters not in model:\s+([\w.]*\w)": (
        r"its weights have tensors that its architecture does not use, such as \2 (\1 in all)"
    ),
    r"Missing (\d+) parameters:\s+([\w.]*\w)": (
        r"its weights lack tensors that its architecture needs, such as \2 (\1 in all)"
    ),
    r"Expected shape (.+) but received shape (.+) for parameter (\S+)": (
        r"its tensor \3 has the shape \2, where its config implies \1"
    ),
    r"missing \d+ required \S+ arguments?: '(\w+)'": r"its config.json lacks \1",
    r"contains custom code": "it brings code of its own, which runs only with --trust-remote-code",
}


def explain_load_error(message: str) -> str | None:
    """One clause for a user, if `message` is a known error of the libraries' loaders."""
    for pattern, reason in _LOAD_ERRORS.items():
        if found := re.search(pattern, message):
            return found.expand(reason)
    return None


def is_model_class(cls: type) -> bool:
    """Whether `cls` is defined among the libraries' models."""
    return cls.__module__.startswith(_MODEL_MODULES)


def config_of(model: Any) -> Any:
    """The dataclass from which `type(model)` builds the model, or None if it keeps none."""
    candidates = (getattr(model, name, None) for name in ("args", "config"))
    return next(filter(dataclasses.is_dataclass, candidates), None)


def is_rescaled_on_load(model: Any, path: str) -> bool:
    """Whether the module at `path` may have other weights than it has in transformers."""
    pattern = _RESCALED.get(getattr(config_of(language_model_of(model)), "model_type", ""))
    return bool(pattern and re.fullmatch(pattern, path))


def forget_derived_weights(model: Any) -> None:
    """Drops what layers keep under a weight's `id`, which a later array may be given too."""
    for module in model.modules():
        module.pop(_DERIVED_WEIGHT, None)


def cast_predicate(model: Any) -> Callable[[str], bool]:
    """Tells from a weight's path whether the model lets it be cast to a narrower dtype."""
    return getattr(model, "cast_predicate", lambda _: True)


def is_expert_stack(module: Any) -> bool:
    """Whether `module` is like a SwitchLinear, whose weight is `[experts, outputs, inputs]`."""
    return hasattr(module, "num_experts") and getattr(module.get("weight"), "ndim", 0) == 3


def routed_experts(args: Sequence[Any], kwargs: Mapping[str, Any]) -> mx.array | None:
    """Of the arguments of a call to an expert stack, the indices of all its tokens' experts."""
    indices = args[1] if len(args) > 1 else kwargs.get("indices")
    return indices if isinstance(indices, mx.array) else None


def language_model_of(model: Any) -> Any:
    """The module without any vision or audio tower. An mlx-lm model is that already."""
    return model.whole.language_model if "whole" in model else model
