/* What programs count on in sends and receives. */
#include "cases.h"

#define NEXT ((rank + 1) % size)
#define PREVIOUS ((rank + size - 1) % size)
enum { LONG = 300000 };

CASE(strided_data_moves_with_no_further_call_though_all_its_handles_are_freed) {
    static int out[2 * LONG], in[2 * LONG];
    for (int i = 0; i < 2 * LONG; i++) out[i] = i + 1;
    MPI_Datatype type = spaced_int();
    MPI_Comm comm;
    MPI_Request requests[2];
    MPI_Comm_dup(WORLD, &comm);
    MPI_Irecv(in, LONG, type, PREVIOUS, 0, comm, &requests[0]);
    MPI_Request_free(&requests[0]);
    MPI_Barrier(WORLD);
    MPI_Isend(out, LONG, type, NEXT, 0, comm, &requests[1]);
    MPI_Request_free(&requests[1]);
    MPI_Type_free(&type);
    MPI_Comm_free(&comm);
    await(&in[2 * LONG - 2], 2 * LONG - 1);
    for (int i = 0; i < 2 * LONG; i++) CHECK(in[i] == (i % 2 ? 0 : i + 1));
}

CASE(ten_thousand_small_sends_are_buffered) {
    int *highest, flag, value;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &highest, &flag);
    int count = size <= 2 ? 10000 : 2000;
    for (int i = 0; i < count; i++) MPI_Send(&i, 1, MPI_INT, NEXT, *highest - i, WORLD);
    for (int i = count - 1; i >= 0; i--) {
        MPI_Recv(&value, 1, MPI_INT, PREVIOUS, *highest - i, WORLD, IGNORE);
        CHECK(value == i);
    }
}

CASE(a_buffer_for_one_message_serves_again_once_that_is_received) {
    static int out[LONG], in[LONG];
    static char room[sizeof out + MPI_BSEND_OVERHEAD];
    void *address;
    int bytes;
    MPI_Buffer_attach(room, sizeof room);
    for (int round = 0; round < 20; round++) {
        out[LONG - 1] = round;
        MPI_Bsend(out, LONG, MPI_INT, NEXT, 0, WORLD);
        out[LONG - 1] = -1;
        MPI_Recv(in, LONG, MPI_INT, PREVIOUS, 0, WORLD, IGNORE);
        CHECK(in[LONG - 1] == round);
        MPI_Barrier(WORLD);
    }
    MPI_Buffer_detach(&address, &bytes);
    CHECK(address == room && bytes == sizeof room);
}

CASE(a_short_message_fills_the_start_of_a_strided_buffer_and_a_cancel_none) {
    int out[3] = {1, 2, 3}, in[10] = {0}, count;
    MPI_Datatype type = spaced_int();
    MPI_Status status;
    MPI_Request request;
    MPI_Sendrecv(out, 3, MPI_INT, NEXT, 4, in, 5, type, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    MPI_Get_count(&status, type, &count);
    CHECK(count == 3 && status.MPI_SOURCE == PREVIOUS && status.MPI_TAG == 4);
    MPI_Irecv(in, 5, type, PREVIOUS, 5, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &count);
    CHECK(count && !memcmp(in, (int[10]){1, 0, 2, 0, 3}, sizeof in));
}

CASE(a_cancelled_buffered_send_frees_its_room) {
    static int out[LONG];
    static char room[sizeof out + MPI_BSEND_OVERHEAD];
    void *address;
    int flag;
    MPI_Status status;
    MPI_Request request;
    MPI_Buffer_attach(room, sizeof room);
    MPI_Bsend_init(out, LONG, MPI_INT, NEXT, 6, WORLD, &request);
    for (int round = 0; round < 3; round++) {
        MPI_Start(&request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &flag);
        CHECK(flag);
    }
    MPI_Request_free(&request);
    MPI_Buffer_detach(&address, &flag);
}

CASE(an_exchange_that_nothing_matches_can_be_cancelled) {
    static int out[LONG], in[LONG], both[LONG];
    int flag;
    MPI_Status status;
    MPI_Request requests[2];
    MPI_Isendrecv(out, LONG, MPI_INT, NEXT, 7, in, LONG, MPI_INT, PREVIOUS, 8, WORLD, &requests[0]);
    MPI_Isendrecv_replace(both, LONG, MPI_INT, NEXT, 7, PREVIOUS, 8, WORLD, &requests[1]);
    for (int i = 0; i < 2; i++) {
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &status);
        MPI_Test_cancelled(&status, &flag);
        CHECK(flag);
    }
}

static int late[4 * LONG];

static void check_late(void) {
    CHECK(late[0] == 1 && late[4 * LONG - 1] == 2);
}

CASE(ending_with_a_freed_receive_that_is_still_arriving) {
    MPI_Request request;
    if (rank == 0) {
        late[0] = 1, late[4 * LONG - 1] = 2;
        MPI_Isend(late, 4 * LONG, MPI_INT, 1, 0, WORLD, &request);
    } else {
        MPI_Irecv(late, 4 * LONG, MPI_INT, 0, 0, WORLD, &request);
    }
    MPI_Request_free(&request);
    atexit(check_late);
}

static void *converse(void *argument) {
    MPI_Comm comm = *(MPI_Comm *)argument;
    for (int round = 0; round < 300; round++) {
        int out[4] = {round, -1, rank}, in[4] = {0}, sum, done = 0;
        MPI_Datatype type = spaced_int();
        MPI_Request requests[3];
        MPI_Irecv(in, 2, type, PREVIOUS, round, comm, &requests[0]);
        MPI_Issend(out, 2, type, NEXT, round, comm, &requests[1]);
        MPI_Iallreduce(&round, &sum, 1, MPI_INT, MPI_SUM, comm, &requests[2]);
        MPI_Type_free(&type);
        if (round % 2) MPI_Testall(3, requests, &done, MPI_STATUSES_IGNORE);
        if (!done) MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        CHECK(in[0] == round && in[1] == 0 && in[2] == PREVIOUS && sum == round * size);
    }
    return NULL;
}

CASE(threads_make_and_complete_requests_at_once) {
    pthread_t threads[4];
    MPI_Comm comms[4];
    for (int i = 0; i < 4; i++) {
        MPI_Comm_dup(WORLD, &comms[i]);
        pthread_create(&threads[i], NULL, converse, &comms[i]);
    }
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
}

/* As a profiler does. */
static int probes;
int MPI_Iprobe(int source, int tag, MPI_Comm comm, int *flag, MPI_Status *status) {
    probes++;
    return PMPI_Iprobe(source, tag, comm, flag, status);
}

CASE(a_profiler_takes_the_place_of_a_call) {
    int flag = 1;
    MPI_Iprobe(MPI_ANY_SOURCE, 77, WORLD, &flag, IGNORE);
    CHECK(probes == 1 && !flag);
}
