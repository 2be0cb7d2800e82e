"""The device that MLX runs on: preparing it, limiting and releasing its memory, and timing it."""

import ctypes
import gc
import logging
import platform
import secrets
import time
from contextlib import suppress
from importlib import metadata

import mlx.core as mx
import psutil

from inference.backend.base.threads import use_batch_scheduling
from inference.backend.compat.patches import avoid_cudnn_plans, lock_wired_limit, set_wired_limit
from inference.core.spec import Device, MemoryUse

log = logging.getLogger(__name__)

# The share of the budget that MLX may keep as freed buffers. It would otherwise keep them until
# memory runs out.
FREED_BUFFERS_SHARE = 0.05
# What is wired beyond the weights: a share of them, plus some bytes. See `wired_limit`.
WIRED_HEADROOM_SHARE = 0.05
WIRED_HEADROOM_BYTES = 2**30

# The matrices that `measure_speed` multiplies by: their width, total bytes and number.
WIDTH = 4096
GPU_BYTES = 256 * 2**20  # More than any Mac's caches hold.
CPU_BYTES = 16 * 2**20
MATRICES, RUNS = 4, 4
GPU_CHUNK, CPU_CHUNK = 512, 128  # The tokens with which it stands for a prefill.


def prepare_device() -> Device:
    """Tunes MLX for the default device, and describes it. Call this on the MLX thread."""
    device = _describe_device()
    if device.kind == "metal":
        lock_wired_limit()
    if device.kind == "cuda":
        avoid_cudnn_plans()
    if device.kind == "cpu":
        use_batch_scheduling()
    if device.kind == "cpu" and any(metadata.distributions(name="mlx-cuda-13")):
        log.warning(
            "MLX is on the CPU though its CUDA build is installed. If this machine has a GPU, "
            "the CPU build has overwritten it: reinstall the package mlx-cuda-13."
        )
    return device


def device_kind() -> str:
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def _describe_device() -> Device:
    if device_kind() == "cpu":
        return Device("cpu", platform.machine(), int(psutil.virtual_memory().total * 0.7))
    info = mx.device_info()
    name = str(info["device_name"])
    if device_kind() == "metal":
        return Device("metal", name, int(info["max_recommended_working_set_size"]))
    return Device("cuda", name, int(int(info["total_memory"]) * 0.9))


def wired_limit(weights: int, working_set: int) -> int:
    """How much to wire so that macOS pages none of `weights` out.

    MLX wires whichever buffers come first, in whole pages, so a limit of just the weights leaves
    some of them out. The headroom is small because wiring caches too risks kernel panics.
    """
    headroom = int(weights * WIRED_HEADROOM_SHARE) + WIRED_HEADROOM_BYTES
    return min(weights + headroom, working_set) if weights else 0


def limit_memory(budget: int, wired: int) -> None:
    """Caps MLX's cache of freed buffers, and wires memory for `wired` bytes of weights.

    `budget` is the node's memory budget in bytes. Call this before the weights load.
    """
    mx.set_cache_limit(int(budget * FREED_BUFFERS_SHARE))
    if mx.metal.is_available():
        mx.synchronize()
        mx.clear_cache()  # Or freed buffers would take the room that is meant for weights.
        # Before macOS 15 there is no wiring.
        with suppress(RuntimeError, ValueError):
            set_wired_limit(wired_limit(wired, _describe_device().memory))


def memory_use() -> MemoryUse:
    return MemoryUse(mx.get_active_memory(), mx.get_peak_memory())


def forget_random_draws() -> None:
    """Frees the global key's lazy graph, which grows with each weight that a constructor draws."""
    mx.random.seed(secrets.randbits(63))


def release_memory() -> None:
    """Returns the memory of closed models to the system."""
    gc.collect()  # A model with hooked layers is a reference cycle.
    forget_random_draws()
    mx.synchronize()
    mx.clear_cache()
    if platform.libc_ver()[0] == "glibc":  # glibc keeps freed pages until it is trimmed.
        ctypes.CDLL(None).malloc_trim(0)


def measure_speed(max_bytes: int, *, prefill: bool = False) -> float:
    """The bytes of weights a second that the device multiplies by, which sets its decode speed.

    With `prefill` it multiplies a chunk of tokens, and counts the bytes for each of them.
    It allocates at most about `max_bytes`, and takes the best of a few runs, since other work can
    only slow one.
    """
    on_cpu = mx.default_device() == mx.cpu
    dtype, size = (mx.float32, CPU_BYTES) if on_cpu else (mx.float16, GPU_BYTES)
    rows = max(min(size, max_bytes) // (MATRICES * WIDTH * dtype.size), 1)
    weights = [mx.full((rows, WIDTH), index, dtype) for index in range(MATRICES)]
    tokens = (CPU_CHUNK if on_cpu else GPU_CHUNK) if prefill else 1
    vector = mx.zeros((tokens, WIDTH), dtype)
    mx.eval(weights, vector)
    speed = sum(w.nbytes for w in weights) / min(
        _time_matmuls(vector, weights) for _ in range(RUNS)
    )
    weights.clear()
    mx.clear_cache()
    mx.reset_peak_memory()
    return speed * tokens


def _time_matmuls(vector: mx.array, weights: list[mx.array]) -> float:
    started = time.perf_counter()
    mx.eval([vector @ matrix.T for matrix in weights])
    return time.perf_counter() - started
