"""Who holds the cluster's memory, and who must give it up.

- leases: one node's account of its own budget. Only that node grants leases on it.
- eviction: which models to evict, and whether a pipeline is idle enough for that.
- expert_pools: how much of a lease holds experts, when the rest of them stay on disk.
- pool: the memory of all nodes together, and the allocator that resizes a pipeline's leases.

It may import inference, node.base, node.cluster, node.settings and node.models.
"""
