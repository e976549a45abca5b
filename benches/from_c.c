/* The latency and stream workloads of `ringway bench`, through the C interface, with the same JSON keys.
 * `polling` is the latency workload with a loop on ringway_test() in the place of each blocking receive.
 *
 *   ringway run -n 2 -- from_c latency|polling BYTES ROUNDS
 *   ringway run -n 2 -- from_c stream BYTES WINDOWS
 */
#define _POSIX_C_SOURCE 200809L
#include <ringway.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WINDOW = 64, DATA = 1, REPLY = 2 };
static ringway_comm *world;
static int rank;

static void require(bool holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "from_c: %s\n", complaint);
    exit(1);
}

static void check(ringway_code code) {
    if (code != RINGWAY_OK) require(false, ringway_error_message());
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static int ascending(const void *one, const void *other) {
    double a = *(const double *)one, b = *(const double *)other;
    return (a > b) - (a < b);
}

/* A message has its number in its first and last byte. The bytes between are checked after the timing. */
static unsigned char pattern(size_t index) { return (unsigned char)(index * 131 + (index >> 12)); }

static unsigned char *payload(size_t bytes) {
    unsigned char *buffer = malloc(bytes);
    require(buffer, "no memory for a buffer");
    for (size_t i = 0; i < bytes; i++) buffer[i] = (unsigned char)(rank == 0 ? pattern(i) : ~pattern(i));
    return buffer;
}

static void stamp(unsigned char *buffer, size_t bytes, int number) {
    buffer[0] = buffer[bytes - 1] = (unsigned char)number;
}

static void check_stamp(const unsigned char *buffer, size_t bytes, int number) {
    require(buffer[0] == (unsigned char)number && buffer[bytes - 1] == buffer[0],
            "a message is out of order");
}

static void verify_and_free(unsigned char *buffer, size_t bytes) {
    for (size_t i = 1; i + 1 < bytes; i++) require(buffer[i] == pattern(i), "a payload arrived changed");
    free(buffer);
}

static void receive_by_polling(unsigned char *buffer, size_t bytes) {
    ringway_request *request;
    check(ringway_irecv(world, 1 - rank, DATA, buffer, bytes, &request));
    for (bool done = false; !done;) check(ringway_test(&request, &done, NULL));
}

static void ping_pong(const char *workload, size_t bytes, int rounds) {
    bool polls = strcmp(workload, "polling") == 0;
    unsigned char *buffer = payload(bytes);
    double *half_trips_us = calloc((size_t)rounds, sizeof(double));
    require(half_trips_us, "no memory for the samples");
    for (int round = -rounds / 10; round < rounds; round++) {
        double start_s = now_s();
        if (rank == 0) stamp(buffer, bytes, round), check(ringway_send(world, 1, DATA, buffer, bytes));
        if (polls) receive_by_polling(buffer, bytes);
        else check(ringway_recv(world, 1 - rank, DATA, buffer, bytes, NULL));
        check_stamp(buffer, bytes, rank == 0 ? ~round : round);
        if (rank == 1) stamp(buffer, bytes, ~round), check(ringway_send(world, 0, DATA, buffer, bytes));
        if (round >= 0) half_trips_us[round] = (now_s() - start_s) * 0.5e6;
    }
    verify_and_free(buffer, bytes);
    qsort(half_trips_us, (size_t)rounds, sizeof(double), ascending);
    if (rank == 0)
        printf("{\"workload\":\"%s\",\"bytes\":%zu,\"p50_us\":%.3f,\"p99_us\":%.3f}\n", workload, bytes,
               half_trips_us[(rounds - 1) / 2], half_trips_us[(int)(0.99 * (rounds - 1))]);
    free(half_trips_us);
}

/* Each message of a window has a buffer of its own. A window shrinks to stay within 64 MiB, down to two. */
static void stream(size_t bytes, int windows) {
    int fitting = (int)((64 << 20) / bytes), window = fitting > WINDOW ? WINDOW : fitting < 2 ? 2 : fitting;
    unsigned char *buffers[WINDOW], reply = 0;
    ringway_request *requests[WINDOW];
    double start_s = 0;
    for (int i = 0; i < window; i++) buffers[i] = payload(bytes);
    for (int round = -1 - windows / 10; round < windows; round++) {
        if (round == 0) start_s = now_s();
        for (int i = 0; i < window; i++) {
            if (rank == 0) stamp(buffers[i], bytes, round + i);
            check(rank == 0 ? ringway_isend(world, 1, DATA, buffers[i], bytes, &requests[i])
                            : ringway_irecv(world, 0, DATA, buffers[i], bytes, &requests[i]));
        }
        check(ringway_wait_all((size_t)window, requests, NULL));
        for (int i = 0; i < window; i++) check_stamp(buffers[i], bytes, round + i);
        check(rank == 0 ? ringway_recv(world, 1, REPLY, &reply, 1, NULL)
                        : ringway_send(world, 0, REPLY, &reply, 1));
    }
    double rate = (double)windows * window / (now_s() - start_s);
    for (int i = 0; i < window; i++) verify_and_free(buffers[i], bytes);
    if (rank == 0)
        printf("{\"workload\":\"stream\",\"bytes\":%zu,\"mb_per_s\":%.1f,\"msgs_per_s\":%.0f}\n", bytes,
               rate * (double)bytes / 1e6, rate);
}

int main(int argc, char **argv) {
    const char *usage = "usage: ringway run -n 2 -- from_c latency|polling|stream BYTES COUNT";
    require(argc == 4, usage);
    bool streams = strcmp(argv[1], "stream") == 0;
    require(streams || strcmp(argv[1], "latency") == 0 || strcmp(argv[1], "polling") == 0, usage);
    int count = atoi(argv[3]), size;
    long long bytes = atoll(argv[2]);
    check(ringway_start(NULL, &world));
    check(ringway_rank(world, &rank));
    check(ringway_size(world, &size));
    require(size == 2 && bytes > 0 && count > 0, usage);
    if (streams) stream((size_t)bytes, count);
    else ping_pong(argv[1], (size_t)bytes, count);
    check(ringway_close(world));
    return 0;
}
