"""Joining a job, and leaving it: on request, at the end of a ``with`` block, or when the process exits."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Self, SupportsIndex

from ._comm import Comm
from ._errors import Error, Forked, InvalidArgument
from ._exit import is_failure, open_worlds, watch_over
from ._ringway import Engine
from ._settings import as_values

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import TracebackType

# Starts that Ctrl-C interrupted, by their settings. They carry on, and hold the job's ports.
_interrupted: dict[tuple[tuple[str, str | float], ...], Engine] = {}


def init(*, allgather: Callable[[bytes], Iterable[bytes]] | None = None, **settings: object) -> World:
    """Joins the job, waits for all of its ranks, and returns their communicator.

    The job is the launcher's. With no launcher, this is rank 0 of 1.

    Each keyword is a setting, which overrides its ``RINGWAY_*`` variable and the file: for instance
    ``memory_budget="64MiB"``, ``peer_timeout=5`` (seconds) or ``cores=[2, 3]``. ``None`` leaves one alone.

    With ``allgather``, and the keywords ``rank`` and ``size``, it joins through a library that is running
    already. The function is called once, on this thread, with this rank's bytes, which hold the job's secret.
    It returns every rank's, in order::

        world = ringway.init(allgather=comm.allgather, rank=comm.rank, size=comm.size)

    After Ctrl-C, a call with the same settings and no ``allgather`` goes on where the last one stopped.
    """
    if allgather is not None:
        rank, size = _count("rank", settings.pop("rank", None)), _count("size", settings.pop("size", None))
        return World(Engine.start_with(partial(as_values, settings), rank, size, allgather))
    values = as_values(settings)
    key = tuple(sorted(values))
    engine = _interrupted.pop(key, None)
    if engine is None or engine.has_failed():
        engine = Engine.start(values)
    try:
        return World(engine)
    except BaseException:
        if not engine.has_failed():
            _interrupted[key] = engine
        raise


class World(Comm):
    """The communicator of all ranks, which ``init`` returns, and this rank's membership of the job.

    The end of a ``with`` block closes it, and so does an exit with status 0. An exception or another status
    aborts it instead: a rank that has not finished its work must not look as if it had.
    """

    __slots__ = ("_engine",)

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.world())
        self._engine = engine
        watch_over(self)

    def close(self, timeout: float | None = None) -> None:
        """Leaves the job. It can be called again, after Ctrl-C too.

        It withdraws this rank's receives and tells its peers, whose unmatched sends to it fail. It then waits
        for its own sends while their peers live, or for ``timeout`` seconds. It raises ``Undelivered`` if
        sends have failed and no ``wait`` has said so, or if it ended before all were known to have arrived.
        """
        try:
            self._engine.close(timeout)
        except (Forked, InvalidArgument):
            raise
        except Error:
            # It has left all the same, and only the first call says what went wrong.
            if self._forget():
                raise
        else:
            self._forget()

    def abort(self) -> None:
        """Leaves the job at once, as a rank that has failed: its peers get ``PeerLost``."""
        self._forget()
        self._engine.abort()

    def buffer(self, size_bytes: int) -> memoryview:
        """Memory that is cheaper to send from: in huge pages where it can be, and registered with the ring.

        It holds zeroes, or what an earlier one held. ``numpy.frombuffer`` makes an array of it.
        """
        return self._engine.buffer(_count("size_bytes", size_bytes))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # In a forked child it is not among the open ones. A suspended generator's block is unwound at the
        # exit, whose status decides.
        if sys.is_finalizing() or self not in open_worlds:
            return
        if is_failure(error):
            self.abort()
        else:
            self.close()

    def _forget(self) -> bool:
        try:
            open_worlds.remove(self)
        except ValueError:
            return False
        return True


def _count(name: str, value: object) -> int:
    if not isinstance(value, SupportsIndex) or not 0 <= value.__index__() <= sys.maxsize:
        raise InvalidArgument(f"{name} = {value!r}: expected a whole number")
    return value.__index__()


os.register_at_fork(after_in_child=_interrupted.clear)
