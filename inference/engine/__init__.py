"""The loops that drive a pipeline.

- head: the Engine, which schedules steps, runs them and records their tokens.
- stage: the loop of every other stage, and what both loops ask of a loaded shard.
- diffusion: the engine of a diffusion language model, which runs whole.
- stats: throughput, and where a step's time goes.

It imports core, scheduler, prefix_cache and spec_decode, and never MLX.
"""
