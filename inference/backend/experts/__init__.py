"""Runs a mixture of experts with only some of them in memory. docs/offload.md has the design.

selection  which bytes of the checkpoint make one expert's part of a weight
discovery  finds a model's expert blocks, and their sizes
reader     reads experts from the checkpoint on other threads
pool       the experts that are in memory, and the module that computes with them

Of the backend, this package may import `compat`, `base` and `checkpoint`.
"""
