"""Tensor mode. MLX joins one group in a process's life, so each rank is a child of its node."""
