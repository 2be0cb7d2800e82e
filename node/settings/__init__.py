"""Per-model settings, profiles, pins and aliases, kept in settings.toml and equal on every node.

- mistakes: the causes of lines that are not TOML
- schema: what can be set, and its validation
- names: from a name to a model, a profile and the tables of settings that apply
- ledger: a last-writer-wins map of all values, which is what nodes exchange
- document: parses settings.toml, and edits it without losing the user's comments
- store: reconciles settings.toml with the ledger on disk
- sync: `Settings`, which the rest of the node reads, and which replicates changes to peers

Within `node`, this package may import base and cluster.
"""
