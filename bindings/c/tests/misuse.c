/* Wrong handles and wrong arguments. */
#include "cases.h"

/* Every call gets `handle` in the place of its own kind. */
static void all_refuse(void *handle) {
    ringway_request *request = handle, *made;
    ringway_completion completion;
    ringway_comm *comm;
    ringway_status status;
    char *text;
    void *data;
    bool flag;
    int number;
    size_t length;
    ringway_code codes[] = {
        ringway_config_set(handle, "spin", "0"),
        ringway_config_json(handle, &text),
        ringway_config_free(handle),
        ringway_close(handle),
        ringway_rank(handle, &number),
        ringway_size(handle, &number),
        ringway_comm_dup(handle, &comm),
        ringway_comm_split(handle, 0, 0, &comm),
        ringway_comm_subgroup(handle, 1, &rank, &comm),
        ringway_comm_free(handle),
        ringway_stats_json(handle, &text),
        ringway_alloc(handle, 1, &data),
        ringway_send(handle, 0, 0, NULL, 0),
        ringway_ssend(handle, 0, 0, NULL, 0),
        ringway_irecv(handle, 0, 0, NULL, 0, &made),
        ringway_recv(handle, 0, 0, NULL, 0, &status),
        ringway_recv_alloc(handle, 0, 0, &data, NULL),
        ringway_sendrecv(handle, 0, 0, NULL, 0, 0, 0, NULL, 0, NULL),
        ringway_probe(handle, 0, 0, NULL),
        ringway_try_probe(handle, 0, 0, &flag, NULL),
        ringway_barrier(handle),
        ringway_allreduce(handle, NULL, 0, RINGWAY_INT32, RINGWAY_SUM),
        ringway_message_recv(handle, NULL, 0, NULL),
        ringway_message_free(handle),
        ringway_wait(&request, NULL),
        ringway_test(&request, &flag, NULL),
        ringway_cancel(handle),
        ringway_request_free(&request),
        ringway_queue_push(handle, handle, NULL),
        ringway_queue_wait(handle, 0, &completion),
        ringway_queue_length(handle, &length),
        ringway_queue_descriptor(handle, &number),
        ringway_queue_free(handle),
    };
    for (size_t i = 0; i < LENGTH(codes); i++) GIVES(RINGWAY_ERROR_HANDLE, codes[i]);
    CHECK(!made && !comm && !text && !data && status.error == RINGWAY_ERROR_HANDLE);
}

CASE(null_stale_and_made_up_handles_give_errors, 1) {
    start();
    all_refuse(NULL);
    SAYS("handle is null");
    all_refuse(&rank);
    all_refuse((void *)UINTPTR_MAX);

    /* A new request takes the old one's slot in the engine. */
    ringway_request *request, *old;
    OK(ringway_isend(world, 0, 1, NULL, 0, &request));
    old = request;
    OK(ringway_wait(&request, NULL));
    OK(ringway_irecv(world, 0, 1, NULL, 0, &request));
    all_refuse(old);
    SAYS("stale");

    GIVES(RINGWAY_ERROR_HANDLE, ringway_barrier((ringway_comm *)request));
    SAYS("the communicator handle is of another kind");
    GIVES(RINGWAY_ERROR_HANDLE, ringway_queue_free((ringway_queue *)world));
    OK(ringway_wait(&request, NULL));
    OK(ringway_close(world));
    all_refuse(world);
    world = NULL;
}

static void *flipped(void *handle, int bit) { return (void *)((uintptr_t)handle ^ (uintptr_t)1 << bit); }

CASE(a_handle_with_one_wrong_bit_gives_an_error, 1) {
    start();
    ringway_request *plain, *allocating;
    void *data;
    OK(ringway_irecv(world, 0, 1, NULL, 0, &plain));
    OK(ringway_irecv_alloc(world, 0, 1, &data, &allocating));
    for (int bit = 0; bit < 64; bit++) {
        all_refuse(flipped(plain, bit));
        all_refuse(flipped(allocating, bit));
        all_refuse(flipped(world, bit));
    }
    GIVES(RINGWAY_ERROR_HANDLE, ringway_cancel((ringway_request *)world));
    SAYS("the request handle is of another kind");
    OK(ringway_request_free(&plain));
    OK(ringway_request_free(&allocating));
}

enum { FREES = 5000 };
static ringway_comm *contested;
static int frees;

/* Each thread uses whichever duplicate is current, and tries to be the one that frees and replaces it. */
static void *use_and_free(void *unused) {
    while (__atomic_load_n(&frees, __ATOMIC_RELAXED) < FREES) {
        ringway_comm *comm = __atomic_load_n(&contested, __ATOMIC_ACQUIRE), *next;
        ringway_code code = ringway_sendrecv(comm, 0, 1, NULL, 0, 0, 1, NULL, 0, NULL);
        if (code != RINGWAY_ERROR_HANDLE) OK(code);
        if ((code = ringway_comm_free(comm)) == RINGWAY_ERROR_HANDLE) continue;
        OK(code);
        OK(ringway_comm_dup(world, &next));
        CHECK(__atomic_exchange_n(&contested, next, __ATOMIC_ACQ_REL) == comm);
        __atomic_add_fetch(&frees, 1, __ATOMIC_RELAXED);
    }
    return unused;
}

CASE(a_communicator_may_be_freed_while_other_threads_use_it, 1) {
    start();
    pthread_t threads[3];
    OK(ringway_comm_dup(world, &contested));
    for (size_t i = 0; i < LENGTH(threads); i++) CHECK(pthread_create(&threads[i], NULL, use_and_free, NULL) == 0);
    for (size_t i = 0; i < LENGTH(threads); i++) CHECK(pthread_join(threads[i], NULL) == 0);
    OK(ringway_comm_free(contested));
}

CASE(wrong_arguments_are_named_at_once, 1) {
    start();
    ringway_request *request;
    char byte = 0;
    int negative = -1;
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_isend(world, 1, 0, &byte, 1, &request));
    SAYS("dest = 1");
    CHECK(!request);
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_send(world, RINGWAY_ANY_SOURCE, 0, &byte, 1));
    SAYS("dest = -1");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_recv(world, RINGWAY_NO_RANK, 0, &byte, 1, NULL));
    SAYS("source = -2");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_send(world, 0, RINGWAY_ANY_TAG, &byte, 1));
    SAYS("RINGWAY_ANY_TAG");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_send(world, 0, 0, NULL, 1));
    SAYS("data is null");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_send(world, 0, 0, &byte, (size_t)negative));
    SAYS("negative");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_isend(world, 0, 0, &byte, 1, NULL));
    SAYS("request is null");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_wait_all(1, NULL, NULL));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_allreduce(world, &byte, SIZE_MAX / 4, RINGWAY_DOUBLE, RINGWAY_SUM));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_allreduce(world, &byte, 1, RINGWAY_SUM, RINGWAY_BYTE));
    SAYS("not a ringway_type");
    GIVES(RINGWAY_ERROR_ARGUMENT,
          ringway_iallreduce(world, NULL, 0, RINGWAY_FLOAT, RINGWAY_BIT_OR, &request));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_allgatherv(world, &byte, &byte, NULL, RINGWAY_BYTE));
    SAYS("counts is null");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_free(world));
    void *data;
    GIVES(RINGWAY_ERROR_SYSTEM, ringway_alloc(world, SIZE_MAX, &data));

    bool found;
    OK(ringway_try_probe(world, 0, RINGWAY_ANY_TAG, &found, NULL));
    CHECK(!found && ringway_error_rank() == RINGWAY_NO_RANK);
    CHECK(strcmp(ringway_error_name(-7), "unknown") == 0);
}

CASE(handles_that_outlive_the_world_say_that_it_closed, 1) {
    start();
    ringway_comm *duplicate;
    ringway_request *request;
    OK(ringway_comm_dup(world, &duplicate));
    OK(ringway_irecv(duplicate, 0, 1, NULL, 0, &request));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_close(duplicate));
    OK(ringway_close(world));
    world = NULL;
    GIVES(RINGWAY_ERROR_CLOSED, ringway_wait(&request, NULL));
    GIVES(RINGWAY_ERROR_CLOSED, ringway_send(duplicate, 0, 1, NULL, 0));
    GIVES(RINGWAY_ERROR_CLOSED, ringway_barrier(duplicate));
    OK(ringway_comm_free(duplicate));
}
