"""Model files on disk and on the Hub. All I/O here blocks, so callers run it on a thread.

- files: which files of a folder or repo belong to the model
- pieces: a safetensors file as byte ranges, the unit of fetching and checksumming
- manifest: a model's small files and safetensors headers
- folders: read-only models in a --model-dir or the Hugging Face cache
- skipped: what in a --model-dir is passed over, and why
- entry, store: one revision that this node has fetched, and the directory of all of them
- reuse: the files that a new commit shares with an older one
- hub: downloads from the Hugging Face Hub

Within `node`, this package may import base and cluster, and nothing else of `node.models`.
"""
