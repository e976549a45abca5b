"""A process group: PyTorch's calls, as those of a communicator. Each returns its ``Work`` at once."""

from __future__ import annotations

import os
import threading
from collections import deque
from contextlib import suppress
from functools import wraps
from inspect import signature
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any, Final, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from .._world import World, init
from ._eager import never_compiled
from ._identity import NAME, Identity
from ._monitored import call_the_roll
from ._work import Work

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from datetime import timedelta

    from .._collectives import Op
    from .._comm import Comm
    from .._ringway import Request

_Arguments = ParamSpec("_Arguments")
_Item = TypeVar("_Item")

_OPS: Final[dict[object, Op]] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}


def create(options: Any, _: object) -> ProcessGroup:
    """A group shares the default group's engine. If that is another back end's, it starts one of its own."""
    members: list[int] = list(options.global_ranks_in_group)
    default, details = dist.group.WORLD, (members, str(options.group_id), options.store, options.timeout)
    if isinstance(default, ProcessGroup):
        return ProcessGroup(default._comm.subgroup(members), *details)
    store, rank, size = options.store, options.group_rank, options.group_size

    def allgather(own: bytes) -> list[bytes]:
        # The store may outlive a restart of the ranks, or a default group that the program has destroyed.
        place = f"ringway/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        place += f"/{(store.add(place, 1) - 1) // size}"
        store.set(f"{place}/{rank}", own)
        return [store.get(f"{place}/{other}") for other in range(size)]

    return ProcessGroup(init(allgather=allgather, rank=rank, size=size), *details)


def _with_short_forms(method: Callable[..., Work]) -> Callable[..., Any]:
    """PyTorch has forms that take one tensor, as in ``broadcast(tensor, root)``, and call the full form."""

    def either(group: ProcessGroup, *arguments: Any, **named: Any) -> Any:
        if named or any(isinstance(argument, Tensor) for argument in arguments):
            return getattr(dist.ProcessGroup, method.__name__)(group, *arguments, **named)
        return method(group, *arguments)

    return either


def _keeping_order(per_tensor_of: str | None = None) -> Callable[[Callable[..., Work]], Callable[..., Work]]:
    """A call that raises still takes its places in the order of collectives, so that the other ranks fail
    too, and do not take this rank's next call for it. It has one, or one for each tensor of that argument."""

    def decorate(method: Callable[..., Work]) -> Callable[..., Work]:
        @wraps(method)
        def call(group: ProcessGroup, *arguments: Any, **named: Any) -> Work:
            before = group._posted
            try:
                return method(group, *arguments, **named)
            except Exception:
                given = signature(method).bind(group, *arguments, **named).arguments
                places = 1 if per_tensor_of is None else len(given[per_tensor_of])
                while group._posted < before + places:
                    group._posted += 1
                    group._comm._channel.refuse_collective()
                raise

        return call

    return decorate


@never_compiled
class ProcessGroup(Identity):
    """What ``init_process_group("ringway")`` and ``new_group`` make."""

    def __init__(self, comm: Comm, members: list[int], name: str, store: Store, timeout: timedelta) -> None:
        super().__init__(comm.rank, comm.size, name, store)
        self._comm, self._members, self._timeout = comm, members, timeout
        # The collectives that may not have ended, oldest first. A barrier waits for them, as Gloo's does.
        self._earlier: deque[Work] = deque()
        self._lock = threading.Lock()
        self._posted = 0
        # PyTorch's own tags have 31 bits.
        self._own_tags = count(1 << 32)

    def split_group(  # type: ignore[override]
        self, ranks: list[int], *, timeout: timedelta, group_name: str, group_desc: str | None, **_: Any
    ) -> ProcessGroup | None:
        if self._comm.rank not in ranks:
            return None
        store = PrefixStore(f"{group_name}/", self.get_group_store())
        group = ProcessGroup(self._comm.subgroup(ranks), self._in_job(ranks), group_name, store, timeout)
        group.setGroupDesc(group_desc or "")
        return group

    def _get_sequence_number_for_group(self) -> int:
        return self._posted

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def shutdown(self) -> None:
        with suppress(RuntimeError):
            for work in self._take_earlier():
                work.wait()
        if isinstance(self._comm, World):
            self._comm.close(self._timeout.total_seconds())

    def abort(self) -> None:
        if isinstance(self._comm, World):
            self._comm.abort()

    def barrier(self, opts: Any = None) -> Work:
        earlier = self._take_earlier()
        work = self._collective([self._post(self._comm.ibarrier)], [], opts)
        work.include(earlier)
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        comm, tag, timeout = self._comm, next(self._own_tags), timeout or self._timeout
        if comm.rank != 0:
            answer, call = comm.irecv_object(0, tag), comm.isend(b"", 0, tag)
            # Rank 0 may come late, and then wait for others. It no longer listens once it has answered.
            self._work([answer], [], self._timeout + timeout).wait()
            call.cancel()
            absent = answer.value
        else:
            absent = call_the_roll(comm, tag, timeout.total_seconds())
        if absent:
            raise dist.DistBackendError(
                f"ringway: ranks {self._in_job(absent)} did not reach the barrier in time"
            )

    @_with_short_forms
    @_keeping_order()
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._collective([self._post(self._comm.ibroadcast, tensor, _root(opts))], tensors, opts)

    @_with_short_forms
    @_keeping_order()
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._collective([self._post(self._comm.iallreduce, tensor, _op(opts, tensor))], tensors, opts)

    @_keeping_order(per_tensor_of="tensors")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._collective(
            [self._post(self._comm.iallreduce, each, _op(opts, each)) for each in tensors], tensors, opts
        )

    @_with_short_forms
    @_keeping_order()
    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._collective(
            [self._post(self._comm.ireduce, tensor, _op(opts, tensor), _root(opts))], tensors, opts
        )

    @_with_short_forms
    @_keeping_order(per_tensor_of="inputs")
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        requests, copies = [], []
        for blocks, own in zip(outputs, inputs, strict=True):
            whole, parts = _room_for(blocks)
            requests.append(self._post(self._comm.iallgatherv, own, whole, _counts(blocks)))
            copies += parts
        return self._collective(requests, [target for target, _ in copies], opts, copies)

    @_keeping_order(per_tensor_of="inputs")
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        work: Work = self.allgather([list(blocks) for blocks in zip(*outputs, strict=True)], inputs, opts)
        return work

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_keeping_order(per_tensor_of="inputs")
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        requests = [
            self._post(self._comm.iallgather, own, whole) for whole, own in zip(outputs, inputs, strict=True)
        ]
        return self._collective(requests, outputs, opts)

    @_with_short_forms
    @_keeping_order()
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        own, blocks = _only(inputs), outputs[0] if outputs else []
        whole, copies = _room_for(blocks) if blocks else (None, [])
        return self._collective(
            [self._post(self._comm.igather, own, whole, _root(opts))], blocks, opts, copies
        )

    @_keeping_order()
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._collective([self._post(self._comm.igather, input, output, _root(opts))], [output], opts)

    @_with_short_forms
    @_keeping_order()
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        own, whole = _only(outputs), _joined(inputs[0]) if inputs and inputs[0] else None
        return self._collective([self._post(self._comm.iscatter, whole, own, _root(opts))], outputs, opts)

    @_with_short_forms
    @_keeping_order()
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        own, blocks = _only(outputs), _only(inputs)
        if len(set(_counts(blocks))) == 1:
            return self.reduce_scatter_single(own, _joined(blocks), opts)
        whole = _joined(blocks)
        copies = [(own, whole.split(_counts(blocks))[self._comm.rank])]
        return self._collective(
            [self._post(self._comm.iallreduce, whole, _op(opts, own))], outputs, opts, copies
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_keeping_order(per_tensor_of="inputs")
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._collective(
            [self._post(self._comm.ireduce_scatter, whole, own, _op(opts, own)) for own, whole in pairs],
            outputs,
            opts,
        )

    @_keeping_order()
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        whole, copies = _room_for(outputs)
        request = self._post(self._comm.ialltoallv, _joined(inputs), whole, _counts(inputs), _counts(outputs))
        return self._collective([request], outputs, opts, copies)

    @_keeping_order()
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Work:
        def counts(tensor: Tensor, rows: list[int]) -> list[int]:
            return [
                each * prod(tensor.shape[1:])
                for each in rows or [len(tensor) // self._comm.size] * self._comm.size
            ]

        request = self._post(
            self._comm.ialltoallv, input, output, counts(input, input_rows), counts(output, output_rows)
        )
        return self._collective([request], [output], opts)

    def send(self, tensors: list[Tensor], dest: int, tag: int) -> Work:
        return self._work([self._comm.isend(each, dest, tag) for each in tensors], tensors, self._timeout)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work:
        return self._work([self._comm.irecv(each, source, tag) for each in tensors], tensors, self._timeout)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # The names that C++ and earlier releases call.
    recvAnysource = recv_anysource
    _allgather_base = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced
    alltoall_base: Any = all_to_all_single

    def _post(
        self, start: Callable[_Arguments, Request], *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> Request:
        """The communicator gives a collective its place even if it refuses it."""
        self._posted += 1
        return start(*arguments, **named)

    def _in_job(self, ranks: list[int]) -> list[int]:
        """The default group has no list of members."""
        return [self._members[rank] for rank in ranks] if self._members else ranks

    def _take_earlier(self) -> list[Work]:
        with self._lock:
            earlier, self._earlier = self._earlier, deque()
        return list(earlier)

    def _collective(
        self,
        requests: list[Request],
        tensors: list[Tensor],
        opts: Any,
        copies: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Work:
        own = getattr(opts, "timeout", self._timeout)
        work = self._work(requests, tensors, own if own.total_seconds() > 0 else self._timeout, copies)
        # PyTorch waits for any other at once.
        if getattr(opts, "asyncOp", True):
            with self._lock:
                while self._earlier and self._earlier[0].is_completed():
                    self._earlier.popleft()
                self._earlier.append(work)
        return work

    def _work(
        self,
        requests: list[Request],
        tensors: list[Tensor],
        timeout: timedelta,
        copies: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Work:
        return Work(requests, tensors, copies, timeout, self._members)


def _only(given: list[_Item]) -> _Item:
    if len(given) != 1:
        raise ValueError(f"the back end {NAME} takes one tensor a rank in this call, not {len(given)}")
    return given[0]


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", 0))


def _op(opts: Any, tensor: Tensor) -> Op:
    given = getattr(opts, "reduceOp", opts or dist.ReduceOp.SUM)
    op = _OPS.get(getattr(given, "op", given))
    if op is None:
        raise ValueError(f"the back end {NAME} has only these operations: {', '.join(map(str, _OPS))}")
    return "or" if op == "sum" and tensor.dtype == torch.bool else op


def _counts(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _room_for(tensors: list[Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """One tensor to receive them all in, and each with its part of that."""
    whole = tensors[0].new_empty(sum(_counts(tensors)))
    return whole, list(zip(tensors, whole.split(_counts(tensors)), strict=True))
