"""How fast the device works through weights, which is what a token's time consists of."""

import time

import mlx.core as mx

WIDTH = 4096
GPU_BYTES = 256 * 2**20  # More than any Mac's caches hold.
CPU_BYTES = 16 * 2**20
MATRICES, RUNS = 4, 4


def measure_speed(most_bytes: int) -> float:
    """Bytes a second: the best of a few runs, since whatever else is going on only slows one."""
    on_cpu = mx.default_device() == mx.cpu
    dtype, size = (mx.float32, CPU_BYTES) if on_cpu else (mx.float16, GPU_BYTES)
    rows = max(min(size, most_bytes) // (MATRICES * WIDTH * dtype.size), 1)
    weights = [mx.full((rows, WIDTH), index, dtype) for index in range(MATRICES)]
    vector = mx.zeros((1, WIDTH), dtype)
    mx.eval(weights, vector)
    speed = sum(w.nbytes for w in weights) / min(_seconds(vector, weights) for _ in range(RUNS))
    weights.clear()
    mx.clear_cache()
    mx.reset_peak_memory()
    return speed


def _seconds(vector: mx.array, weights: list[mx.array]) -> float:
    started = time.perf_counter()
    mx.eval([vector @ matrix.T for matrix in weights])
    return time.perf_counter() - started
