"""Pure health checks: which nodes can work together, and when one is in trouble."""

from collections.abc import Collection, Mapping

STUCK_SECONDS = 300.0
WORKING_CPU_SHARE = 0.1  # Of one core. A process that uses more is working.


def mutually_connected(reaches: Mapping[str, Collection[str]], own: str) -> list[str]:
    """A set of nodes, `own` among them, that all reach each other.

    `reaches` gives the peers that answer each node. A ring cannot cross a one-way link. The choice
    is greedy, best-connected node first.
    """
    chosen = [own]
    for node in sorted(reaches.keys() - {own}, key=lambda node: (-len(reaches[node]), node)):
        if all(node in reaches[other] and other in reaches[node] for other in chosen):
            chosen.append(node)
    return chosen


class Watchdog:
    """Tells a hung executor from a slow one.

    An executor is stuck after STUCK_SECONDS with no progress and almost no CPU time. A slow one
    shows either: a compile or a step on the CPU uses CPU time, and a load makes progress.
    """

    def __init__(self) -> None:
        self._progress: object = None
        self._since = 0.0, 0.0  # The time and the CPU time of the last sign of life.

    def is_stuck(self, progress: object, now: float, cpu_time: float) -> bool:
        """Take a sample. `progress` is any value that changes as work gets done."""
        seconds, cpu_seconds = now - self._since[0], cpu_time - self._since[1]
        if progress != self._progress or cpu_seconds > max(1, seconds * WORKING_CPU_SHARE):
            self._progress, self._since = progress, (now, cpu_time)
            return False
        return seconds > STUCK_SECONDS
