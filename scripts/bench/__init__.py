"""Benchmarks. Run one at a time, on an idle machine: `python -m scripts.bench.NAME --help`.

- `serving`: time to first token, throughput and memory, against mlx_lm.server.
- `tensor`: decode speed with tensor parallelism, against mlx_lm.server's.
- `links`: the cost of network delay and of more stages, and the gain from prompt lookup.
- `speculation`: decode speed with a draft head or a draft model. `replay` makes its GPU model.
- `crossing`: the time that a packet takes from one stage to the next.
- `pauses`: a reply's pause when a node freezes, and false alarms on a bad link.
- `prefix_cache`: time to first token with a cached prefix, and the cost of the disk tier.
- `kv`: memory, speed and perplexity of quantized KV.
- `offload`: speed, hit rate and memory with some experts on disk.
- `fairness`: the longest gap in a stream while another model loads and reads a prompt.
- `burst`: one key's time to first token while another sends 500 requests.
- `grammar`: the cost of constraining a reply to a JSON schema.
- `sparse_prefill`: the speed of sparse prefill, and whether it loses a fact in the prompt.
- `placement`: the planner's speed, and its plans against brute force.
- `store`: the cost of downloading, indexing and first loading a model's weights.
- `baseline_server`: mlx_lm.server as the other benchmarks start it.
"""
