"""An mpi4py program that starts Ringway from its communicator, and moves its large arrays with it.

mpirun -n 2 python from_mpi4py.py
"""

import numpy as np
from mpi4py import MPI

import ringway

BLOCK = 1


def main() -> None:
    comm = MPI.COMM_WORLD
    # Any communicator will do. Ringway's ranks are the same as its ranks.
    with ringway.init(allgather=comm.allgather, rank=comm.rank, size=comm.size) as world:
        left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
        block = np.full(1 << 20, float(world.rank + 1))
        next_block = np.empty_like(block)

        # Every block goes round the ring. The next one arrives while NumPy works on this one.
        total = 0.0
        for _ in range(world.size):
            transfers = [world.irecv(next_block, left, BLOCK), world.isend(block, right, BLOCK)]
            total += float(np.sort(block).mean())
            ringway.wait_all(transfers)
            block, next_block = next_block, block

    # MPI goes on working, beside Ringway and after it.
    totals = comm.gather(total)
    if comm.rank == 0:
        print(f"the ranks' sums of all blocks' means: {totals}")


if __name__ == "__main__":
    main()
