/* What the host process and its peers may do: die, fork, take signals, and send more than 32 bits can count.
 */
#include "cases.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

/* Goes on in a child, so that the launcher takes that child's SIGKILL for success. */
static void allow_sigkill(void) {
    pid_t child = fork();
    if (child == 0) return;
    int ending = ending_of(child);
    _exit(ending == 0 || (WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL) ? 0 : 1);
}

static void send_to_the_dead(const char *zero_copy) {
    sigset_t signals;
    struct sigaction before[32], after;
    sigemptyset(&signals);
    CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR && sigprocmask(SIG_SETMASK, &signals, NULL) == 0);
    for (int number = 1; number < 32; number++) CHECK(sigaction(number, NULL, &before[number]) == 0);
    setenv("RINGWAY_ZERO_COPY", zero_copy, 1);
    allow_sigkill();
    start();

    /* Ranks 1 and 2 die with data on its way to them: small messages, and large ones. */
    unsigned char *data = patterned(8 * MIB, 0);
    if (rank > 0) {
        ringway_request *request;
        OK(ringway_recv(world, 0, 1, data, 8 * MIB, NULL));
        OK(ringway_irecv(world, 0, 1, data, 8 * MIB, &request));
        usleep(1000);
        raise(SIGKILL);
    }
    for (int dest = 1; dest <= 2; dest++) {
        ringway_code code;
        do code = ringway_send(world, dest, 1, data, dest == 1 ? 100 : 8 * MIB);
        while (code == RINGWAY_OK);
        GIVES(RINGWAY_ERROR_PEER_LOST, code);
        CHECK(ringway_error_rank() == dest);
        GIVES(RINGWAY_ERROR_PEER_LOST, ringway_send(world, dest, 1, data, 1));
    }
    SAYS("rank 2 is lost");

    for (int number = 1; number < 32; number++)
        CHECK(sigaction(number, NULL, &after) == 0 && after.sa_handler == before[number].sa_handler);
    CHECK(sigprocmask(SIG_SETMASK, NULL, &signals) == 0 && !sigismember(&signals, SIGPIPE));
    free(data);
}

CASE(a_dead_peer_gives_a_code_and_no_sigpipe, 3) { send_to_the_dead("auto"); }
CASE(a_dead_peer_gives_no_sigpipe_when_copying, 3) { send_to_the_dead("never"); }
CASE(a_dead_peer_gives_no_sigpipe_on_epoll, 3) {
    setenv("RINGWAY_BACKEND", "epoll", 1);
    send_to_the_dead("auto");
}

CASE(a_master_learns_which_worker_died, 3) {
    allow_sigkill();
    start();
    ringway_status status;
    if (rank == 0) {
        OK(ringway_send(world, 1, 1, NULL, 0));
        GIVES(RINGWAY_ERROR_PEER_LOST, ringway_recv(world, RINGWAY_ANY_SOURCE, 2, NULL, 0, &status));
        CHECK(status.source == 1 && status.error == RINGWAY_ERROR_PEER_LOST);
        OK(ringway_send(world, 2, 1, NULL, 0));
        OK(ringway_recv(world, RINGWAY_ANY_SOURCE, 2, NULL, 0, &status));
        CHECK(status.source == 2);
        GIVES(RINGWAY_ERROR_NO_PEERS, ringway_recv(world, RINGWAY_ANY_SOURCE, 2, NULL, 0, NULL));
        GIVES(RINGWAY_ERROR_PEER_CLOSED, ringway_recv(world, 2, 2, NULL, 0, NULL));
        return;
    }
    OK(ringway_recv(world, 0, 1, NULL, 0, NULL));
    if (rank == 1) raise(SIGKILL);
    OK(ringway_send(world, 0, 2, NULL, 0));
}

CASE(the_survivors_of_a_killed_rank_go_on_in_a_subgroup, 4) {
    allow_sigkill();
    start();
    int32_t sum = rank;
    if (rank == 1) {
        for (int i = 0; i < 3; i++) OK(ringway_recv(world, RINGWAY_ANY_SOURCE, 1, NULL, 0, NULL));
        raise(SIGKILL);
    }
    OK(ringway_send(world, 1, 1, NULL, 0));
    GIVES(RINGWAY_ERROR_PEER_LOST, ringway_allreduce(world, &sum, 1, RINGWAY_INT32, RINGWAY_SUM));
    CHECK(ringway_error_rank() == 1);

    ringway_comm *survivors;
    sum = rank;
    OK(ringway_comm_subgroup(world, 3, (int[]){0, 2, 3}, &survivors));
    OK(ringway_allreduce(survivors, &sum, 1, RINGWAY_INT32, RINGWAY_SUM));
    CHECK(sum == 5);
    OK(ringway_comm_free(survivors));
}

CASE(a_close_with_a_deadline_lists_what_was_not_delivered, 2) {
    start();
    if (rank == 1) {
        CHECK(ringway_recv(world, 0, 1, NULL, 0, NULL) != RINGWAY_OK && ringway_error_rank() == 0);
        return;
    }
    ringway_undelivered list[3] = {[2] = {.dest = 77}};
    ringway_request *request;
    size_t count;
    for (int i = 0; i < 3; i++) {
        OK(ringway_issend(world, 1, 9, "abc", 3, &request));
        OK(ringway_request_free(&request));
    }
    GIVES(RINGWAY_ERROR_UNDELIVERED, ringway_close_timeout(world, 50 * MS, list, 2, &count));
    world = NULL;
    CHECK(count == 3 && list[1].dest == 1 && list[1].tag == 9 && list[1].bytes == 3 && list[1].error);
    CHECK(list[2].dest == 77);
}

CASE(a_rank_that_aborts_is_lost, 2) {
    start();
    if (rank == 0) {
        GIVES(RINGWAY_ERROR_PEER_LOST, ringway_recv(world, 1, 1, NULL, 0, NULL));
        return;
    }
    OK(ringway_abort(world));
    GIVES(RINGWAY_ERROR_HANDLE, ringway_abort(world));
    world = NULL;
}

CASE(a_rank_that_exits_without_closing_is_lost, 2) {
    start();
    if (rank == 1) {
        OK(ringway_recv(world, 0, 1, NULL, 0, NULL));
        exit(0);
    }
    OK(ringway_send(world, 1, 1, NULL, 0));
    GIVES(RINGWAY_ERROR_PEER_LOST, ringway_recv(world, RINGWAY_ANY_SOURCE, 1, NULL, 0, NULL));
}

static volatile sig_atomic_t alarms;
static void count_alarm(int number) { (void)number, alarms++; }

CASE(signals_do_not_interrupt_a_wait, 2) {
    start();
    struct sigaction action = {.sa_handler = count_alarm};
    struct itimerval often = {{0, 2000}, {0, 2000}};
    CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &often, NULL) == 0);
    while (rank == 1 && alarms < 50) pause();
    OK(ringway_barrier(world));
}

CASE(transfers_advance_with_no_call, 2) {
    start();
    unsigned char *outgoing = patterned(10 * MIB, rank), *incoming = calloc(10 * MIB, 1);
    ringway_request *requests[2];
    OK(ringway_irecv(world, 1 - rank, 1, incoming, 10 * MIB, &requests[0]));
    OK(ringway_isend(world, 1 - rank, 1, outgoing, 10 * MIB, &requests[1]));
    /* Only a test may look at a buffer in flight. */
    while (!has_pattern(incoming, 10 * MIB, 1 - rank)) usleep(10000);
    OK(ringway_wait_all(2, requests, NULL));
    free(outgoing), free(incoming);
}

static bool forks_are_over;

static void *keep_the_table_busy(void *unused) {
    int number;
    while (!__atomic_load_n(&forks_are_over, __ATOMIC_RELAXED)) OK(ringway_rank(world, &number));
    return unused;
}

static void be_the_child(ringway_request *request, ringway_queue *queue) {
    ringway_completion completion;
    ringway_config *config;
    GIVES(RINGWAY_ERROR_FORKED, ringway_send(world, 0, 2, NULL, 0));
    SAYS("belongs to the parent process");
    GIVES(RINGWAY_ERROR_FORKED, ringway_wait(&request, NULL));
    GIVES(RINGWAY_ERROR_FORKED, ringway_cancel(request));
    GIVES(RINGWAY_ERROR_FORKED, ringway_queue_wait(queue, RINGWAY_FOREVER, &completion));
    GIVES(RINGWAY_ERROR_FORKED, ringway_close(world));

    OK(ringway_config_new(&config));
    OK(ringway_config_set(config, "rank", "0"));
    OK(ringway_config_set(config, "size", "1"));
    OK(ringway_start(config, &world));
    OK(ringway_sendrecv(world, 0, 1, NULL, 0, 0, 1, NULL, 0, NULL));
    OK(ringway_close(world));
    exit(0);
}

CASE(a_fork_in_mid_transfer_leaves_the_parent_unharmed, 2) {
    start();
    ringway_queue *queue;
    pthread_t thread;
    unsigned char *data = patterned(16 * MIB, 0);
    OK(ringway_queue_new(&queue));
    CHECK(pthread_create(&thread, NULL, keep_the_table_busy, NULL) == 0);
    for (int round = 0; round < 8; round++) {
        ringway_request *request;
        if (rank == 1) memset(data, 0, 16 * MIB);
        OK(ringway_barrier(world));
        OK(rank == 0 ? ringway_isend(world, 1, 1, data, 16 * MIB, &request)
                     : ringway_irecv(world, 0, 1, data, 16 * MIB, &request));
        pid_t child = fork();
        if (child == 0) be_the_child(request, queue);
        CHECK(ending_of(child) == 0);
        OK(ringway_wait(&request, NULL));
        CHECK(has_pattern(data, 16 * MIB, 0));
    }
    __atomic_store_n(&forks_are_over, true, __ATOMIC_RELAXED);
    CHECK(pthread_join(thread, NULL) == 0);
    OK(ringway_queue_free(queue));
    free(data);
}

static unsigned char *map(size_t bytes, int advice) {
    void *data =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(data != MAP_FAILED);
    madvise(data, bytes, advice);
    return data;
}

CASE(sizes_past_32_bits_arrive_exactly_with_no_second_copy, 2) {
    start();
    const size_t two_gib = 2048 * MIB, sizes[] = {two_gib - 1, two_gib, 2 * two_gib + 1}, most = sizes[2];

    /* Zeroes that cost no memory, with marks that tell every part from every other. */
    unsigned char *original = map(most, MADV_NOHUGEPAGE), *arrived = map(most + 1, MADV_HUGEPAGE);
    for (size_t offset = 0; offset + sizeof offset <= most; offset += 999983)
        memcpy(original + offset, &offset, sizeof offset);
    for (size_t i = 0; i < LENGTH(sizes); i++) original[sizes[i] - 1] = 0x5a;

    for (size_t i = 0; i < LENGTH(sizes); i++) {
        ringway_status status;
        if (rank == 0) {
            OK(ringway_send(world, 1, i, original, sizes[i]));
            continue;
        }
        for (size_t offset = 0; offset < sizes[i]; offset += 4096) arrived[offset] = 0xee;
        arrived[sizes[i] - 1] = arrived[sizes[i]] = 0xee;
        OK(ringway_recv(world, 0, i, arrived, most + 1, &status));
        CHECK(status.bytes == sizes[i] && memcmp(arrived, original, sizes[i]) == 0 &&
              arrived[sizes[i]] == 0xee);
    }
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    CHECK((size_t)usage.ru_maxrss * 1024 < (rank == 1 ? most : 0) + two_gib / 2);
}
