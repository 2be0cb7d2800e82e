"""The device and its memory."""

import ctypes
import gc
import logging
import platform
import secrets
from contextlib import suppress
from importlib import metadata

import mlx.core as mx
import psutil

from inference.backend.attention import avoid_plans
from inference.backend.threads import wait_for_turns
from inference.spec import Device, MemoryUse

log = logging.getLogger(__name__)

# MLX would otherwise keep freed buffers until memory runs out.
FREED_BUFFERS_SHARE = 0.05


def prepare_device() -> Device:
    device = _describe()
    if device.kind == "cuda":
        avoid_plans()
    if device.kind == "cpu":
        wait_for_turns()
    if device.kind == "cpu" and any(metadata.distributions(name="mlx-cuda-13")):
        log.warning(
            "MLX is on the CPU though its CUDA build is installed. If this machine has a GPU, "
            "the CPU build has overwritten it: reinstall the package mlx-cuda-13."
        )
    return device


def _describe() -> Device:
    if mx.default_device() == mx.cpu:
        return Device("cpu", platform.machine(), int(psutil.virtual_memory().total * 0.7))
    info = mx.device_info()
    name = str(info["device_name"])
    if mx.metal.is_available():
        return Device("metal", name, int(info["max_recommended_working_set_size"]))
    return Device("cuda", name, int(int(info["total_memory"]) * 0.9))


def limit_memory(budget: int, wired: int) -> None:
    """Wiring keeps macOS from paging weights out; wiring more than them risks kernel panics."""
    mx.set_cache_limit(int(budget * FREED_BUFFERS_SHARE))
    if mx.metal.is_available():
        mx.synchronize()
        # Before macOS 15 there is no wiring.
        with suppress(RuntimeError, ValueError):
            mx.set_wired_limit(min(wired, _describe().memory))


def memory_use() -> MemoryUse:
    return MemoryUse(mx.get_active_memory(), mx.get_peak_memory())


def release_memory() -> None:
    gc.collect()  # A model with hooked layers is a reference cycle.
    # Each weight that a model's constructor draws lengthens the global key's lazy graph.
    mx.random.seed(secrets.randbits(63))
    mx.synchronize()
    mx.clear_cache()
    if platform.libc_ver()[0] == "glibc":  # It keeps freed pages unless told.
        ctypes.CDLL(None).malloc_trim(0)
