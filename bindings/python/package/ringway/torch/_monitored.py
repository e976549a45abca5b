"""A barrier that names the ranks which have not reached it."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from .._errors import Error

if TYPE_CHECKING:
    from .._comm import Comm


def call_the_roll(comm: Comm, tag: int, seconds: float) -> list[int]:
    """Rank 0's part: hears from each other rank, and tells them all whom it has not heard from in time."""
    others, deadline, absent = range(1, comm.size), monotonic() + seconds, []
    for rank, call in [(rank, comm.irecv_bytes(rank, tag)) for rank in others]:
        try:
            call.wait(deadline - monotonic())
        except (TimeoutError, Error):
            absent.append(rank)
    for rank in others:
        comm.isend_object(absent, rank, tag)
    return absent
