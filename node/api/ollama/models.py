"""Models and downloads, in the JSON that Ollama uses for them."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from inference.core.failures import Failure
from inference.core.spec import ModelKind
from inference.processing.infill import infill_layout
from inference.processing.input_processor import InputProcessor
from node.api.common.body import Json
from node.api.ollama.generation import NDJSON, error_body, json_line

VERSION = "0.13.0"  # Of Ollama's API. Clients decide from it which features to use.
NEVER = datetime(2300, 1, 1, tzinfo=UTC).timestamp()  # The expiry of a model that stays loaded.


def iso_time(timestamp: float) -> str:
    return datetime.fromtimestamp(min(timestamp, NEVER), UTC).isoformat()


def digest(model: str) -> str:
    """A stable stand-in for Ollama's digest: the hash of the model's id, not of its weights."""
    return hashlib.sha256(model.encode()).hexdigest()


def list_entry(model: str, size: int, modified: float) -> Json:
    """A model's entry in /api/tags or /api/ps. `size` is in bytes."""
    names = {"name": model, "model": model, "digest": digest(model)}
    return {**names, "modified_at": iso_time(modified), "size": size, "details": _details({})}


def show_reply(
    model: str,
    config: dict[str, Any],
    kind: ModelKind,
    context: int | None,
    processor: InputProcessor | None,
    modified: float,
) -> Json:
    """The reply of /api/show. `processor` is None for a model that does not generate."""
    details = _details(config)
    family = details["family"]
    capabilities = {
        "completion": bool(processor),
        "tools": bool(processor and processor.tokenizer.has_template),
        "insert": bool(processor and infill_layout(processor.tokenizer.added)),
        "thinking": bool(processor and processor.tokenizer.reply_format.thinks),
        "vision": kind is ModelKind.VISION,
        "embedding": kind is ModelKind.EMBEDDING,
    }
    info = {"general.architecture": family, "general.basename": model.rpartition("/")[2]}
    return {
        **dict.fromkeys(("modelfile", "parameters", "template"), ""),
        "modified_at": iso_time(modified),
        "details": details,
        "model_info": info | ({f"{family}.context_length": context} if context else {}),
        "capabilities": [name for name, has in capabilities.items() if has],
    }


def _details(config: dict[str, Any]) -> Json:
    family, bits = config.get("model_type", ""), (config.get("quantization") or {}).get("bits")
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": "",
        "quantization_level": f"Q{bits}" if bits else "",
    }


class PullWriter:
    """The `StreamWriter` for the progress of /api/pull."""

    stream_type = NDJSON

    def opening(self) -> str:
        return self.keep_alive()

    def keep_alive(self) -> str:
        return json_line({"status": "pulling manifest"})

    def frames(self, event: Json) -> str:
        return json_line(event)

    def failure_frames(self, failure: Failure) -> str:
        return json_line(error_body(failure))

    def streams_failure(self, failure: Failure) -> bool:
        return False
