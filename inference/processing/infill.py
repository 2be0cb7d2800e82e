"""Fill-in-the-middle prompts, for code models whose vocabularies have the tokens for them."""

import re
from collections.abc import Mapping

from inference.core.failures import Failure, FailureKind
from inference.core.request import Infill, Tokens
from inference.processing.escaping import SEPARATOR, ControlTokenEscaper

# Each family's prompt: its tokens in order, with the places of the two texts.
_PREFIX, _SUFFIX = "{prefix}", "{suffix}"
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder, Granite
    ("<|code_prefix|>", _PREFIX, "<|code_suffix|>", _SUFFIX, "<|code_middle|>"),  # GLM
    (  # DeepSeek
        *("<\uff5cfim▁begin\uff5c>", _PREFIX, "<\uff5cfim▁hole\uff5c>"),
        *(_SUFFIX, "<\uff5cfim▁end\uff5c>"),
    ),
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
    ("<[fim-suffix]>", _SUFFIX, "<[fim-prefix]>", _PREFIX, "<[fim-middle]>"),  # Seed-Coder
)
# A middle ends as a file did in training, which is seldom with the token that ends a chat's turn.
_ENDS = re.compile(r"fim[_▁-]|end_?of_?text|file_sep|repo_name|<EOT>")


def infill_layout(added: Mapping[str, int]) -> tuple[str, ...] | None:
    """The prompt of the family whose tokens are among `added`, a tokenizer's added tokens."""
    fitting = (each for each in _LAYOUTS if set(each) - {_PREFIX, _SUFFIX} <= added.keys())
    return next(fitting, None)


def infill_text(infill: Infill, added: Mapping[str, int]) -> str:
    if not (layout := infill_layout(added)):
        message = "suffix: this model has no fill-in-the-middle tokens. Use a code model."
        raise Failure(FailureKind.INVALID, message, "suffix")
    escape = ControlTokenEscaper(set(layout) & added.keys()).escape_text
    texts = {_PREFIX: escape(infill.prefix), _SUFFIX: escape(infill.suffix)}
    return SEPARATOR.join(texts.get(part, part) for part in layout)


def infill_end_tokens(added: Mapping[str, int]) -> Tokens:
    return tuple(token for name, token in added.items() if _ENDS.search(name))
