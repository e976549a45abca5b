"""The collectives of Python's own values: objects, and plain numbers."""

from __future__ import annotations

import operator
import pickle
from array import array
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Final

from . import _pickling
from ._errors import Error, InvalidArgument, Mismatch
from ._ringway import wait_all

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from ._comm import Comm

# In the place of a length: the rank has nothing to give, because its own call has failed.
_FAILED: Final = -1

# As for arrays, a NaN wins.
_OPERATIONS: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "sum": operator.add,
    "avg": operator.add,
    "product": operator.mul,
    "min": lambda left, right: right if right < left or right != right else left,
    "max": lambda left, right: right if right > left or right != right else left,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class _Parcel:
    """A pickled value. Its head has all but the large parts, and their lengths.

    A failure to make one is kept until the other ranks have been told, since they would wait for ever.
    """

    def __init__(self, value: Callable[[], object]) -> None:
        self.error: Exception | None = None
        try:
            inline, self.parts = _pickling.dump(value())
            self.head = pickle.dumps((inline, [len(part) for part in self.parts]))
        except Exception as error:
            self.error, self.head, self.parts = error, b"", []

    def length(self) -> array[int]:
        return array("q", [_FAILED if self.error else len(self.head)])


def broadcast(comm: Comm, value: object, root: int) -> Any:
    parcel = _Parcel(lambda: value if comm.rank == root else None)
    length = parcel.length()
    comm.broadcast(length, root)
    _check(parcel, {root: length[0]})
    head = parcel.head if comm.rank == root else bytearray(length[0])
    comm.broadcast(head, root)
    return _spread(comm, value, parcel, {root: head})[0]


def allgather(comm: Comm, value: object) -> list[Any]:
    parcel, lengths = _Parcel(lambda: value), array("q", [0]) * comm.size
    comm.allgather(parcel.length(), lengths)
    _check(parcel, dict(enumerate(lengths)))
    heads = bytearray(sum(lengths))
    comm.allgatherv(parcel.head, heads, lengths)
    return _spread(comm, value, parcel, dict(enumerate(_cut(heads, lengths))))


def gather(comm: Comm, value: object, root: int) -> list[Any] | None:
    is_root = comm.rank == root
    parcel, lengths = _Parcel(lambda: None if is_root else value), array("q", [0]) * comm.size
    # Every rank learns of a failure, so that none sends what the root will not receive.
    comm.allgather(parcel.length(), lengths)
    _check(parcel, dict(enumerate(lengths)))
    heads = bytearray(sum(lengths) if is_root else 0)
    comm.gatherv(parcel.head, heads, lengths, root)
    private, tag = comm._private_channel()
    if not is_root:
        wait_all([private.isend(part, root, tag) for part in parcel.parts])
        return None
    values = _collect(private, tag, dict(enumerate(_cut(heads, lengths))))
    values[root] = value
    return values


def scatter(comm: Comm, values: Iterable[object] | None, root: int) -> Any:
    is_root = comm.rank == root
    listed: list[object] = []

    def entry(rank: int) -> object:
        if rank == 0:
            listed.extend(() if values is None else values)
        if len(listed) != comm.size:
            raise InvalidArgument(f"scatter_object: the root gave {len(listed)} values for {comm.size} ranks")
        return None if rank == root else listed[rank]

    parcels = [_Parcel(partial(entry, rank)) for rank in range(comm.size if is_root else 0)]
    failed = next((parcel for parcel in parcels if parcel.error), None)
    lengths, length = array("q", [(failed or parcel).length()[0] for parcel in parcels]), array("q", [0])
    comm.scatter(lengths, length, root)
    _check(failed, {root: length[0]})
    head = bytearray(length[0])
    comm.scatterv(b"".join(parcel.head for parcel in parcels), head, lengths, root)
    private, tag = comm._private_channel()
    if not is_root:
        return _collect(private, tag, {root: head})[0]
    wait_all([private.isend(part, rank, tag) for rank, parcel in enumerate(parcels) for part in parcel.parts])
    return listed[root]


def combine(comm: Comm, number: Any, op: str, name: str, root: int) -> Any:
    """Python's own arithmetic, in rank order: integers never wrap, and may meet floats."""
    if getattr(getattr(number, "dtype", None), "kind", "f") in "biu":
        number = number.item()
    calls = allgather(comm, (number, (op, root)))
    if op not in _OPERATIONS:
        raise InvalidArgument(f"{name}: op = {op!r}: expected one of {', '.join(_OPERATIONS)}")
    if root not in range(comm.size):
        raise InvalidArgument(f"{name}: root = {root!r}: expected a rank from 0 to {comm.size - 1}")
    for rank, (_, theirs) in enumerate(calls):
        if theirs != (op, root):
            raise Mismatch(
                f"the ranks of {name} disagree: rank {rank} gave the op and root {theirs}, not {op, root}"
            )
    result = reduce(_OPERATIONS[op], (given for given, _ in calls))
    return result / comm.size if op == "avg" else result


def _check(own: _Parcel | None, lengths: dict[int, int]) -> None:
    if own is not None and own.error is not None:
        raise own.error
    for rank, length in lengths.items():
        if length == _FAILED:
            raise Error(f"rank {rank} could not give its value to the collective: its own error says why")


def _cut(whole: bytearray, lengths: Iterable[int]) -> list[bytearray]:
    return [whole[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _open(head: bytes | bytearray) -> tuple[list[bytes], list[bytearray]]:
    """The pickle, unless it is the first part, and room for the parts."""
    inline, lengths = pickle.loads(head)
    return [inline] if inline else [], [bytearray(length) for length in lengths]


def _load(pieces: Sequence[bytes | bytearray]) -> Any:
    return _pickling.load([memoryview(piece) for piece in pieces])


def _spread(comm: Comm, value: object, own: _Parcel, heads: dict[int, bytes | bytearray]) -> list[Any]:
    """Broadcasts these ranks' parts, and gives their values."""
    others = {rank: _open(head) for rank, head in heads.items() if rank != comm.rank}
    parts = ((rank, part) for rank in heads for part in (others[rank][1] if rank in others else own.parts))
    wait_all([comm.ibroadcast(part, rank) for rank, part in parts])
    return [_load([*others[rank][0], *others[rank][1]]) if rank in others else value for rank in heads]


def _collect(private: Comm, tag: int, heads: dict[int, bytearray]) -> list[Any]:
    """Receives these ranks' parts, and gives their values."""
    opened = {rank: _open(head) for rank, head in heads.items()}
    wait_all([private.irecv(part, rank, tag) for rank, (_, parts) in opened.items() for part in parts])
    return [_load([*inline, *parts]) for inline, parts in opened.values()]
