"""Values move in index order, whatever their layout in memory and however two buffers overlap."""

import asyncio

import numpy as np
import pytest

import ringway
from jobs import announce, eventually, expect, ranks

# Each makes an array of the given shape, in some part of a new one.
LAYOUTS = [
    lambda rows, columns, dtype: np.zeros((rows, columns), dtype),
    lambda rows, columns, dtype: np.zeros((rows, columns), dtype, order="F"),
    lambda rows, columns, dtype: np.zeros((rows, columns + 3), dtype)[:, 1:-2],
    lambda rows, columns, dtype: np.zeros((rows, columns), dtype)[::-1, ::-1],
    lambda rows, columns, dtype: np.zeros((3 * columns, 2, rows), dtype)[::-3, 1].T,
]


def laid_out(layout, values):
    array = layout(*values.shape, values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16", "S3", "datetime64[s]"])
def test_any_layout_meets_any_other(world, dtype):
    values = np.arange(1, 13).reshape(3, 4).astype(dtype)
    for sent in LAYOUTS:
        for received in LAYOUTS:
            for receive in world.recv, lambda buffer: world.claim().recv(buffer):
                world.send(laid_out(sent, values), 0)
                incoming = received(3, 4, dtype)
                assert receive(incoming).bytes == values.nbytes and np.array_equal(incoming, values)


def test_a_strided_buffer_changes_only_where_the_message_reaches(world):
    memory = bytearray(b"." * 12)
    incoming = memoryview(memory).cast("H")[::-2]
    world.send(b"abc", 0)
    world.recv(incoming)
    world.send(b"too long", 0)
    with pytest.raises(ringway.Truncated):
        world.recv(incoming)
    assert memory == b"......c...ab"


@ranks(2)
def test_a_large_transpose_is_filled_however_its_receive_is_watched(world):
    values, incoming = np.arange(3e5).reshape(1000, 300), np.zeros((300, 1000)).T

    async def await_it(request):
        await request

    def through_a_queue(request):
        queue = ringway.CompletionQueue()
        queue.push(request)
        queue.wait()

    for watch in (
        ringway.Request.wait,
        lambda request: eventually(request.test),
        lambda request: asyncio.run(await_it(request)),
        through_a_queue,
        lambda _: eventually(lambda: incoming[-1, -1]),
    ):
        if world.rank == 0:
            world.send(np.asfortranarray(values), 1)
        else:
            incoming[:] = 0
            watch(world.irecv(incoming, 0))
            assert np.array_equal(incoming, values)


@ranks(3)
def test_collectives_take_a_different_layout_on_each_rank(world):
    rank, whole = world.rank, np.arange(1, 25).reshape(6, 4)
    block, counts = whole[2 * rank :][:2], [8] * 3
    for turn in range(len(LAYOUTS)):
        layout = LAYOUTS[(turn + rank) % len(LAYOUTS)]
        for call, given, expected in [
            (lambda data: world.broadcast(data, 1), whole * rank, whole),
            (world.allreduce, whole * rank, whole * 3),
            (lambda data: world.ireduce(data, "max").wait(), whole * rank, whole * (rank or 2)),
        ]:
            data = laid_out(layout, given)
            call(data)
            assert np.array_equal(data, expected)
        for call, given, expected in [
            (world.gather, block, whole * (rank == 0)),
            (lambda *buffers: world.gatherv(*buffers, counts), block, whole * (rank == 0)),
            (world.scatter, whole, block),
            (lambda *buffers: world.scatterv(*buffers, counts), whole, block),
            (world.allgather, block, whole),
            (lambda *buffers: world.allgatherv(*buffers, counts), block, whole),
            (world.alltoall, whole, np.vstack([block] * 3)),
            (lambda *buffers: world.alltoallv(*buffers, counts, counts), whole, np.vstack([block] * 3)),
            (world.reduce_scatter, whole, block * 3),
        ]:
            output = layout(*expected.shape, expected.dtype)
            call(laid_out(layout, given), output)
            assert np.array_equal(output, expected)


@ranks(2)
def test_a_collected_collective_still_fills_a_strided_buffer(world):
    ones = np.ones(8)
    if world.rank == 0:
        world.iallreduce(ones[::2])
        announce("collected")
    else:
        expect("collected")
        world.allreduce(ones[::2])
    eventually(lambda: ones.tolist() == [2, 1] * 4)


@ranks(2)
def test_sendrecv_swaps_however_its_buffers_overlap(world):
    peer, size = 1 - world.rank, 1 << 18
    for outgoing, incoming in [
        (np.s_[:], np.s_[:]),
        (np.s_[:-7], np.s_[7:]),
        (np.s_[7:], np.s_[:-7]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[::-2], np.s_[: size // 2]),
    ]:
        own, theirs = (np.arange(size) + size * rank for rank in (world.rank, peer))
        # With its message there already, the receive writes before the send has read anything.
        if world.rank == 0:
            world.probe(peer)
        world.sendrecv(own[outgoing], peer, own[incoming], peer)
        assert np.array_equal(own[incoming], theirs[outgoing])


@ranks(2)
def test_a_collectives_input_may_overlap_its_output(world):
    rank, size = world.rank, 1 << 17
    start = [np.arange(2 * size).reshape(2, size) * (rank + 1) for rank in range(2)]
    data = start[rank].copy()
    world.alltoall(data, data)
    assert np.array_equal(data, [start[0][rank], start[1][rank]])
    data = start[rank].copy()
    world.allgather(data[0], data)
    assert np.array_equal(data, [start[0][0], start[1][0]])
    data = start[rank].copy()
    world.reduce_scatter(data, data[0])
    assert np.array_equal(data[0], 3 * start[0][rank])
