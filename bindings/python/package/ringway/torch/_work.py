"""One of a process group's operations, as PyTorch waits for it."""

from __future__ import annotations

import threading
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .._errors import Error
from .._ringway import wait_all
from ._eager import never_compiled
from ._threads import run_soon

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .._ringway import Request

    _Wait = Callable[[Sequence[Request], float], object]


@never_compiled
class Work(dist.Work):
    """Some requests, and what is to be copied into the caller's tensors once they have succeeded."""

    def __init__(
        self,
        requests: Sequence[Request],
        tensors: list[torch.Tensor],
        copies: Sequence[tuple[torch.Tensor, torch.Tensor]],
        timeout: timedelta,
        members: list[int],
    ) -> None:
        super().__init__()
        self._requests, self._tensors, self._copies = requests, tensors, copies
        self._timeout, self._members = timeout, members
        self._earlier: Sequence[Work] = ()
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(timeout or self._timeout, wait_all)
        return True

    def _finish(self, timeout: timedelta, wait: _Wait) -> None:
        seconds = timeout.total_seconds()
        for work in self._earlier:
            work._finish(timeout, wait)
        self._earlier = ()
        try:
            wait(self._requests, seconds)
        except TimeoutError:
            raise dist.DistBackendError(
                f"ringway: timed out after {seconds:g} s; `ringway stats PID` shows which rank it waits for"
            ) from None
        except Error as error:
            where = f" (in the group of ranks {self._members}, numbered from 0)" if self._members else ""
            raise dist.DistBackendError(f"ringway: {error}{where}") from error
        if self._copies:
            # This mode may write any tensor, whichever thread this is.
            with self._lock, torch.inference_mode():
                for target, source in self._copies:
                    target.copy_(source.view(target.shape))
                self._copies = ()

    def include(self, earlier: Sequence[Work]) -> None:
        """Has it end only after these too."""
        self._earlier = earlier

    def is_completed(self) -> bool:
        if not all(request.test() for request in self._requests):
            return False
        if not all(work.is_completed() for work in self._earlier):
            return False
        self._failure()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._failure() if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        self.wait()
        return self._requests[0].wait().source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            ended: torch.futures.Future[Any] = torch.futures.Future()
            # C++ takes an exception for a result, unless a callback has raised it.
            self._future = ended.then(lambda future: future.wait())
            run_soon(lambda: self._complete(ended))
        return self._future

    def _failure(self, wait: _Wait = wait_all) -> Exception | None:
        try:
            self._finish(self._timeout, wait)
        except Exception as error:
            return error
        return None

    def _complete(self, future: torch.futures.Future[Any]) -> None:
        if (error := self._failure(_sleep_until_all_end)) is None:
            future.set_result(self._tensors)
        else:
            future.set_exception(error)


def _sleep_until_all_end(requests: Sequence[Request], seconds: float) -> None:
    """For the thread of a future. The engine takes a caller that waits in it for a free core, and gives it
    copies to make, but the program is computing on that core."""
    deadline = monotonic() + seconds
    for request in requests:
        request._sleep(deadline - monotonic())
    wait_all(requests)
