"""The options of a request to a diffusion language model: its defaults, and what it refuses."""

from dataclasses import replace
from typing import Any

from inference.core.failures import Failure, FailureKind
from inference.core.request import Chat, Request, SamplingOptions, SamplingParams
from inference.processing.grammar import needs_grammar
from inference.processing.model_card import ModelCard

# mlx-vlm's defaults. Memory is leased for all of `max_tokens`, so the whole context would not do.
DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE = 2048, 0.0


def for_diffusion(request: Request, card: ModelCard, config: dict[str, Any]) -> Request:
    """`request` with those defaults. Raises a Failure for an option that cannot apply."""
    # A model with a canvas samples each position at its temperature alone.
    takes = {"temperature", "repetition_window"}
    takes |= set() if config.get("model_type") == "diffusion_gemma" else {"top_p", "top_k"}
    neutral = vars(SamplingParams())
    offered = map(request.offered, request.prompts)
    tools = [tool for prompt in offered if isinstance(prompt, Chat) for tool in prompt.tools]
    given = {name: value != neutral[name] for name, value in request.sampling.items()} | {
        "logprobs": request.logprobs is not None,
        "min_tokens": request.min_tokens > 0,
        "thinking_budget": request.thinking_budget is not None,
        "response_format": request.is_structured,
        "tool_choice": needs_grammar(request, tools),
    }
    if name := next((name for name, is_set in given.items() if is_set and name not in takes), None):
        what = "a forced call or a strict tool" if name == "tool_choice" else "this"
        message = (
            f"{name}: {request.model!r} is a diffusion model, which writes many tokens at once and "
            f"cannot apply {what}. Leave it out of the request and the model's settings."
        )
        raise Failure(FailureKind.INVALID, message, name)
    default = SamplingOptions(temperature=card.sampling.get("temperature", DEFAULT_TEMPERATURE))
    if request.max_tokens is None:
        request = replace(request, max_tokens=card.max_tokens or DEFAULT_MAX_TOKENS)
    return replace(request, sampling=default | request.sampling)
