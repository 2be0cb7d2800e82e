"""Models by id: which files the cluster uses for each, and how they get to this node.

- registry: `ModelRegistry`, through which the rest of the node describes, fetches and removes them
- describer: a model's kind and memory, from its configs and headers
- provisioner: gets the weights that a load or a pull needs, and removes them
- resolver: from the name in a request to a model's id, its settings and any adapter
- draft_resolver: which drafter a model is loaded with, and the memory that it takes
- draft_heads, sibling_heads: which draft head a model has, and fetching one that is published apart
- adapter_files: checks a LoRA adapter against its base, and fetches a stage's part of it
- catalog: the copies that all nodes announce, and which of them the cluster uses
- local_store: this node's copies, and the RPCs with which peers read them
- downloader: fetches missing manifests and weights from peers or the Hugging Face Hub
- updates: moves every node to a repo's newest commit
- transfers: those fetches' progress, failures and cancellation, and the locks that keep them apart
- states: whether a node has none, part or all of a model, for lists
- folder_comparison: whether a local folder can be loaded in place of a peer's
- disk_speed: how fast each node's disk reads a model
- hub_results: which results of a search of the Hub can be loaded
- suggestions: models to recommend to a cluster that has none
- storage/: the files on disk and on the Hub

A `ModelRevision` is one exact set of a model's files, named by a fingerprint that all nodes agree
on. A stamp is a cheap string that changes whenever a copy's files do. A `ModelManifest` is a model
without its weights.

Within `node`, this package may import base, cluster and settings.
"""
