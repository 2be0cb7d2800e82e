"""mlx-vlm's denoising loop, as a source of blocks of tokens.

The loop reports text, through a tokenizer. It is given one that writes each token as the character
with its id, so that the tokens can be read back. mlx-vlm takes seconds to import, so each function
imports it.
"""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import mlx.core as mx

from inference.core.request import EngineRequest, Tokens, searchable

_MASKED_BLOCK = 32  # The tokens that a model without a canvas reads or denoises at once.


class _NeverStops:
    """The loop's stopping criteria. The engine ends a reply, by the request's own end tokens."""

    def __call__(self, token: int) -> bool:
        return False

    def add_eos_token_ids(self, tokens: object) -> None: ...


class _TokenCharacters:
    """The loop's processor, tokenizer and streaming detokenizer."""

    stopping_criteria, last_segment = _NeverStops(), ""

    @property
    def detokenizer(self) -> "_TokenCharacters":
        return self

    def decode(self, tokens: Iterable[int], **_: object) -> str:
        return searchable(tokens)

    def add_token(self, token: int, **_: object) -> None:
        self.last_segment = chr(token)

    def reset(self) -> None:
        self.last_segment = ""

    finalize = reset


def load_diffusion_model(path: Path, trust_remote_code: bool) -> Any:
    """mlx-vlm's whole model, built lazily."""
    from mlx_vlm.generate import diffusion
    from mlx_vlm.utils import load_model

    # The loop yields inside `with mx.stream(...)`, which would move other models' steps there.
    diffusion.generation_stream = mx.default_stream(mx.default_device())
    model = load_model(path, lazy=True, trust_remote_code=trust_remote_code)
    if not diffusion.is_diffusion_model(model):
        raise ValueError("mlx-vlm has no denoising loop for its config")
    return model


def step_lengths(model: Any, prefill_chunk: int) -> tuple[int, int]:
    """The most tokens that the model denoises at once, and the most in any forward."""
    if canvas := getattr(model.config, "canvas_length", None):
        return canvas, max(canvas, prefill_chunk)
    return _MASKED_BLOCK, _MASKED_BLOCK


def denoise(model: Any, request: EngineRequest, prefill_chunk: int) -> Generator[Tokens]:
    """Yields each block of the reply that `mlx_vlm.generate` gives with the request's seed.

    A choice's seed is the request's plus its index. No random state is shared between requests.
    """
    from mlx_vlm.generate.common import DiffusionRNG
    from mlx_vlm.generate.diffusion import stream_diffusion_generate_from_kwargs

    sampling, characters = request.sampling, _TokenCharacters()
    options = {
        "max_tokens": request.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "prefill_step_size": prefill_chunk,
        "manage_wired_limit": False,
        "_rng": DiffusionRNG((request.seed + request.choice) % 2**64),
    }
    prompt, text = mx.array([request.prompt]), ""
    results = stream_diffusion_generate_from_kwargs(
        model, characters, characters, prompt, None, None, [], options
    )
    with closing(results):
        for result in results:
            text += result.text
            if text and (result.diffusion_block_complete or result.finish_reason):
                yield tuple(map(ord, text))
                text = ""
