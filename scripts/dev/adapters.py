"""Writes adapters with random weights for tiny models, and gives mlx-lm's replies with them."""

import json
from pathlib import Path
from typing import Any

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model

from inference.backend.base.arrays import is_float
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest


def write_adapter(
    folder: Path,
    base: Path,
    kind: str = "lora",
    *,
    layers: int = -1,
    keys: list[str] | None = None,
    seed: int = 0,
    noise: float = 0.05,
) -> Path:
    """Save what `mlx_lm.lora` would, with noise in place of training. Call on the MLX thread."""
    mx.random.seed(seed)
    model, _ = load_model(base)
    model.freeze()
    parameters: dict[str, Any] = {"rank": 4, "scale": 5.0, "dropout": 0.0, "keys": keys}
    if kind == "full":
        for layer in model.layers[-max(layers, 0) :]:
            layer.unfreeze()
    else:
        linear_to_lora_layers(model, layers, parameters, use_dora=kind == "dora")
    trained = {
        name: (w + noise * mx.random.normal(w.shape)).astype(w.dtype) if is_float(w) else w
        for name, w in dict(tree_flatten(model.trainable_parameters())).items()
    }
    config = {"model": str(base), "fine_tune_type": kind, "num_layers": layers}
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"lora_parameters": parameters})
    )
    return folder


def mlx_lm_reply(base: Path, adapter: Path | None, request: EngineRequest) -> list[OutputToken]:
    """mlx-lm's own greedy reply. Call on the MLX thread."""
    model, _ = load_model(base)
    if adapter:
        load_adapters(model, str(adapter)).eval()
    steps = generate_step(mx.array(request.prompt), model, max_tokens=request.max_tokens)
    return [OutputToken(token, logprobs[token].item()) for token, logprobs in steps]
