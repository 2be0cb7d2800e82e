"""Loads tokenizers through mlx-lm, which knows models' quirks, templates and tool parsers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_tokenizer as load_wrapped

from inference.backend.base.folders import as_load_failure, read_json
from inference.backend.compat.kimi_tokenizer import with_standard_tokenizer
from inference.backend.compat.tokenizer_internals import (
    find_vlm_tool_parser,
    restore_byte_level,
    unwrap_tokenizer,
)
from inference.processing.reply_format import (
    BARE_CALL,
    DEEPSEEK_SEPARATOR,
    GRANITE_CALLS,
    ReplyFormat,
)
from inference.processing.tokenizer import Tokenizer


def load_tokenizer(path: Path, *, trust_remote_code: bool) -> Tokenizer:
    with as_load_failure("The model's tokenizer"):
        with with_standard_tokenizer(path, trust_remote_code) as folder:
            options = {"trust_remote_code": trust_remote_code, **_processor_template_option(folder)}
            wrapped = load_wrapped(folder, options)
        hf_tokenizer = unwrap_tokenizer(wrapped)
        check_and_repair_tokenizer(hf_tokenizer, path)
        return Tokenizer(wrapped, hf_tokenizer, _detect_reply_format(wrapped))


def check_and_repair_tokenizer(tokenizer: Any, path: Path) -> None:
    """Rejects a transformers tokenizer with no vocabulary, and repairs one of the wrong class.

    With no vocabulary file, transformers silently makes a tokenizer of only the special tokens.
    """
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise ValueError("it has no vocabulary, such as a tokenizer.json")
    restore_byte_level(tokenizer, path / "tokenizer.json")


def _processor_template_option(path: Path) -> dict[str, Any]:
    """The `chat_template` option, for a model whose only template is in its processor's files."""
    own = read_json(path / "tokenizer_config.json").get("chat_template")
    if own or (path / "chat_template.jinja").exists():
        return {}
    files = (read_json(path / name) for name in ("chat_template.json", "processor_config.json"))
    return next(
        ({"chat_template": f["chat_template"]} for f in files if f.get("chat_template")), {}
    )


def _detect_reply_format(wrapped: Any) -> ReplyFormat:
    """The model's reasoning and tool-call markers: mlx-lm's, then ringlet's own, then mlx-vlm's."""
    template = str(wrapped.chat_template)
    reply_format = ReplyFormat(
        thinks="<think>" in template, ignored_markers=tuple(wrapped.structural_markers)
    )
    if wrapped.has_thinking:
        start, end = wrapped.think_start, wrapped.think_end
        reply_format = replace(reply_format, thinks=True, think_start=start, think_end=end)
    if wrapped.has_tool_calling:
        start, end = wrapped.tool_call_start, wrapped.tool_call_end
        return replace(reply_format, call_start=start, call_end=end, parse=wrapped.tool_parser)
    if "<|python_tag|>" in template or '"parameters": dictionary of argument' in template:
        return replace(
            reply_format, call_start=BARE_CALL, call_end="", ignored_markers=("<|python_tag|>",)
        )
    if DEEPSEEK_SEPARATOR in template:
        return reply_format.as_deepseek()
    if GRANITE_CALLS in template:
        return replace(reply_format, call_start=GRANITE_CALLS, call_end="")
    if "tool" not in template and "<|channel|>" not in template:
        return reply_format
    if not (parser := find_vlm_tool_parser(wrapped.chat_template)):
        return reply_format
    reply_format = replace(
        reply_format, call_start=parser.call_start, call_end=parser.call_end, parse=parser.parse
    )
    return reply_format.as_harmony() if parser.name == "harmony" else reply_format
