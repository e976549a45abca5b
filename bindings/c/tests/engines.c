/* Several engines in one process, side by side and one after another. */
#include "cases.h"

#include <dirent.h>
#include <malloc.h>

/* More than the handles of requests have prefixes for. */
enum { ENGINES = 40 };

static ringway_comm *start_alone(void) {
    ringway_config *config;
    ringway_comm *alone;
    OK(ringway_config_from_env(&config));
    OK(ringway_config_set(config, "rank", "0"));
    OK(ringway_config_set(config, "size", "1"));
    OK(ringway_start(config, &alone));
    OK(ringway_config_free(config));
    return alone;
}

static int open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    CHECK(folder);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

CASE(waits_and_queues_take_the_requests_of_many_engines, 1) {
    ringway_comm *worlds[ENGINES];
    ringway_request *requests[ENGINES + 1];
    ringway_status status, statuses[ENGINES];
    int values[ENGINES];
    size_t index;
    for (int i = 0; i < ENGINES; i++) {
        worlds[i] = start_alone();
        OK(ringway_irecv(worlds[i], 0, RINGWAY_ANY_TAG, &values[i], sizeof i, &requests[i]));
    }
    GIVES(RINGWAY_ERROR_TIMEOUT, ringway_wait_any(ENGINES, requests, MS, &index, NULL));
    requests[ENGINES] = requests[3];
    GIVES(RINGWAY_ERROR_HANDLE, ringway_wait_all(ENGINES + 1, requests, NULL));
    GIVES(RINGWAY_ERROR_HANDLE, ringway_wait_any(ENGINES + 1, requests, 0, &index, NULL));

    for (int i = ENGINES - 1; i >= 0; i -= 3) {
        OK(ringway_send(worlds[i], 0, (uint64_t)i, &i, sizeof i));
        OK(ringway_wait_any(ENGINES, requests, RINGWAY_FOREVER, &index, &status));
        CHECK(index == (size_t)i && status.tag == index && !requests[i]);
    }

    ringway_queue *queue;
    ringway_completion completion;
    OK(ringway_queue_new(&queue));
    for (int i = 1; i < ENGINES; i += 3) OK(ringway_queue_push(queue, requests[i], &values[i]));
    GIVES(RINGWAY_ERROR_HANDLE, ringway_wait_any(ENGINES, requests, 0, &index, NULL));
    for (int i = 1; i < ENGINES; i += 3) {
        OK(ringway_send(worlds[i], 0, (uint64_t)i, &i, sizeof i));
        OK(ringway_queue_wait(queue, RINGWAY_FOREVER, &completion));
        CHECK(completion.request == requests[i] && completion.context == &values[i]);
        requests[i] = NULL;
    }
    OK(ringway_queue_free(queue));

    for (int i = 2; i < ENGINES; i += 3) OK(ringway_send(worlds[i], 0, (uint64_t)i, &i, sizeof i));
    OK(ringway_wait_all(ENGINES, requests, statuses));
    for (int i = 0; i < ENGINES; i++) {
        CHECK(values[i] == i && !requests[i] && statuses[i].tag == (uint64_t)(i % 3 == 2 ? i : 0));
        OK(ringway_close(worlds[i]));
    }
}

CASE(starting_and_closing_in_a_loop_leaks_nothing, 1) {
    int descriptors = 0;
    size_t heap_bytes = 0;
    for (int round = 0; round < 150; round++) {
        ringway_comm *alone = start_alone();
        ringway_request *request;
        void *data;
        OK(ringway_irecv_alloc(alone, 0, 1, &data, &request));
        OK(ringway_close(alone));
        GIVES(RINGWAY_ERROR_CLOSED, ringway_wait(&request, NULL));
        if (round == 49) descriptors = open_descriptors(), heap_bytes = mallinfo2().uordblks;
    }
    CHECK(open_descriptors() == descriptors);
    CHECK(mallinfo2().uordblks < heap_bytes + 32768);
}

CASE(the_request_of_an_earlier_engine_is_stale_to_every_later_one, 1) {
    ringway_request *earlier[2 * ENGINES], *request;
    for (size_t round = 0; round < LENGTH(earlier); round++) {
        ringway_comm *alone = start_alone();
        OK(ringway_irecv(alone, 0, 1, NULL, 0, &request));
        for (size_t i = 0; i < round; i++) GIVES(RINGWAY_ERROR_HANDLE, ringway_cancel(earlier[i]));
        earlier[round] = request;
        OK(ringway_request_free(&request));
        OK(ringway_close(alone));
    }
}

CASE(requests_outlive_their_engines_however_many_start_later, 1) {
    ringway_request *requests[ENGINES];
    ringway_status status;
    for (uint64_t i = 0; i < ENGINES; i++) {
        ringway_comm *alone = start_alone();
        OK(ringway_irecv(alone, 0, i, NULL, 0, &requests[i]));
        OK(ringway_send(alone, 0, i, NULL, 0));
        OK(ringway_close(alone));
    }
    for (uint64_t i = 0; i < ENGINES; i++) {
        OK(ringway_wait(&requests[i], &status));
        CHECK(status.tag == i);
    }
}

CASE(a_communicator_that_is_made_after_the_close_says_that_it_closed, 1) {
    ringway_comm *alone = start_alone(), *part;
    ringway_request *request;
    OK(ringway_comm_isplit(alone, 0, 0, &part, &request));
    OK(ringway_close(alone));
    OK(ringway_wait(&request, NULL));
    OK(ringway_close(start_alone()));
    GIVES(RINGWAY_ERROR_CLOSED, ringway_probe(part, 0, 1, NULL));
    OK(ringway_comm_free(part));
}
