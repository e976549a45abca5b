from collections.abc import Callable, Generator, Iterable
from typing import Any, ClassVar, Protocol, Self, TypeAlias, final, type_check_only

from _typeshed import ReadableBuffer

__all__ = [
    "NULL_RANK",
    "VERSION",
    "Channel",
    "Engine",
    "Message",
    "Queue",
    "Request",
    "Status",
    "check_timeout",
    "command",
    "settings",
    "wait_all",
    "wait_any",
]

@type_check_only
class _Array(Protocol):
    # Before Python 3.12, NumPy's stubs do not say that an array is a buffer.
    @property
    def __array_interface__(self) -> Any: ...

@type_check_only
class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_Buffer: TypeAlias = ReadableBuffer | _Array | _DLPack

NULL_RANK: int
VERSION: str

@final
class Status:
    """Describes a message that was sent, received or probed."""

    def __new__(cls, source: int, tag: int, bytes: int) -> Self: ...
    @property
    def source(self) -> int:
        """The sender's rank in the communicator."""
    @property
    def tag(self) -> int:
        """The message's tag."""
    @property
    def bytes(self) -> int:
        """The message's length, which may be less than the buffer's."""

@final
class Request:
    """An operation in flight. It advances whether or not anyone waits for it, and ends exactly once."""

    def wait(self, timeout: float | None = None) -> Status:
        """Waits for the end: returns the status or raises the failure. ``TimeoutError`` leaves it live."""
    def test(self) -> bool:
        """Whether it has ended, in success or failure. ``wait`` says which."""
    def cancel(self) -> None:
        """Tries to end it early. ``wait`` raises ``Cancelled`` if the cancel won."""
    @property
    def value(self) -> Any:
        """What ``irecv_bytes``, ``irecv_object``, ``iclaim`` or ``isplit`` gave, once it has ended."""
    def __await__(self) -> Generator[Any, None, Status]: ...
    def _sleep(self, timeout: float) -> None: ...
    def _hand_out(self) -> None: ...
    def _finish(self, timeout: float | None = None) -> Status: ...

@final
class Message:
    """A message that ``claim`` has taken out of matching, so that no other thread can receive it."""

    @property
    def status(self) -> Status:
        """Its source, tag and length."""
    def irecv(self, buffer: _Buffer) -> Request:
        """Starts to receive it into ``buffer``."""
    def recv(self, buffer: _Buffer) -> Status:
        """Receives it into ``buffer``."""

def wait_all(requests: Iterable[Request], timeout: float | None = None) -> list[Status]:
    """Waits for every request. Returns their statuses in the same order, or raises the first failure."""

def wait_any(requests: Iterable[Request], timeout: float | None = None) -> int:
    """Waits for one request to end, in success or failure, and returns its index."""

@final
class Channel:
    MAX_PARTS: ClassVar[int]
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def isend(self, buffer: _Buffer, dest: int, tag: int, synchronous: bool) -> Request: ...
    def isendrecv(
        self,
        outgoing: _Buffer,
        dest: int,
        send_tag: int,
        incoming: _Buffer,
        source: int | None,
        recv_tag: int | None,
    ) -> tuple[Request, Request]: ...
    def irecv(self, buffer: _Buffer, source: int | None, tag: int | None) -> Request: ...
    def irecv_bytes(self, source: int | None, tag: int | None, waits: bool) -> Request: ...
    def isend_pickle(
        self, inline: bytes, parts: list[bytes | memoryview], dest: int, tag: int, waits: bool
    ) -> Request: ...
    def irecv_pickle(self, source: int | None, tag: int | None, waits: bool) -> Request: ...
    def iprobe(self, source: int | None, tag: int | None) -> Request: ...
    def try_probe(self, source: int | None, tag: int | None) -> Status | None: ...
    def iclaim(self, source: int | None, tag: int | None, waits: bool) -> Request: ...
    def try_claim(self, source: int | None, tag: int | None) -> Message | None: ...
    def collective(self, name: str, **arguments: object) -> Request: ...
    def refuse_collective(self) -> None: ...
    def dup(self) -> Channel: ...
    def subgroup(self, ranks: Iterable[int]) -> Channel: ...
    def stats_json(self) -> str: ...

@final
class Engine:
    @staticmethod
    def start(settings: list[tuple[str, str | float]]) -> Engine: ...
    @staticmethod
    def start_with(
        settings: Callable[[], list[tuple[str, str | float]]],
        rank: int,
        size: int,
        allgather: Callable[[bytes], Iterable[bytes]],
    ) -> Engine: ...
    def world(self) -> Channel: ...
    def has_failed(self) -> bool: ...
    def buffer(self, len_bytes: int) -> memoryview: ...
    def close(self, timeout: float | None) -> None: ...
    def abort(self) -> None: ...

@final
class Queue:
    def __new__(cls) -> Self: ...
    def push(self, request: Request, key: int) -> int: ...
    def remove(self, entry: int) -> None: ...
    def try_pop(self) -> int | None: ...
    def pop(self, timeout: float | None) -> int | None: ...
    def fileno(self) -> int: ...

def settings(given: list[tuple[str, str | float]]) -> list[tuple[str, str, str]]: ...
def check_timeout(timeout: float | None) -> None: ...
def command(words: list[str], command: list[str], mpi_folder: str) -> int: ...
