"""Tagged messages that move while the application computes.

Start one process for each rank with any cluster launcher, or with ``ringway run -n 2 -- python program.py``::

    import numpy, ringway

    with ringway.init() as world:
        frame, result = numpy.ones(1 << 20), numpy.empty(1 << 20)
        outgoing = world.isend(frame, dest=(world.rank + 1) % world.size, tag=7)
        incoming = world.irecv(result, source=ringway.ANY_SOURCE, tag=7)
        ...  # Compute here: both transfers advance meanwhile, with no need of the GIL.
        ringway.wait_all([outgoing, incoming])
"""

from ._comm import ANY_SOURCE, ANY_TAG, NULL_RANK, Comm
from ._errors import (
    Cancelled,
    Closed,
    ConfigError,
    Error,
    Forked,
    InvalidArgument,
    Mismatch,
    NoConnection,
    NoPeers,
    PeerClosed,
    PeerLost,
    StartupError,
    Truncated,
    Undelivered,
    UndeliveredMessage,
)
from ._queue import CompletionQueue
from ._ringway import VERSION as _VERSION
from ._ringway import Message, Request, Status, wait_all, wait_any
from ._settings import Setting, settings
from ._world import World, init

__version__ = _VERSION

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "NULL_RANK",
    "Cancelled",
    "Closed",
    "Comm",
    "CompletionQueue",
    "ConfigError",
    "Error",
    "Forked",
    "InvalidArgument",
    "Message",
    "Mismatch",
    "NoConnection",
    "NoPeers",
    "PeerClosed",
    "PeerLost",
    "Request",
    "Setting",
    "StartupError",
    "Status",
    "Truncated",
    "Undelivered",
    "UndeliveredMessage",
    "World",
    "init",
    "settings",
    "wait_all",
    "wait_any",
]

# Tracebacks, help() and pickles give the names that users import.
for _public in map(globals().get, __all__):
    if isinstance(_public, type) and _public.__module__ != __name__:
        _public.__module__ = __name__
