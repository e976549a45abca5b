"""A receive that times out, is interrupted or is dropped loses no message, and keeps them in order."""

import asyncio
import os
import random
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import ringway
from jobs import PATIENCE_S, announce, die, eventually, expect, ranks, stopped, unreceived

SIZES = [1, 1 << 18]


def read_claimed(message):
    incoming = np.empty(message.status.bytes // 8)
    message.recv(incoming)
    return incoming


# For each kind of receive: its send, its two forms, and how to get the array from what they give.
KINDS = [
    ("isend_object", "irecv_object", "recv_object", np.asarray),
    ("isend", "irecv_bytes", "recv_bytes", np.frombuffer),
    ("isend", "iclaim", "claim", read_claimed),
]


def number_in(array):
    assert (array == array[0]).all()
    return int(array[0])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("send", "start", "receive", "read"), KINDS)
@pytest.mark.parametrize("is_tested", [False, True])
def test_a_dropped_receive_passes_its_message_on_in_order(world, size, send, start, receive, read, is_tested):
    dropped = [getattr(world, start)() for _ in range(2)]
    sends = [getattr(world, send)(np.full(size, float(number)), 0) for number in range(4)]
    if is_tested:
        eventually(lambda: all(request.test() for request in dropped))
    dropped.pop(0)
    dropped.pop(0)
    assert [number_in(read(getattr(world, receive)(timeout=PATIENCE_S))) for _ in sends] == [0, 1, 2, 3]
    ringway.wait_all(sends)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("send", "start", "receive", "read"), KINDS)
def test_a_receive_that_replaces_another_gets_its_message(world, size, send, start, receive, read):
    request = getattr(world, start)()
    with pytest.raises(TimeoutError):
        request.wait(0)
    sends = [getattr(world, send)(np.full(size, float(number)), 0) for number in range(2)]
    request = getattr(world, start)()
    request.wait(PATIENCE_S)
    assert number_in(read(request.value)) == 0 and number_in(read(getattr(world, receive)())) == 1
    ringway.wait_all(sends)


def test_a_passed_on_message_goes_to_the_oldest_receive_that_waits(world):
    dropped, waiting, later = (world.irecv_bytes() for _ in range(3))
    world.send(b"first", 0)
    assert not waiting.test()
    del dropped
    assert waiting.test() and waiting.value == b"first" and not later.test()


def test_a_message_that_was_reported_or_is_in_the_callers_buffer_is_not_received_again(world):
    incoming, queue = bytearray(4), ringway.CompletionQueue()
    for receive in (
        lambda: world.irecv_bytes().wait(),
        lambda: ringway.wait_any([world.irecv_bytes()]),
        lambda: queue.push(world.irecv_bytes()) or queue.wait(),
        lambda: world.irecv(incoming),
    ):
        world.send(b"once", 0)
        receive()
        assert world.try_probe() is None
    assert incoming == b"once"


def test_a_receive_of_the_wrong_kind_takes_nothing_until_its_failure_is_reported(world):
    sends = [world.isend(b"bytes", 0, 1), world.isend_object(np.ones(1 << 18), 0, 2)]
    eventually(world.irecv_object(tag=1).test)
    eventually(world.irecv_bytes(tag=2).test)
    assert world.recv_bytes(timeout=PATIENCE_S) == b"bytes"
    assert world.recv_object(timeout=PATIENCE_S).sum() == 1 << 18
    ringway.wait_all(sends)


def test_blocking_receives_time_out_and_take_nothing(world):
    incoming = bytearray(4)
    receives = [world.recv_bytes, world.recv_object, world.probe, world.claim]
    receives.append(lambda timeout: world.recv(incoming, timeout=timeout))
    kept = []
    for receive in receives:
        for timeout in -1, 0, 0.02:
            with pytest.raises(TimeoutError) as caught:
                receive(timeout=timeout)
            kept.append(caught.value)
    incoming.append(0)
    world.send(b"late", 0)
    for receive in receives:
        with pytest.raises(ringway.InvalidArgument, match="nan") as caught:
            receive(timeout=float("nan"))
        kept.append(caught.value)
    assert world.recv(incoming, timeout=0).bytes == 4 and incoming == b"late\0"


@ranks(2)
def test_short_timeouts_that_race_with_arrival_lose_no_message(world):
    def blocking():
        return world.recv_object(0, timeout=random.choice([0, 0.0005]))

    def replacing():
        while True:
            request = world.irecv_object(0)
            with suppress(TimeoutError):
                request.wait(0.0002)
                return request.value
            time.sleep(0.001)

    async def awaiting():
        while True:
            request = world.irecv_object(0)
            with suppress(TimeoutError):
                await asyncio.wait_for(request, 0.0002)
                return request.value
            await asyncio.sleep(random.choice([0, 0.001]))

    with asyncio.Runner() as runner:
        for number in range(300):
            if world.rank == 0:
                world.send_object(np.full(1 << 16 if number % 4 == 0 else 1, number), 1)
                time.sleep(random.choice([0, 0.003]))
                continue
            receive, array = [blocking, replacing, lambda: runner.run(awaiting())][number // 100], None
            while array is None:
                with suppress(TimeoutError):
                    array = receive()
            assert number_in(array) == number


@ranks(2)
def test_a_receive_gives_up_in_mid_transfer_and_the_next_finishes_it(world):
    if world.rank == 0:
        world.send_object(os.getpid(), 1)
        sends = [world.isend(np.ones(1 << 20), 1, 1), world.isend_object(np.ones(1 << 20), 1, 2)]
        return ringway.wait_all([*sends, world.isend_object("behind", 1, 2)])
    sender = world.recv_object(0)
    world.probe(0, 2)
    with stopped(sender):
        for receive, tag in [(world.recv_bytes, 1), (world.recv_object, 2)] * 2:
            with pytest.raises(TimeoutError):
                receive(0, tag, timeout=0.02)
    assert np.frombuffer(world.recv_bytes(0)).sum() == world.recv_object(0).sum() == 1 << 20
    assert world.recv_object(0) == "behind"


@ranks(2)
def test_an_object_that_is_given_up_in_mid_transfer_and_then_discarded_lets_its_send_end(world):
    if world.rank == 0:
        world.send_object(os.getpid(), 1)
        ringway.wait_all([world.isend_object(np.ones(1 << 20), 1, tag) for tag in (1, 2)], PATIENCE_S / 8)
    else:
        sender = world.recv_object(0)
        world.probe(0, 2)
        with stopped(sender):
            assert not world.irecv_object(0, 1).test() and not world.irecv_bytes(0, 2).test()
        for tag in 1, 2:
            with pytest.raises(ringway.Truncated):
                world.recv(bytearray(1), 0, tag)
    world.barrier()
    eventually(lambda: not unreceived(world))


@ranks(2)
def test_a_dropped_receive_that_found_no_memory_passes_that_failure_on(world):
    huge = np.zeros(1 << 30, np.uint8)
    if world.rank == 0:
        world.send_object([np.ones(1 << 18), huge], 1)
        world.send(huge, 1)
        return world.send_object("behind", 1)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (1 << 29), resource.RLIM_INFINITY))
    for start, receive in (world.irecv_object, world.recv_object), (world.irecv_bytes, world.recv_bytes):
        for _ in range(2):
            eventually(start(0).test)
        with pytest.raises(ringway.Error, match=f"allocate {1 << 30} bytes"):
            receive(0, timeout=PATIENCE_S / 8)
    assert world.recv_object(0) == "behind"


@ranks(1)
def test_an_interrupt_that_comes_with_the_message_leaves_it_to_the_next_receive(world):
    def handle(*_):
        sends.extend(world.isend_object(np.full(1 << 18, number), 0) for number in range(2))
        raise KeyboardInterrupt

    sends = []
    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt) as caught:
        world.recv_object()
    assert [number_in(world.recv_object()) for _ in sends] == [0, 1]
    with pytest.raises(ringway.Cancelled):
        caught.value.request.wait()


@ranks(2)
def test_objects_left_on_a_dropped_communicator_are_discarded_and_their_sends_end(world):
    early, late = world.dup(), world.dup()
    values = ["small", np.ones(1 << 18)]
    if world.rank == 0:
        sends = [early.isend_object(value, 1) for value in values]
        expect("dropped")
        ringway.wait_all(sends + [late.isend_object(value, 1) for value in values], PATIENCE_S / 4)
    else:
        early.probe(0)
        del early, late
        announce("dropped")
    world.barrier()
    assert not unreceived(world)


@ranks(3, dying=2)
def test_a_dropped_receive_passes_the_news_of_a_loss_on(world):
    if world.rank == 1:
        return expect("checked")
    if world.rank == 2:
        world.recv_bytes(0)
        die()
    world.send(b"", 2)
    for start in world.irecv_object, world.irecv_bytes, world.iclaim, lambda: world.irecv(bytearray(1)):
        eventually(start().test)
    with pytest.raises(ringway.PeerLost, match="rank 2"):
        world.recv_bytes(timeout=PATIENCE_S / 8)
    assert not world.irecv_bytes().test()
    announce("checked")


@ranks(3, dying=2)
def test_a_wait_for_several_that_times_out_forgets_no_failure(world):
    if world.rank == 1:
        return expect("checked")
    if world.rank == 2:
        world.probe(0)
        die()
    requests = [world.irecv_bytes(1), world.irecv_bytes(), world.isend(bytes(8 << 20), 2)]
    with pytest.raises(ringway.PeerLost):
        world.recv_bytes(2)
    with pytest.raises(TimeoutError):
        ringway.wait_all(requests, 0)
    requests.clear()
    with pytest.raises(ringway.PeerLost, match="rank 2"):
        world.recv_bytes(timeout=PATIENCE_S / 8)
    announce("checked")
    with pytest.raises(ringway.Undelivered):
        world.close()
