"""Sends, receives and probes, and the ways to wait for them."""

import copy
import pickle
import resource
import select
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringway
from jobs import announce, eventually, expect, ranks


@pytest.mark.parametrize(
    ("arguments", "kind", "complaint"),
    [
        ({"dest": 1}, ringway.InvalidArgument, "dest = 1: this communicator has ranks 0 to 0"),
        ({"dest": -1}, ValueError, "dest = -1: this communicator"),
        ({"dest": ringway.ANY_SOURCE}, TypeError, "dest must be an integer"),
        ({"dest": 0, "tag": -1}, ringway.InvalidArgument, "tag = -1"),
        ({"dest": 0, "tag": 2**64}, ringway.InvalidArgument, "tag = 18446744073709551616"),
        ({"dest": 0, "tag": 1.0}, TypeError, "tag must be an integer, not float"),
    ],
)
def test_a_wrong_argument_raises_at_once(world, arguments, kind, complaint):
    for call in world.isend, world.isend_object:
        with pytest.raises(kind, match=complaint):
            call(b"", **arguments)


def test_numpy_integers_are_ranks_and_tags(world):
    world.send(b"", np.int32(0), np.uint64(5))
    assert world.probe(np.int64(0), np.int8(5)).tag == 5


def test_a_timeout_leaves_the_request_live(world):
    incoming = bytearray(4)
    request = world.irecv(incoming)
    for timeout in -1, 0, 0.03:
        with pytest.raises(TimeoutError):
            request.wait(timeout)
    with pytest.raises(ringway.InvalidArgument, match="nan"):
        request.wait(float("nan"))
    with pytest.raises(ringway.InvalidArgument, match="still in flight"):
        _ = request.value
    assert request.test() is False
    world.send(b"late", 0)
    assert request.test() is True
    assert request.wait(float("inf")) == request.wait(0) and incoming == b"late" and request.value is None


def test_a_long_message_fails_that_receive_alone_with_its_length(world):
    world.send(b"too long", 0, 3)
    world.send(b"ok", 0, 3)
    with pytest.raises(ringway.Truncated, match=r"has 8 bytes, but the buffer has 0$") as caught:
        world.recv(bytearray())
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.rank, error.tag, error.length) == (ringway.Truncated, 0, 3, 8)
    status = world.recv(bytearray(2))
    assert status.bytes == 2 and copy.copy(status) == status


def test_a_cancelled_or_collected_receive_leaves_the_message_to_the_next(world):
    cancelled = world.irecv(bytearray(4))
    cancelled.cancel()
    world.irecv(bytearray(4))
    world.irecv_object()
    world.irecv_bytes().test()
    world.send(b"next", 0)
    assert cancelled.test()
    for _ in range(2):
        with pytest.raises(ringway.Cancelled):
            cancelled.wait()
    assert world.recv_bytes() == b"next"


def test_a_synchronous_send_waits_for_its_match(world):
    request = world.issend(b"x", 0)
    assert world.probe().bytes == 1 and not request.test()
    world.recv(bytearray(1))
    assert request.wait().bytes == 1


def test_a_claimed_message_is_received_once_and_by_nobody_else(world):
    assert world.try_claim() is None
    world.send(b"first", 0, 1)
    world.send(b"second", 0, 2)
    message, other = world.claim(), world.try_claim()
    assert world.try_probe() is None and (message.status.tag, other.status.tag) == (1, 2)
    with pytest.raises(ringway.InvalidArgument, match="read-only"):
        message.recv(b".....")
    incoming = bytearray(5)
    assert message.recv(incoming) == message.status and incoming == b"first"
    with pytest.raises(ringway.InvalidArgument, match="already"):
        message.recv(incoming)


def test_sendrecv_with_a_wrong_send_takes_no_message(world):
    world.send(b"kept", 0)
    with pytest.raises(ringway.InvalidArgument):
        world.sendrecv(b"", 7, bytearray(4))
    assert world.recv_bytes() == b"kept"


def test_wait_all_waits_for_every_request_before_it_raises(world):
    requests = [world.irecv(bytearray(1), tag=tag) for tag in range(2)]
    world.send(b"too long", 0, 0)
    with pytest.raises(TimeoutError):
        ringway.wait_all(requests, timeout=0.02)
    world.send(b"x", 0, 1)
    with pytest.raises(ringway.Truncated):
        ringway.wait_all(iter(requests))
    assert [status.tag for status in ringway.wait_all(requests[1:] * 2)] == [1, 1]
    assert ringway.wait_all([]) == []


def test_wait_any_starves_nobody(world):
    with pytest.raises(ringway.InvalidArgument):
        ringway.wait_any([])
    requests = [world.irecv_bytes(tag=tag) for tag in range(3)]
    with pytest.raises(TimeoutError):
        ringway.wait_any(requests, timeout=0)
    for tag in [2, 0, 1] * 3:
        world.send(b"", 0, tag)
    served = []
    for _ in range(9):
        served.append(index := ringway.wait_any(requests))
        requests[index] = world.irecv_bytes(tag=index)
    assert served == [2, 0, 1] * 3


def test_wait_any_starves_nobody_when_another_request_is_always_tested_first(world):
    requests = [world.irecv(bytearray(), tag=0), world.irecv_bytes(tag=1)]
    world.send(b"", 0, 1)
    served = []
    for _ in range(2):
        world.send(b"", 0, 0)
        assert requests[0].test()
        served.append(index := ringway.wait_any(requests))
        requests[index] = world.irecv(bytearray(), tag=index)
    assert sorted(served) == [0, 1]


@pytest.mark.parametrize("delay_s", [0, 0.05])
def test_the_requests_of_two_worlds_are_waited_for_together(world, delay_s):
    with ringway.init(rank=0, size=1) as other, ThreadPoolExecutor(1) as thread:
        requests, queue = [world.irecv_bytes(), other.irecv_object()], ringway.CompletionQueue()
        for index, request in enumerate(requests):
            queue.push(request, index)
        thread.submit(lambda: time.sleep(delay_s) or other.send_object("other", 0))
        assert ringway.wait_any(requests, 60) == queue.wait(60)[0] == 1
        thread.submit(lambda: time.sleep(delay_s) or world.send(b"own", 0))
        assert queue.wait(60)[0] == 0 and len(ringway.wait_all(requests, 60)) == 2
        assert [request.value for request in requests] == [b"own", "other"]


def test_a_queue_gives_out_requests_in_the_order_in_which_they_end(world):
    queue = ringway.CompletionQueue()
    requests = [world.irecv_bytes(tag=tag) for tag in range(3)]
    for tag, request in enumerate(requests):
        queue.push(request, token=tag)
    with pytest.raises(TypeError):
        queue.push("no request")
    with pytest.raises(TimeoutError):
        queue.wait(0.01)
    assert (len(queue), queue.try_pop(), select.select([queue], [], [], 0)[0]) == (3, None, [])
    world.send(b"", 0, 2)
    requests[0].cancel()
    world.send(b"", 0, 1)
    assert select.select([queue], [], [], 0)[0] == [queue]
    assert list(queue) == [(tag, requests[tag]) for tag in (2, 0, 1)]
    assert (queue.wait(), select.select([queue], [], [], 0)[0]) == (None, [])


def test_many_threads_wait_on_one_request_and_another_cancels_it(world):
    with ThreadPoolExecutor(3) as threads:
        for delay_s in 0, 0.002, 0.05:
            request = world.irecv_bytes()
            waits = [threads.submit(request.wait) for _ in range(3)]
            time.sleep(delay_s)
            request.cancel()
            assert [type(wait.exception(60)) for wait in waits] == [ringway.Cancelled] * 3


@ranks(2)
def test_threads_share_a_queue_and_each_request_comes_out_once(world):
    count = 3000
    if world.rank == 1:
        world.barrier()
        return ringway.wait_all([world.isend(b"", 0, tag) for tag in range(count)])
    queue = ringway.CompletionQueue()
    for tag in range(count):
        queue.push(world.irecv(bytearray(), 1, tag))
    with ThreadPoolExecutor(4) as threads:
        shares = [threads.submit(lambda: [request.wait().tag for _, request in queue]) for _ in range(4)]
        world.barrier()
    assert sorted(tag for share in shares for tag in share.result()) == list(range(count))


@ranks(2)
def test_threads_hold_conversations_of_their_own_while_others_wait(world):
    def converse(tag):
        number = np.zeros(1, np.int64)
        for turn in range(400):
            if turn % 2 == world.rank:
                world.send(number + 1, 1 - world.rank, tag)
            else:
                world.recv(number, 1 - world.rank, tag)
                assert number == turn + 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, range(4)))


@ranks(2)
def test_a_cancel_that_races_with_arrival_loses_no_message(world):
    if world.rank == 1:
        for tag in range(1000):
            world.ssend(b"", 0, tag)
        return
    tags = []
    while len(tags) < 1000:
        request = world.irecv(bytearray(), 1)
        request.cancel()
        try:
            tags.append(request.wait().tag)
        except ringway.Cancelled:
            time.sleep(0)
    assert tags == list(range(1000))


@ranks(2)
def test_a_long_wait_sleeps_and_does_not_poll(world):
    if world.rank == 1:
        expect("waited")
        return world.send(b"", 0)
    request = world.irecv_bytes(1)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    with pytest.raises(TimeoutError):
        request.wait(1)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before < 15
    announce("waited")
    eventually(request.test)
    assert request.wait().source == 1


def test_every_call_with_the_null_rank_succeeds_at_once_and_moves_nothing(world):
    null, halo = ringway.NULL_RANK, np.ones(4)
    world.send(b"kept", 0)
    statuses = [
        world.send(halo, null),
        world.ssend(halo, null),
        world.send_object("small", null),
        world.send_object(np.ones(1 << 20), null),
        world.recv(halo, null),
        world.recv(halo[::2], null),
        world.sendrecv(halo, null, halo, null),
        world.irecv_object(null).wait(),
        world.probe(null),
        world.try_probe(null),
        world.claim(null).recv(halo),
        world.try_claim(null).status,
    ]
    assert set(statuses) == {ringway.Status(null, 0, 0)} and (halo == 1).all()
    assert world.recv_object(null) is None and world.recv_bytes(null) == b""
    with pytest.raises(ringway.InvalidArgument, match="root"):
        world.broadcast(halo, null)
    assert world.recv_bytes() == b"kept"
