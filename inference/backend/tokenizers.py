"""Loads tokenizers through mlx-lm, which knows models' quirks, templates and tool parsers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_tokenizer as load_wrapped

from inference.failure import Failure, Kind
from inference.text.markup import BARE_CALL, DEEPSEEK_SEPARATOR, Markup
from inference.text.tokenizer import Tokenizer


def load_tokenizer(path: Path, *, trust_remote_code: bool) -> Tokenizer:
    try:
        wrapped = load_wrapped(path, {"trust_remote_code": trust_remote_code})
        return Tokenizer(wrapped, _markup(wrapped))
    except Exception as error:  # The libraries raise every type, Exception itself included.
        message = f"The model's tokenizer cannot be loaded: {error}"
        raise Failure(Kind.INVALID, message, "model", "model_unusable") from error


def _markup(wrapped: Any) -> Markup:
    template = str(wrapped.chat_template)
    markup = Markup(thinks="<think>" in template, noise=tuple(wrapped.structural_markers))
    if wrapped.has_thinking:
        start, end = wrapped.think_start, wrapped.think_end
        markup = replace(markup, thinks=True, think_start=start, think_end=end)
    if wrapped.has_tool_calling:
        start, end = wrapped.tool_call_start, wrapped.tool_call_end
        return replace(markup, call_start=start, call_end=end, parse=wrapped.tool_parser)
    if "<|python_tag|>" in template or '"parameters": dictionary of argument' in template:
        return replace(markup, call_start=BARE_CALL, call_end="", noise=("<|python_tag|>",))
    if DEEPSEEK_SEPARATOR in template:
        return markup.as_deepseek()
    if "tool" not in template and "<|channel|>" not in template:
        return markup
    return _from_mlx_vlm(wrapped.chat_template, markup)


def _from_mlx_vlm(template: Any, markup: Markup) -> Markup:
    from mlx_vlm.tools import registry  # Takes seconds, and most models do without.

    name = "harmony" if "<|channel|>" in str(template) else registry._infer_tool_parser(template)
    if name is None:
        return markup
    parser = registry.load_tool_module(name)
    start, end = parser.tool_call_start, parser.tool_call_end
    markup = replace(markup, call_start=start, call_end=end, parse=parser.parse_tool_call)
    return markup.as_harmony() if name == "harmony" else markup
