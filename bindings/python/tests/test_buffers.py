"""Which buffers are taken, that they are used in place, and how long they are kept."""

import array
import ctypes
import gc
import mmap
import resource
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import ringway
from jobs import PATIENCE_S, announce, cannot_run, eventually, expect, ranks

LARGE = 10_000_000


def pattern(size_bytes: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(1, 256, size_bytes, dtype=np.uint8)


@pytest.mark.parametrize(
    "buffer",
    [
        b"",
        b"bytes",
        bytearray(b"bytearray"),
        memoryview(b"a slice of a view")[2:7],
        array.array("d", [1.5, -2]),
        (ctypes.c_int16 * 3)(1, 2, 3),
        np.float32(1.5),
        np.array(7),
        np.empty((0, 3)),
        np.arange(12).reshape(3, 4),
        np.arange(12).reshape(3, 4).T,
        np.broadcast_to(np.arange(3), (2, 3)),
        np.arange(4).astype("datetime64[s]")[::2],
        memoryview(b"every other byte")[::-2],
        np.array(["2030-01-01"], dtype="datetime64[s]"),
        np.array([(1, 2.5)], dtype=[("Oslo", "i2"), ("O", "f8")]),
    ],
    ids=lambda buffer: type(buffer).__name__,
)
def test_any_buffer_travels_in_index_order(world, buffer):
    expected = buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(memoryview(buffer))
    sent = world.send(buffer, dest=0, tag=2**64 - 1)
    incoming = bytearray(b"." * 100)
    assert world.recv(incoming) == sent == ringway.Status(source=0, tag=2**64 - 1, bytes=len(expected))
    assert incoming == expected.ljust(100, b".")


@pytest.mark.parametrize(
    ("buffer", "complaint"),
    [
        (np.array([None, 1]), "Python objects"),
        (np.zeros(2, [("a", "i4"), ("b", "O")]), "Python objects"),
        (np.zeros(2, [("a", "datetime64[s]"), ("b", "O")]), "Python objects"),
        (np.array(["text"], np.dtypes.StringDType()), "Python objects"),
        ((ctypes.py_object * 2)(), "Python objects"),
    ],
)
def test_a_buffer_that_cannot_work_is_refused_with_the_cause(world, buffer, complaint):
    for call in world.isend, world.irecv:
        with pytest.raises(ringway.InvalidArgument, match=complaint):
            call(buffer, 0)
    assert world.try_probe() is None


def test_a_read_only_buffer_is_refused_and_the_message_stays(world):
    frozen = np.zeros(4, np.uint8)
    frozen.flags.writeable = False
    world.send(b"kept", 0)
    for buffer in b"....", frozen:
        with pytest.raises(ringway.InvalidArgument, match="read-only"):
            world.recv(buffer)
    assert world.recv_bytes() == b"kept"


def test_what_is_no_buffer_is_pointed_to_send_object(world):
    with pytest.raises(TypeError, match="not list; send_object"):
        world.send([1, 2], 0)


def test_a_buffer_cannot_be_resized_in_flight_but_can_afterwards(world):
    incoming = bytearray(4)
    for finish in ringway.Request.wait, ringway.Request.test:
        request = world.irecv(incoming)
        with pytest.raises(BufferError):
            incoming.clear()
        world.send(b"data", 0)
        assert finish(request)
        incoming.append(0)


def test_a_receive_that_is_given_up_lets_go_of_its_buffer(world):
    incoming = bytearray(4)
    with pytest.raises(ZeroDivisionError):
        [world.irecv(incoming), 1 / 0]
    incoming.append(0)
    request = world.irecv(incoming)
    request.cancel()
    assert request.test()
    incoming.append(0)
    with pytest.raises(ringway.Cancelled):
        request.wait()


def test_a_failed_or_refused_call_lets_go_of_its_buffer(world):
    incoming = bytearray(1)
    world.send(b"too long", 0)
    with pytest.raises(ringway.Truncated):
        world.recv(incoming)
    incoming.append(0)
    with pytest.raises(ringway.InvalidArgument):
        world.recv(incoming, source=9)
    incoming.append(0)


def test_received_and_pooled_memory_is_writable_and_outlives_the_world(world):
    pooled = np.frombuffer(world.buffer(1 << 20), np.float64)
    pooled[:] = 1.5
    sending = world.isend(pooled, 0)
    received = np.frombuffer(world.recv_bytes(), np.float64)
    sending.wait()
    world.close()
    gc.collect()
    received += pooled
    assert received.flags.aligned and received.size == 1 << 17 and (received == 3).all()


@ranks(2)
def test_a_collected_array_still_arrives_and_is_freed_afterwards(world):
    if world.rank == 1:
        expect("collected")
        assert world.recv_bytes(0) == pattern(LARGE).data
        return world.barrier()
    outgoing = pattern(LARGE)
    alive = weakref.ref(outgoing)
    world.isend(outgoing, 1)
    del outgoing
    gc.collect()
    assert alive() is not None
    announce("collected")
    barrier = world.ibarrier()
    eventually(lambda: barrier.test() and alive() is None)


@ranks(2)
def test_transfers_advance_both_ways_while_python_holds_the_gil(world):
    peer = 1 - world.rank
    incoming, sums = bytearray(LARGE), np.ones(LARGE // 8)
    requests = [
        world.irecv(incoming, peer),
        world.isend(pattern(LARGE, world.rank), peer),
        world.iallreduce(sums),
    ]
    # A dropped request's buffer is let go of on a progress thread.
    world.isend(bytes(LARGE), peer, tag=1)
    requests.append(world.irecv_bytes(peer, tag=1))
    sys.setswitchinterval(PATIENCE_S)
    deadline = time.monotonic() + PATIENCE_S / 2
    while not (incoming[-1] and sums[0] == sums[-1] == 2):
        assert time.monotonic() < deadline
    ringway.wait_all(requests)
    assert incoming == pattern(LARGE, peer).data


@ranks(2)
def test_sizes_on_each_side_of_the_thresholds_arrive_exactly(world):
    for size in [edge + step for edge in (1, 1 << 16, 1 << 17, 1 << 20) for step in (-1, 0, 1)]:
        incoming = np.zeros(size + 1, np.uint8)
        status = world.sendrecv(pattern(size, world.rank), 1 - world.rank, incoming)
        assert status.bytes == size and incoming[-1] == 0
        assert np.array_equal(incoming[:-1], pattern(size, 1 - world.rank))


@ranks(2)
def huge_messages(world):
    longest = 2**32 + 1
    # Pages that are only read take no memory, so the sender's buffer is zeroes between the marks.
    memory = mmap.mmap(-1, longest, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(memory, np.uint8)
    for seed, size in enumerate([2**31 - 1, 2**31, longest]):
        places = np.append(np.arange(0, size - 1, 100_000_007), size - 1)
        marks = pattern(places.size, seed)
        if world.rank == 0:
            buffer[places] = marks
            assert world.send(buffer[:size], 1).bytes == size
        else:
            assert world.recv(buffer, 0).bytes == size
            assert np.array_equal(buffer[places], marks) and np.count_nonzero(buffer[:size]) == places.size
        buffer[places] = 0
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert peak_bytes < world.rank * longest + 2**30


def test_messages_over_2_and_4_gib_arrive_with_no_second_copy():
    fields = Path("/proc/meminfo").read_text().split()
    if int(fields[fields.index("MemAvailable:") + 1]) < 5 << 20:
        cannot_run("it needs 5 GiB of free memory")
    huge_messages()
