"""Closing, failing and exiting, with requests in flight."""

import os
import textwrap

import numpy as np
import pytest

import ringway
from jobs import announce, die, eventually, expect, launch, ranks, stopped

LARGE = 8 << 20


def run_pair(first: str, second: str):
    """Runs a program in which the two ranks do these things, and neither closes."""
    bodies = [textwrap.indent(textwrap.dedent(body), "    ") for body in (first, second)]
    start = "import sys, threading, time, ringway\nworld = ringway.init()"
    return launch(2, "-c", f"{start}\nif world.rank == 0:\n{bodies[0]}\nelse:\n{bodies[1]}")


@ranks(3, dying=2)
def test_a_killed_worker_fails_one_receive_by_name_and_the_others_carry_on(world):
    if world.rank == 2:
        world.recv_object(0)
        die()
    elif world.rank == 1:
        world.send_object(world.recv_object(0) * 2, 0)
    else:
        world.send_object(21, 2)
        with pytest.raises(ringway.PeerLost, match="rank 2 is lost") as caught:
            world.recv_object(ringway.ANY_SOURCE)
        assert caught.value.rank == 2
        world.send_object(21, 1)
        assert world.recv_object(ringway.ANY_SOURCE) == 42


@ranks(2)
def test_close_reports_exactly_the_failed_sends_that_nobody_saw(world):
    if world.rank == 1:
        return expect("posted")
    dropped, seen, tested = (world.isend(bytes(LARGE), 1, tag) for tag in range(3))
    world.isend_object([np.zeros(LARGE, np.uint8), np.ones(LARGE, np.uint8)], 1)
    del dropped
    announce("posted")
    eventually(lambda: seen.test() and tested.test())
    with pytest.raises(ringway.PeerClosed) as closed:
        seen.wait()
    with pytest.raises(ringway.Undelivered) as caught:
        world.close()
    assert closed.value.rank == 1 and caught.value.count == len(caught.value.messages) == 3
    assert {(lost.dest, lost.bytes, type(lost.error)) for lost in caught.value.messages} == {
        (1, LARGE, ringway.PeerClosed)
    }
    world.close()


@ranks(2)
def test_close_gives_up_at_its_timeout(world):
    if world.rank == 1:
        return expect("closed")
    world.isend(bytes(LARGE), 1, 7)
    with pytest.raises(ringway.Undelivered, match="tag 7 to rank 1"):
        world.close(timeout=0.05)
    announce("closed")


@ranks(2)
def test_a_close_that_gives_up_counts_each_object_once(world):
    if world.rank == 1:
        return expect("closed")
    kept = world.isend_object([np.zeros(LARGE, np.uint8), np.ones(LARGE, np.uint8)], 1)
    world.isend_object([np.zeros(LARGE, np.uint8), np.ones(LARGE, np.uint8)], 1)
    with pytest.raises(ringway.Undelivered) as caught:
        world.close(timeout=0.05)
    announce("closed")
    assert [lost.bytes for lost in caught.value.messages] == [LARGE] * 2
    with pytest.raises(ringway.Closed):
        kept.wait(0)


@ranks(2)
def test_a_close_that_times_out_names_the_rank_that_may_lack_messages(world):
    if world.rank == 1:
        world.send_object(os.getpid(), 0)
        return expect("closed")
    with stopped(world.recv_object(1)):
        world.send(b"in the kernel", 1)
        with pytest.raises(ringway.Undelivered) as caught:
            world.close(timeout=0.05)
    announce("closed")
    assert (caught.value.count, caught.value.unconfirmed) == (0, [1])


def test_a_closed_world_gives_errors(world):
    pending = world.irecv_bytes()
    world.close()
    world.close()
    calls = (
        pending.wait,
        world.recv_object,
        world.barrier,
        lambda: world.send(b"", 0),
        lambda: world.buffer(1),
    )
    for call in calls:
        with pytest.raises(ringway.Closed):
            call()


@ranks(2, joined=False)
def test_an_exception_in_a_with_block_makes_the_rank_lost_not_closed(rank):
    with pytest.raises([ZeroDivisionError, ringway.PeerLost][rank]), ringway.init() as world:
        if rank == 0:
            world.isend(bytes(LARGE), 1)
            raise ZeroDivisionError
        world.recv_bytes(ringway.ANY_SOURCE, tag=1)


def test_exit_delivers_sends_in_flight_while_daemon_threads_wait():
    job = run_pair(
        """
        def wait():
            try:
                world.recv(bytearray(1), 0)
            except ringway.Closed:
                pending.wait()
        pending, queue = world.iprobe(1), ringway.CompletionQueue()
        queue.push(world.irecv_object())
        threading.excepthook = lambda _: None
        for target in wait, wait, queue.wait:
            threading.Thread(target=target, daemon=True).start()
        world.isend(b"x" * 16, 1)
        world.isend(bytearray(b"y" * (8 << 20)), 1)
        """,
        """
        time.sleep(0.5)
        print(world.recv_bytes(0) == b"x" * 16, world.recv_bytes(0) == b"y" * (8 << 20))
        """,
    )
    assert (job.returncode, job.stdout, job.stderr) == (0, "True True\n", "")


def test_exit_says_what_was_not_delivered():
    job = run_pair("world.isend(bytes(8 << 20), 1, 7)", "world.probe(0)")
    assert job.returncode == 0
    assert "ringway: rank 0: 1 message(s) not delivered: 8388608 bytes with tag 7" in job.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "1 / 0",
        "sys.exit(3)",
        "raise SystemExit('bad input')",
        "with world: sys.exit(3)",
        "threading.Thread(target=world.probe).start(); 1 / 0",
    ],
)
def test_a_rank_that_fails_waits_for_no_send_and_is_lost(ending):
    job = run_pair(
        f"world.isend(bytes(8 << 20), 1)\n{ending}",
        """
        try:
            world.recv_bytes(tag=1)
        except ringway.PeerLost as lost:
            print("lost", lost.rank)
        """,
    )
    assert job.returncode != 0 and job.stdout == "lost 0\n", job.stderr


def test_status_0_is_a_clean_close_whatever_was_caught_on_the_way():
    job = run_pair(
        """
        import code, contextlib
        with contextlib.suppress(SystemExit):
            sys.exit(3)
        def hold():
            with world:
                yield
        next(holder := hold())
        code.InteractiveInterpreter().runsource("1 / 0")
        world.isend(bytearray(b"y" * (8 << 20)), 1)
        sys.exit(0)
        """,
        """
        time.sleep(0.5)
        print(world.recv_bytes(0) == b"y" * (8 << 20))
        try:
            world.recv_bytes(0)
        except ringway.PeerClosed:
            print("closed")
        """,
    )
    assert (job.returncode, job.stdout) == (0, "True\nclosed\n"), job.stderr


def test_a_program_that_runs_to_its_end_closes_before_finalizers_free_its_buffers():
    job = run_pair(
        """
        import numpy
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=8 << 20)
        memory.unlink()
        array = numpy.ndarray(8 << 20, numpy.uint8, memory.buf)
        array[:] = 7
        world.isend(array, 1)
        """,
        """
        world.probe(0)
        time.sleep(1)
        print(world.recv_bytes(0) == bytes([7]) * (8 << 20))
        """,
    )
    assert (job.returncode, job.stdout, job.stderr) == (0, "True\n", "")


def test_a_daemon_thread_that_waits_at_the_programs_end_is_told_of_the_close():
    program = """
        import atexit, threading
        atexit.register(lambda: waiter.join(30))
        import ringway
        def wait(request):
            try:
                request.wait()
            except ringway.Closed:
                print("closed")
        waiter = threading.Thread(target=wait, args=[ringway.init().iprobe()], daemon=True)
        waiter.start()
        """
    job = launch(1, "-c", textwrap.dedent(program))
    assert (job.returncode, job.stdout, job.stderr) == (0, "closed\n", "")
