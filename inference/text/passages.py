"""Which parts of a prompt sparse prefill may thin."""

from inference.request import Chat, Prompt, Span, Tokens, searchable
from inference.text.tokenizer import Tokenizer

EDGE = 2  # Tokens at each end of a message, which a template may trim or merge with its own.


def passages_in(prompt: Prompt, tokens: Tokens, tokenizer: Tokenizer) -> tuple[Span, ...]:
    """In a chat, the insides of its turns: no instruction, tool or mark of who is speaking.

    A message that the template has rewritten is not found, and so is read whole.
    """
    if not isinstance(prompt, Chat):
        return ((0, len(tokens)),)
    text, end, spans = searchable(tokens), len(tokens), []
    for message in reversed(prompt.messages):
        inside = tokenizer.encode(message.content, add_special_tokens=False)[EDGE:-EDGE]
        if inside and message.role != "system":
            start = text.rfind(searchable(inside), 0, end)
            if start >= 0:
                spans.append((start, start + len(inside)))
                end = start
    return tuple(reversed(spans))
