"""The ``ringway`` command."""

import os
import signal
import sys

from ._ringway import command

# Unlike `-m`, it takes no module from the working directory.
_RESTART = (
    "import sys; sys.path[:] = filter(None, sys.path); from ringway.__main__ import main; sys.exit(main())"
)


def main() -> int:
    """Runs the command line, and returns its exit code."""
    # The interpreter has changed both, and neither the command nor its ranks should be the worse for it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    mpi_folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "mpi")
    return command(sys.argv, [sys.executable, "-c", _RESTART], mpi_folder)


if __name__ == "__main__":
    sys.exit(main())
