"""Checks of a cluster under faults and long use: `python -m scripts.chaos.NAME --help`.

- `faults`: replies survive lost and slow nodes, full disks, new keys and files, and tight memory.
- `soak`: thousands of mixed requests neither leak memory nor slow a cluster down.
- `seeds`: thousands of simulated clusters under random faults satisfy an oracle.
- `simulation`: a large cluster in one process, on a fake clock and network.

`cluster`, `traffic` and `trial` are the nodes, clients and faults that `faults` and `soak` share.
"""
