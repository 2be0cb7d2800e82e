"""Reads an adapter's folder, as mlx-lm or PEFT saves it, into updates of one layout.

Whatever could not be applied exactly raises an AdapterError. No tensor's values are read.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from inference.backend.base.arrays import Arrays
from inference.backend.base.folders import read_json
from inference.core.weight_files import ADAPTER_CONFIG, MLX_ADAPTER, PEFT_ADAPTER

MERGE = "Merge it into its base, and serve the result"

# The settings of PEFT that are applied here, or that matter only for training or for choosing the
# modules, which the tensors' names tell. Any other must be off.
_PEFT_SETTINGS = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_bias lora_dropout megatron_core merge_weights
    modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules target_parameters task_type use_dora use_rslora""".split()  # noqa: SIM905
)
# Other initializations, such as PiSSA's and LoftQ's, also change the base's weights.
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_PEFT_TENSOR = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?"
)
_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)")
# transformers 5 keeps a layer's experts in these two parameters. PEFT wraps the module once for
# each that it adapts, in this order, and its tensors' names tell only the depth.
_FUSED_PARAMETERS = ("gate_up_proj", "down_proj")
_FUSED_EXPERTS = re.compile(r"(.+)\.experts((?:\.base_layer)*)")
_FUSED_LAYOUT_SINCE = (0, 19, 1)  # Earlier releases of PEFT swap its inputs and outputs.
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class AdapterError(ValueError):
    """An adapter cannot be applied exactly. The message is a clause that says why."""


@dataclass(frozen=True)
class LowRank:
    """A module's update `scale * a @ b`, in mlx-lm's layout.

    `a` is `[inputs, rank]` and `b` is `[rank, outputs]`. For stacked experts they are
    `[experts, rank, inputs]` and `[experts, outputs, rank]`.
    """

    a: mx.array
    b: mx.array
    scale: float
    tensors: tuple[str, ...]  # The names in the adapter's file that it is made from.
    magnitude: mx.array | None = None  # DoRA's.
    bias: mx.array | None = None  # Added to `x @ a @ b`, before the scale.

    @property
    def arrays(self) -> list[mx.array]:
        return [each for each in (self.a, self.b, self.magnitude, self.bias) if each is not None]


@dataclass(frozen=True)
class Replacement:
    """A whole weight that the adapter has in place of the base's."""

    array: mx.array
    tensor: str  # Its name in the adapter's file.


@dataclass
class AdapterWeights:
    """An adapter's updates, by the paths that modules and weights had in training."""

    is_peft: bool  # Its paths and conventions are then those of transformers.
    low_rank: dict[str, LowRank] = field(default_factory=dict)
    replacements: dict[str, Replacement] = field(default_factory=dict)


def read_adapter(folder: Path) -> AdapterWeights:
    """The adapter in `folder`, with lazy arrays."""
    config = read_json(folder / ADAPTER_CONFIG)
    is_peft = not (folder / MLX_ADAPTER).exists()
    tensors: Any = mx.load(str(folder / (PEFT_ADAPTER if is_peft else MLX_ADAPTER)))
    if not tensors:
        raise AdapterError("it has no tensors")
    return _read_peft(config, tensors) if is_peft else _read_mlx(config, tensors)


def _read_mlx(config: dict[str, Any], tensors: Arrays) -> AdapterWeights:
    kind = config.get("fine_tune_type", "lora")
    if kind == "full":
        return AdapterWeights(False, {}, {n: Replacement(a, n) for n, a in tensors.items()})
    if kind not in ("lora", "dora"):
        raise AdapterError(f"its fine_tune_type is {kind!r}, and not lora, dora or full")
    parameters = config.get("lora_parameters") or {}
    rank, scale = (_number(parameters.get(k), f"lora_parameters.{k}") for k in ("rank", "scale"))
    leaves = ("lora_a", "lora_b", "m") if kind == "dora" else ("lora_a", "lora_b")
    adapter = AdapterWeights(is_peft=False)
    for path in sorted({name.rpartition(".")[0] for name in tensors}):
        names = [f"{path}.{leaf}" for leaf in leaves]
        a, b, *magnitude = _take(tensors, names)
        _check_rank(names[0], a.shape[1:2], rank)
        adapter.low_rank[path] = LowRank(a, b, scale, tuple(names), *magnitude)
    if tensors:
        raise AdapterError(f"{min(tensors)} is no part of a {kind} adapter")
    return adapter


def _read_peft(config: dict[str, Any], tensors: Arrays) -> AdapterWeights:
    _check_peft_settings(config)
    adapter = AdapterWeights(is_peft=True)
    modules = defaultdict[str, dict[str, str]](dict)  # By module: its tensors' names, by role.
    for name, array in sorted(tensors.items()):
        path = name.removeprefix("base_model.model.")
        if match := _PEFT_TENSOR.fullmatch(path):
            modules[match[1]][match[2]] = name
        else:  # From modules_to_save, `bias` or save_embedding_layers.
            is_transposed = config.get("fan_in_fan_out") and array.ndim == 2
            if "lora_" in path or is_transposed:
                raise AdapterError(f"its tensor {name} is not supported. {MERGE}")
            adapter.replacements[path.replace(".base_layer.", ".")] = Replacement(array, name)
    for path, names in modules.items():
        if fused := _FUSED_EXPERTS.fullmatch(path):
            parameter = _fused_parameter(config, path, depth=fused[2].count("."))
            update = _peft_update(config, f"{fused[1]}.experts.{parameter}", names, tensors)
            for name, part in _unfused(parameter, update).items():
                adapter.low_rank[f"{fused[1]}.switch_mlp.{name}"] = part
        else:
            adapter.low_rank[path] = _peft_update(config, path, names, tensors)
    _stack_experts(adapter.low_rank)
    return adapter


def _check_peft_settings(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise AdapterError(f"its peft_type is {kind!r}, and only LORA is supported. {MERGE}")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise AdapterError(f"its task_type is {task!r}, and not CAUSAL_LM")
    if (start := config.get("init_lora_weights")) not in _PLAIN_INITIALIZATIONS:
        raise AdapterError(f"its init_lora_weights, {start!r}, changed the base as well. {MERGE}")
    if unknown := [name for name in sorted(config.keys() - _PEFT_SETTINGS) if config[name]]:
        raise AdapterError(f"it sets {unknown[0][:100]}, which is not supported. {MERGE}")


def _peft_update(
    config: dict[str, Any], path: str, names: dict[str, str], tensors: Arrays
) -> LowRank:
    is_embedding = any("embedding" in role for role in names)
    roles = [f"lora_embedding_{x}" if is_embedding else f"lora_{x}.weight" for x in "AB"]
    roles += ["lora_magnitude_vector"] * bool(config.get("use_dora"))
    roles += ["lora_B.bias"] * bool(config.get("lora_bias"))
    if extra := names.keys() - set(roles):
        raise AdapterError(f"it has {names[min(extra)]}, which its config does not call for")
    taken = _take(tensors, [names.get(role, f"{path}.{role}") for role in roles])
    arrays = dict(zip(roles, taken, strict=True))
    rank = _number(_by_pattern(config.get("rank_pattern"), path, config.get("r", 8)), "r")
    alpha = _by_pattern(config.get("alpha_pattern"), path, config.get("lora_alpha", 8))
    a, b = taken[0].T, taken[1].T
    if path.endswith(tuple(f".experts.{name}" for name in _FUSED_PARAMETERS)):
        experts = max(1, len(taken[0]) // int(rank))
        a = taken[0].reshape(experts, -1, taken[0].shape[1])
        b = taken[1].reshape(len(taken[1]), -1, experts).transpose(2, 0, 1)
    _check_rank(names[roles[0]], a.shape[1:2], rank)
    scale = _number(alpha, "lora_alpha") / (math.sqrt(rank) if config.get("use_rslora") else rank)
    magnitude, bias = arrays.get("lora_magnitude_vector"), arrays.get("lora_B.bias")
    return LowRank(a, b, scale, tuple(names.values()), magnitude, bias)


def _fused_parameter(config: dict[str, Any], path: str, depth: int) -> str:
    """The parameter of fused experts whose LoRA is `depth` wrappers inside the outermost."""
    version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version")))[:3]))
    if version < _FUSED_LAYOUT_SINCE:
        raise AdapterError(f"it adapts fused experts, and PEFT before 0.19.1 saved it. {MERGE}")
    targets = {target.rpartition(".")[2] for target in config.get("target_parameters") or ()}
    outermost_first = [name for name in reversed(_FUSED_PARAMETERS) if name in targets]
    if depth >= len(outermost_first) or targets - {*_FUSED_PARAMETERS, "weight"}:
        raise AdapterError(f"its target_parameters for {path} are not supported. {MERGE}")
    return outermost_first[depth]


def _unfused(parameter: str, update: LowRank) -> dict[str, LowRank]:
    if parameter == "down_proj":
        return {parameter: update}
    gate, up = mx.split(update.b, 2, axis=1)
    return {"gate_proj": replace(update, b=gate), "up_proj": replace(update, b=up)}


def _by_pattern(patterns: dict[str, Any] | None, path: str, default: Any) -> Any:
    """The value of the first regular expression that matches the end of `path`, as in PEFT."""
    found = (v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", path))
    return next(found, default)


def _stack_experts(updates: dict[str, LowRank]) -> None:
    """Joins the updates of a layer's experts, since MLX's models stack their experts' weights."""
    stacks = defaultdict[str, dict[int, LowRank]](dict)
    for match in filter(None, map(_EXPERT.fullmatch, list(updates))):
        path = f"{match[1]}.switch_mlp.{_MIXTRAL_NAMES.get(match[3], match[3])}"
        stacks[path][int(match[2])] = updates.pop(match[0])
    for path, by_number in stacks.items():
        experts = [by_number[number] for number in sorted(by_number)]
        kinds = {(e.a.shape, e.b.shape, e.scale, len(e.arrays)) for e in experts}
        if max(by_number) >= len(experts) or len(kinds) > 1 or len(experts[0].arrays) > 2:
            raise AdapterError(f"the experts of {path} do not all have the same LoRA. {MERGE}")
        updates[path] = replace(
            experts[0],
            a=mx.stack([expert.a.T for expert in experts]),
            b=mx.stack([expert.b.T for expert in experts]),
            tensors=tuple(name for expert in experts for name in expert.tensors),
        )


def _take(tensors: Arrays, names: Iterable[str]) -> list[mx.array]:
    try:
        return [tensors.pop(name) for name in names]
    except KeyError as error:
        raise AdapterError(f"it lacks the tensor {error.args[0]}") from None


def _check_rank(name: str, found: tuple[int, ...], rank: float) -> None:
    if found != (rank,):
        raise AdapterError(f"its config gives the rank {rank:g}, which {name} does not have")


def _number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise AdapterError(f"its {ADAPTER_CONFIG} has no number for {name}")
    return value
