"""Checks of a cluster under faults and long use: `python -m scripts.chaos.NAME --help`.

- `faults`: replies survive killed, frozen, restarted and partitioned nodes, and packet loss.
- `soak`: thousands of mixed requests neither leak memory nor slow a cluster down.
- `seeds`: thousands of simulated clusters under random faults satisfy an oracle.
- `simulation`: a large cluster in one process, on a fake clock and network.
"""
