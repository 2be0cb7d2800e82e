"""Deciding which nodes run a model, and starting it there.

- placer: `Placer`, which finds a model's pipeline or has one planned, leased and started
- planner: gathers the cluster's state for the policy, and turns its plan into a `PipelineSpec`
- starter: leases a plan's memory and starts its head, planning around nodes that cannot load
- head_dropping: has loaded models drop their draft heads to make room for another
- load_queue: the loads that wait for busy models to make room
- replicas: `ReplicaDirectory`, which knows each model's replicas, their load and their prefixes
- autoscaler: adds replicas under load, and unloads idle ones
- shared_prefill: has other nodes help a model's copy with long prompts
- policy/: the decisions, as pure functions
- profiler: measures each device's speed and each link's bandwidth
- tensor_mode, thunderbolt: gather what planning a tensor-parallel group needs
- reasons: explains a placement to users, and records loads in the cluster's history
- background: preloads pinned models, and moves idle ones when a node joins
- listing: where each model would run, for model lists and `node plan`
- hub_search: finds models on the Hub, and plans each from its headers
- offline: plans for hypothetical Macs, with no running node

Within `node`, this package may import base, cluster, settings, models, memory and workers.
"""
