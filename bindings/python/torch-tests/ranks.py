"""The ranks of the jobs that test_backend.py starts. The argument names the function that they run."""

import itertools
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp, checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import ringway
import ringway.torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
OPS = {
    **dict.fromkeys(FLOATS, (*ARITHMETIC, ReduceOp.AVG)),
    **dict.fromkeys(INTEGERS, (*ARITHMETIC, *BITWISE)),
    torch.bool: (*ARITHMETIC, *BITWISE),
    torch.complex64: (ReduceOp.SUM,),
}


def results_of(group, dtype, is_strided):
    """What every call gives, by name."""
    rank, size, root = group.rank(), group.size(), group.size() - 1
    numbers, results = torch.Generator().manual_seed(rank), {}

    def tensor(rows=2):
        dense = torch.randint(0, 4, (rows, 3), generator=numbers).to(dtype)
        return dense.T.contiguous().T if is_strided else dense

    def tensors():
        return [tensor() for _ in range(size)]

    def for_gloo(given):
        """It has no reduce or gather of complex numbers, but they are pairs of real ones."""
        return torch.view_as_real(given) if dtype.is_complex and group is not dist.group.WORLD else given

    def call(function, output, *arguments, name="", **options):
        function(output, *arguments, group=group, async_op=True, **options).wait()
        results[f"{function.__name__} {name}"] = output

    for op in OPS[dtype]:
        call(dist.all_reduce, tensor(), op, name=op)
        call(dist.reduce_scatter_tensor, tensor(), tensor(2 * size), op, name=op)
        call(dist.reduce_scatter, tensor(), tensors(), op, name=op)
        call(dist.reduce, for_gloo(tensor()), root, op, name=op)
        if rank != root:
            del results[f"reduce {op}"]
    call(dist.all_reduce_coalesced, [tensor(), tensor(5)])
    call(dist.broadcast, tensor(), root)
    call(dist.all_gather, tensors(), tensor())
    call(dist.all_gather_into_tensor, tensor(2 * size), tensor())
    call(dist.all_to_all, tensors(), tensors())
    call(dist.all_to_all_single, tensor(size), tensor(size))
    rows = [rank + other for other in range(size)]
    call(dist.all_to_all_single, tensor(sum(rows)), tensor(sum(rows)), rows, rows, name="uneven")
    call(dist.scatter, tensor(), tensors() if rank == root else None, root)
    results["gather"] = [for_gloo(it) for it in tensors()] if rank == root else None
    dist.gather(for_gloo(tensor()), results["gather"], root, group)
    if size > 1:
        results["ring"], outgoing = tensor(), tensor()
        ends = (dist.isend, outgoing, (rank + 1) % size), (dist.irecv, results["ring"], (rank - 1) % size)
        for work in dist.batch_isend_irecv([dist.P2POp(*end, group) for end in ends]):
            work.wait()
    return results


def calls_agree_with_gloo():
    gloo = dist.new_group(backend="gloo")
    for dtype, is_strided in itertools.product(OPS, [False, True]):
        # Gloo cannot take strided tensors in every call, so it is given dense ones.
        ours, theirs = results_of(dist.group.WORLD, dtype, is_strided), results_of(gloo, dtype, False)
        for name in {"gather", f"reduce {ReduceOp.SUM}"} & set(theirs) if dtype.is_complex else []:
            theirs[name] = tree_map_only(torch.Tensor, torch.view_as_complex, theirs[name])
        if dtype == torch.bool:
            # Gloo adds booleans as bytes.
            theirs = tree_map_only(torch.Tensor, lambda it: it.view(torch.uint8) != 0, theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def groups_objects_and_futures_work():
    rank, size = dist.get_rank(), dist.get_world_size()
    ends, values = dist.new_group([0, size - 1]), [None] * size
    dist.all_gather_object(values, {"rank": rank})
    assert values == [{"rank": other} for other in range(size)]
    if rank in (0, size - 1):
        future = dist.all_reduce(torch.tensor(rank + 1), group=ends, async_op=True).get_future()
        # A callback may wait for another future.
        again = future.then(
            lambda it: dist.all_reduce(it.value()[0], group=ends, async_op=True).get_future().wait()
        )
        assert again.wait()[0] == 2 * (size + 1)
    late = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(late)
    assert late.tolist() == [size * size] * 2
    own = torch.tensor([rank])
    dist.group.WORLD.broadcast(own, 1).wait()
    assert own == 1
    blocks = [torch.empty(1) for _ in range(size)]
    dist.all_gather(blocks, torch.tensor([float(rank)]), async_op=True)
    dist.barrier()
    assert torch.cat(blocks).tolist() == list(range(size))
    if rank == 0:
        assert {dist.recv(torch.empty(1), tag=5) for _ in range(1, size)} == set(range(1, size))
    else:
        dist.send(torch.ones(1), 0, tag=5)
    dist.destroy_process_group()
    dist.init_process_group("ringway")


def tensors_need_no_conversion():
    with ringway.init(rank=0, size=1) as world:
        weights, copy = (
            torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16)),
            torch.zeros(8, dtype=torch.bfloat16),
        )
        world.allreduce(weights, "avg")
        world.sendrecv(weights, 0, copy[::2], 0)
        assert copy.tolist() == [1, 0] * 4
        with pytest.raises(ringway.InvalidArgument, match="negated"):
            world.allreduce(torch.ones(1, dtype=torch.complex64).conj().imag)


def memory_in_flight_is_never_freed():
    with ringway.init(rank=0, size=1) as world:
        ramp = torch.arange(1 << 22, dtype=torch.float32)
        sent, received = ramp.clone(), torch.zeros_like(ramp)
        sends = [world.isend(half, 0, tag) for tag, half in enumerate(sent.chunk(2))]
        for tag, half in reversed(list(enumerate(received.chunk(2)))):
            with pytest.raises(RuntimeError, match="not resizable"):
                sent.untyped_storage().resize_(0)
            world.recv(half, 0, tag)
            sends[tag].wait()
        assert torch.equal(received, ramp)

        receive = world.irecv(received, 0)
        with pytest.raises(RuntimeError, match="not resizable"):
            received[:].resize_(2 * len(ramp))
        world.send(-ramp, 0)
        receive.wait()
        assert torch.equal(received, -ramp)
        shared = ramp.clone().share_memory_()
        send = world.isend(shared, 0)
        with pytest.raises(RuntimeError, match="not resizable"):
            shared.untyped_storage().resize_(0)
        assert shared.is_shared() and len(world.recv_bytes(0)) == send.wait().bytes

        with pytest.raises(ZeroDivisionError):
            [world.irecv(received, 0), 1 / 0]
        for each in sent, received:
            assert torch.equal(each.resize_(2 * len(ramp))[: len(ramp)].abs(), ramp)

        # This moves a storage too, and so does putting a tensor into a queue between processes.
        for sent in ramp.clone(), torch.from_numpy(ramp.numpy().copy()):
            send = world.isend(sent, 0)
            sent.share_memory_()
            world.recv(received[: len(ramp)].zero_(), 0)
            send.wait()
            assert sent.is_shared() and torch.equal(sent, ramp) and torch.equal(received[: len(ramp)], ramp)

        received.untyped_storage().resize_(8)
        with pytest.raises(ringway.InvalidArgument, match="beyond its storage"):
            world.irecv(received, 0)
        received.untyped_storage().resize_(0)


def a_tensor_can_be_resized_once_its_operation_has_ended():
    rank, size = dist.get_rank(), dist.get_world_size()
    waits = [
        lambda work: work.wait(),
        lambda work: work.get_future().wait(),
        lambda work: dist.barrier(),
        lambda work: next(filter(None, iter(work.is_completed, None))),
    ]
    data = torch.empty(0)
    for count, wait, op in itertools.product([3, 1 << 20], waits * 20, [ReduceOp.SUM, ReduceOp.AVG]):
        data.resize_(2 * count).fill_(1)
        view = data[::2] if rank else data[:count]
        wait(dist.all_reduce(view, op, async_op=True))
        assert view[-1] == (size if op == ReduceOp.SUM else 1)
        data.untyped_storage().resize_(0)
        data = data[:0]


def trained(wrap, steps=5):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(9, 301), torch.nn.Tanh(), torch.nn.Linear(301, 9)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        batch = torch.randn(8, 9)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    return [it.full_tensor() if hasattr(it, "full_tensor") else it for it in model.parameters()]


def models_learn_the_same_weights():
    def compressed(model, group):
        model = DistributedDataParallel(model, process_group=group)
        model.register_comm_hook(group, default_hooks.allreduce_hook)
        return model

    def sharded(model, group):
        for part in model[0], model:
            fully_shard(part, mesh=DeviceMesh.from_group(group, "cpu"))
        return model

    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    for wrap in lambda model, group: DistributedDataParallel(model, process_group=group), compressed, sharded:
        ours, theirs = (trained(lambda model, wrap=wrap, group=group: wrap(model, group)) for group in groups)
        # A sum of more than two depends on its order.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0 if dist.get_world_size() <= 2 else 1e-6)


def compiled_and_checkpointed_models_learn_the_same_weights():
    def compiled(model, group):
        # C++ broadcasts the buffers of this layer, from inside the compiled call.
        model.append(torch.nn.BatchNorm1d(9))
        return torch.compile(DistributedDataParallel(model, process_group=group), backend="aot_eager")

    def restored(model, group):
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
        folder = Path(os.environ["SCRATCH"], dist.get_backend(group))
        checkpoint.async_save(model.state_dict(), checkpoint_id=folder, process_group=group).result()
        torch.nn.init.zeros_(model[0].weight)
        checkpoint.load(model.state_dict(), checkpoint_id=folder, process_group=group)
        assert model[0].weight.full_tensor().any()
        return model

    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    for wrap in compiled, restored:
        ours, theirs = (trained(lambda model, wrap=wrap, group=group: wrap(model, group)) for group in groups)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def a_monitored_barrier_names_the_absent():
    group, rank = dist.group.WORLD, dist.get_rank()
    group.monitored_barrier(timedelta(seconds=100))
    if rank != 1:
        with pytest.raises(RuntimeError, match=r"ranks \[1\] did not reach"):
            group.monitored_barrier(timedelta(seconds=2))
    dist.barrier()
    if rank == 1:
        with pytest.raises(RuntimeError, match="did not reach"):
            group.monitored_barrier()
    group.monitored_barrier(timedelta(seconds=100))


def a_group_splits():
    rank, total = dist.get_rank(), torch.tensor([dist.get_rank() + 1])
    part = dist.group.WORLD.split_group(
        [2, 0], timeout=timedelta(seconds=100), group_name="a", group_desc=None
    )
    if rank != 1:
        part.allreduce([total]).wait()
        assert (part.rank(), total) == (1 - rank // 2, 4)
    assert (part is None) == (rank == 1)


def a_wait_times_out():
    hasty = dist.new_group(timeout=timedelta(seconds=0.2))
    if dist.get_rank() == 0:
        work = dist.all_reduce(torch.ones(1), group=hasty, async_op=True)
        for wait in work.wait, work.get_future().wait:
            with pytest.raises(RuntimeError, match="timed out"):
                wait()
        assert not work.is_completed()
    dist.barrier()


def a_refused_call_fails_on_every_rank_and_the_next_one_works():
    is_odd = dist.get_rank() == 1
    op = dist._make_nccl_premul_sum(2.0) if is_odd else ReduceOp.SUM
    for call in dist.all_reduce, lambda tensor, op: dist.all_reduce_coalesced([tensor, tensor.clone()], op):
        with pytest.raises(ValueError if is_odd else RuntimeError):
            call(torch.ones(1), op)
        total = torch.tensor([10.0])
        dist.all_reduce(total)
        assert total == 10 * dist.get_world_size()


def a_dead_rank_is_named():
    model = DistributedDataParallel(torch.nn.Linear(3, 3))
    loss = model(torch.ones(3)).sum()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for step in loss.backward, lambda: dist.all_reduce(torch.ones(1)), lambda: dist.recv(torch.ones(1), 1):
        with pytest.raises(RuntimeError, match="rank 1 is lost"):
            step()
    print("named")


torch.set_num_threads(1)
dist.init_process_group("ringway")
globals()[sys.argv[1]]()
dist.destroy_process_group()
