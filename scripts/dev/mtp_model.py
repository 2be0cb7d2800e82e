"""Qwen3.5's text model and multi-token-prediction (MTP) head in PyTorch, for `train_mtp`.

These are plain functions over the tensors of a checkpoint, under their published names. They
differ from transformers' classes in having the head, which those leave out.
"""

from dataclasses import dataclass
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from torch import Tensor
from torch.nn import functional  # type: ignore[import-not-found, unused-ignore]

Config = dict[str, Any]

TARGET = "model.language_model"
DEPTH = 3  # Tokens that the head drafts in a row.
CHUNK = 128  # Tokens that the delta rule solves at once.
HEAD_DIM, ROTARY_DIM, ROPE_THETA = 64, 16, 10_000.0
LINEAR_KEY_DIM, LINEAR_VALUE_DIM, CONV_WIDTH = 64, 128, 4
EPS = 1e-6


def text_config(hidden: int, layers: int, interval: int, vocab: int, context: int) -> Config:
    """The `text_config` of a model in which every `interval`th layer has full attention."""
    return {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "hidden_act": "silu",
        "rms_norm_eps": EPS,
        "tie_word_embeddings": True,
        "max_position_embeddings": 4 * context,
        "num_hidden_layers": layers,
        "full_attention_interval": interval,
        "layer_types": [
            "linear_attention" if (index + 1) % interval else "full_attention"
            for index in range(layers)
        ],
        "num_attention_heads": hidden // HEAD_DIM,
        "num_key_value_heads": 2,
        "head_dim": HEAD_DIM,
        "attention_bias": False,
        "attn_output_gate": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": ROPE_THETA,
            "partial_rotary_factor": ROTARY_DIM / HEAD_DIM,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
        "linear_num_key_heads": hidden // LINEAR_VALUE_DIM,
        "linear_num_value_heads": hidden // LINEAR_VALUE_DIM,
        "linear_key_head_dim": LINEAR_KEY_DIM,
        "linear_value_head_dim": LINEAR_VALUE_DIM,
        "linear_conv_kernel_dim": CONV_WIDTH,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    }


def initial_weights(config: Config) -> dict[str, Tensor]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv, heads = config["num_key_value_heads"] * HEAD_DIM, config["linear_num_value_heads"]
    qkv = heads * (2 * LINEAR_KEY_DIM + LINEAR_VALUE_DIM)
    shapes: dict[str, tuple[int, ...]] = {
        f"{TARGET}.embed_tokens": (config["vocab_size"], hidden),
        f"{TARGET}.norm": (hidden,),
        "mtp.pre_fc_norm_embedding": (hidden,),
        "mtp.pre_fc_norm_hidden": (hidden,),
        "mtp.fc": (hidden, 2 * hidden),
        "mtp.norm": (hidden,),
    }
    weights = {}
    layers = {f"{TARGET}.layers.{i}": kind for i, kind in enumerate(config["layer_types"])}
    for layer, kind in (layers | {"mtp.layers.0": "full_attention"}).items():
        shapes[f"{layer}.input_layernorm"] = (hidden,)
        shapes[f"{layer}.post_attention_layernorm"] = (hidden,)
        shapes[f"{layer}.mlp.gate_proj"] = shapes[f"{layer}.mlp.up_proj"] = (inner, hidden)
        shapes[f"{layer}.mlp.down_proj"] = (hidden, inner)
        if kind == "full_attention":
            name = f"{layer}.self_attn"
            shapes[f"{name}.q_proj"] = (2 * hidden, hidden)
            shapes[f"{name}.k_proj"] = shapes[f"{name}.v_proj"] = (kv, hidden)
            shapes[f"{name}.o_proj"] = (hidden, hidden)
            shapes[f"{name}.q_norm"] = shapes[f"{name}.k_norm"] = (HEAD_DIM,)
        else:
            name = f"{layer}.linear_attn"
            shapes[f"{name}.in_proj_qkv"] = (qkv, hidden)
            shapes[f"{name}.in_proj_z"] = shapes[f"{name}.out_proj"] = (hidden, hidden)
            shapes[f"{name}.in_proj_a"] = shapes[f"{name}.in_proj_b"] = (heads, hidden)
            weights[f"{name}.conv1d.weight"] = torch.rand(qkv, 1, CONV_WIDTH) - 0.5
            weights[f"{name}.norm.weight"] = torch.ones(LINEAR_VALUE_DIM)
            weights[f"{name}.A_log"] = torch.zeros(heads)
            weights[f"{name}.dt_bias"] = torch.linspace(-5, -1, heads)  # Long to short memory.
    for name, shape in shapes.items():
        scale = 0.005 if name.endswith(("o_proj", "out_proj", "down_proj")) else 0.02
        weights[f"{name}.weight"] = scale * torch.randn(shape) if shape[1:] else torch.zeros(shape)
    return weights


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """The gated delta rule in its chunked form (arXiv:2412.06464).

    Inputs are float32 [batch, time, heads, width], and `log_decay` and `beta` have width 1.
    """
    batch, length, heads, _ = q.shape
    q, k, v, log_decay, beta = (
        functional.pad(x.transpose(1, 2), (0, 0, 0, -length % CHUNK)).reshape(
            batch * heads, -1, CHUNK, x.shape[-1]
        )
        for x in (q, k, v, log_decay, beta)
    )
    total = log_decay.cumsum(2)
    decay = (total - total.mT).tril().exp().tril()  # The upper half would overflow.
    fresh, recalled = torch.linalg.solve_triangular(
        (beta * k) @ k.mT * decay,
        beta * torch.cat([v, k * total.exp()], -1),
        upper=False,
        unitriangular=True,
    ).split([v.shape[-1], k.shape[-1]], -1)
    last = total[:, :, -1:]
    chunks = (x.unbind(1) for x in (fresh, recalled, (k * (last - total).exp()).mT, last.exp()))
    state = q.new_zeros(batch * heads, k.shape[-1], v.shape[-1])
    states, updates = [], []
    for values, reads, writes, kept in zip(*chunks, strict=True):
        states.append(state)
        updates.append(torch.baddbmm(values, reads, state, alpha=-1))
        state = torch.baddbmm(state * kept, writes, updates[-1])
    out = (q * total.exp()) @ torch.stack(states, 1) + (q @ k.mT * decay) @ torch.stack(updates, 1)
    return out.reshape(batch, heads, -1, v.shape[-1])[:, :, :length].transpose(1, 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b, rest = x.split([ROTARY_DIM // 2, ROTARY_DIM // 2, HEAD_DIM - ROTARY_DIM], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


@dataclass(frozen=True)
class Model:
    """A target model with its MTP head. Tokens are [batch, time]."""

    config: Config
    weights: dict[str, Tensor]
    dropout: float = 0.0

    def hidden(self, tokens: Tensor) -> Tensor:
        """The target's hidden states after its final norm, which is how the head takes them."""
        x = functional.dropout(self._embed(tokens), self.dropout)
        for index in range(self.config["num_hidden_layers"]):
            x = self._layer(f"{TARGET}.layers.{index}", x, [])
        return self._norm(f"{TARGET}.norm", x)

    def drafts(self, tokens: Tensor, hidden: Tensor) -> list[Tensor]:
        """The head's hidden states at each depth d from 1, where row i predicts token i + d + 1.

        Each depth is given the one before it, as in drafting. Its last d rows mean nothing.
        """
        depths = []
        cache: list[tuple[Tensor, Tensor]] = []
        for depth in range(1, DEPTH + 1):
            embedded = self._norm("mtp.pre_fc_norm_embedding", self._embed(tokens.roll(-depth, 1)))
            both = torch.cat([embedded, self._norm("mtp.pre_fc_norm_hidden", hidden)], -1)
            x = self._layer("mtp.layers.0", self._linear("mtp.fc", both).float(), cache)
            depths.append(hidden := self._norm("mtp.norm", x))
        return depths

    def logits(self, hidden: Tensor) -> Tensor:
        return self._linear(f"{TARGET}.embed_tokens", hidden)

    def _embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weights[f"{TARGET}.embed_tokens.weight"])

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        """Qwen3.5 stores these norms' weights less one."""
        return functional.rms_norm(x.float(), x.shape[-1:], 1 + self.weights[f"{name}.weight"], EPS)

    def _layer(self, name: str, x: Tensor, cache: list[tuple[Tensor, Tensor]]) -> Tensor:
        y = self._norm(f"{name}.input_layernorm", x)
        if f"{name}.linear_attn.A_log" in self.weights:
            y = self._linear_attention(f"{name}.linear_attn", y)
        else:
            y = self._attention(f"{name}.self_attn", y, cache)
        x = x + functional.dropout(y, self.dropout)
        y = self._norm(f"{name}.post_attention_layernorm", x)
        gate = functional.silu(self._linear(f"{name}.mlp.gate_proj", y))
        y = self._linear(f"{name}.mlp.down_proj", gate * self._linear(f"{name}.mlp.up_proj", y))
        return x + functional.dropout(y, self.dropout)

    def _attention(self, name: str, x: Tensor, cache: list[tuple[Tensor, Tensor]]) -> Tensor:
        """`cache` has the keys and values of the earlier depths, and gains this depth's.

        Row i attends to the first depth's rows up to i, and to row i of every later depth.
        """
        length, depth = x.shape[1], len(cache)
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        q, k, v = (
            self._linear(f"{name}.{part}_proj", x).unflatten(-1, (count, -1)).transpose(1, 2)
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        q, gate = q.chunk(2, -1)
        rates = ROPE_THETA ** (torch.arange(0, ROTARY_DIM, 2, device=x.device) / -ROTARY_DIM)
        angles = torch.arange(depth, depth + length, device=x.device)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        q = rotate(self._norm(f"{name}.q_norm", q), cos, sin).to(v.dtype)
        k = rotate(self._norm(f"{name}.k_norm", k), cos, sin).to(v.dtype)
        cache.append((k, v))
        k, v = (
            torch.cat(parts, 2).repeat_interleave(heads // kv_heads, 1)
            for parts in zip(*cache, strict=True)
        )
        mask = None
        if depth:
            rows = torch.arange(length, device=x.device)
            mask = torch.cat([rows[:, None] >= rows, *[rows[:, None] == rows] * depth], 1)
        out = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self._linear(f"{name}.o_proj", (out * gate.sigmoid()).transpose(1, 2).flatten(2))

    def _linear_attention(self, name: str, x: Tensor) -> Tensor:
        heads = self.config["linear_num_value_heads"]
        qkv, z, a, b = (self._linear(f"{name}.in_proj_{p}", x) for p in ("qkv", "z", "a", "b"))
        padded = functional.pad(qkv.mT, (CONV_WIDTH - 1, 0))
        qkv = functional.conv1d(padded, self.weights[f"{name}.conv1d.weight"], groups=qkv.shape[-1])
        widths = [heads * width for width in (LINEAR_KEY_DIM, LINEAR_KEY_DIM, LINEAR_VALUE_DIM)]
        parts = functional.silu(qkv).mT.contiguous().float().split(widths, -1)
        q, k, v = (part.unflatten(-1, (heads, -1)) for part in parts)
        with torch.autocast(x.device.type, enabled=False):
            q, k = (y * (y.square().sum(-1, keepdim=True) + EPS).rsqrt() for y in (q, k))
            step = functional.softplus(a.float() + self.weights[f"{name}.dt_bias"])
            log_decay = -self.weights[f"{name}.A_log"].exp() * step
            beta = b.float().sigmoid()
            out = delta_rule(q * LINEAR_KEY_DIM**-0.5, k, v, log_decay[..., None], beta[..., None])
            out = functional.rms_norm(out, out.shape[-1:], self.weights[f"{name}.norm.weight"], EPS)
        return self._linear(f"{name}.out_proj", out.flatten(2) * functional.silu(z))
