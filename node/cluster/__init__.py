"""How nodes talk: typed RPC, the messages that it carries, and each node's view of the cluster.

- methods: declaring, answering and calling a method, over any byte transport.
- rpc: those calls between nodes, over gRPC.
- messages: the state that a node publishes, and the methods for placing and running pipelines.
- inventory: the part of that state which lists model files.
- load: how loaded a pipeline is, and how much of a prompt it has seen.
- requests: the state of a client's request, as nodes report it.
- events: the cluster's history, and what can be read from it.
- view: every live node's published state, and the history.
- history: sharing that history, and recording the nodes that join and leave.
- health: pure checks on links and executors.
- keys: the cluster key, its rotation, and rejoining when it or the network changes.
- api_keys: the named API keys that are valid, and their replication.

It may import inference, networking and node.base.
"""
