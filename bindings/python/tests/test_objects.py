"""send_object and recv_object."""

import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import ringway
from jobs import PATIENCE_S, announce, die, expect, ranks, unreceived

unpickled = []


class Tripwire:
    def __reduce__(self):
        return trip, ()


def trip():
    unpickled.append(True)


def test_nothing_but_an_object_receive_of_a_sent_object_unpickles(world):
    unpickled.clear()
    world.send_object(Tripwire(), 0)
    world.probe()
    world.recv_bytes()
    for message in pickle.dumps(Tripwire()), b"":
        world.send(message, 0, 4)
        with pytest.raises(ringway.Error, match=r"rank 0 with tag 4 .* not sent by send_object"):
            world.recv_object()
    world.send_object(Tripwire(), 0)
    request = world.irecv_object()
    request.wait()
    assert not unpickled
    assert request.value is request.value is None and unpickled == [True]


def test_an_object_that_cannot_be_pickled_sends_nothing(world):
    with pytest.raises(TypeError, match="pickle"):
        world.send_object([np.zeros(1 << 20), threading.Lock()], 0)
    assert world.try_probe() is None


def test_objects_leave_the_numbering_of_duplicates_and_their_tags_alone(world):
    duplicate = world.dup()
    sending = world.isend_object(np.zeros(1 << 20), 0, 5)
    assert duplicate.try_probe() is None and world.dup().try_probe() is None
    receiving = world.irecv_object()
    assert receiving.wait() == sending.wait() and receiving.wait().bytes > 8 << 20
    assert world.try_probe() is None


@ranks(2)
def test_objects_of_every_shape_arrive_in_order(world):
    frozen = np.arange(100_000.0)
    frozen.flags.writeable = False
    arrays = [
        np.arange(3),
        np.arange(1e6).reshape(1000, -1).T,
        np.arange(1e6)[::2],
        frozen,
        np.array([{}, 1]),
    ]
    plain = [None, "text", bytes(range(256)) * 4096, bytearray(1 << 20), {"nested": [1, (2.5,)]}]
    if world.rank == 0:
        return ringway.wait_all([world.isend_object(value, 1) for value in [*plain, arrays, *plain]])
    assert [world.recv_object(0) for _ in plain] == plain
    for received, sent in zip(world.recv_object(0), arrays, strict=True):
        assert np.array_equal(received, sent) and received.flags.writeable == sent.flags.writeable
    assert [world.recv_object(0) for _ in plain] == plain


@ranks(2)
def test_large_arrays_are_copied_on_neither_side(world):
    frame = np.arange(4e6)
    tracemalloc.start()
    if world.rank == 0:
        world.send_object({"frame": frame}, 1)
    else:
        received = world.recv_object(0)["frame"]
    assert tracemalloc.get_traced_memory()[1] < frame.nbytes / 10
    assert world.rank == 0 or np.array_equal(received, frame)


@ranks(3)
def test_parts_of_concurrent_objects_never_mix(world):
    def send(number):
        world.send_object([np.full(20_000, number), number, np.full(50_000, number)], 0)

    def receive(_):
        first, number, second = world.recv_object()
        assert (first == number).all() and (second == number).all()
        return number

    with ThreadPoolExecutor(4) as threads:
        if world.rank == 0:
            assert sorted(threads.map(receive, range(80))) == list(range(40, 120))
        else:
            list(threads.map(send, range(40 * world.rank, 40 * world.rank + 40)))


@ranks(2)
def test_an_object_arrives_whole_with_no_call_by_its_receiver(world):
    if world.rank == 0:
        expect("posted")
        world.send_object([np.ones(1 << 20)] * 2 + [np.ones(1 << 20)], 1)
        return announce("sent")
    request = world.irecv_object(0)
    announce("posted")
    expect("sent")
    request.wait()
    assert sum(map(np.sum, request.value)) == 3 << 20


@ranks(2)
def test_a_collected_send_of_an_object_carries_on(world):
    if world.rank == 0:
        world.isend_object(np.ones(1 << 20), 1)
        return announce("collected")
    expect("collected")
    assert world.recv_object(0).sum() == 1 << 20


@ranks(2, dying=0)
def test_a_sender_lost_before_its_object_is_received_fails_the_receive(world):
    if world.rank == 0:
        world.isend_object(np.ones(1 << 20), 1)
        world.barrier()
        die()
    world.probe(0)
    with pytest.raises(ringway.PeerLost):
        world.barrier()
        world.recv_bytes(0, tag=1)
    with pytest.raises(ringway.PeerLost):
        world.recv_object(0)


@ranks(2)
def test_an_object_is_sent_as_it_was_at_the_call(world):
    sizes = [10, 1 << 13, 1 << 15, 1 << 18]
    if world.rank == 1:
        expect("changed")
        assert [sum(map(np.sum, world.recv_object(0))) for _ in sizes] == [2 * size for size in sizes]
        return
    arrays = [np.ones(size) for size in sizes]
    sends = [world.isend_object([array, np.broadcast_to(array, array.shape)], 1) for array in arrays]
    for array in arrays:
        array[:] = 0
    announce("changed")
    ringway.wait_all(sends)


@ranks(2)
def test_ranks_can_both_send_an_object_within_the_eager_limit_before_they_receive(world):
    world.isend_object([np.ones(10_000), np.ones(20_000)], 1 - world.rank).wait(PATIENCE_S / 4)
    assert sum(map(np.sum, world.recv_object(1 - world.rank))) == 30_000


@ranks(2)
def test_an_unmatched_send_of_a_large_object_is_cancelled_and_leaves_nothing(world):
    if world.rank == 1:
        world.probe(0)
        announce("announced")
        world.barrier()
        assert not unreceived(world)
        world.barrier()
        assert world.recv_object(0) == "next"
        return
    sends = [world.isend_object(value, 1) for value in (bytes(1 << 20), [np.ones(9000) for _ in range(9)])]
    expect("announced")
    for send in sends:
        send.cancel()
        with pytest.raises(ringway.Cancelled):
            send.wait(PATIENCE_S / 4)
    world.barrier()
    world.barrier()
    world.send_object("next", 1)


@ranks(2)
def test_another_receive_fails_on_a_large_object_and_its_send_ends(world):
    def claim_and_drop():
        assert world.claim(0).status.tag == 5

    receives = [
        (lambda: world.recv_bytes(0), "tag 5 is a large object"),
        (lambda: world.recv(bytearray(1 << 20), 0), "large object"),
        (lambda: world.recv(np.zeros(1 << 20)[::2], 0), "large object"),
        (lambda: world.claim(0).recv(bytearray(1 << 20)), "large object"),
        (lambda: world.recv(bytearray(8), 0), "the buffer has 8"),
        (claim_and_drop, None),
    ]
    for value in np.ones(1 << 20), bytes(1 << 20), np.ones(10_000):
        for receive, complaint in receives:
            if world.rank == 0:
                world.isend_object(value, 1, 5).wait(PATIENCE_S / 4)
            else:
                with pytest.raises(ringway.Error, match=complaint) if complaint else nullcontext():
                    receive()
            world.barrier()
    assert not unreceived(world)


@ranks(2)
def test_a_large_object_whose_cancel_loses_to_a_claim_ends_when_that_is_dropped(world):
    peer = 1 - world.rank
    send, message = world.isend_object(np.ones(1 << 20), peer), world.claim(peer)
    world.barrier()
    send.cancel()
    world.barrier()
    del message
    send.wait(PATIENCE_S / 4)
    world.barrier()
    assert not unreceived(world)


@ranks(2)
def test_a_receive_that_meets_a_large_object_lets_its_send_end_before_anyone_sees_the_error(world):
    peer, value = 1 - world.rank, np.ones(1 << 20)
    for post in lambda: world.irecv(bytearray(1 << 20), peer), lambda: world.irecv_bytes(peer):
        receive = post()
        world.isend_object(value, peer).wait(PATIENCE_S / 4)
        with pytest.raises(ringway.Error, match="large object"):
            receive.wait()
        world.barrier()
    with pytest.raises(ringway.Error, match="large object"):
        ringway.wait_all([world.isend_object(value, peer), world.irecv_bytes(peer)], PATIENCE_S / 4)
    world.barrier()
    assert not unreceived(world)


@ranks(2)
def test_a_large_object_that_a_dropped_irecv_bytes_has_met_goes_whole_to_the_next_receive(world):
    peer, value = 1 - world.rank, [np.arange(1 << 20), np.ones(20_000)]
    receive = world.irecv_bytes(peer)
    world.isend_object(value, peer).wait(PATIENCE_S / 4)
    world.barrier()
    del receive
    assert all(np.array_equal(*pair) for pair in zip(world.recv_object(peer), value, strict=True))
    assert not unreceived(world)


@ranks(2)
def test_a_large_object_that_is_passed_on_and_then_discarded_leaves_nothing_behind(world):
    def receive_too_short():
        with pytest.raises(ringway.Error, match="the buffer has 8"):
            world.recv(bytearray(8), peer)

    peer = 1 - world.rank
    for post in world.irecv_bytes, world.irecv_object:
        for discard in receive_too_short, lambda: world.claim(peer):
            receive = post(peer)
            world.isend_object([np.ones(1 << 20), np.ones(1 << 17)], peer).wait(PATIENCE_S / 4)
            world.barrier()
            del receive
            assert unreceived(world)
            discard()
            assert not unreceived(world)
            world.barrier()
