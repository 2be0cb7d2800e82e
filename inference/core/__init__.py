"""The types that every other package speaks. It imports nothing else of ringlet.

- request, outputs: what goes into the engine, and what comes out.
- step: what travels round the ring.
- spec: a pipeline, its stages and their shards.
- footprint: the memory that a model takes.
- jobs: work for embedding, reranking and audio models.
- adapters, diffusion: what a node asks of a stage with LoRA adapters, and of a diffusion model.
- failures: the one exception that users see.
- weight_files: which of a checkpoint's files are its weights.
- direct_io: reading files past the page cache.
- time_sharing: how models take turns on the MLX thread.
- concurrency: the executor of MLX's jobs, and small asyncio tools.
"""
