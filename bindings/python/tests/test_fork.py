"""fork and multiprocessing."""

import gc
import io
import multiprocessing
import os
import socket
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import ringway
from jobs import PATIENCE_S, announce, die, expect, ranks

# From 3.12 Python warns of any fork in a process with threads.
warnings.filterwarnings("ignore", ".*use of fork.*", DeprecationWarning)


@ranks(2)
def test_a_child_forked_in_mid_transfer_gets_errors_and_harms_nothing(world):
    peer = 1 - world.rank
    incoming = np.zeros(4_000_000)
    queue, last = ringway.CompletionQueue(), world.irecv_object(peer, tag=1)
    queue.push(last)
    waiter = threading.Thread(target=last.wait)
    waiter.start()
    requests = [world.irecv(incoming, peer, 0), world.isend(np.arange(4e6), peer)]
    if (child := os.fork()) == 0:
        calls = [
            last.wait,
            last.test,
            last.cancel,
            queue.wait,
            world.barrier,
            world.dup,
            lambda: world.subgroup([world.rank]),
            queue.try_pop,
            world.stats,
            world.close,
        ]
        for call in [*calls, requests[0].wait, world.recv_object, lambda: world.isend(b"", peer)]:
            with pytest.raises(ringway.Forked):
                call()
        del calls, call, requests, queue
        gc.collect()
        with ringway.init(rank=0, size=1, local_rank=0, local_size=1) as own:
            own.send_object("mine", 0)
            assert own.recv_object() == "mine"
        # It leaves through the `with` block of its parent's world, and through atexit.
        sys.exit(42)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
    ringway.wait_all(requests)
    world.send_object("unharmed", peer, tag=1)
    waiter.join()
    assert np.array_equal(incoming, np.arange(4e6)) and last.value == "unharmed"


@ranks(2, dying=0, joined=False)
def test_a_child_does_not_keep_its_dead_parent_alive(rank):
    world = ringway.init(peer_timeout="off")
    if rank == 0:
        if os.fork() == 0:
            expect("noticed")
            os._exit(0)
        die()
    with pytest.raises(ringway.PeerLost):
        world.irecv_bytes(0).wait(PATIENCE_S / 4)
    announce("noticed")


@ranks(2)
def test_a_rank_uses_pools_of_every_start_method_with_requests_in_flight(world):
    incoming = world.irecv_object(1 - world.rank)
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    world.send_object("after", 1 - world.rank)
    assert incoming.wait() and incoming.value == "after"


def be_a_rank(rank, root, ending):
    world = ringway.init(rank=rank, size=2, root=root, secret="of this test")
    if rank == 0:
        # Nothing waits and nothing closes: the child's exit must.
        world.isend(bytes(8 << 20), 1)
        if ending is not None:
            sys.stderr = io.StringIO()
            raise ending
    elif ending is None:
        time.sleep(0.3)
        assert world.recv_bytes(0) == bytes(8 << 20)
    else:
        with pytest.raises(ringway.PeerLost):
            world.recv_bytes(tag=1)


def run_children(method, ending):
    """Returns the exit codes of two children that are the ranks of a job. The first raises `ending`."""
    for name in [name for name in os.environ if name.startswith("RINGWAY_")]:
        del os.environ[name]
    context = multiprocessing.get_context(method)
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        root = f"127.0.0.1:{reservation.getsockname()[1]}"
        children = [context.Process(target=be_a_rank, args=(rank, root, ending)) for rank in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
    return [child.exitcode for child in children]


@ranks(1, joined=False)
def test_children_of_multiprocessing_are_ranks_and_deliver_at_their_exit(_):
    for method in multiprocessing.get_all_start_methods():
        assert run_children(method, None) == [0, 0]


@ranks(1, joined=False)
def test_a_child_of_multiprocessing_that_fails_is_lost(_):
    for method in multiprocessing.get_all_start_methods():
        assert run_children(method, ValueError()) == [1, 0]
    assert run_children("fork", SystemExit(3)) == [3, 0]
