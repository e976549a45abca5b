"""A communicator, and its sends, receives and probes."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

from . import _pickling, _ringway
from ._collectives import Collectives
from ._errors import Error

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ._ringway import Message, Request, Status
    from ._ringway import _Buffer as Buffer

ANY_SOURCE: Final = None
"""As a ``source``: any rank. Such a receive also hears of lost ranks: each fails one with ``PeerLost``."""

ANY_TAG: Final = None
"""As a ``tag``: any tag."""

NULL_RANK: Final = _ringway.NULL_RANK
"""As a ``dest`` or a ``source``: no neighbour. The call succeeds at once, and moves nothing."""


class Comm(Collectives):
    """A group of ranks, with its own space of tags. ``init``, ``dup``, ``split`` and ``subgroup`` make one.

    Messages from one sender match in the order sent, and receives in the order posted, as in MPI. Tags run
    from 0 to ``2**64 - 1``. A buffer's elements move in index order, and one in C order is used in place.
    Many threads may use one communicator at once.

    A method whose name starts with ``i`` returns a ``Request`` at once. The others wait, without the GIL. If
    Ctrl-C interrupts one, it is cancelled as far as it can be, and the ``request`` attribute of the
    ``KeyboardInterrupt`` says how it ends. One that takes a ``timeout`` raises ``TimeoutError`` after so many
    seconds, and has then taken no message.
    """

    __slots__ = ()

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self._channel.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._channel.size

    def isend(self, buffer: Buffer, dest: int, tag: int = 0) -> Request:
        """Starts a send, which succeeds once the kernel has its bytes."""
        return self._channel.isend(buffer, dest, tag, False)

    def send(self, buffer: Buffer, dest: int, tag: int = 0) -> Status:
        """Sends, and returns once the kernel has the bytes. That may or may not wait for the receiver."""
        return self._channel.isend(buffer, dest, tag, False)._finish()

    def issend(self, buffer: Buffer, dest: int, tag: int = 0) -> Request:
        """Starts a synchronous send, which succeeds only once a receive has matched it."""
        return self._channel.isend(buffer, dest, tag, True)

    def ssend(self, buffer: Buffer, dest: int, tag: int = 0) -> Status:
        """Sends, and returns once a receive has matched the message and the kernel has the bytes."""
        return self._channel.isend(buffer, dest, tag, True)._finish()

    def irecv(self, buffer: Buffer, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG) -> Request:
        """Starts a ``recv``. Keep the request: if it is collected before the match, it is withdrawn."""
        return self._channel.irecv(buffer, source, tag)

    def recv(
        self,
        buffer: Buffer,
        source: int | None = ANY_SOURCE,
        tag: int | None = ANY_TAG,
        timeout: float | None = None,
    ) -> Status:
        """Waits for a message, and puts it at the start of ``buffer``. A longer one raises ``Truncated``.

        ``timeout`` bounds the wait for the match. A message that has begun to fill the buffer is finished.
        """
        if timeout is not None:
            _ringway.check_timeout(timeout)
        return self._channel.irecv(buffer, source, tag)._finish(timeout)

    def sendrecv(
        self,
        outgoing: Buffer,
        dest: int,
        incoming: Buffer,
        source: int | None = ANY_SOURCE,
        *,
        send_tag: int = 0,
        recv_tag: int | None = ANY_TAG,
    ) -> Status:
        """Sends and receives at once, so that a ring of such calls cannot deadlock. The buffers may overlap.

        Returns the status of the message received. If the send fails or is interrupted, a receive that is
        still unmatched is withdrawn, and the exception's ``request`` is that receive.
        """
        send, receive = self._channel.isendrecv(outgoing, dest, send_tag, incoming, source, recv_tag)
        try:
            send._finish()
        except BaseException as error:
            receive.cancel()
            if isinstance(error, Error):
                with suppress(Error):
                    receive.wait()
            else:
                vars(error)["request"] = receive
            raise
        return receive._finish()

    def irecv_bytes(self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG) -> Request:
        """Starts a ``recv_bytes``. The request's ``value`` is the message."""
        return self._channel.irecv_bytes(source, tag, False)

    def recv_bytes(
        self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG, timeout: float | None = None
    ) -> memoryview:
        """Waits for a message of any length, and returns it in new, writable memory.

        ``numpy.frombuffer`` makes an array of it with no copy.
        """
        message: memoryview = _value(self._channel.irecv_bytes(source, tag, True), timeout)
        return message

    def isend_object(self, value: object, dest: int, tag: int = 0) -> Request:
        """Starts a ``send_object``. It copies the value, which may be changed as soon as this returns."""
        return self._channel.isend_pickle(*_pickling.dump(value), dest, tag, False)

    def send_object(self, value: object, dest: int, tag: int = 0) -> Status:
        """Pickles ``value`` and sends it, for ``recv_object``. Arrays of 256 KiB or more are not copied."""
        return self._channel.isend_pickle(*_pickling.dump(value), dest, tag, True)._finish()

    def irecv_object(self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG) -> Request:
        """Starts a ``recv_object``. The request's ``value`` is the object, unpickled on first use."""
        return self._channel.irecv_pickle(source, tag, False)

    def recv_object(
        self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG, timeout: float | None = None
    ) -> Any:
        """Waits for what ``send_object`` sent, and unpickles it, which can run any code the sender chose."""
        return _value(self._channel.irecv_pickle(source, tag, True), timeout)

    def iprobe(self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG) -> Request:
        """Starts a ``probe``, as a request that can be awaited, timed or cancelled."""
        return self._channel.iprobe(source, tag)

    def probe(
        self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG, timeout: float | None = None
    ) -> Status:
        """Waits for a message that a receive with these arguments would take, and leaves it."""
        return self._channel.iprobe(source, tag)._finish(timeout)

    def try_probe(self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG) -> Status | None:
        """Probes without waiting. If a message has been sent, repeated calls will find it."""
        return self._channel.try_probe(source, tag)

    def iclaim(self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG) -> Request:
        """Starts a ``claim``. The request's ``value`` is the ``Message``."""
        return self._channel.iclaim(source, tag, False)

    def claim(
        self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG, timeout: float | None = None
    ) -> Message:
        """A matched probe: waits for a message, and reserves it for the caller."""
        message: Message = _value(self._channel.iclaim(source, tag, True), timeout)
        return message

    def try_claim(self, source: int | None = ANY_SOURCE, tag: int | None = ANY_TAG) -> Message | None:
        """Claims a message if one is there. It may take a round trip, but waits for no peer's code."""
        return self._channel.try_claim(source, tag)

    def dup(self) -> Comm:
        """The same ranks, with messages and collectives that never meet this communicator's.

        It sends nothing and does not wait: every rank's first ``dup`` is one communicator, and so on.
        """
        return Comm(self._channel.dup())

    def subgroup(self, ranks: Iterable[int]) -> Comm:
        """A communicator of these ranks, in this order. Only they call it, each with the same list.

        It sends nothing and does not wait, so the survivors of a loss can use it to go on with collectives.
        Every member's first call with a list gives one communicator, its second another, and so on.
        """
        return Comm(self._channel.subgroup(ranks))

    def isplit(self, color: int, key: int = 0) -> Request:
        """Starts a ``split``. The request's ``value`` is the communicator."""
        return self._channel.collective("split", color=color, key=key)

    def split(self, color: int, key: int = 0) -> Comm:
        """A collective that makes a communicator of the ranks that give the same ``color``.

        They are ordered by ``key``, and then by their rank here.
        """
        comm: Comm = _value(self.isplit(color, key))
        return comm

    def stats(self) -> dict[str, Any]:
        """What this rank has done so far, on all communicators, with the keys of ``ringway stats --json``."""
        stats: dict[str, Any] = json.loads(self._channel.stats_json())
        return stats

    def __repr__(self) -> str:
        return f"<ringway.{type(self).__name__} rank {self.rank} of {self.size}>"


def _value(request: Request, timeout: float | None = None) -> Any:
    request._finish(timeout)
    return request.value
