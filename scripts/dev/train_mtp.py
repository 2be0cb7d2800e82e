"""Train a small Qwen3.5 model and its MTP head on Python's standard library.

    uv run --with torch python -m scripts.dev.train_mtp FOLDER --seconds 120
    uv run --with torch python -m scripts.dev.train_mtp FOLDER --check

Training needs only PyTorch, tokenizers and safetensors. The defaults make 26 million parameters
and want a CUDA GPU. FOLDER becomes a text-only checkpoint with the head bundled, and also gets
prompts.json (from files that were held out) and training.json (the figures that are printed).
The model only continues text, so its chat template joins the messages and adds nothing.
"""

# PyTorch is not a dependency, so mypy sees no types for its decorators.
# mypy: allow-untyped-decorators
# ruff: noqa: E402
import time

STARTED = time.monotonic()  # Importing PyTorch can take a good part of --seconds.

import argparse
import json
import sys
import sysconfig
import zlib
from dataclasses import replace
from pathlib import Path

import torch  # type: ignore[import-not-found, unused-ignore]
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from torch.nn import functional  # type: ignore[import-not-found, unused-ignore]

from scripts.dev.mtp_model import DEPTH, TARGET, Config, Model, initial_weights, text_config

END, END_TOKEN = "<|endoftext|>", 0
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# Qwen's rule for where a token may begin.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
HELD_OUT_ONE_IN = 20
DROPOUT, HEAD_LOSS_WEIGHT = 0.1, 0.3  # The weight is for each depth.
GPU_BYTES = 10.5e9
TOLERANCE = 2e-3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def elapsed() -> float:
    return time.monotonic() - STARTED


def log(message: str) -> None:
    print(f"{elapsed():5.1f} s  {message}", flush=True)


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def read_library(limit: int | None) -> tuple[dict[str, str], dict[str, str]]:
    """The text of each file to train on, and of each file held out, by its relative path."""
    root = Path(sysconfig.get_path("stdlib"))
    names = [path.relative_to(root) for path in sorted(root.rglob("*.py")) if path.is_file()]
    training, held_out = dict[str, str](), dict[str, str]()
    for name in [name for name in names if SKIPPED.isdisjoint(name.parts)][:limit]:
        files = training if zlib.crc32(name.as_posix().encode()) % HELD_OUT_ONE_IN else held_out
        files[name.as_posix()] = (root / name).read_text("utf-8", "replace")
    return training, held_out


def train_tokenizer(texts: list[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    to_words = pre_tokenizers.Split(Regex(WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([to_words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def encode(tokenizer: Tokenizer, files: dict[str, str]) -> Tensor:
    encodings = tokenizer.encode_batch_fast(list(files.values()))
    return torch.tensor([t for each in encodings for t in (*each.ids, END_TOKEN)], device=DEVICE)


def choose_prompts(tokenizer: Tokenizer, files: dict[str, str], length: int) -> dict[str, Tensor]:
    """`length` tokens from the middle of each file that is long enough, past its licence."""
    encoded = {name: tokenizer.encode(text[len(text) // 2 :]).ids for name, text in files.items()}
    return {name: torch.tensor(ids[:length]) for name, ids in encoded.items() if ids[length:]}


def losses(model: Model, windows: Tensor) -> tuple[Tensor, Tensor]:
    """The target's loss on the text, and the head's on the target's own distribution.

    A draft is accepted when it matches the target, whatever the text says.
    """
    tokens = windows[:, :-1]
    hidden = model.hidden(tokens)
    logprobs = model.logits(hidden).float().log_softmax(-1)
    wanted = logprobs.detach().exp()
    head = [
        -(model.logits(draft[:, :-depth]).float().log_softmax(-1) * wanted[:, depth:]).sum(-1)
        for depth, draft in enumerate(model.drafts(tokens, hidden), 1)
    ]
    target = functional.nll_loss(logprobs.flatten(0, 1), windows[:, 1:].flatten())
    return target, torch.stack([each.mean() for each in head])


@torch.no_grad()
def held_out_loss(model: Model, windows: Tensor) -> float:
    total = 0.0
    for batch in windows.split(8):
        with mixed_precision():
            logits = model.logits(model.hidden(batch[:, :-1])).flatten(0, 1).float()
        total += len(batch) * functional.cross_entropy(logits, batch[:, 1:].flatten()).item()
    return round(total / len(windows), 3)


def train(model: Model, text: Tensor, held_out: Tensor, args: argparse.Namespace) -> Config:
    """Train until the time or the epochs run out, with the learning rate falling to 0 by then."""
    weights = [weight.requires_grad_() for weight in model.weights.values()]
    groups = [
        {"params": [weight for weight in weights if weight.ndim == 2], "weight_decay": 0.2},
        {"params": [weight for weight in weights if weight.ndim != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    windows, batch = text.unfold(0, args.context + 1, 1), args.batch
    begin, end = elapsed(), 0.92 * args.seconds  # The rest is for saving and measuring.
    steps, epochs, next_report = 0, 0.0, 0.0
    while (now := elapsed()) < end and epochs < args.epochs:
        progress = max((now - begin) / (end - begin), epochs / args.epochs)
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * min((steps + 1) / 50, 1, (1 - progress) / 0.7)
        optimizer.zero_grad()
        try:
            chosen = windows[torch.randint(len(windows), (batch,), device=DEVICE)]
            with mixed_precision():
                target, head = losses(replace(model, dropout=DROPOUT), chosen)
            (target + HEAD_LOSS_WEIGHT * head.sum()).backward()
            if torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                optimizer.step()
        except torch.OutOfMemoryError:
            if batch == 1:
                raise
            target = head = torch.zeros(())  # Frees what the failed step's graph holds.
            batch = batch * 3 // 4
            log(f"out of memory: the batch is now {batch}")
            continue
        steps, epochs = steps + 1, epochs + batch * args.context / len(text)
        if progress >= next_report:
            next_report = progress + 0.1
            log(
                f"step {steps}, epoch {epochs:.1f}: loss {target.item():.3f}, "
                f"head {head.mean().item():.3f}, held out {held_out_loss(model, held_out[::8])}"
            )
    return {"steps": steps, "epochs": round(epochs, 2)}


@torch.no_grad()
def acceptance(model: Model, texts: Tensor, start: int = 0) -> list[float]:
    """How often the head's greedy token is the target's, at each depth, from row `start` on.

    A row counts at a depth only if its earlier drafts were accepted and are what the text says.
    """
    counts = torch.zeros(DEPTH, 2, device=DEVICE)
    rows = slice(start, -DEPTH - 1)
    for tokens in texts.split(8):
        with mixed_precision():
            hidden = model.hidden(tokens)
            greedy = model.logits(hidden).argmax(-1)
            drafts = [model.logits(each).argmax(-1) for each in model.drafts(tokens, hidden)]
        counted = torch.ones_like(tokens, dtype=torch.bool)
        for depth, draft in enumerate(drafts, 1):
            accepted = counted & (draft == greedy.roll(-depth, 1))
            counts[depth - 1] += torch.stack([accepted[:, rows].sum(), counted[:, rows].sum()])
            counted = accepted & (draft == tokens.roll(-depth - 1, 1))
    return [round(right / max(total, 1), 3) for right, total in counts.tolist()]


@torch.no_grad()
def continue_greedily(model: Model, tokens: Tensor, count: int, deadline: float) -> Tensor:
    for _ in range(count):
        if elapsed() > deadline:
            break
        with mixed_precision():
            tokens = torch.cat([tokens, model.logits(model.hidden(tokens)[:, -1:]).argmax(-1)], 1)
    return tokens


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def save(folder: Path, model: Model, tokenizer: Tokenizer) -> None:
    weights = {name: weight.detach().cpu() for name, weight in model.weights.items()}
    if "linear_attention" not in model.config["layer_types"]:
        # mlx-lm knows Qwen's norms by the convolutions beside them. With none, the target's
        # tensors must have MLX's names and norms.
        for name in [name for name in weights if name.startswith(TARGET)]:
            weight = weights.pop(name)
            weights[name.replace(TARGET, "language_model.model")] = weight + (weight.ndim == 1)
    weights = {name: weight.bfloat16() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    end = {"eos_token_id": END_TOKEN}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": model.config | end,
    }
    write_json(folder / "config.json", config | end)
    write_json(folder / "generation_config.json", end)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": CHAT_TEMPLATE})


def load(folder: Path) -> Model:
    weights = {}
    for name, weight in load_file(folder / "model.safetensors", DEVICE).items():
        is_mlx_norm = name.startswith("language_model.") and weight.ndim == 1
        weights[name.replace("language_model.model", TARGET)] = weight.float() - int(is_mlx_norm)
    return Model(json.loads((folder / "config.json").read_text())["text_config"], weights)


@torch.no_grad()
def check(folder: Path) -> bool:
    """Whether mlx-lm's model and mlx-vlm's drafter give the trainer's logits, in float32."""
    import mlx.core as mx
    import mlx_lm
    from mlx_vlm.speculative.drafters import load_drafter

    target, tokenizer, *_ = mlx_lm.load(str(folder))
    drafter, _ = load_drafter(str(folder))
    model = load(folder)
    for each in (target, drafter):
        each.set_dtype(mx.float32)
    for name, weight in model.weights.items():
        if "norm" in name and "linear_attn" not in name:
            weight.copy_((weight + 1).bfloat16().float() - 1)  # MLX adds the one in bfloat16.

    prompts = json.loads((folder / "prompts.json").read_text())
    ids = tokenizer.encode("".join(prompts.values()))[:150]  # More than one chunk.
    tokens = torch.tensor([ids], device=DEVICE)
    hidden, row = model.hidden(tokens), len(ids) - DEPTH - 1
    ours = [model.logits(hidden), *(model.logits(x[:, row]) for x in model.drafts(tokens, hidden))]

    theirs = [target(mx.array([ids]))]

    def follow_text(logits: mx.array) -> mx.array:
        theirs.append(logits)
        return mx.array([[[*ids, END_TOKEN][row + len(theirs)]]])

    prompt = mx.array([ids[: row + 1]])
    states = target.model(prompt)
    drafter.reset(target)
    drafter.prefill_from_target_hidden(prompt, states, ids[row + 1], follow_text)
    drafter.draft_block(ids[row + 1], states[:, -1:], None, DEPTH + 1, follow_text)
    differences = [
        (a.cpu() - torch.tensor(b.tolist())).abs().max().item()
        for a, b in zip(ours, theirs, strict=True)
    ]
    log(f"largest difference in logits (target, then each depth): {differences}")
    return all(difference < TOLERANCE for difference in differences)


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    if DEVICE == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, GPU_BYTES / total))
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.enabled = False  # It plans anew for each shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
    training, held_out = read_library(args.files)
    tokenizer = train_tokenizer(list(training.values()), args.vocab)
    text, held_out_text = encode(tokenizer, training), encode(tokenizer, held_out)
    prompts = choose_prompts(tokenizer, held_out, args.context // 8)
    if not prompts or len(held_out_text) <= args.context:
        sys.exit("Too little text is held out: raise --files or lower --context.")
    windows = held_out_text.unfold(0, args.context + 1, args.context)
    windows = windows[:: len(windows) // (16 * args.batch) + 1]
    args.folder.mkdir(parents=True, exist_ok=True)
    texts = {name: tokenizer.decode(tokens.tolist()) for name, tokens in prompts.items()}
    write_json(args.folder / "prompts.json", texts)

    config = text_config(
        args.hidden, args.layers, args.interval, tokenizer.get_vocab_size(), args.context
    )
    model = Model(config, {name: w.to(DEVICE) for name, w in initial_weights(config).items()})
    figures: Config = {}

    def report(**more: object) -> None:
        figures.update(more)
        write_json(args.folder / "training.json", figures)
        log(json.dumps(more))

    report(parameters=sum(weight.numel() for weight in model.weights.values()), device=DEVICE)
    report(training_tokens=len(text), held_out_tokens=len(held_out_text), context=args.context)
    try:
        report(**train(model, text, windows, args))
    finally:
        save(args.folder, model, tokenizer)
    model = load(args.folder)
    report(held_out_loss=held_out_loss(model, windows))
    report(acceptance_on_held_out_text=acceptance(model, windows[:, :-1]))
    # A small model's greedy text tends to repeat itself, which raises this second figure.
    starts = torch.stack(list(prompts.values())).to(DEVICE)
    length = starts.shape[1]
    replies = continue_greedily(model, starts, 64, args.seconds - 1)
    if (count := replies.shape[1] - length) > DEPTH:
        report(acceptance_on_replies=acceptance(model, replies, length - 1), reply_tokens=count)
        report(first_reply=tokenizer.decode(replies[0, length:].tolist()))
    if DEVICE == "cuda":
        report(peak_gpu_bytes=torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--check", action="store_true", help="compare FOLDER's logits with MLX's; do not train")
    add("--seconds", type=float, default=120, help="wall time for the whole run")
    add("--epochs", type=float, default=10, help="stop sooner, since the library is small")
    add("--hidden", type=int, default=512, choices=range(128, 1025, 128))
    add("--layers", type=int, default=8)
    add("--interval", type=int, default=4, help="of full-attention layers; 1 for no linear ones")
    add("--vocab", type=int, default=4096)
    add("--context", type=int, default=1024, help="tokens in a training sequence")
    add("--batch", type=int, default=8)
    add("--learning-rate", type=float, default=1.5e-3)
    add("--files", type=int, help="read only this many files")
    arguments = parser.parse_args()
    if not 1 <= arguments.interval <= arguments.layers:
        parser.error("--interval must be from 1 to --layers")
    if arguments.check:
        sys.exit(not check(arguments.folder))
    main(arguments)
