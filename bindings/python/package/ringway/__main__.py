"""The ``ringway`` command."""

import os
import signal
import sys

from ._ringway import command


def main() -> int:
    """Runs the command line, and returns its exit code."""
    # The interpreter has changed both, and neither the command nor its ranks should be the worse for it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return command(sys.argv, os.path.join(os.path.dirname(os.path.abspath(__file__)), "mpi"))


if __name__ == "__main__":
    sys.exit(main())
