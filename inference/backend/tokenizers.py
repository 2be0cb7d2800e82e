"""Loads tokenizers through mlx-lm, which knows models' quirks, templates and tool parsers."""

from pathlib import Path

from mlx_lm.utils import load_tokenizer as load_wrapped

from inference.failure import Failure, Kind
from inference.text.tokenizer import Tokenizer


def load_tokenizer(path: Path, *, trust_remote_code: bool) -> Tokenizer:
    try:
        return Tokenizer(load_wrapped(path, {"trust_remote_code": trust_remote_code}))
    except Exception as error:  # The libraries raise every type, Exception itself included.
        message = f"The model's tokenizer cannot be loaded: {error}"
        raise Failure(Kind.INVALID, message, "model", "model_unusable") from error
