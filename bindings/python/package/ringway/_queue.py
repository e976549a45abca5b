"""A queue that gives out requests as they end."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from ._ringway import Queue, Request


class CompletionQueue:
    """Holds any number of requests, and gives them out in the order in which they end.

    Each call costs the same however many it holds, and many threads may use one queue. A request comes out
    with the token that it went in with, whether it succeeded or failed: its ``wait`` says which. ::

        queue = ringway.CompletionQueue()
        for worker in workers:
            queue.push(world.irecv_object(worker), token=worker)
        for worker, request in queue:
            print(worker, request.value)
    """

    def __init__(self) -> None:
        self._queue = Queue()
        self._entries: dict[int, tuple[Any, Request]] = {}
        self._keys = count()

    def push(self, request: Request, token: Any = None) -> None:
        """Adds a request, which can still be used on its own: cancelled, for instance."""
        key = next(self._keys)
        self._entries[key] = token, request
        try:
            self._queue.push(request, key)
        except Exception:
            del self._entries[key]
            raise

    def wait(self, timeout: float | None = None) -> tuple[Any, Request] | None:
        """Waits for a request to end, and returns ``(token, request)``, or ``None`` if the queue is empty.

        After ``timeout`` seconds it raises ``TimeoutError``.
        """
        return self._hand_out(self._queue.pop(timeout))

    def try_pop(self) -> tuple[Any, Request] | None:
        """Returns ``(token, request)`` for a request that has ended, if there is one."""
        return self._hand_out(self._queue.try_pop())

    def fileno(self) -> int:
        """A descriptor for ``selectors``, readable while ``try_pop`` has something. Do not read from it."""
        return self._queue.fileno()

    def __iter__(self) -> Iterator[tuple[Any, Request]]:
        """Waits for one request after another until none is left, those pushed meanwhile included."""
        while ended := self.wait():
            yield ended

    def __len__(self) -> int:
        """The number of requests that it holds, ended or not."""
        return len(self._entries)

    def _hand_out(self, key: int | None) -> tuple[Any, Request] | None:
        if key is None:
            return None
        token, request = self._entries.pop(key)
        request._hand_out()
        return token, request
