"""Ctrl-C ends every wait, and harms nothing. benches/python_targets.py measures how soon."""

import signal

import numpy as np
import pytest

import ringway
from jobs import announce, expect, interrupted, ranks


@ranks(2, joined=False)
def test_start_up_is_interrupted_and_taken_up_again(rank):
    if rank == 0:
        interrupted(ringway.init)
        announce("interrupted")
    expect("interrupted")
    with ringway.init() as world:
        world.barrier()
        assert (world.rank, world.size) == (rank, 2)


@ranks(2)
def test_every_wait_is_interrupted_and_the_request_still_completes(world):
    if world.rank == 1:
        expect("interrupted")
        return world.send(b"late", 0)
    incoming = bytearray(4)
    request = world.irecv(incoming, 1)
    queue = ringway.CompletionQueue()
    queue.push(request)
    for wait in (
        request.wait,
        queue.wait,
        lambda: ringway.wait_all([request]),
        lambda: ringway.wait_any([request]),
    ):
        interrupted(wait)
    announce("interrupted")
    assert queue.wait() == (None, request) and request.wait().bytes == 4 and incoming == b"late"


@ranks(2)
def test_an_interrupted_blocking_call_is_withdrawn(world):
    if world.rank == 1:
        expect("interrupted")
        world.send(b"late", 0)
        assert world.recv_bytes(0) == b"the only one"
        return
    abandoned, large = bytearray(4), bytes(1 << 20)
    calls = [
        lambda: world.recv(abandoned, 1),
        lambda: world.recv_object(1),
        lambda: world.send(large, 1),
        lambda: world.sendrecv(large, 1, abandoned),
    ]
    for call in calls:
        with pytest.raises(ringway.Cancelled):
            interrupted(call).request.wait()
    announce("interrupted")
    assert world.recv_bytes(1) == b"late" and abandoned == bytes(4)
    world.send(b"the only one", 1)


@ranks(2)
def test_an_interrupted_collective_is_finished_through_the_exception(world):
    ones = np.ones(3)
    if world.rank == 0:
        requests = [interrupted(call).request for call in (world.barrier, lambda: world.allreduce(ones))]
        announce("interrupted")
        ringway.wait_all(requests)
    else:
        expect("interrupted")
        world.barrier()
        world.allreduce(ones)
    assert (ones == 2).all()


@ranks(2)
def test_close_is_interrupted_and_still_delivers(world):
    if world.rank == 1:
        expect("interrupted")
        assert world.recv_bytes(0) == b"x" * (8 << 20)
        return
    request = world.isend(b"x" * (8 << 20), 1)
    interrupted(world.close)
    announce("interrupted")
    assert request.wait().bytes == 8 << 20
    world.close()


@ranks(1)
def test_a_signal_handler_may_use_the_request_that_it_interrupts(world):
    request = world.irecv_bytes()

    def handle(*_):
        with pytest.raises(TimeoutError):
            request.wait(0.02)
        world.send(b"from the handler", 0)

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    request.wait()
    assert request.value == b"from the handler"
