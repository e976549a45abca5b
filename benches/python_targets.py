"""Measures the Python package against mpi4py over TCP, taking turns in the same two processes.

    benches/on-link -- python benches/python_targets.py [--rounds N] [--json]

It needs Open MPI's mpirun, and ringway (a release build), mpi4py and NumPy in this Python. It exits with 1 if
a target is missed.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ringway

LARGE_BYTES, WINDOW, SMALL_BYTES = 8 << 20, 8, 8
DATA, REPLY = 1, 2

Transfer = Callable[[Any, int, int], Any]


@dataclass(frozen=True)
class Library:
    """The calls take a buffer, the peer and a tag in both libraries, so nothing wraps them."""

    rank: int
    send: Transfer
    recv: Transfer
    isend: Transfer
    irecv: Transfer
    wait_all: Callable[[list[Any]], object]


def latency_us(library: Library, scale: float) -> float:
    """The median of half a round trip."""
    send, recv, peer = library.send, library.recv, 1 - library.rank
    buffer, half_trips = bytearray(SMALL_BYTES), []
    count = max(10, int(10_000 * scale))
    for turn in range(count):
        began = time.perf_counter()
        if peer == 1:
            buffer[0] = turn % 255
            send(buffer, peer, DATA)
            recv(buffer, peer, DATA)
        else:
            recv(buffer, peer, DATA)
            buffer[0] += 1
            send(buffer, peer, DATA)
        half_trips.append((time.perf_counter() - began) / 2)
        if buffer[0] != turn % 255 + 1:
            sys.exit("a message is stale")
    return statistics.median(half_trips[count // 10 :]) * 1e6


def bandwidth_mb_per_s(library: Library, scale: float) -> float:
    """Windows of large messages, each from a buffer of its own, with one reply a window."""
    sender, peer, windows = library.rank == 0, 1 - library.rank, max(1, int(16 * scale))
    original = np.random.default_rng(0).integers(0, 256, LARGE_BYTES, dtype=np.uint8)
    buffers = [original.copy() if sender else ~original for _ in range(WINDOW)]
    began = 0.0
    for window in range(-2, windows):
        if window == 0:
            began = time.perf_counter()
        stamp = window % 256
        if sender:
            for buffer in buffers:
                buffer[0] = buffer[-1] = stamp
        post = library.isend if sender else library.irecv
        library.wait_all([post(buffer, peer, DATA) for buffer in buffers])
        if any(buffer[0] != stamp or buffer[-1] != stamp for buffer in buffers):
            sys.exit("a message is stale")
        (library.recv if sender else library.send)(bytearray(1), peer, REPLY)
    took = time.perf_counter() - began
    if not all(np.array_equal(buffer[1:-1], original[1:-1]) for buffer in buffers):
        sys.exit("a payload arrived changed")
    return windows * WINDOW * LARGE_BYTES / took / 1e6


def idle_cpu_percent(library: Library, scale: float) -> float:
    """The CPU time of all of the root's threads while it waits 5 s for a message."""
    if library.rank == 1:
        time.sleep(5 * scale)
        library.send(b"x", 0, DATA)
        return 0
    began, cpu_before = time.perf_counter(), time.process_time()
    library.recv(bytearray(1), 1, DATA)
    return 100 * (time.process_time() - cpu_before) / (time.perf_counter() - began)


def polling_receives(world: ringway.World) -> dict[str, Transfer]:
    """Blocking receives that are made of the calls which never wait."""
    queue = ringway.CompletionQueue()

    def by_test(buffer: Any, peer: int, tag: int) -> None:
        request = world.irecv(buffer, peer, tag)
        while not request.test():
            pass

    def by_try_probe(buffer: Any, peer: int, tag: int) -> None:
        while not world.try_probe(peer, tag):
            pass
        world.recv(buffer, peer, tag)

    def by_try_pop(buffer: Any, peer: int, tag: int) -> None:
        queue.push(world.irecv(buffer, peer, tag))
        while not queue.try_pop():
            pass

    return {"test": by_test, "try_probe": by_try_probe, "try_pop": by_try_pop}


def interrupt_ms(world: ringway.World) -> float:
    """The longest from Ctrl-C to KeyboardInterrupt, early and late in a receive."""
    pressed, delays = [], []

    def press() -> None:
        pressed.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for after_s in 0.001, 0.005, 0.02, 0.05, 0.2:
        try:
            threading.Timer(after_s, press).start()
            world.recv(bytearray(1), world.rank)
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - pressed[-1])
    return max(delays) * 1e3


def measure(rounds: int, scale: float) -> list[dict[str, Any]]:
    """Gives rank 0 a row for each target."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    with ringway.init(allgather=comm.allgather, rank=comm.rank, size=comm.size) as world:
        libraries = {
            "ringway": Library(
                world.rank, world.send, world.recv, world.isend, world.irecv, ringway.wait_all
            ),
            "mpi4py": Library(comm.rank, comm.Send, comm.Recv, comm.Isend, comm.Irecv, MPI.Request.Waitall),
        }

        def compare(
            workload: Callable[[Library, float], float],
            rounds: int,
            libraries: dict[str, Library] = libraries,
        ) -> dict[str, Any]:
            samples: dict[str, list[float]] = {name: [] for name in libraries}
            for _ in range(rounds):
                for name, library in libraries.items():
                    world.barrier()
                    samples[name].append(workload(library, scale))
            medians = {name: statistics.median(values) for name, values in samples.items()}
            return {"measure": workload.__name__, **medians, "samples": samples}

        large, small = compare(bandwidth_mb_per_s, rounds), compare(latency_us, rounds)
        waiting = libraries["ringway"]
        polls = {
            name: compare(latency_us, rounds, {"ringway": replace(waiting, recv=recv), "waiting": waiting})
            for name, recv in polling_receives(world).items()
        }
        idle, interrupt = compare(idle_cpu_percent, 1), interrupt_ms(world)
    faster, slower = (row["ringway"] / row["mpi4py"] for row in (large, small))
    rows = [
        {**large, "target": "at least 1.2x", "ratio": faster, "met": faster >= 1.2},
        {**small, "target": "at most 1.2x", "ratio": slower, "met": slower <= 1.2},
        {**idle, "target": "under 0.1", "met": idle["ringway"] < 0.1},
        {"measure": "interrupt_ms", "ringway": interrupt, "target": "under 100", "met": interrupt < 100},
    ]
    for name, row in polls.items():
        ratio = row["ringway"] / row["waiting"]
        rows.append(
            row
            | {
                "measure": f"latency_us with {name}",
                "target": "at most 1.25x",
                "ratio": ratio,
                "met": ratio <= 1.25,
            }
        )
    return rows if comm.rank == 0 else []


def describe(row: dict[str, Any]) -> str:
    def figure(name: str) -> str:
        values = row.get("samples", {}).get(name, [])
        spread = f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
        return f"{name} {row[name]:.4g}{spread}"

    figures = ", ".join(figure(name) for name in ("ringway", "mpi4py", "waiting", "ratio") if name in row)
    return f"{row['measure']}: {figures}; target {row['target']}: {'met' if row['met'] else 'MISSED'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, help="turns that each library takes (default: 7)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the length of each turn")
    parser.add_argument("--json", action="store_true", help="one object a line")
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.scale <= 1000:
        parser.error("--rounds must be at least 1, and --scale above 0 and at most 1000")
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        over_tcp = ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
        os.environ["RINGWAY_SHARED_MEMORY"] = "off"
        os.execvp(
            "mpirun", ["mpirun", "--allow-run-as-root", "-n", "2", *over_tcp, sys.executable, *sys.argv]
        )
    rows = measure(options.rounds, options.scale)
    for row in rows:
        print(json.dumps(row) if options.json else describe(row))
    return 0 if all(row["met"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
