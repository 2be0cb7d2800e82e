"""Helpers that the whole backend shares. Of the backend, this package imports only `compat`.

arrays       flattens a layer's result into plain data and arrays
device       the device, its memory limits and its speed
folders      reads a model's folder, and words the errors of loading one
model_kinds  tells a model's kind from its files; imports no MLX
threads      scheduler hints for MLX's threads on Linux; imports no MLX
turns        lets other models run between a model's weights or blocks
"""
