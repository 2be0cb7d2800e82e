"""Embedding models, pooled and normalized as their sentence-transformers files say."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from transformers import AutoTokenizer

from inference.backend.base.arrays import as_numpy
from inference.backend.base.folders import cast, read_json
from inference.backend.base.turns import load_weights, yield_between_blocks
from inference.backend.checkpoint.build import normalized_checkpoint
from inference.backend.checkpoint.tokenizers import check_and_repair_tokenizer
from inference.backend.compat.encoders import EmbeddingModel, NotAnEmbeddingModel, l2_normalize
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import Embed, JobResult
from inference.core.spec import Dtype
from inference.core.time_sharing import off_thread
from inference.processing.model_card import read_input_limit

# The steps in a sentence-transformers modules.json that can be run.
_MODULES = {"Transformer", "Pooling", "Dense", "Normalize"}


class Encoder:
    """A model that reads whole inputs at once, and its tokenizer. `load` reads the weights."""

    def __init__(
        self, model: Any, path: Path, dtype: Dtype | None, trust_remote_code: bool
    ) -> None:
        self.model = cast(model, dtype)
        self.tokenizer = off_thread(
            AutoTokenizer.from_pretrained, path, trust_remote_code=trust_remote_code
        )
        off_thread(check_and_repair_tokenizer, self.tokenizer, path)
        self.config = read_json(path / "config.json")
        self.limit = read_input_limit(path)  # The most tokens in one input.

    def load(self) -> None:
        load_weights(self.model)
        yield_between_blocks(self.model)

    def pad(self, rows: Sequence[Sequence[int]]) -> tuple[mx.array, mx.array]:
        """Tokens and their mask, each [batch, tokens]. Padding on the right keeps positions."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, self.tokenizer.pad_token_id or 0, np.int32)
        tokens[mask] = [token for row in rows for token in row]
        return mx.array(tokens), mx.array(mask.astype(np.int32))


def float32_rows(values: mx.array) -> tuple[bytes, ...]:
    """Each row of `values` [batch, size] as float32 bytes. Raises unless all are finite."""
    array = as_numpy(values.astype(mx.float32))
    if not np.isfinite(array).all():
        message = "The model computed NaN. Its weights are damaged, or need a wider --dtype."
        raise Failure(FailureKind.INTERNAL, message)
    return tuple(row.tobytes() for row in array)


def encoder_checkpoint(path: Path) -> AbstractContextManager[Path]:
    """A normalized checkpoint, with RoBERTa named XLM-RoBERTa: only their tokenizers differ."""
    is_roberta = read_json(path / "config.json").get("model_type") == "roberta"
    return (
        normalized_checkpoint(path, model_type="xlm-roberta")
        if is_roberta
        else normalized_checkpoint(path)
    )


class Embedder(Encoder):
    """Answers an Embed job with one vector for each input."""

    def __init__(self, path: Path, dtype: Dtype | None, trust_remote_code: bool) -> None:
        modules = _read_modules(path)
        with encoder_checkpoint(path) as folder:
            model_type = read_json(folder / "config.json").get("model_type")
            self._embedding_model = EmbeddingModel(folder, model_type)
        if "Dense" in modules and not self._embedding_model.has_projection:
            raise ValueError("its sentence-transformers step Dense has no MLX implementation")
        super().__init__(self._embedding_model.model, path, dtype, trust_remote_code)
        has_pooling = self._embedding_model.configure_pooling(path)
        self._normalizes = not (has_pooling and modules == {"Transformer", "Pooling"})
        self._vectors([(0, 0)])  # Builds only the graph, which shows whether the model embeds.

    def load(self) -> None:
        super().load()
        self(Embed(("warm up",)))

    def __call__(self, job: Embed) -> JobResult:
        rows, truncated = self._tokenize(job)
        vectors = self._vectors(rows)
        if job.dimensions:
            if job.dimensions > vectors.shape[1]:
                message = f"dimensions: this model has {vectors.shape[1]}, so ask for no more."
                raise Failure(FailureKind.INVALID, message, "dimensions")
            vectors = vectors[:, : job.dimensions].astype(mx.float32)
            vectors = l2_normalize(vectors) if self._normalizes else vectors
        return JobResult(
            float32_rows(vectors), sum(map(len, rows)), dict.fromkeys(truncated, self.limit)
        )

    def _vectors(self, rows: Sequence[Sequence[int]]) -> mx.array:
        """The lazy vectors [batch, hidden] for rows of tokens."""
        tokens, mask = self.pad(rows)
        try:
            vectors: mx.array = self._embedding_model.embed(
                tokens, mask, normalize=self._normalizes
            )
        except NotAnEmbeddingModel as error:
            family = self.config.get("model_type")
            raise ValueError(f"its architecture, {family}, makes no embeddings in MLX") from error
        if vectors.ndim != 2:
            raise ValueError("it gives a vector for each token, not one for each input")
        return vectors

    def _tokenize(self, job: Embed) -> tuple[list[Sequence[int]], list[int]]:
        """Each input's tokens, and the indices of the inputs that were truncated.

        A job holds texts or token arrays, never both.
        """
        rows: list[Sequence[int]] = [row[: self.limit] for row in job.inputs if type(row) is tuple]
        if rows:
            overlong = [len(row) > self.limit for row in job.inputs]
        else:
            batch = self.tokenizer(list(job.inputs), truncation=True, max_length=self.limit)
            rows, overlong = batch["input_ids"], [bool(e.overflowing) for e in batch.encodings]
        size = self.config.get("vocab_size") or len(self.tokenizer)
        if not all(row and min(row) >= 0 and max(row) < size for row in rows):
            message = f"input: each needs tokens, and this model's ids are 0 to {size - 1}."
            raise Failure(FailureKind.INVALID, message, "input")
        return rows, [index for index, is_long in enumerate(overlong) if is_long]


def _read_modules(path: Path) -> set[str]:
    """The model's sentence-transformers steps. Raises for one that mlx-vlm would silently skip."""
    steps = {module["type"].split(".")[-1] for module in read_json(path / "modules.json")}
    for kind in steps:
        if kind not in _MODULES:
            raise ValueError(f"its sentence-transformers step {kind} has no MLX implementation")
    return steps
