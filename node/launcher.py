"""The entry points of the `ringlet` and `node` commands.

`node` is also the name of Node.js, and every call meant for Node.js may pass through here, so this
module imports as little as it can.
"""

import os
import sys

# The first arguments that mean ringlet. Listed here so that Node.js does not wait for typer.
COMMANDS = frozenset(
    {
        *("start", "demo", "key", "status", "chat", "models", "pull", "rm", "load", "unload"),
        *("plan", "invite", "join", "doctor", "bench", "service", "launch", "stop", "logs"),
        *("clear-cache", "requests", "cancel", "search"),
        *("--help", "--install-completion", "--show-completion"),
    }
)
_TRIED_VARIABLE = "_RINGLET_HANDED_TO"


def ringlet() -> None:
    from node.cli import app

    app()


def node() -> None:
    """Run ringlet if the first argument is one of its commands, or if Node.js is not installed."""
    # A shell asks for completions through _NODE_COMPLETE, with no arguments.
    if not COMMANDS.intersection(sys.argv[1:2]) and "_NODE_COMPLETE" not in os.environ:
        _exec_next_node()
    ringlet()


def _exec_next_node() -> None:
    """Replace this process with the next `node` on PATH. Returns only if there is none."""
    # The next `node` may be a shim for this launcher, or a second ringlet, which would loop. So the
    # paths tried are passed on in a variable, with the pid: exec keeps it, and a child has another.
    pid, *tried = os.environ.get(_TRIED_VARIABLE, "").split(os.pathsep)
    tried = [*(tried if pid == str(os.getpid()) else []), os.path.realpath(sys.argv[0])]
    for folder in os.get_exec_path():
        program = f"{folder or '.'}/node"
        real = os.path.realpath(program)
        if real not in tried and os.path.isfile(real) and os.access(real, os.X_OK):  # noqa: PTH113
            os.environ[_TRIED_VARIABLE] = os.pathsep.join([str(os.getpid()), *tried, real])
            os.execv(program, [program, *sys.argv[1:]])
