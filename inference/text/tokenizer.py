"""A model's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from inference.failure import Failure, Kind
from inference.request import Chat, Tokens

REPLACEMENT = "\ufffd"

# Byte-level BPE spells printable bytes as themselves, and the rest, in order, from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, wrapped: Any) -> None:
        """`wrapped` is mlx-lm's TokenizerWrapper."""
        self._wrapped = wrapped
        self.size: int = len(wrapped)
        self.end_tokens: Tokens = tuple(wrapped.eos_token_ids)
        self._anchor = self.encode("a", add_special_tokens=False)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> Tokens:
        return tuple(self._wrapped.encode(text, add_special_tokens=add_special_tokens))

    def encode_chat(self, chat: Chat, arguments: Mapping[str, Any]) -> Tokens:
        if not self._wrapped.has_chat_template:
            message = "This model has no chat template. Send it text at /v1/completions."
            raise Failure(Kind.INVALID, message, "model")
        try:
            text = self._wrapped.apply_chat_template(
                [{"role": m.role, "content": m.content} for m in chat.messages],
                add_generation_prompt=True,
                tokenize=False,
                **arguments,
            )
        except TemplateError as error:
            message = f"The model's chat template refuses these messages: {error}"
            raise Failure(Kind.INVALID, message, "messages") from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        # Models pad their vocabularies with ids that spell nothing.
        known = [token for token in tokens if token < self.size]
        return str(self._wrapped.decode(known, clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> bytes:
        """The bytes that `token` spells, which may be part of a character."""
        # After another token, or SentencePiece would drop a leading space.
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
