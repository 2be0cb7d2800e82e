"""The ringlet program, which joins `inference` and `networking` into one server.

Each entry imports only those above it:

- base: options, the home folder, macOS calls and small utilities
- cluster: typed messages, RPC and this node's view of the cluster, and its keys
- settings: the settings and model names that the cluster shares
- models: the model registry, the local store, downloads and updates
- memory: leases on this node's memory, and eviction
- workers: the pipeline stages and tensor ranks that run on this node
- placement: measurements, and plans for where a model's layers go
- serving: ingress, routing and failover of requests
- api: the HTTP server and its dialects
- app: starting and stopping a node
- cli: the commands
- launcher: the entry points
"""
