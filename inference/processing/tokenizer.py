"""A model's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from inference.core.failures import Failure, FailureKind
from inference.core.request import Chat, MediaFile, Modality, Tokens
from inference.processing.chat_template import ChatTemplate
from inference.processing.escaping import SEPARATOR, ControlTokenEscaper
from inference.processing.multimodal import Mark, MultiModalProcessor
from inference.processing.reply_format import ReplyFormat

REPLACEMENT = "\ufffd"  # What bytes that are not a whole character decode to.
# These end a turn in every template that writes them, and conversions often leave them out of
# eos_token_id. Not so <|end|>, which in some templates only ends the reasoning.
_ENDS_OF_TURN = (
    *("<end_of_turn>", "<turn|>", "<|im_end|>", "<|eot_id|>"),
    *("<end_of_utterance>", "<|END_OF_TURN_TOKEN|>"),
)

# Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """Encodes text, decodes tokens and renders chats for one model."""

    def __init__(self, wrapped: Any, hf_tokenizer: Any, reply_format: ReplyFormat) -> None:
        """`wrapped` is mlx-lm's TokenizerWrapper around `hf_tokenizer`, which is transformers'."""
        self._wrapped, self.reply_format = wrapped, reply_format
        self._hf_tokenizer = hf_tokenizer
        # Set for a vision model, before any use.
        self.mm_processor: MultiModalProcessor | None = None
        self.size: int = len(wrapped)  # The number of token ids.
        self.added: dict[str, int] = wrapped.get_added_vocab()  # Added tokens' ids, by their text.
        self.end_tokens: Tokens = tuple(wrapped.eos_token_ids)
        if reply_format.harmony and reply_format.call_end in self.added:
            self.end_tokens += (self.added[reply_format.call_end],)
        turn_ends = (name for name in _ENDS_OF_TURN if name in str(wrapped.chat_template))
        self.end_tokens += tuple(self.added[name] for name in turn_ends if name in self.added)
        self._anchor = tuple(wrapped.encode("a", add_special_tokens=False))
        self._adds_bos = wrapped.encode("a")[:1] == [wrapped.bos_token_id]
        self._ll_tokenizers: dict[tuple[Tokens, int], Any] = {}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> Tokens:
        """The tokens of `text`. No token spans a SEPARATOR, and no second BOS token is added."""
        first, *others = text.split(SEPARATOR)
        tokens = list(self._wrapped.encode(first, add_special_tokens=add_special_tokens))
        if add_special_tokens and self._adds_bos and tokens[:1] == tokens[1:2]:
            tokens = tokens[1:]  # The text already began with a BOS token.
        for other in others:
            tokens += self.encode_continuation(other)
        return tuple(tokens)

    def encode_continuation(self, text: str) -> Tokens:
        """Encodes `text` as if after a line break, or SentencePiece would prepend a space."""
        encode = partial(self.encode, add_special_tokens=False)
        before, both = encode("\n"), encode(f"\n{text}")
        return both[len(before) :] if both[: len(before)] == before else encode(text)

    def render(self, chat: Chat, arguments: Mapping[str, Any]) -> tuple[str, list[MediaFile]]:
        """The prompt's text, and its media in order. `arguments` are the template's variables."""
        chat, source = self._escaper.escape_chat(chat), self._wrapped.chat_template
        if documents := arguments.get("documents"):
            arguments = {**arguments, "documents": self._escaper.escape_json(documents)}
        if "enable_thinking" in arguments and source and "enable_thinking" not in str(source):
            arguments = {"thinking": arguments["enable_thinking"], **arguments}  # DeepSeek's name.
        if not chat.continues:
            return self._template.render(chat, arguments)
        *earlier, reply_start = chat.messages
        text, media = self._template.render(replace(chat, messages=tuple(earlier)), arguments)
        if text.rstrip().endswith(self.reply_format.think_start):
            text += self.reply_format.think_end
        return text + self.reply_format.answer_start + reply_start.content, media

    @property
    def has_template(self) -> bool:
        return bool(
            self._wrapped.has_chat_template or (self.mm_processor and self.mm_processor.template)
        )

    @property
    def _marks(self) -> Mapping[Modality, Mark]:
        return self.mm_processor.marks if self.mm_processor else {}

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.has_template:
            message = "This model has no chat template. Send it text at /v1/completions."
            raise Failure(FailureKind.INVALID, message, "model")
        apply, mm_processor = self._wrapped.apply_chat_template, self.mm_processor
        if mm_processor and mm_processor.template:
            apply = partial(apply, chat_template=mm_processor.template)
        needs_parts = bool(mm_processor and mm_processor.needs_parts)
        return ChatTemplate(apply, self.reply_format, needs_parts=needs_parts, marks=self._marks)

    @cached_property
    def _escaper(self) -> ControlTokenEscaper:
        """Escapes all but the reasoning and tool-call markers, which clients may write."""
        reply_format, entries = self.reply_format, self._wrapped.added_tokens_decoder.values()
        control_tokens = {
            entry.content for entry in entries if entry.special and entry.content.strip()
        }
        if not reply_format.harmony:
            control_tokens -= {
                reply_format.think_start,
                reply_format.think_end,
                reply_format.call_start,
                reply_format.call_end,
            }
        return ControlTokenEscaper(control_tokens | {mark.text for mark in self._marks.values()})

    def llguidance_tokenizer(self, end_tokens: Tokens, vocabulary: int) -> Any:
        """llguidance's LLTokenizer for this vocabulary. It is cached: building takes a second."""
        from llguidance.hf import from_tokenizer  # It imports transformers, which is slow.

        size = max(vocabulary, self.size)
        key = (end_tokens, size)
        if key not in self._ll_tokenizers:
            try:
                self._ll_tokenizers[key] = from_tokenizer(
                    self._hf_tokenizer, size, list(end_tokens) or None
                )
            except ValueError as error:
                message = f"This model's tokenizer cannot follow a schema or force a call: {error}."
                raise Failure(FailureKind.INVALID, message, "model") from error
        return self._ll_tokenizers[key]

    def is_end_token(self, token: int) -> bool:
        """Whether `token` is a control token whose name says that it ends something."""
        name = self.decode([token]) if token >= 0 else ""
        return name in self.added and bool(re.search("end|eo[stm]|/s>", name, re.IGNORECASE))

    def split_at_added(self, text: str) -> list[str]:
        """`text` split into added tokens and the text between them."""
        present = sorted((name for name in self.added if name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return list(filter(None, parts))

    def prompt_tail(self, prompt: Tokens) -> str:
        """The text of a prompt's last tokens: enough to hold any marker that it ends with."""
        return self.decode(prompt[-40:])

    def decode(self, tokens: Sequence[int]) -> str:
        # Models pad their vocabularies with ids that have no text.
        known = [token for token in tokens if token < self.size]
        return str(self._wrapped.decode(known, clean_up_tokenization_spaces=False))

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token, which may be only part of a character."""
        # Decoded after another token, or SentencePiece would drop its leading space.
        text = self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor))
        if REPLACEMENT in text:
            name = self._wrapped.convert_ids_to_tokens(token)
            if isinstance(name, bytes):
                return name
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()
