"""A task farm whose root sleeps: work goes to whoever is free, and a lost worker's task is dealt again.

    ringway run -n 4 -- python farm.py [TASKS]

Add --keep-going before the -- and kill a worker, to see its task go to another.
"""

import sys
import time
from collections import deque
from contextlib import suppress

import ringway

ROOT = 0
NUMBERS_PER_TASK = 20_000


def count_primes(numbers: range) -> int:
    """Pure Python, which holds the GIL throughout."""
    return sum(n > 1 and all(n % divisor for divisor in range(2, int(n**0.5) + 1)) for n in numbers)


def work(world: ringway.Comm) -> None:
    while (task := world.recv_object(ROOT)) is not None:
        world.send_object(count_primes(task), ROOT)


def deal(world: ringway.Comm, tasks: deque[range]) -> int:
    free = deque(range(1, world.size))
    answers = ringway.CompletionQueue()
    primes = 0
    while tasks or answers:
        while tasks and free:
            worker, task = free.popleft(), tasks.popleft()
            answers.push(world.irecv_object(worker), token=(worker, task, world.isend_object(task, worker)))
        ended = answers.wait()  # The root sleeps here.
        if ended is None:
            sys.exit("every worker is lost")
        (worker, task, question), answer = ended
        try:
            question.wait()
            primes += answer.value
            free.append(worker)
        except ringway.PeerLost as lost:
            print(f"{lost}; dealing its task again", file=sys.stderr)
            tasks.append(task)
    for worker in free:
        # One that is lost by now has no need of it.
        with suppress(ringway.PeerLost):
            world.send_object(None, worker)
    return primes


def main() -> None:
    limit = NUMBERS_PER_TASK * (int(sys.argv[1]) if len(sys.argv) > 1 else 100)
    with ringway.init() as world:
        if world.size < 2:
            sys.exit("the farm needs workers: ringway run -n 4 -- python farm.py")
        if world.rank != ROOT:
            return work(world)
        tasks = deque(range(start, start + NUMBERS_PER_TASK) for start in range(0, limit, NUMBERS_PER_TASK))
        began, cpu_before = time.monotonic(), time.process_time()
        primes = deal(world, tasks)
        took, cpu = time.monotonic() - began, time.process_time() - cpu_before
        print(f"{primes} primes below {limit}, in {took:.2f} s; the root used {cpu / took:.2%} of a core")


if __name__ == "__main__":
    main()
