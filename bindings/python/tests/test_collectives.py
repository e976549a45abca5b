"""Collectives, against NumPy's answers, and communicators."""

import itertools

import numpy as np
import pytest

import ringway
from jobs import announce, die, expect, ranks

OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@ranks(3)
def test_reductions_read_the_element_type_from_the_buffer(world):
    def check(dtype, ops):
        everyone = np.random.default_rng(1).integers(-3, 4, (world.size, 40)).astype(dtype)
        if everyone.dtype.kind == "c":
            everyone *= 1 + 2j
        for op, function in ops.items():
            own = everyone[world.rank].copy()
            world.allreduce(own, op=op)
            assert np.array_equal(own, function.reduce(everyone, dtype=dtype)), (dtype, op)

    for dtype in "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", np.longlong:
        check(dtype, OPS | BITWISE)
    for dtype in "f4", "f8":
        check(dtype, OPS)
    for dtype in "c8", "c16":
        check(dtype, {"sum": np.add})
    check(bool, BITWISE | {"max": np.maximum})

    unaligned = np.frombuffer(bytearray(8 * 50_000 + 1), np.float64, offset=1)
    unaligned[:] = 0.5
    world.allreduce(unaligned)
    assert (unaligned == 1.5).all()


@ranks(3)
def test_every_collective_puts_each_block_in_its_place(world):
    rank, root, counts = world.rank, 1, np.array([1, 0, 2])

    def on_root(value):
        return value if rank == root else None

    def filled(call, length):
        output = np.full(length, -1)
        call(output)
        return output.tolist()

    world.barrier()
    text = b"root" if rank == root else bytearray(4)
    world.broadcast(text, root=root)
    assert text == b"root"

    total = np.array([rank + 1])
    total.flags.writeable = rank == root
    world.reduce(total, "product", root)
    assert total == (6 if rank == root else rank + 1)

    pair, uneven = np.array([rank, 10 + rank]), np.full(counts[rank], rank)
    gathered = filled(lambda output: world.gather(pair, on_root(output), root), 6)
    assert gathered == ([0, 10, 1, 11, 2, 12] if rank == root else [-1] * 6)
    gathered = filled(lambda output: world.gatherv(uneven, on_root(output), on_root(counts), root), 3)
    assert gathered == ([0, 2, 2] if rank == root else [-1] * 3)
    assert filled(lambda output: world.allgather(pair, output), 6) == [0, 10, 1, 11, 2, 12]
    assert filled(lambda output: world.allgatherv(uneven, output, counts), 3) == [0, 2, 2]

    three = np.arange(3)
    assert filled(lambda output: world.scatter(on_root(three), output, root), 1) == [rank]
    scattered = filled(
        lambda output: world.scatterv(on_root(three), output, on_root(counts), root), counts[rank]
    )
    assert scattered == [[0], [], [1, 2]][rank]
    assert filled(lambda output: world.alltoall(three + 10 * rank, output), 3) == [rank, 10 + rank, 20 + rank]
    swapped = filled(
        lambda output: world.alltoallv(three, output, counts, [counts[rank]] * 3), 3 * counts[rank]
    )
    assert swapped == [[0], [], [1, 2]][rank] * 3
    assert filled(lambda output: world.reduce_scatter(three * rank, output), 1) == [3 * rank]


@pytest.mark.parametrize(
    ("buffer", "op", "complaint"),
    [
        (np.zeros(2), "mean", "op = 'mean': expected one of sum, avg, product"),
        (np.zeros(2), max, "expected one of"),
        (np.zeros(2), "xor", "f64"),
        (np.zeros(2, "g"), "sum", 'format "g" cannot be reduced'),
        (np.zeros(2, np.dtype("f8").newbyteorder()), "sum", "byte order"),
        (np.zeros(2, complex), "max", "only be summed"),
        (np.zeros(2, bool), "sum", "booleans"),
        (b"bytes", "sum", "read-only"),
    ],
)
def test_a_reduction_that_cannot_work_says_why(world, buffer, op, complaint):
    with pytest.raises(ringway.InvalidArgument, match=complaint):
        world.iallreduce(buffer, op)


@ranks(2)
def test_ranks_that_disagree_or_err_get_errors_and_can_go_on(world):
    with pytest.raises(ringway.Mismatch):
        world.allreduce(np.zeros(4, ["f8", "i8"][world.rank]))
    with pytest.raises([ringway.InvalidArgument, ringway.Mismatch][world.rank]):
        world.allreduce([bytes(32), np.zeros(4)][world.rank])
    with pytest.raises([ringway.InvalidArgument, ringway.Mismatch][world.rank]):
        world.allgather(np.zeros(2), np.zeros([3, 4][world.rank]))
    ones = np.ones(4)
    world.allreduce(ones)
    assert (ones == 2).all()


@ranks(4)
def test_split_and_dup_make_separate_communicators(world):
    half = world.split(color=world.rank % 2, key=-world.rank)
    assert (type(half), half.size, half.rank) == (ringway.Comm, 2, 1 - world.rank // 2)
    twin = half.dup()
    sends = [
        comm.isend_object((name, np.full(50_000, world.rank)), 1 - half.rank)
        for name, comm in enumerate([half, twin])
    ]
    for expected, comm in (1, twin), (0, half):
        request = comm.irecv_object()
        assert request.wait().source == 1 - half.rank
        assert request.value[0] == expected and (request.value[1] == world.rank ^ 2).all()
    ringway.wait_all(sends)


@ranks(3)
def test_a_subgroup_is_made_by_its_members_alone_in_the_order_listed(world):
    if world.rank == 1:
        return expect("used")
    # Rank 0 makes its communicators only when rank 2 has both of its own, and has sent on them.
    if world.rank == 0:
        expect("sent")
    first, second = world.subgroup([2, 0]), world.subgroup(np.array([2, 0]))
    assert (type(first), first.size, first.rank) == (ringway.Comm, 2, 1 - world.rank // 2)
    if world.rank == 2:
        sends = [first.isend(b"first", 1), second.isend(b"second", 1)]
        announce("sent")
        ringway.wait_all(sends)
    else:
        assert second.recv_bytes(0) == b"second" and first.recv_bytes(0) == b"first"
    members = np.empty(2, int)
    first.allgather(np.array([world.rank]), members)
    assert members.tolist() == [2, 0]
    announce("used")


@ranks(4, dying=1)
def test_the_survivors_of_a_loss_go_on_in_a_subgroup(world):
    if world.rank == 1:
        die()
    with pytest.raises(ringway.PeerLost) as caught:
        world.allreduce(np.ones(3))
    survivors = world.subgroup(rank for rank in range(world.size) if rank != caught.value.rank)
    total = np.full(100_000, world.rank)
    survivors.allreduce(total)
    assert survivors.size == 3 and (total == 5).all()
    sending = survivors.isend_object(np.full(1 << 18, world.rank), (survivors.rank + 1) % 3)
    assert (survivors.recv_object() == [3, 0, 2][survivors.rank]).all()
    sending.wait()
    survivors.barrier()


@ranks(2)
def test_a_wrong_list_of_ranks_is_refused_and_not_counted(world):
    own, other = world.rank, 1 - world.rank
    wrong = [
        ([], ringway.InvalidArgument, f"leaves out rank {own}"),
        ([other], ringway.InvalidArgument, f"leaves out rank {own}"),
        ([own, other, own], ringway.InvalidArgument, f"rank {own} is listed twice"),
        (itertools.repeat(own), ringway.InvalidArgument, "listed twice"),
        ([own, 2], ringway.InvalidArgument, "rank = 2: this communicator has ranks 0 to 1"),
        ([own, -1], ringway.InvalidArgument, "rank = -1"),
        ([own, ringway.NULL_RANK], ringway.InvalidArgument, "has ranks 0 to 1"),
        ([0, 1.0], TypeError, "rank must be an integer, not float"),
        (2, TypeError, "not iterable"),
    ]
    for listed, kind, complaint in wrong[:: 1 + own]:
        with pytest.raises(kind, match=complaint):
            world.subgroup(listed)
    world.subgroup([0, 1]).barrier()


@ranks(2)
def test_ranks_whose_types_differ_only_in_meaning_are_told_both(world):
    for dtypes, names in [
        ((">c8", "<c8"), ("big-endian complex64 '>c8'", "x complex64 '<c8'")),
        ((">i4", "<i4"), ("'>i4'", "i32")),
        (("c8", "f8"), ("complex64", "f64")),
        (("f2", "S2"), ("f16", "'|S2'")),
        (("U2", "S8"), ("U2", "S8")),
        (("?", "u1"), ("bool", "u8")),
        (("M8[s]", "M8[10ms]"), ("datetime64[s]", "datetime64[10ms]")),
        (("M8[s]", "m8[s]"), ("datetime64", "timedelta64")),
        (("i4,f4", "f4,i4"), ("records",)),
        (("<i4,<i4", "<i4,>i4"), ("records",)),
        (("M8[s],i8", "M8[D],i8"), ("records",)),
        (([("x", "f4"), ("y", "f4")], [("y", "f4"), ("x", "f4")]), ("records",)),
    ]:
        dtype = dtypes[world.rank]
        with pytest.raises(ringway.Mismatch) as caught:
            world.allgather(np.zeros(3, dtype), np.zeros(6, dtype))
        assert all(name in str(caught.value) for name in names), caught.value
    with pytest.raises(ringway.Mismatch, match="complex64"):
        world.allreduce([np.zeros(2, "c8"), np.zeros(4, "f4")][world.rank])


@ranks(2)
def test_ranks_that_agree_on_an_unusual_type_move_it_at_any_alignment(world):
    for dtype in map(np.dtype, [">c8", "f2", "g", "U3", "V5", "m8[D]", "i4,f8", "i4,i4", "M8[s],i1"]):
        values = np.random.default_rng(0).integers(1, 128, 4 * dtype.itemsize, np.uint8).tobytes()
        unaligned = np.frombuffer(bytearray(len(values) + 1), dtype, offset=1)
        array = unaligned if world.rank else np.frombuffer(values, dtype)
        world.broadcast(array)
        assert array.tobytes() == values
