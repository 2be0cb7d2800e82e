"""mlx_lm.server, unchanged, with ringlet's BLAS and its peak memory kept in a file.

python -m scripts.baseline_server PEAK_FILE [mlx_lm.server's options]
"""

import sys
import threading
import time
from pathlib import Path

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx
from mlx_lm.server import main


def report_peak(path: Path) -> None:
    draft = path.with_suffix(".draft")
    while True:
        draft.write_text(str(mx.get_peak_memory()))
        draft.replace(path)
        time.sleep(1)


if __name__ == "__main__":
    threading.Thread(target=report_peak, args=(Path(sys.argv.pop(1)),), daemon=True).start()
    main()
