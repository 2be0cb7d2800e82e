import os
import sys
import threading
from pathlib import Path

import mlx.core as mx
import pytest

from inference.backend.base.threads import SHORTEST_SLICE_NS, short_slices
from inference.backend.compat.patches import FEW_CALLS, FEW_TOKENS, attend_without_plans


@pytest.mark.parametrize("tokens", [1, 2, FEW_CALLS + 1, FEW_TOKENS, FEW_TOKENS + 1])
@pytest.mark.parametrize("kind", ["causal", "boolean", "additive"])
def test_attention_without_plans_is_the_same_attention(tokens, kind):
    mx.random.seed(0)
    shapes = (2, 4, tokens, 8), (2, 2, 40, 8), (2, 2, 40, 8), (4,), (2, 1, tokens, 40)
    q, k, v, sinks, bias = (mx.random.normal(shape).astype(mx.float16) for shape in shapes)
    mask = {"causal": "causal", "boolean": bias > 0, "additive": bias}[kind]
    options = {"scale": 0.3, "mask": mask, "sinks": sinks}
    actual = attend_without_plans(q, k, v, **options)
    assert actual.dtype == mx.float16
    assert mx.allclose(actual, mx.fast.scaled_dot_product_attention(q, k, v, **options), atol=0.01)


def slice_of(thread):
    report = Path(f"/proc/self/task/{thread.native_id}/sched")
    lines = report.read_text().splitlines() if report.exists() else []
    return next((int(line.split()[-1]) for line in lines if line.startswith("se.slice")), None)


@pytest.mark.skipif(sys.platform != "linux", reason="It is a hint to Linux")
def test_only_threads_started_meanwhile_get_short_slices():
    usual = slice_of(threading.current_thread())
    if not usual or tuple(map(int, os.uname().release.split(".")[:2])) < (6, 12):
        pytest.skip("This kernel cannot set slices, or does not show them")
    done = threading.Event()
    with short_slices():
        (thread := threading.Thread(target=done.wait)).start()
    slices = slice_of(threading.current_thread()), slice_of(thread)
    done.set()
    assert slices == (usual, SHORTEST_SLICE_NS)
