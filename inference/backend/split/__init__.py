"""Pipeline parallelism for unmodified models: running a range of their layers on each stage.

trace          finds where a model can be cut, and what each layer depends on
forward        runs one range of layers
intermediates  serializes the tensors that pass between stages

Of the backend, this package may import `experts` and the layers below it.
"""
