"""Run a library's server as a baseline: with ringlet's BLAS, and its peak memory in a file.

    python -m scripts.bench.baseline_server mlx_lm|mlx_vlm PEAK_FILE [--hinted] [its options]

--hinted also gives it the thread-scheduling hints that ringlet's tensor workers use.
"""

import importlib
import sys
import threading
import time
from pathlib import Path

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx

from inference.backend.base.threads import short_slices, use_batch_scheduling


def report_peak(path: Path) -> None:
    """Write MLX's peak memory in bytes to `path`, atomically, once a second."""
    temporary = path.with_suffix(".tmp")
    while True:
        temporary.write_text(str(mx.get_peak_memory()))
        temporary.replace(path)
        time.sleep(1)


if __name__ == "__main__":
    if sys.argv[1:2] in ([], ["-h"], ["--help"]):  # Later options are for the server.
        print(__doc__)
        sys.exit()
    server = importlib.import_module(f"{sys.argv.pop(1)}.server")
    threading.Thread(target=report_peak, args=(Path(sys.argv.pop(1)),), daemon=True).start()
    if "--hinted" in sys.argv:
        sys.argv.remove("--hinted")
        use_batch_scheduling()
        with short_slices():
            mx.distributed.init()
    server.main()
