"""The KV caches that one stage holds. Of the backend, this package imports `compat` and `base`.

sequence_caches  the caches of running sequences: batching them, and rewinding draft tokens
block_pool       the prefix cache's blocks in memory, and their offload to disk
quantization     quantized KV
packed_attention attention over quantized KV as it is stored

`compat.layer_caches` defines the terms: layer cache, cache index, part and plain part.
"""
