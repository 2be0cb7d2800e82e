"""Check that adapters saved by PEFT give PyTorch's tokens and logprobs, or are refused.

    uv run --with torch --with peft python -m scripts.check.peft_parity [NAME ...]

PEFT saves an adapter with random weights for a tiny random model, once for each variant below. A
node's engine then decodes with it, split in two stages.
"""

import argparse
import asyncio
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from inference.backend.gateway import Backend
from inference.core.adapters import AdapterRevision
from inference.core.failures import Failure
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest, SamplingParams
from inference.scheduler.scheduler import SchedulerConfig
from scripts.check.architectures import Mismatch, compare
from scripts.check.transformers_parity import BASE
from scripts.dev.local_ring import local_ring

ADAPTER = AdapterRevision("adapter", "1")
REQUEST = EngineRequest(tuple(range(3, 40)), 6, SamplingParams(temperature=0), adapter=ADAPTER)
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DOWN = ["mlp.experts.down_proj"]
TIES = {"ensure_weight_tying": True}
# By name: the model's type, its config, and PEFT's. Those named "refused ..." must be.
VARIANTS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "plain": ("llama", TIED, {}),
    "rslora": ("qwen3", {"head_dim": 16}, {"use_rslora": True}),
    "patterns": (
        "llama",
        {},
        {"rank_pattern": {r"1\.mlp\.up_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    ),
    "some layers": ("mistral", {}, {"target_modules": ["q_proj"], "layers_to_transform": [3]}),
    "dora": ("qwen2", {}, {"use_dora": True}),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "lora_bias": ("qwen2", {}, {"lora_bias": True, "target_modules": ["v_proj"]}),
    "fused": ("phi3", {}, {}),
    "conv1d": ("gpt2", {}, {"fan_in_fan_out": True}),
    "embeddings": ("llama", UNTIED, {"target_modules": ENDS}),
    "scaled embedding": ("gemma2", {"head_dim": 16}, {"target_modules": ENDS[:1]}),
    "tied embedding": ("llama", TIED, {"target_modules": ENDS[:1]}),
    "tied head": ("llama", TIED, {"target_modules": ENDS[1:]}),
    "tied dora": ("llama", TIED, {"target_modules": ENDS, "use_dora": True}),
    "kept tied": ("llama", TIED, {"target_modules": ENDS[:1]} | TIES),
    "saved": ("llama", UNTIED, {"modules_to_save": ENDS}),
    "saved embedding": ("llama", TIED, {"modules_to_save": ENDS[:1]}),
    "saved head": ("llama", TIED, {"modules_to_save": ENDS[1:]}),
    "saved and kept tied": ("llama", TIED, {"modules_to_save": ENDS[:1]} | TIES),
    "attention of experts": ("mixtral", {}, {"target_modules": ["q_proj", "v_proj"]}),
    "fused experts": ("mixtral", {}, {}),
    "experts' outputs": ("qwen3_moe", EXPERTS, {"target_modules": [], "target_parameters": DOWN}),
    "experts' inputs": ("qwen3_moe", EXPERTS, {"target_modules": ["gate_proj", "up_proj"]}),
    "refused norm": ("llama", {}, {"modules_to_save": ["norm"]}),
    "refused pissa": ("llama", {}, {"init_lora_weights": "pissa"}),
    "refused tokens": ("llama", {}, {"trainable_token_indices": [4, 5]}),
}


def save_and_decode(name: str, folder: Path) -> list[OutputToken]:
    """Save a variant's base and adapter in `folder`, and return PyTorch's greedy reply."""
    model_type, config, options = VARIANTS[name]
    torch.manual_seed(0)
    sizes = BASE | {"initializer_range": 0.1} | config
    base = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes)
    )
    base.save_pretrained(folder / "base")
    lora = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(base, peft.LoraConfig(**lora | options)).eval()
    tokens, reply = list(REQUEST.prompt), []
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.05 * torch.randn_like(weight)
        model.save_pretrained(folder / "adapter")
        for _ in range(REQUEST.max_tokens):
            best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(int(best.indices))
            reply.append(OutputToken(tokens[-1], float(best.values)))
    return reply


async def check(backend: Backend, name: str, folder: Path) -> str:
    expected, base, adapter = save_and_decode(name, folder), folder / "base", folder / "adapter"
    try:
        await backend.check_adapter(base, adapter, "It")
    except Failure as failure:
        return f"{'ok' if name.startswith('refused') else 'FAILED'}: {failure}"
    async with local_ring(backend, base, (0, 2, 4), SchedulerConfig()) as ring:
        for shard in ring.shards:
            await backend.executor.run(shard.adapters.load, ADAPTER.key, adapter)
        reply = await ring.reply(REQUEST)
    try:
        compare(reply, expected, "from PyTorch's")
    except Mismatch as mismatch:
        return f"FAILED: {mismatch}"
    return "FAILED: it was not refused" if name.startswith("refused") else "ok"


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(VARIANTS))
    names, backend, failures = parser.parse_args().names or VARIANTS, Backend(), 0
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    await backend.start()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            outcome = await check(backend, name, Path(folder))
        failures += outcome.startswith("FAILED")
        print(f"{name:22} {outcome}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
