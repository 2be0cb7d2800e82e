"""A request's way from the API to a pipeline's head, and back.

- ingress: turns a request into engine requests, and their outputs into events.
- router: chooses the replica for each request.
- failover: replays a request on a new pipeline when its own is lost or too small.
- tracking: lists and cancels requests, and follows their progress.
- relay: has another node serve a request, when this one cannot store the tokenizer.
- batches: splits the inputs of an embedding or reranking request into short jobs.
- services: builds and runs all of one node's cluster services.

It may import inference, and node's base, cluster, settings, models, memory, workers and placement.
"""
