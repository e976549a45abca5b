/* Sends, receives and probes. */
#include "cases.h"

static const size_t sizes[] = {0, 1, 2500, 70000, 3 * MIB + 1};

CASE(every_send_meets_every_receive, 2) {
    start();
    for (uint64_t way = 0; way < 16; way++) {
        for (size_t i = 0; i < LENGTH(sizes); i++) {
            size_t bytes = sizes[i];
            uint64_t tag = UINT64_MAX - 1 - way;
            unsigned char *data = patterned(bytes, rank + (int)way);
            ringway_request *request = NULL;
            ringway_status status;
            void *fitted = data;
            if (rank == 0) {
                if (way % 4 == 0) OK(ringway_send(world, 1, tag, data, bytes));
                if (way % 4 == 1) OK(ringway_ssend(world, 1, tag, data, bytes));
                if (way % 4 == 2) OK(ringway_isend(world, 1, tag, data, bytes, &request));
                if (way % 4 == 3) OK(ringway_issend(world, 1, tag, data, bytes, &request));
                if (way % 4 >= 2) OK(ringway_wait(&request, NULL));
            } else {
                if (way / 4 == 0) OK(ringway_recv(world, 0, RINGWAY_ANY_TAG, data, bytes + 1, &status));
                if (way / 4 == 1) OK(ringway_recv_alloc(world, 0, tag, &fitted, &status));
                if (way / 4 == 2) OK(ringway_irecv(world, RINGWAY_ANY_SOURCE, tag, data, bytes, &request));
                if (way / 4 == 3) OK(ringway_irecv_alloc(world, 0, tag, &fitted, &request));
                if (way / 4 >= 2) OK(ringway_wait(&request, &status));
                CHECK(status.source == 0 && status.tag == tag && status.bytes == bytes && !status.error);
                CHECK(has_pattern(fitted, bytes, (int)way) && (uintptr_t)fitted % 16 == 0);
                if (way / 4 % 2) OK(ringway_free(fitted));
            }
            CHECK(!request);
            free(data);
        }
    }
}

CASE(a_synchronous_send_waits_for_its_match, 1) {
    start();
    ringway_request *request;
    OK(ringway_issend(world, 0, 1, NULL, 0, &request));
    GIVES(RINGWAY_ERROR_TIMEOUT, ringway_wait_timeout(&request, 20 * MS, NULL));
    OK(ringway_recv(world, 0, 1, NULL, 0, NULL));
    OK(ringway_wait(&request, NULL));
}

CASE(a_ring_of_sendrecv_does_not_deadlock, 3) {
    start();
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    unsigned char *outgoing = patterned(MIB, rank), *incoming = malloc(MIB);
    ringway_status status;
    OK(ringway_sendrecv(world, next, 1, outgoing, MIB, previous, 1, incoming, MIB, &status));
    CHECK(status.source == previous && status.bytes == MIB && has_pattern(incoming, MIB, previous));

    /* One that is refused neither sends nor takes a message. */
    OK(ringway_send(world, rank, 2, "a", 1));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_sendrecv(world, size, 2, "b", 1, rank, 2, incoming, 1, NULL));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_sendrecv(world, rank, 2, "c", 1, size, 2, incoming, 1, NULL));
    OK(ringway_sendrecv(world, rank, 2, "d", 1, rank, 2, incoming, 1, NULL));
    OK(ringway_recv(world, rank, 2, incoming + 1, 1, NULL));
    CHECK(memcmp(incoming, "ad", 2) == 0);
    free(outgoing), free(incoming);
}

CASE(sendrecv_swaps_however_its_buffers_overlap, 2) {
    start();
    for (size_t i = 1; i < LENGTH(sizes); i++) {
        size_t bytes = sizes[i], offsets[] = {0, 1, bytes / 2, bytes, bytes + bytes / 2, 2 * bytes - 1};
        unsigned char *memory = malloc(3 * bytes), *outgoing = memory + bytes;
        unsigned char *original = patterned(bytes, rank);
        for (size_t k = 0; k < 2 * LENGTH(offsets); k++) {
            int peer = k % 2 ? rank : 1 - rank;
            unsigned char *incoming = memory + offsets[k / 2];
            memcpy(outgoing, original, bytes);
            /* Rank 1 is late, so that its receive finds the message there before its send has begun. */
            if (rank == 1 && peer == 0) OK(ringway_probe(world, 0, 1, NULL));
            OK(ringway_sendrecv(world, peer, 1, outgoing, bytes, peer, 1, incoming, bytes, NULL));
            CHECK(has_pattern(incoming, bytes, peer));
        }
        free(memory), free(original);
    }
}

CASE(the_null_rank_ends_everything_at_once, 3) {
    start();
    int left = rank > 0 ? rank - 1 : RINGWAY_NULL_RANK, right = rank + 1 < size ? rank + 1 : RINGWAY_NULL_RANK;
    int halo = 99;
    ringway_status status, statuses[2];
    OK(ringway_sendrecv(world, right, 1, &rank, sizeof rank, left, 1, &halo, sizeof halo, &status));
    CHECK(status.source == left && halo == (rank > 0 ? left : 99));

    /* None of what follows may take this. */
    OK(ringway_send(world, rank, 1, "a", 1));
    ringway_request *requests[2];
    ringway_message *message;
    void *data;
    bool found;
    OK(ringway_ssend(world, RINGWAY_NULL_RANK, 1, "b", 1));
    OK(ringway_isend(world, RINGWAY_NULL_RANK, 1, "c", 1, &requests[0]));
    OK(ringway_irecv_alloc(world, RINGWAY_NULL_RANK, 1, &data, &requests[1]));
    OK(ringway_wait_all(2, requests, statuses));
    CHECK(!data && statuses[0].bytes == 0 && statuses[1].source == RINGWAY_NULL_RANK);
    OK(ringway_try_probe(world, RINGWAY_NULL_RANK, 1, &found, &status));
    CHECK(found && status.source == RINGWAY_NULL_RANK);
    OK(ringway_claim(world, RINGWAY_NULL_RANK, 1, &message, NULL));
    OK(ringway_message_recv(message, &halo, sizeof halo, &status));
    CHECK(status.source == RINGWAY_NULL_RANK && status.tag == 0 && status.bytes == 0);
    OK(ringway_recv(world, rank, 1, &halo, sizeof halo, &status));
    CHECK(status.bytes == 1);
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_broadcast(world, RINGWAY_NULL_RANK, &halo, 1, RINGWAY_BYTE));
}

CASE(a_long_message_fails_only_its_receive, 2) {
    start();
    if (rank == 0) {
        OK(ringway_send(world, 1, 5, "too long", 8));
        OK(ringway_send(world, 1, 5, "ok", 2));
        return;
    }
    char text[4] = "---";
    ringway_status status;
    GIVES(RINGWAY_ERROR_TRUNCATED, ringway_recv(world, 0, RINGWAY_ANY_TAG, text, 3, &status));
    SAYS("has 8 bytes, but the buffer has 3");
    CHECK(status.error == RINGWAY_ERROR_TRUNCATED && status.source == 0 && status.tag == 5 &&
          status.bytes == 8);
    OK(ringway_recv(world, 0, 5, text, 3, NULL));
    CHECK(strcmp(text, "ok-") == 0);
}

CASE(many_receives_may_name_the_same_memory, 3) {
    start();
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        unsigned char *data = patterned(sizes[i], rank == 0);
        ringway_request *requests[32];
        size_t count = rank == 0 ? 32 : 16;
        for (size_t k = 0; k < count; k++) {
            if (rank == 0) OK(ringway_irecv(world, 1 + (int)k % 2, i, data, sizes[i], &requests[k]));
            else OK(ringway_isend(world, 0, i, data, sizes[i], &requests[k]));
        }
        OK(ringway_wait_all(count, requests, NULL));
        CHECK(has_pattern(data, sizes[i], 0));
        free(data);
    }
}

CASE(probes_leave_a_message_and_claims_take_it, 2) {
    start();
    ringway_message *first, *second, *third;
    ringway_request *request;
    ringway_status status;
    bool found = true;
    OK(ringway_try_probe(world, 1 - rank, 9, &found, NULL));
    OK(ringway_try_claim(world, 1 - rank, 9, &first, NULL));
    CHECK(!found && !first);
    for (uint64_t tag = 1; tag <= 3; tag++) OK(ringway_send(world, 1 - rank, tag, "abc", tag));

    while (!found) OK(ringway_try_probe(world, 1 - rank, 3, &found, &status));
    CHECK(status.source == 1 - rank && status.bytes == 3);
    OK(ringway_probe(world, RINGWAY_ANY_SOURCE, RINGWAY_ANY_TAG, &status));
    CHECK(status.tag == 1);
    OK(ringway_claim(world, 1 - rank, RINGWAY_ANY_TAG, &first, &status));
    CHECK(status.tag == 1);
    OK(ringway_iclaim(world, 1 - rank, RINGWAY_ANY_TAG, &second, &request));
    OK(ringway_wait(&request, &status));
    CHECK(status.tag == 2);
    do OK(ringway_try_claim(world, 1 - rank, RINGWAY_ANY_TAG, &third, &status));
    while (!third);
    CHECK(status.tag == 3);

    char text[4] = "";
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_message_recv(second, NULL, 2, NULL));
    OK(ringway_message_recv(second, text, 3, &status));
    CHECK(status.bytes == 2 && strcmp(text, "ab") == 0);
    GIVES(RINGWAY_ERROR_HANDLE, ringway_message_recv(second, text, 3, NULL));
    OK(ringway_message_irecv(third, text, 3, &request));
    OK(ringway_wait(&request, NULL));
    CHECK(strcmp(text, "abc") == 0);
    OK(ringway_message_free(first));
    OK(ringway_barrier(world));
}

CASE(pool_memory_is_sent_and_outlives_the_world, 2) {
    start();
    void *data;
    unsigned char *original = patterned(4 * MIB, rank);
    OK(ringway_alloc(world, 4 * MIB, &data));
    memcpy(data, original, 4 * MIB);
    OK(rank == 0 ? ringway_send(world, 1, 1, data, 4 * MIB) : ringway_recv(world, 0, 1, data, 4 * MIB, NULL));
    OK(ringway_close(world));
    world = NULL;
    CHECK(has_pattern(data, 4 * MIB, 0));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_free(original));
    OK(ringway_free(data));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_free(data));
    OK(ringway_free(NULL));
    free(original);
}
