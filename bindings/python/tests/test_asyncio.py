"""Awaiting requests."""

import asyncio
import gc
import os
import selectors

import pytest

import ringway
from jobs import ranks


class CountingSelector(selectors.EpollSelector):
    turns = 0

    def select(self, timeout=None):
        self.turns += 1
        return super().select(timeout)


@ranks(2)
def test_tasks_await_a_peer_while_the_loop_sleeps(world):
    selector = CountingSelector()

    async def answer(tag):
        request = world.irecv_object(1, tag)
        assert (await request).tag == tag
        await world.isend_object(request.value * 2, 1, tag)

    async def serve():
        answers = asyncio.gather(*map(answer, range(200)))
        await asyncio.sleep(0.5)
        assert selector.turns < 10
        await world.ibarrier()
        await answers

    if world.rank == 0:
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
            return runner.run(serve())
    world.barrier()
    for tag in reversed(range(200)):
        world.send_object(tag, 0, tag)
        assert world.recv_object(0, tag) == 2 * tag


def test_a_timed_out_await_leaves_the_request_to_other_tasks_and_loops(world):
    request = world.irecv_bytes()

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.01)

    async def share():
        asyncio.get_running_loop().call_later(0.01, world.send, b"late", 0)
        return await asyncio.gather(
            asyncio.ensure_future(request), asyncio.ensure_future(request), give_way()
        )

    async def give_way():
        return await request

    asyncio.run(give_up())
    assert asyncio.run(share()) == [ringway.Status(0, 0, 4)] * 3 and request.value == b"late"


def test_a_failure_is_raised_by_the_await(world):
    async def receive():
        asyncio.get_running_loop().call_soon(world.send, b"too long", 0)
        await world.irecv(bytearray(1))

    with pytest.raises(ringway.Truncated):
        asyncio.run(receive())


def test_finished_loops_leave_no_descriptor_and_no_receive_behind(world):
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(world.irecv_bytes(), 0.001)

    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        asyncio.run(give_up())
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before
    world.send(b"free", 0)
    assert world.try_probe() is not None
