"""What can go wrong. Ranks are those of the communicator that was used."""

from dataclasses import dataclass


class Error(Exception):
    """The base of Ringway's exceptions."""


class ConfigError(Error, ValueError):
    """A setting is wrong."""


class StartupError(Error):
    """The job could not be joined."""


class InvalidArgument(Error, ValueError):
    """An argument is wrong. Nothing was sent or received."""


class PeerLost(Error):
    """The peer ``rank`` went away without closing. Other peers are not affected."""

    rank: int


class PeerClosed(Error):
    """The peer ``rank`` has closed, so it takes and sends no more messages.

    A synchronous send also raises it if the peer has dropped the communicator.
    """

    rank: int


class NoConnection(Error):
    """This rank or the peer ``rank`` lacks the resources for a connection. A later request tries again."""

    rank: int


class NoPeers(Error):
    """A receive or probe takes any source, and every other rank is gone."""


class Truncated(Error):
    """The message from ``rank`` with ``tag`` had ``length`` bytes, more than the receive's buffer.

    The message is consumed, and the buffer is unchanged.
    """

    rank: int
    tag: int
    length: int


class Mismatch(Error):
    """The ranks of a collective did not make the same call."""


class Cancelled(Error):
    """A cancel won."""


class Closed(Error):
    """This rank has left the job."""


class Forked(Error):
    """The handle was inherited through ``fork``, and belongs to the parent."""


@dataclass(frozen=True)
class UndeliveredMessage:
    """A message that did not reach ``dest``, which is a rank of the whole job.

    One stands for all those of a collective. Its ``tag`` is how many the communicator had started before it.
    """

    dest: int
    tag: int
    bytes: int
    error: Error


class Undelivered(Error):
    """``close`` found ``count`` sends that had failed with nobody told. ``messages`` has the first 100.

    ``unconfirmed`` has the ranks that may lack messages whose sends had succeeded, because the close timed
    out or lost them first.
    """

    count: int
    messages: list[UndeliveredMessage]
    unconfirmed: list[int]
