"""Runs a mixture of experts with only some of them in memory. docs/offload.md has the design.

selection  which bytes of the checkpoint make one expert's part of a weight
discovery  finds a model's expert blocks, and their sizes
reader     reads experts from the checkpoint on other threads
slots      which experts of a block are in memory, and their arrays
pool       computes with those, and with the rest as they are read

Of the backend, this package may import `compat`, `base` and `checkpoint`.
"""
