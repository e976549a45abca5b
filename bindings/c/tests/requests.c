/* Waiting, cancelling and queues, from one thread and from many. */
#include "cases.h"

#include <poll.h>

CASE(a_timeout_leaves_the_request_live, 2) {
    start();
    ringway_request *request;
    ringway_status status;
    int value = 0;
    bool done = true;
    OK(ringway_irecv(world, 1 - rank, 1, &value, sizeof value, &request));
    GIVES(RINGWAY_ERROR_TIMEOUT, ringway_wait_timeout(&request, 0, NULL));
    GIVES(RINGWAY_ERROR_TIMEOUT, ringway_wait_timeout(&request, 10 * MS, &status));
    OK(ringway_test(&request, &done, NULL));
    CHECK(request && !done && status.error == RINGWAY_ERROR_TIMEOUT);
    OK(ringway_barrier(world));
    OK(ringway_send(world, 1 - rank, 1, &size, sizeof size));
    while (!done) OK(ringway_test(&request, &done, &status));
    CHECK(!request && value == 2 && status.source == 1 - rank);
}

CASE(wait_any_takes_every_kind_in_the_order_of_ending, 1) {
    start();
    ringway_request *requests[6] = {NULL};
    ringway_message *message;
    ringway_status status;
    void *fitted;
    char letter;
    size_t index;
    OK(ringway_irecv(world, 0, 1, &letter, 1, &requests[1]));
    OK(ringway_irecv_alloc(world, 0, 2, &fitted, &requests[2]));
    OK(ringway_iclaim(world, 0, 4, &message, &requests[4]));
    OK(ringway_iprobe(world, 0, 5, &requests[5]));
    GIVES(RINGWAY_ERROR_TIMEOUT, ringway_wait_any(6, requests, 0, &index, NULL));
    CHECK(index == SIZE_MAX);
    requests[0] = requests[4];
    GIVES(RINGWAY_ERROR_HANDLE, ringway_wait_any(6, requests, 0, &index, NULL));
    requests[0] = NULL;

    const size_t order[] = {4, 1, 5, 2};
    for (size_t i = 0; i < 4; i++) OK(ringway_send(world, 0, order[i], "x", 1));
    for (size_t i = 0; i < 4; i++) {
        OK(ringway_wait_any(6, requests, RINGWAY_FOREVER, &index, &status));
        CHECK(index == order[i] && status.tag == index && !requests[index]);
    }
    GIVES(RINGWAY_ERROR_EMPTY, ringway_wait_any(6, requests, RINGWAY_FOREVER, &index, NULL));
    CHECK(letter == 'x' && *(char *)fitted == 'x');
    OK(ringway_message_free(message));
    OK(ringway_free(fitted));
}

CASE(wait_all_reports_each_outcome, 1) {
    start();
    ringway_request *requests[4] = {NULL};
    ringway_status statuses[4];
    char text[2];
    OK(ringway_irecv(world, 0, 1, text, 1, &requests[0]));
    OK(ringway_irecv(world, 0, 2, text, 1, &requests[2]));
    OK(ringway_irecv(world, 0, 3, text, 2, &requests[3]));
    OK(ringway_cancel(requests[0]));
    for (uint64_t tag = 1; tag <= 3; tag++) OK(ringway_send(world, 0, tag, "ab", 2));

    requests[1] = requests[3];
    GIVES(RINGWAY_ERROR_HANDLE, ringway_wait_all(4, requests, statuses));
    requests[1] = NULL;
    GIVES(RINGWAY_ERROR_CANCELLED, ringway_wait_all(4, requests, statuses));
    CHECK(statuses[0].error == RINGWAY_ERROR_CANCELLED && statuses[0].source == RINGWAY_NO_RANK);
    CHECK(statuses[1].error == RINGWAY_OK && statuses[2].error == RINGWAY_ERROR_TRUNCATED);
    CHECK(statuses[3].error == RINGWAY_OK && statuses[3].tag == 3 && !requests[0] && !requests[3]);
    OK(ringway_wait_all(0, NULL, NULL));
}

CASE(a_released_send_arrives_and_a_released_receive_is_withdrawn, 2) {
    start();
    unsigned char *data = patterned(MIB, rank);
    ringway_request *request;
    OK(ringway_irecv(world, 1 - rank, 1, NULL, 0, &request));
    OK(ringway_request_free(&request));
    OK(ringway_barrier(world));
    if (rank == 0) {
        OK(ringway_isend(world, 1, 1, data, MIB, &request));
        OK(ringway_request_free(&request));
    } else {
        OK(ringway_recv(world, 0, 1, data, MIB, NULL));
    }
    OK(ringway_close(world));
    world = NULL;
    CHECK(!request && has_pattern(data, MIB, 0));
    free(data);
}

CASE(a_released_receive_passes_on_only_a_message_that_the_program_cannot_see, 1) {
    start();
    ringway_request *plain, *allocating, *queued;
    ringway_queue *queue;
    void *data[2];
    char text[4] = "";
    OK(ringway_queue_new(&queue));
    OK(ringway_irecv(world, 0, 1, &text[0], 1, &plain));
    OK(ringway_irecv_alloc(world, 0, 1, &data[0], &allocating));
    OK(ringway_irecv_alloc(world, 0, 1, &data[1], &queued));
    OK(ringway_queue_push(queue, queued, NULL));
    for (int i = 0; i < 4; i++) OK(ringway_send(world, 0, 1, &"abcd"[i], 1));
    OK(ringway_request_free(&plain));
    OK(ringway_request_free(&allocating));
    OK(ringway_queue_free(queue));
    OK(ringway_recv(world, 0, 1, &text[1], 1, NULL));
    OK(ringway_recv(world, 0, 1, &text[2], 1, NULL));
    CHECK(strcmp(text, "abc") == 0 && !data[0] && !data[1]);
}

static void *await_cancel(void *handle) {
    ringway_request *request = handle;
    ringway_code code;
    /* The main thread's tests hold the request for a moment each. */
    do code = ringway_wait(&request, NULL);
    while (code == RINGWAY_ERROR_HANDLE);
    GIVES(RINGWAY_ERROR_CANCELLED, code);
    return NULL;
}

CASE(a_cancel_ends_another_threads_wait, 1) {
    start();
    ringway_request *request;
    pthread_t thread;
    bool done;
    OK(ringway_irecv(world, 0, 1, NULL, 0, &request));
    CHECK(pthread_create(&thread, NULL, await_cancel, request) == 0);
    while (ringway_test(&request, &done, NULL) == RINGWAY_OK) usleep(1000);
    OK(ringway_cancel(request));
    CHECK(pthread_join(thread, NULL) == 0);
    SAYS("held by a queue or another wait");
    GIVES(RINGWAY_ERROR_HANDLE, ringway_cancel(request));
}

CASE(a_queue_gives_contexts_and_can_be_polled, 2) {
    start();
    ringway_queue *queue;
    ringway_request *requests[3];
    ringway_completion completion;
    struct pollfd watched = {.events = POLLIN};
    int values[3];
    size_t length;
    OK(ringway_queue_new(&queue));
    OK(ringway_queue_descriptor(queue, &watched.fd));
    GIVES(RINGWAY_ERROR_EMPTY, ringway_queue_wait(queue, RINGWAY_FOREVER, &completion));
    for (uint64_t tag = 0; tag < 3; tag++) {
        OK(ringway_irecv(world, 1 - rank, tag, &values[tag], sizeof *values, &requests[tag]));
        OK(ringway_queue_push(queue, requests[tag], &values[tag]));
    }
    GIVES(RINGWAY_ERROR_HANDLE, ringway_queue_push(queue, requests[0], NULL));
    GIVES(RINGWAY_ERROR_HANDLE, ringway_wait(&requests[0], NULL));
    GIVES(RINGWAY_ERROR_TIMEOUT, ringway_queue_wait(queue, MS, &completion));
    CHECK(!completion.request && poll(&watched, 1, 0) == 0);

    OK(ringway_barrier(world));
    OK(ringway_send(world, 1 - rank, 1, &size, sizeof size));
    CHECK(poll(&watched, 1, -1) == 1);
    OK(ringway_queue_wait(queue, 0, &completion));
    CHECK(completion.request == requests[1] && completion.context == &values[1]);
    CHECK(completion.status.tag == 1 && values[1] == 2);

    OK(ringway_cancel(requests[2]));
    GIVES(RINGWAY_ERROR_CANCELLED, ringway_queue_wait(queue, RINGWAY_FOREVER, &completion));
    CHECK(completion.context == &values[2] && completion.status.error == RINGWAY_ERROR_CANCELLED);
    OK(ringway_queue_length(queue, &length));
    CHECK(length == 1);
    OK(ringway_barrier(world));
    OK(ringway_queue_free(queue));
    GIVES(RINGWAY_ERROR_HANDLE, ringway_cancel(requests[0]));
}

enum { THREADS = 4, EACH = 2000 };
static ringway_queue *shared_queue;
static int slots[THREADS][EACH], seen[THREADS][EACH];

/* Takes out any thread's request. Returns whether there was one. */
static bool take(int64_t timeout_ns) {
    ringway_completion completion;
    ringway_code code = ringway_queue_wait(shared_queue, timeout_ns, &completion);
    if (code == RINGWAY_ERROR_EMPTY || code == RINGWAY_ERROR_TIMEOUT) return false;
    OK(code);
    int *slot = completion.context;
    CHECK(slot == &slots[completion.status.tag][*slot]);
    __atomic_add_fetch(&seen[completion.status.tag][*slot], 1, __ATOMIC_RELAXED);
    return true;
}

static void *exchange(void *number) {
    uint64_t tag = (uintptr_t)number;
    for (int i = 0; i < EACH; i++) {
        ringway_request *request;
        OK(ringway_irecv(world, 1 - rank, tag, &slots[tag][i], sizeof i, &request));
        OK(ringway_queue_push(shared_queue, request, &slots[tag][i]));
        OK(ringway_isend(world, 1 - rank, tag, &i, sizeof i, &request));
        OK(ringway_wait(&request, NULL));
        take(0);
    }
    while (take(RINGWAY_FOREVER)) continue;
    return NULL;
}

CASE(threads_share_a_communicator_and_a_queue, 2) {
    start();
    pthread_t threads[THREADS];
    OK(ringway_queue_new(&shared_queue));
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, exchange, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    for (int i = 0; i < THREADS * EACH; i++) CHECK(seen[i / EACH][i % EACH] == 1);
    OK(ringway_queue_free(shared_queue));
}
