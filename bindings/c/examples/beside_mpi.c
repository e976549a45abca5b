/* An MPI program that keeps MPI, and moves only its large transfers to Ringway.
 *
 * One MPI_Allgather starts Ringway, with the same ranks. Ringway's threads never call MPI.
 *
 *   mpicc beside_mpi.c $(pkg-config --cflags --libs ringway) -o beside_mpi
 *   mpirun -n 3 ./beside_mpi
 */
#include <mpi.h>
#include <ringway.h>
#include <stdio.h>

enum { FIELD = 1, CELLS = 1 << 20, STEPS = 4 };

static double fields[2][CELLS];

static void check(ringway_code code) {
    if (code == RINGWAY_OK) return;
    fprintf(stderr, "beside_mpi: %s\n", ringway_error_message());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static int allgather(const void *own, void *all, size_t bytes, void *comm) {
    return MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm *)comm);
}

int main(int argc, char **argv) {
    int provided, rank, size;
    MPI_Comm comm = MPI_COMM_WORLD;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);

    ringway_comm *world;
    check(ringway_start_with(NULL, rank, size, allgather, &comm, &world));

    for (int i = 0; i < CELLS; i++) fields[0][i] = rank + i;
    for (int step = 0; step < STEPS; step++) {
        double *field = fields[step % 2], *next_field = fields[(step + 1) % 2];

        /* Each field moves on round the ring, while its rank still reads it. */
        ringway_request *requests[2];
        check(
            ringway_irecv(world, (rank + size - 1) % size, FIELD, next_field, sizeof *fields, &requests[0]));
        check(ringway_isend(world, (rank + 1) % size, FIELD, field, sizeof *fields, &requests[1]));

        int origin = (rank + STEPS * size - step) % size, wrong_cells = 0;
        for (int i = 0; i < CELLS; i++) wrong_cells += field[i] != origin + i;

        /* Small messages stay with MPI. The transfers advance during its calls too. */
        MPI_Allreduce(MPI_IN_PLACE, &wrong_cells, 1, MPI_INT, MPI_SUM, comm);
        if (rank == 0) printf("step %d: %d ranks, %d wrong cells\n", step, size, wrong_cells);
        if (wrong_cells > 0) MPI_Abort(comm, 1);

        check(ringway_wait_all(2, requests, NULL));
    }

    check(ringway_close(world));
    MPI_Finalize();
    return 0;
}
