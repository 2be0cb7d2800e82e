"""Embeddings, pooled and normalised as the model's sentence-transformers files say."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.models.pooling import normalize_embeddings, pool_by_config, read_pooling_config
from transformers import AutoTokenizer

from inference.backend.folders import cast, read_json
from inference.failure import Failure, Kind
from inference.jobs import Embed, JobResult
from inference.spec import Dtype

MAX_TOKENS = 8192  # These models build a mask of this many squared.


class Encoder:
    """A model that reads whole inputs at once, and its tokenizer."""

    def __init__(self, model: Any, path: Path, dtype: Dtype | None, trust: bool) -> None:
        self.model = cast(model, dtype)
        mx.eval(model.parameters())
        self.tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust)
        self.config = read_json(path / "config.json")
        positions = self.config.get("max_position_embeddings", MAX_TOKENS)
        if "roberta" in self.config["model_type"]:
            positions -= 2  # Its positions begin after the padding token's.
        trained = read_json(path / "sentence_bert_config.json").get("max_seq_length")
        self.limit: int = min(MAX_TOKENS, positions, trained or self.tokenizer.model_max_length)

    def padded(self, rows: Sequence[Sequence[int]]) -> tuple[mx.array, mx.array]:
        """The tokens, padded on the right so that positions stay put, and their mask."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, self.tokenizer.pad_token_id or 0, np.int32)
        tokens[mask] = [token for row in rows for token in row]
        return mx.array(tokens), mx.array(mask.astype(np.int32))


def as_rows(values: mx.array) -> tuple[bytes, ...]:
    array = np.asarray(values.astype(mx.float32))
    if not np.isfinite(array).all():
        message = "The model computed NaN. Its weights are damaged, or need a wider --dtype."
        raise Failure(Kind.INTERNAL, message)
    return tuple(row.tobytes() for row in array)


class Embedder(Encoder):
    def __init__(self, path: Path, dtype: Dtype | None, trust: bool) -> None:
        super().__init__(load_embedding_model(path, lazy=True), path, dtype, trust)
        self.model.pooling_config = read_pooling_config(path)
        modules = {module["type"].split(".")[-1] for module in read_json(path / "modules.json")}
        # mlx-vlm always normalises.
        self._is_raw = bool(self.model.pooling_config) and modules == {"Transformer", "Pooling"}
        self(Embed(("warm up",)))

    def __call__(self, job: Embed) -> JobResult:
        rows, cut = self._tokenized(job)
        tokens, mask = self.padded(rows)
        output = self.model(tokens, attention_mask=mask)
        vectors = output.text_embeds
        if self._is_raw:
            vectors = pool_by_config(output.last_hidden_state, mask, self.model.pooling_config)
        if vectors.ndim != 2:
            raise ValueError("it gives a vector for each token, not one for each input")
        if job.dimensions:
            if job.dimensions > vectors.shape[1]:
                message = f"dimensions: this model has {vectors.shape[1]}, so ask for no more."
                raise Failure(Kind.INVALID, message, "dimensions")
            vectors = vectors[:, : job.dimensions].astype(mx.float32)
            vectors = vectors if self._is_raw else normalize_embeddings(vectors)
        return JobResult(as_rows(vectors), sum(map(len, rows)), dict.fromkeys(cut, self.limit))

    def _tokenized(self, job: Embed) -> tuple[list[Sequence[int]], list[int]]:
        """Also which inputs were too long. A job holds texts or token arrays, never both."""
        rows: list[Sequence[int]] = [row[: self.limit] for row in job.inputs if type(row) is tuple]
        if rows:
            overlong = [len(row) > self.limit for row in job.inputs]
        else:
            batch = self.tokenizer(list(job.inputs), truncation=True, max_length=self.limit)
            rows, overlong = batch["input_ids"], [bool(e.overflowing) for e in batch.encodings]
        size = self.config.get("vocab_size") or len(self.tokenizer)
        if not all(row and min(row) >= 0 and max(row) < size for row in rows):
            message = f"input: each needs tokens, and this model's ids are 0 to {size - 1}."
            raise Failure(Kind.INVALID, message, "input")
        return rows, [index for index, is_long in enumerate(overlong) if is_long]
