"""The prefix cache: a prompt that begins as an earlier one did reuses that one's KV.

The head decides what is cached, and every stage mirrors it through a step's cache operations.

- index: the blocks' names, and the head's tree of the blocks in memory, with their eviction.
- manager: gives each sequence its longest cached prefix, and caches what it computes.
- disk: one node's blocks on disk.
- offloader: moves one stage's blocks between memory, the nodes' disks and other pipelines.

The arrays themselves are in inference.backend.kv_cache.block_pool. It imports core and scheduler.
"""
