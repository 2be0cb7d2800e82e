"""Helpers that scripts and tests share. They import nothing from the other script packages.

Models with random weights:
- `checkpoints`: writes a text model's weights and a byte-level tokenizer.
- `media_checkpoints`: tiny vision, embedding, reranking and audio models.
- `diffusion_checkpoints`: tiny diffusion language models.
- `adapters`: LoRA adapters for tiny models.
- `tiny_configs`: a tiny config for every architecture of mlx-lm and mlx-vlm.
- `shapes`: the larger models that benchmarks run.
- `flagships`: header-only checkpoints of large models. Run it to check their sizes.

Things to run them on:
- `local_ring`: a whole pipeline in one process.
- `servers`: a ringlet cluster or a library's server, on loopback.
- `loads`: timed HTTP requests to those servers, and tables of the results.
- `namespaces`, `slow_lan`: private networks, without and with a delay.
- `random_clusters`: inputs for the planner, and a brute-force planner to compare it with.

Scripts:
- `make_stubs`: regenerates the gRPC stubs.
- `train_mtp`: trains the small model of `mtp_model`, with its multi-token-prediction head.
"""
