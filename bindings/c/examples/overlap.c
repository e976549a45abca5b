/* Transfers advance during a library call that knows nothing of Ringway.
 *
 * Each rank passes a block to the next, and meanwhile sorts an array with qsort().
 *
 *   cc overlap.c $(pkg-config --cflags --libs ringway) -o overlap
 *   ringway run -n 2 -- ./overlap
 */
#define _POSIX_C_SOURCE 200809L
#include <ringway.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BLOCK = 1, BLOCK_BYTES = 10 << 20, NUMBERS = 2000000 };

static unsigned char outgoing[BLOCK_BYTES], incoming[BLOCK_BYTES];
static int numbers[NUMBERS];

static void check(ringway_code code) {
    if (code == RINGWAY_OK) return;
    fprintf(stderr, "overlap: %s\n", ringway_error_message());
    exit(1);
}

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static int ascending(const void *one, const void *other) {
    int a = *(const int *)one, b = *(const int *)other;
    return (a > b) - (a < b);
}

int main(void) {
    ringway_comm *world;
    int rank, size;
    check(ringway_start(NULL, &world));
    check(ringway_rank(world, &rank));
    check(ringway_size(world, &size));
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;

    memset(outgoing, rank + 1, sizeof outgoing);
    for (int i = 0; i < NUMBERS; i++) numbers[i] = rand();
    check(ringway_barrier(world));

    ringway_request *requests[2];
    check(ringway_irecv(world, previous, BLOCK, incoming, sizeof incoming, &requests[0]));
    check(ringway_isend(world, next, BLOCK, outgoing, sizeof outgoing, &requests[1]));
    double posted_ms = now_ms();
    qsort(numbers, NUMBERS, sizeof *numbers, ascending);
    double sorted_ms = now_ms();
    check(ringway_wait_all(2, requests, NULL));
    double done_ms = now_ms();

    for (int i = 0; i < BLOCK_BYTES; i++) {
        if (incoming[i] == (unsigned char)(previous + 1)) continue;
        fprintf(stderr, "overlap: byte %d is wrong\n", i);
        return 1;
    }
    printf("rank %d: sorted for %.1f ms, then waited %.3f ms for 10 MiB each way\n", rank,
           sorted_ms - posted_ms, done_ms - sorted_ms);
    check(ringway_close(world));
    return 0;
}
