"""Collectives of objects and numbers, means, 16-bit floats, and arrays that offer only DLPack."""

import math
import sys
import threading

import numpy as np
import pytest

import ringway
from jobs import die, ranks


def value_of(rank):
    return {"rank": rank, "large": np.arange(100_000.0 * (1 + rank)), "text": "x" * (400_000 * (rank % 2))}


def assert_value(given, rank):
    np.testing.assert_equal(given, value_of(rank))
    assert given["large"].flags.writeable and given["large"].flags.aligned


@ranks(3)
def test_collectives_of_objects_return_the_values_and_pass_the_programs_receives(world):
    wildcard = world.irecv_bytes()
    for root in range(world.size):
        is_root = world.rank == root
        assert_value(world.broadcast_object(value_of(root) if is_root else None, root), root)
        assert_value(world.scatter_object(map(value_of, range(3)) if is_root else None, root), world.rank)
        gathered = world.gather_object(value_of(world.rank), root)
        assert len(gathered) == 3 if is_root else gathered is None
        for rank, value in enumerate(gathered or []):
            assert_value(value, rank)
    for rank, value in enumerate(world.allgather_object(value_of(world.rank))):
        assert_value(value, rank)
    assert world.allgather_object(None) == [None] * 3 and not wildcard.test()
    world.barrier()


@ranks(2)
def test_a_value_that_cannot_be_given_fails_every_rank_and_leaves_them_in_step(world):
    value = threading.Lock() if world.rank == 1 else 0
    for call in [
        lambda: world.broadcast_object(value, 1),
        lambda: world.gather_object(value),
        lambda: world.allgather_object(value),
        lambda: world.scatter_object([value, 1], 1),
        lambda: world.scatter_object([1, 2, 3], 1),
    ]:
        with pytest.raises(
            Exception, match="pickle|3 values for 2" if world.rank else "rank 1 could not give"
        ):
            call()
    assert world.allgather_object(world.rank) == [0, 1]


@ranks(2, dying=1)
def test_a_collective_of_objects_names_a_lost_rank(world):
    if world.rank == 1:
        die()
    with pytest.raises(ringway.PeerLost):
        world.gather_object(0)


@ranks(3)
def test_a_reduction_of_a_number_returns_the_result(world):
    assert world.allreduce(world.rank) == 3 and world.allreduce(1 << 70) == 3 << 70
    assert world.allreduce(0.5 if world.rank else 0) == 1.0
    assert world.allreduce(world.rank, "avg") == 1.0 and world.allreduce(world.rank > 0, "and") is False
    assert world.allreduce(np.float32(2), "product") == 8 and world.allreduce(np.bool_(world.rank), "or")
    assert world.allreduce(np.bool_(True)) == 3 and world.allreduce(np.uint8(200)) == 600
    assert math.isnan(world.allreduce(math.nan if world.rank == 1 else 1.0, "min"))
    assert world.reduce(world.rank, "max", root=1) == (2 if world.rank == 1 else None)
    with pytest.raises(ringway.Mismatch):
        world.allreduce(1, "min" if world.rank else "max")


@ranks(3)
def test_a_mean_is_there_once_the_request_has_ended(world):
    for dtype in "f2", "f4", "f8", "c8":
        for count, step in (6, 1), (6, 2), (600_000, 1):
            own = np.full(count * step, 3 * world.rank + 1, dtype)
            world.iallreduce(own[::step], "avg").wait()
            assert (own[::step] == 4).all() and (step == 1 or own[1] == 3 * world.rank + 1)
    own, block = np.full(6, float(world.rank)), np.empty(2)
    world.reduce_scatter(own, block, "avg")
    world.reduce(own, "avg", root=2)
    assert (block == 1).all() and (own == (1 if world.rank == 2 else world.rank)).all()
    with pytest.raises(ringway.InvalidArgument, match="needs floats"):
        world.allreduce(np.zeros(2, int), "avg")


@ranks(3)
def test_an_input_may_lie_in_the_output(world):
    grid = np.full((3, 4), world.rank)
    world.allgather(grid[world.rank], grid)
    assert (range(3) == grid.T).all()
    world.alltoall(grid, grid)
    assert (grid == world.rank).all()


class Tensor:
    """It has DLPack and no buffer protocol."""

    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


@ranks(2)
def test_dlpack_is_used_in_place(world):
    for select in (
        lambda it: it,
        lambda it: it.T,
        lambda it: it[::-1, 1:3],
        lambda it: it[0, 0, ...],
        lambda it: it[:0],
    ):
        array, expected = np.arange(12, dtype="f2").reshape(3, 4), np.arange(12, dtype="f2").reshape(3, 4)
        references = sys.getrefcount(array)
        world.allreduce(Tensor(select(array)))
        select(expected)[...] *= 2
        assert (array == expected).all() and sys.getrefcount(array) == references
    with pytest.raises(ringway.InvalidArgument, match="read-only"):
        world.irecv(Tensor(np.frombuffer(b"1234", "u1")))
    with pytest.raises(ringway.InvalidArgument, match="GPU"):
        world.isend(Tensor(np.zeros(1), device=2), 0)


@ranks(1)
def test_the_package_does_not_import_pytorch(world):
    assert "torch" not in sys.modules
