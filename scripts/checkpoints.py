"""Model folders with random weights, for tests and benchmarks."""

import copy
import importlib
import json
from pathlib import Path
from typing import Any

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from inference.backend.values import is_float

Config = dict[str, Any]

END = "<|end|>"
END_TOKEN = 256
NEVER_END: dict[str, Any] = {"logit_bias": {str(END_TOKEN): -100}}  # Fields of a request.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_weights(
    folder: Path, config: Config, *, dtype: str = "float32", bits: int | None = None, seed: int = 0
) -> Path:
    def randomized(name: str, weight: mx.array) -> mx.array:
        if not is_float(weight) or name.endswith(".signs"):  # Signs must stay 1 or -1.
            return weight
        # Weights that start at zero would hide whole branches.
        return (weight + 0.02 * mx.random.normal(weight.shape)).astype(getattr(mx, dtype))

    mx.random.seed(seed)
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    model.update(tree_map_with_path(randomized, model.parameters()))
    if bits:
        model, config = quantize_model(model, config, group_size=64, bits=bits)
    weights = dict(tree_flatten(model.parameters()))
    for weight in weights.values():
        mx.eval(weight)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path, size: int = END_TOKEN + 1, end: int = END_TOKEN) -> None:
    """A token for each byte, the end token, and made-up words up to `size`. A letter is a token."""
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    names += [END if index == end else f"Ġw{index}" for index in range(len(names), size)]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
