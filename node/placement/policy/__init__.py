"""Placement decisions as pure functions: no I/O, clock or live object, so safe on any thread.

- rings: the cost model of a pipeline, and the search for the fastest ring of nodes
- plans: the best pipeline for a model in a given amount of memory
- tensor_groups: the best tensor-parallel group, and the links between its ranks
- admission: the choice between those plans, and the idle models to evict for it
- queueing: the order in which models that compete for memory are loaded
- scaling: how many replicas a model should have, and where a further one may be
- routing: which replica gets a request
- shared_prefill: whether other nodes help to prefill a prompt, and with which layers
- report: whether a model fits, with what context and speed

Within `node`, this package may import base, cluster and memory.
"""
