"""Modules that add a low-rank update to one of the base's. They compute in mlx-lm's order."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from inference.backend.adapters.formats import LowRank


class LoraLinear(nn.Module):  # type: ignore[misc]
    """A linear layer, quantized or not, with a LoRA or DoRA update."""

    def __init__(self, base: Any, update: LowRank) -> None:
        super().__init__()
        self.lora, self.base, self.gain, self.bias = update, base, None, None
        if update.magnitude is not None:  # DoRA's gain leaves the bias out.
            self.gain = update.magnitude / mx.linalg.norm(_merged(base, update, True), axis=1)
            self.base, self.bias = _without_bias(base), base.get("bias")

    def __call__(self, x: mx.array) -> mx.array:
        update = self.lora
        low_rank = (x @ update.a) @ update.b
        if update.bias is not None:
            low_rank = low_rank + update.bias
        y: mx.array = self.base(x) + (update.scale * low_rank).astype(x.dtype)
        if self.gain is not None:
            y = self.gain.astype(x.dtype) * y
        return y if self.bias is None else y + self.bias


class LoraExperts(nn.Module):  # type: ignore[misc]
    """A linear layer of stacked experts, each with its own LoRA update."""

    def __init__(self, base: Any, update: LowRank) -> None:
        super().__init__()
        self.lora, self.base = update, base

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        z = x
        for factor in (self.lora.a, self.lora.b):
            z = mx.gather_mm(
                z, factor.swapaxes(-1, -2), rhs_indices=indices, sorted_indices=sorted_indices
            )
        y: mx.array = self.base(x, indices, sorted_indices=sorted_indices)
        return y + (self.lora.scale * z).astype(x.dtype)


class LoraEmbedding(nn.Module):  # type: ignore[misc]
    """An embedding with a LoRA or DoRA update.

    DoRA has a gain for each token in mlx-lm, and for each feature in PEFT, which never calls
    `as_linear`.
    """

    def __init__(self, base: Any, update: LowRank, *, gain_by_token: bool) -> None:
        super().__init__()
        self.lora, self.base, self.gain, self.gain_by_token = update, base, None, gain_by_token
        if update.magnitude is not None:
            norm = mx.linalg.norm(_merged(base, update, False), axis=int(gain_by_token))
            self.gain = update.magnitude / norm

    def __call__(self, tokens: mx.array) -> mx.array:
        update = self.lora
        y: mx.array = self.base(tokens)
        y = y + (update.scale * (update.a[tokens] @ update.b)).astype(y.dtype)
        if self.gain is not None:
            gain = self.gain[tokens][..., None] if self.gain_by_token else self.gain
            y = (gain * y).astype(y.dtype)
        return y

    def as_linear(self, x: mx.array) -> mx.array:
        update = self.lora
        low_rank = (x @ update.b.T) @ update.a.T
        y: mx.array = self.base.as_linear(x) + (update.scale * low_rank).astype(x.dtype)
        return y if self.gain is None else self.gain * y


class TiedEmbedding(nn.Module):  # type: ignore[misc]
    """An embedding and the output head that was tied to it, which PEFT adapts separately."""

    def __init__(self, embedding: Any, head: Any) -> None:
        super().__init__()
        self.embedding, self.as_linear = embedding, head

    def __call__(self, tokens: mx.array) -> Any:
        return self.embedding(tokens)


class OutputHead(nn.Module):  # type: ignore[misc]
    """An embedding as the linear layer that is tied to it. It shares the embedding's arrays."""

    def __init__(self, embedding: Any) -> None:
        super().__init__()
        self.embedding = embedding

    def __call__(self, x: mx.array) -> Any:
        return self.embedding.as_linear(x)


def is_offloaded(module: Any) -> bool:
    """Whether `module` stands for a stack of experts whose weights stay on disk."""
    return not module and all(hasattr(module, name) for name in ("num_experts", "output_dims"))


def dense_shape(module: Any) -> tuple[int, ...]:
    """The shape of a module's weight, as it would be unquantized."""
    if isinstance(module, OutputHead):
        return dense_shape(module.embedding)
    if is_offloaded(module):
        return module.num_experts, module.output_dims, module.input_dims
    *leading, width = module.weight.shape
    return (*leading, width * 32 // module.bits if "scales" in module else width)


def with_weights(module: Any, weights: dict[str, mx.array], *, is_embedding: bool) -> Any:
    """A linear layer or embedding like `module`, with an unquantized `weight` or a `bias`."""
    if "weight" not in weights:
        copy = _shallow_copy(module)
    else:
        copy = nn.Embedding(1, 1) if is_embedding else nn.Linear(1, 1, bias=False)
        dict.update(copy, {"bias": module["bias"]} if "bias" in module else {})
    dict.update(copy, weights)
    return copy


def _merged(module: Any, update: LowRank, is_linear: bool) -> mx.array:
    """The module's weight with the update added, whose norm DoRA divides by."""
    if isinstance(module, OutputHead):
        module = module.embedding
    weight: mx.array = module.weight
    if "scales" in module:
        quantization = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        weight = mx.dequantize(weight, module.scales, module.get("biases"), **quantization)
    a, b, scale = update.a, update.b, update.scale
    return weight + ((scale * b.T) @ a.T if is_linear else (scale * a) @ b)


def _without_bias(module: Any) -> Any:
    copy = _shallow_copy(module)
    copy.pop("bias", None)
    return copy


def _shallow_copy(module: Any) -> Any:
    """A module is a dict of its arrays and children, and has its other attributes besides."""
    copy = dict.__new__(type(module))
    vars(copy).update(vars(module))
    dict.update(copy, module)
    return copy
