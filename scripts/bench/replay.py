"""A model with random weights whose draft head is right at a given rate, and a node to run it.

The model has Llama 8B's shape, and its head is a real MTP layer of that shape, in Qwen3.5's layout.
Both do all their work. The model's embeddings outweigh its layers, so that its greedy reply is
known in advance however a step rounds: each token is STRIDE above the one before. The node replaces
the head's tokens with that reply's, and spoils some of them.

    python -m scripts.bench.replay PYTHON -m node start ...
"""

import json
import multiprocessing
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from inference.core.request import Tokens
from inference.spec_decode.proposers import DraftModelProposer, DraftRequest
from scripts.dev.shapes import SHAPES, make_model

SHAPE_NAMES = ("8b", "tiny")  # Their output heads are not their embeddings.
STRIDE = 1009  # A prime, so that a reply repeats no token.
EMBEDDING_SCALE = 100
NODE_PREFIX = (sys.executable, "-m", "scripts.bench.replay")  # For a NodeProcess.


def prompt_with(acceptance: float, length: int, shape: str) -> list[int]:
    """A random prompt. Its first token tells the node the percentage of draft tokens to keep."""
    tokens = range(256, SHAPES[shape][0]["vocab_size"])
    return [round(100 * acceptance), *random.sample(tokens, length - 1)]


def make_model_and_head(scratch: Path, shape: str, layers: int | None) -> tuple[Path, Path]:
    """Write the model and its head under `scratch`, and return their folders."""
    model, head = make_model(scratch, shape, layers=layers), scratch / "head"
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # So that this holds no GPU memory.
        pool.apply(_write, (model, head, shape))
    return model, head


def _write(model: Path, head: Path, shape: str) -> None:
    import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

    # isort: split
    import mlx.core as mx
    import numpy as np
    from mlx_vlm.speculative.drafters import qwen3_5_mtp

    from inference.backend.probe.capabilities import weights_of

    config, name = SHAPES[shape]
    dtype, hidden = getattr(mx, name), config["hidden_size"]
    unit = mx.random.normal((config["vocab_size"], hidden))
    replaced = {"model.embed_tokens.weight": unit * EMBEDDING_SCALE}
    replaced["lm_head.weight"] = mx.roll(unit, STRIDE, axis=0) / hidden**0.5
    with (model / "model.safetensors").open("r+b") as file:  # In place, as the file is large.
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        for tensor, weight in replaced.items():
            file.seek(8 + length + header[tensor]["data_offsets"][0])
            file.write(np.array(weight.astype(dtype).view(mx.uint8)).data)

    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    text: dict[str, Any] = {key: config[key] for key in (*sizes, "vocab_size", "rms_norm_eps")}
    text |= {"model_type": "qwen3_5_text", "num_hidden_layers": 1, "mtp_num_hidden_layers": 1}
    text |= {"head_dim": hidden // config["num_attention_heads"], "tie_word_embeddings": False}
    text |= {"max_position_embeddings": config["max_position_embeddings"]}
    # A head has no linear attention, but its config must have the keys.
    text |= {f"linear_num_{kind}_heads": 1 for kind in ("key", "value")}
    text |= {f"linear_{part}_dim": 32 for part in ("key_head", "value_head", "conv_kernel")}
    head_config = {"model_type": "qwen3_5_mtp", "text_config": text}
    drafter = qwen3_5_mtp.Model(qwen3_5_mtp.ModelConfig.from_dict(head_config))
    weights = {key: each.astype(dtype) for key, each in weights_of(drafter).items()}
    head.mkdir()
    mx.save_safetensors(str(head / "model.safetensors"), weights, {"format": "mlx"})
    (head / "config.json").write_text(json.dumps(head_config))


def replayed(request: DraftRequest, count: int, vocabulary: int) -> Tokens:
    """`count` tokens of the known reply, each of which is right with the prompt's probability."""
    last, sent = request.known[-1], len(request.draft_tokens)
    right = [(last + STRIDE * depth) % vocabulary for depth in range(sent + 1, sent + 1 + count)]
    acceptance = request.request.prompt[0] / 100
    return tuple(token if random.random() < acceptance else token ^ 1 for token in right)


def _run_node(arguments: list[str]) -> None:
    from node.launcher import ringlet

    draft = DraftModelProposer.draft
    models = Path(arguments[arguments.index("--model-dir") + 1])
    config = json.loads((models / "head" / "config.json").read_text())
    vocabulary = config["text_config"]["vocab_size"]

    async def replaying(self: DraftModelProposer, requests: Sequence[DraftRequest]) -> list[Tokens]:
        rows = zip(requests, await draft(self, requests), strict=True)
        return [replayed(request, len(tokens), vocabulary) for request, tokens in rows]

    sys.argv = ["node", *arguments[arguments.index("start") :]]
    with patch.object(DraftModelProposer, "draft", replaying):
        ringlet()


if __name__ == "__main__":
    _run_node(sys.argv[1:])
