"""``await request``. An event loop watches one descriptor, however many requests its tasks await."""

import asyncio
from itertools import count
from weakref import WeakKeyDictionary, ref

from ._ringway import Queue, Request, Status


class _Watch:
    """The requests that the tasks of one loop await."""

    def __init__(self) -> None:
        self._queue = Queue()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._keys = count()

    async def until_ended(self, loop: asyncio.AbstractEventLoop, request: Request) -> None:
        key, entry = next(self._keys), None
        try:
            self._futures[key] = ended = loop.create_future()
            entry = self._queue.push(request, key)
            await ended
        finally:
            self._futures.pop(key, None)
            if entry is not None:
                self._queue.remove(entry)

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.add_reader(self._queue.fileno(), self._deliver)

    def _deliver(self) -> None:
        while (key := self._queue.try_pop()) is not None:
            ended = self._futures[key]
            if not ended.cancelled():
                ended.set_result(None)


# A loop owns its watch, as its reader. If this did, a pending future would keep its loop alive.
_watches: WeakKeyDictionary[asyncio.AbstractEventLoop, ref[_Watch]] = WeakKeyDictionary()


async def wait(request: Request) -> Status:
    """Cancelling the task ends the wait and leaves the request live, as a timeout does."""
    if not request.test():
        loop = asyncio.get_running_loop()
        watch = _watches[loop]() if loop in _watches else None
        if watch is None:
            watch = _Watch()
            watch.attach(loop)
            _watches[loop] = ref(watch)
        await watch.until_ended(loop, request)
    return request.wait()
