"""The collectives of a communicator."""

from __future__ import annotations

from numbers import Number
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from . import _objects

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ._comm import Comm
    from ._ringway import Channel, Request
    from ._ringway import _Buffer as Buffer

Op = Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]


class Collectives:
    """Every rank makes the same collective calls in the same order, and with the same type of element.

    The type is read from the buffers. Blocks lie in rank order with no gaps, and counts are in elements, one
    for each rank. The ``i`` form of a collective advances in the background, and may meet either form on
    other ranks. It cannot be cancelled, since other ranks depend on it.
    """

    __slots__ = ("__weakref__", "_channel", "_private", "_private_calls")

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._private: Comm | None = None
        self._private_calls = 0

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self.ibarrier()._finish()

    def ibarrier(self) -> Request:
        """Starts a ``barrier``."""
        return self._channel.collective("barrier")

    def broadcast(self, buffer: Buffer, root: int = 0) -> None:
        """Copies the root's ``buffer``, which may be read-only, into every other rank's."""
        self.ibroadcast(buffer, root)._finish()

    def ibroadcast(self, buffer: Buffer, root: int = 0) -> Request:
        """Starts a ``broadcast``."""
        return self._channel.collective("broadcast", buffer=buffer, root=root)

    @overload
    def reduce(self, buffer: Buffer, op: Op = "sum", root: int = 0) -> None: ...
    @overload
    def reduce(self, buffer: complex, op: Op = "sum", root: int = 0) -> Any: ...
    def reduce(self, buffer: Any, op: Op = "sum", root: int = 0) -> Any:
        """Combines all ranks' ``buffer``, element by element, into the root's. The others' is only read.

        Given a plain number, it returns the result on the root, and ``None`` elsewhere.
        """
        if not _is_number(buffer):
            self.ireduce(buffer, op, root)._finish()
            return None
        result = _objects.combine(self._comm, buffer, op, "reduce", root)
        return result if self._channel.rank == root else None

    def ireduce(self, buffer: Buffer, op: Op = "sum", root: int = 0) -> Request:
        """Starts a ``reduce``."""
        return self._channel.collective("reduce", buffer=buffer, op=op, root=root)

    @overload
    def allreduce(self, buffer: Buffer, op: Op = "sum") -> None: ...
    @overload
    def allreduce(self, buffer: complex, op: Op = "sum") -> Any: ...
    def allreduce(self, buffer: Any, op: Op = "sum") -> Any:
        """Combines all ranks' ``buffer``, element by element and in place. All get the same result.

        Given a plain number, it returns the result.
        """
        if _is_number(buffer):
            return _objects.combine(self._comm, buffer, op, "allreduce", 0)
        self.iallreduce(buffer, op)._finish()
        return None

    def iallreduce(self, buffer: Buffer, op: Op = "sum") -> Request:
        """Starts an ``allreduce``."""
        return self._channel.collective("allreduce", buffer=buffer, op=op)

    def reduce_scatter(self, input: Buffer, output: Buffer, op: Op = "sum") -> None:
        """Combines all ranks' ``input``, and gives each rank's ``output`` its block of the result."""
        self.ireduce_scatter(input, output, op)._finish()

    def ireduce_scatter(self, input: Buffer, output: Buffer, op: Op = "sum") -> Request:
        """Starts a ``reduce_scatter``."""
        return self._channel.collective("reduce_scatter", input=input, output=output, op=op)

    def gather(self, input: Buffer, output: Buffer | None = None, root: int = 0) -> None:
        """Puts every rank's ``input`` into the root's ``output``. The other ranks need no ``output``."""
        self.igather(input, output, root)._finish()

    def igather(self, input: Buffer, output: Buffer | None = None, root: int = 0) -> Request:
        """Starts a ``gather``."""
        return self._channel.collective(
            "gather", input=input, output=output, root=root, counts=None, uneven=False
        )

    def gatherv(
        self, input: Buffer, output: Buffer | None = None, counts: Iterable[int] | None = None, root: int = 0
    ) -> None:
        """``gather`` with ``counts[r]`` elements from rank ``r``. Only the root needs ``counts``."""
        self.igatherv(input, output, counts, root)._finish()

    def igatherv(
        self, input: Buffer, output: Buffer | None = None, counts: Iterable[int] | None = None, root: int = 0
    ) -> Request:
        """Starts a ``gatherv``."""
        return self._channel.collective(
            "gather", input=input, output=output, counts=counts, root=root, uneven=True
        )

    def scatter(self, input: Buffer | None, output: Buffer, root: int = 0) -> None:
        """Gives each rank's ``output`` its block of the root's ``input``. The others' may be ``None``."""
        self.iscatter(input, output, root)._finish()

    def iscatter(self, input: Buffer | None, output: Buffer, root: int = 0) -> Request:
        """Starts a ``scatter``."""
        return self._channel.collective(
            "scatter", input=input, output=output, root=root, counts=None, uneven=False
        )

    def scatterv(
        self, input: Buffer | None, output: Buffer, counts: Iterable[int] | None = None, root: int = 0
    ) -> None:
        """``scatter`` with ``counts[r]`` elements for rank ``r``. Only the root needs ``counts``."""
        self.iscatterv(input, output, counts, root)._finish()

    def iscatterv(
        self, input: Buffer | None, output: Buffer, counts: Iterable[int] | None = None, root: int = 0
    ) -> Request:
        """Starts a ``scatterv``."""
        return self._channel.collective(
            "scatter", input=input, output=output, counts=counts, root=root, uneven=True
        )

    def allgather(self, input: Buffer, output: Buffer) -> None:
        """Puts every rank's ``input`` into every rank's ``output``."""
        self.iallgather(input, output)._finish()

    def iallgather(self, input: Buffer, output: Buffer) -> Request:
        """Starts an ``allgather``."""
        return self._channel.collective("allgather", input=input, output=output, counts=None)

    def allgatherv(self, input: Buffer, output: Buffer, counts: Iterable[int]) -> None:
        """``allgather`` with ``counts[r]`` elements from rank ``r``. All ranks give the same ``counts``."""
        self.iallgatherv(input, output, counts)._finish()

    def iallgatherv(self, input: Buffer, output: Buffer, counts: Iterable[int]) -> Request:
        """Starts an ``allgatherv``."""
        return self._channel.collective("allgather", input=input, output=output, counts=counts)

    def alltoall(self, input: Buffer, output: Buffer) -> None:
        """Makes block ``j`` of rank ``i``'s ``input`` block ``i`` of rank ``j``'s ``output``."""
        self.ialltoall(input, output)._finish()

    def ialltoall(self, input: Buffer, output: Buffer) -> Request:
        """Starts an ``alltoall``."""
        return self._channel.collective(
            "alltoall", input=input, output=output, input_counts=None, output_counts=None
        )

    def alltoallv(
        self, input: Buffer, output: Buffer, input_counts: Iterable[int], output_counts: Iterable[int]
    ) -> None:
        """``alltoall`` with ``input_counts[r]`` elements for rank ``r``, and ``output_counts[r]`` from it."""
        self.ialltoallv(input, output, input_counts, output_counts)._finish()

    def ialltoallv(
        self, input: Buffer, output: Buffer, input_counts: Iterable[int], output_counts: Iterable[int]
    ) -> Request:
        """Starts an ``alltoallv``."""
        return self._channel.collective(
            "alltoall", input=input, output=output, input_counts=input_counts, output_counts=output_counts
        )

    def broadcast_object(self, value: object = None, root: int = 0) -> Any:
        """Returns the root's ``value`` on every rank. Large arrays in it are not copied into the pickle.

        Like the next three, it unpickles, which can run any code that the sender chose. A rank gets its own
        value back as it is, and not a copy.
        """
        return _objects.broadcast(self._comm, value, root)

    def gather_object(self, value: object, root: int = 0) -> list[Any] | None:
        """Returns every rank's ``value`` on the root, and ``None`` elsewhere."""
        return _objects.gather(self._comm, value, root)

    def scatter_object(self, values: Iterable[object] | None = None, root: int = 0) -> Any:
        """Returns this rank's entry of the root's ``values``, of which there is one for each rank."""
        return _objects.scatter(self._comm, values, root)

    def allgather_object(self, value: object) -> list[Any]:
        """Returns every rank's ``value``, in rank order."""
        return _objects.allgather(self._comm, value)

    @property
    def _comm(self) -> Comm:
        return cast("Comm", self)

    def _private_channel(self) -> tuple[Comm, int]:
        """For a collective that is made of messages: a communicator that only those use, and a new tag."""
        self._private_calls += 1
        if self._private is None:
            self._private = self._comm.split(0)
        return self._private, self._private_calls


def _is_number(value: object) -> bool:
    """NumPy's scalars count, and its booleans are no ``Number``."""
    return isinstance(value, Number) or (
        type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_")
    )
