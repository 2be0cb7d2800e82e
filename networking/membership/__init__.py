"""Who is in the cluster, as this node sees it.

- candidates: the addresses to dial, with their backoff
- rejected: the peers that cannot join, with the reason and the fix
- detector: tells a peer that is frozen or cut off from one that is slow to answer
- members: heartbeats, and the state that each member publishes
- endpoint: this node's peer server and mDNS announcement

It may import every other sub-package of `networking`.
"""
