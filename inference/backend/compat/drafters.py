"""The internals that draft models need: mlx-vlm's drafters, and a model's attention weights.

Hidden states are [batch, tokens, hidden]. A drafter's position pairs the target's hidden state with
the token that the target gave after it.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx

Choose = Callable[[mx.array], mx.array]  # From logits [batch, 1, vocabulary] to tokens [batch, 1].

_SEED = ("_seed_token", "_seed_hidden")  # The first draft token, which draft_block uses up.


def bundled_head_tensors(config: dict[str, Any], names: Iterable[str]) -> set[str] | None:
    """Those of a checkpoint's tensors that are its draft head's. None if mlx-vlm runs no such."""
    from mlx_vlm.speculative.drafters.mtp_split import get_mtp_splitter  # It takes seconds.

    # A config that mlx-vlm cannot read costs the model only its head. So does a splitter that
    # cannot tell tensors by their names, which raises NotImplementedError.
    with suppress(AttributeError, ImportError, LookupError, RuntimeError, TypeError, ValueError):
        if splitter := get_mtp_splitter(source_config=config):
            text_config = splitter.read_text_config(config)
            return {name for name in names if splitter.select_keys(name, text_config)}
    return None


def load_vlm_drafter(folder: Path, model: Any) -> tuple[Any, str]:
    """mlx-vlm's drafter for `model`, built lazily, and its kind: "mtp", "eagle3" or "dflash".

    `folder` may be the drafter's own, or that of a checkpoint in which it is bundled.
    """
    from mlx_vlm.speculative.drafters import load_drafter

    drafter, kind = load_drafter(str(folder), lazy=True)
    if not all(0 <= layer < len(model.layers) for layer in target_layers(drafter, kind, model)):
        raise ValueError(f"it reads layers that a model of {len(model.layers)} does not have")
    return drafter, kind


def target_layers(drafter: Any, kind: str, model: Any) -> tuple[int, ...]:
    """The layers of the target `model` whose hidden states the drafter reads."""
    if kind == "mtp":
        return (len(model.layers) - 1,)
    config = drafter.config
    return tuple(getattr(config, "capture_layer_ids", None) or config.target_layer_ids)


def can_batch(drafter: Any) -> bool:
    """Whether a BatchedMtp can run the drafter."""
    return type(drafter).__name__ == "Qwen3_5MTPDraftModel"


def reads_target_kv(drafter: Any, kind: str) -> bool:
    """Whether the drafter is an assistant, as Gemma 4's are, which attends to the target's KV."""
    return kind == "mtp" and not hasattr(drafter, "prefill_from_target_hidden")


def whole_logits(logits: mx.array, vocabulary: int, model: Any) -> mx.array:
    """Logits from the target's output head, with the other ranks' if tensor mode has divided it."""
    group = getattr(model.get("language_model", model), "sharding_group", None)
    if group is None or logits.shape[-1] * group.size() != vocabulary:
        return logits
    return mx.distributed.all_gather(logits.swapaxes(0, -1), group=group).swapaxes(0, -1)


class VlmDrafter:
    """One sequence's session with one of mlx-vlm's MTP, EAGLE or DFlash drafters."""

    def __init__(self, drafter: Any, kind: str, model: Any) -> None:
        """`model` is the target: an mlx-lm model or a VlmTextModel."""
        # A copy shares the weights, and `reset` gives it a cache of its own.
        self._drafter, self._is_dflash = copy.copy(drafter), kind == "dflash"
        target = model.get("whole", model)
        self._norm = _final_norm(target) if kind == "mtp" else lambda hidden: hidden
        self._cache, self._is_empty = self._drafter.reset(target), True

    def propose(
        self, hidden: mx.array, known: Sequence[int], count: int, choose: Choose
    ) -> list[int]:
        """Adds n positions to the cache, and drafts up to `count` tokens after them.

        `hidden` is the target layers' outputs, concatenated: [1, n, layers * hidden]. `known` has
        n + 1 tokens: those at those positions, and the one that the target gave after them.
        """
        drafter, hidden, self._last = self._drafter, self._norm(hidden), known[-1]
        if self._is_dflash:
            size = min(count + 1, drafter.config.block_size)
            block = drafter.draft_block(self._last, hidden, self._cache, size, choose)
            return list(block[0].tolist()[:count])
        tokens, self._hidden = mx.array([list(known)]), hidden[:, -1:]
        if self._is_empty:
            drafter.prefill_from_target_hidden(tokens[:, :-1], hidden, self._last, choose)
        else:
            self._roll_back(choose)
            new = tokens[:, 1:-1]
            drafter.accept_verified_tokens(hidden, new, new.shape[1], [self._last], choose)
        self._is_empty, self._seed = False, {name: getattr(drafter, name) for name in _SEED}
        return self._draft_block(count, choose)

    def propose_again(self, count: int, choose: Choose) -> list[int]:
        """Drafts after the same positions as the last `propose`. Only later tokens are chosen."""
        if self._is_dflash:
            return []
        self._roll_back(choose)
        for name, value in self._seed.items():
            setattr(self._drafter, name, value)
        return self._draft_block(count, choose)

    def _draft_block(self, count: int, choose: Choose) -> list[int]:
        block = self._drafter.draft_block(self._last, self._hidden, self._cache, count + 1, choose)
        return list(block[0].tolist()[:count])

    def _roll_back(self, choose: Choose) -> None:
        """Takes the last draft's tokens out of the cache."""
        self._drafter.accept_verified_tokens(self._hidden, mx.array([[self._last]]), 0, [], choose)


class BatchedMtp:
    """Qwen's MTP head as plain functions, on caches that the caller keeps."""

    def __init__(self, drafter: Any, model: Any) -> None:
        target = model.get("whole", model)
        self._drafter, self.final_norm = drafter.bind(target), _final_norm(target)

    def make_cache(self) -> list[Any]:
        return list(self._drafter.make_cache())

    def forward(
        self, tokens: mx.array, hidden: mx.array, cache: list[Any], lengths: Sequence[int]
    ) -> mx.array:
        """The head's hidden states. `lengths` is the positions that each row's cache holds."""
        drafter = self._drafter
        drafter._cache = cache
        drafter._next_position = lengths[0] if len(lengths) == 1 else mx.array(list(lengths))
        result: mx.array = drafter._forward_tokens(tokens, hidden, mx.int32)
        drafter._cache = []
        return result

    def logits(self, hidden: mx.array) -> mx.array:
        result: mx.array = self._drafter._lm_head_fn(hidden)
        return result


class AssistantDrafter:
    """Gemma 4's assistant. It has no cache: it attends to two of the target's layers' KV."""

    def __init__(self, drafter: Any, model: Any, cached_layers: int) -> None:
        """The target's first `cached_layers` layers compute KV, and the others share theirs."""
        target = model.get("whole", model)
        self._drafter, self._norm = drafter.bind(target), _final_norm(target)
        # By type of attention: the last such layer.
        self.kv_layers = {model.layers[i].layer_type: i for i in range(cached_layers)}
        self.windows = {"sliding_attention": int(drafter.config.text_config.sliding_window)}

    def propose(
        self,
        hidden: mx.array,
        kv: dict[str, tuple[mx.array, mx.array]],
        known: Sequence[int],
        count: int,
        choose: Choose,
    ) -> list[int]:
        """Drafts after all of a sequence's `known` tokens.

        `hidden` [1, 1, hidden] and the end of `kv` are those of the last token but one.
        """
        drafter, length = self._drafter, len(known) - 1
        drafter.set_shared_kv(kv, length, position=length - 1, kv_valid_len=length)
        block = drafter.draft_block(known[-1], self._norm(hidden), None, count + 1, choose)
        drafter.release_shared_kv()
        return list(block[0].tolist())


def _final_norm(model: Any) -> Callable[[mx.array], mx.array]:
    """The norm before the output head, whose result MTP reads.

    Hidden states with several residual streams, which have a fourth axis, are left as they are.
    """
    language = model.get("language_model", model)
    decoder = language.get("model") or language.backbone
    norm = decoder.get("norm") or decoder.norm_f
    return lambda hidden: norm(hidden) if hidden.ndim == 3 else hidden


@contextmanager
def observe_attention(observer: Callable[[mx.array, mx.array, float], None]) -> Iterator[None]:
    """Calls `observer(queries, keys, scale)` at each attention, by patching MLX's kernel.

    Queries and keys are [batch, heads, tokens, head size], and keys may have fewer heads.
    """
    attend = mx.fast.scaled_dot_product_attention

    def observed(queries: mx.array, keys: mx.array, *args: Any, scale: float, **kwargs: Any) -> Any:
        observer(queries, keys, scale)
        return attend(queries, keys, *args, scale=scale, **kwargs)

    with patch.object(mx.fast, "scaled_dot_product_attention", observed):
        yield
