"""Threads that complete futures. Each pending one has its own, since its callbacks may wait for others.

They are daemons, unlike those of ``concurrent.futures``, so that they never keep a rank from exiting.
"""

import os
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

# The inbox of each thread that has nothing to do.
_idle: list[SimpleQueue[Callable[[], None]]] = []


def run_soon(task: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        Thread(target=_serve, args=(inbox,), name="ringway-future", daemon=True).start()
    inbox.put(task)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)


os.register_at_fork(after_in_child=_idle.clear)
