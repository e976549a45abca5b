/* What programs count on in sends and receives. */
#include "cases.h"

#define NEXT ((rank + 1) % size)
#define PREVIOUS ((rank + size - 1) % size)
enum { LONG = 300000 };

/* Returns once the process has stopped. */
static void stop(int pid) {
    char command[100];
    snprintf(command, sizeof command, "while grep -q 'State:.[RSD]' /proc/%d/task/*/status; do :; done", pid);
    CHECK(kill(pid, SIGSTOP) == 0 && system(command) == 0);
}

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

CASE(a_cancel_that_loses_to_a_matched_probe_does_not_wait_for_the_receive) {
    static int out[LONG], in[LONG];
    static char room[sizeof out + MPI_BSEND_OVERHEAD];
    void *address;
    int flag;
    MPI_Buffer_attach(room, sizeof room);
    for (int round = 0; round < 6; round++) {
        MPI_Status status;
        MPI_Request request;
        MPI_Message message;
        out[LONG - 1] = round;
        (round % 3 == 0 ? MPI_Ibsend : round % 3 == 1 ? MPI_Isend : MPI_Issend)(out, LONG, MPI_INT, NEXT, 6, WORLD, &request);
        MPI_Mprobe(PREVIOUS, 6, WORLD, &message, IGNORE);
        MPI_Barrier(WORLD);
        MPI_Cancel(&request);
        for (flag = 0; !flag && round < 3;) MPI_Test(&request, &flag, &status);
        if (!flag) MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &flag);
        CHECK(!flag);
        out[LONG - 1] = -1;
        MPI_Barrier(WORLD);
        MPI_Mrecv(in, LONG, MPI_INT, &message, IGNORE);
        CHECK(in[LONG - 1] == round);
    }
    MPI_Buffer_detach(&address, &flag);
}

CASE(ending_after_a_test_of_a_cancelled_buffered_send_to_a_stopped_rank) {
    static int out[LONG];
    int flag, peer = getpid();
    MPI_Status status;
    MPI_Request request;
    MPI_Bcast(&peer, 1, MPI_INT, 1, WORLD);
    if (rank == 0) {
        MPI_Buffer_attach(malloc(2 * sizeof out), 2 * sizeof out);
        MPI_Ibsend(out, LONG, MPI_INT, 1, 6, WORLD, &request);
        MPI_Barrier(WORLD);
        stop(peer);
        MPI_Cancel(&request);
        MPI_Test(&request, &flag, &status);
        CHECK(!flag && kill(peer, SIGCONT) == 0);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &flag);
        CHECK(flag);
    } else {
        MPI_Barrier(WORLD);
    }
}

static void *cancel(void *request) {
    MPI_Cancel(request);
    return NULL;
}

CASE(a_buffered_send_that_one_thread_cancels_as_another_waits_arrives_unless_it_reads_as_cancelled) {
    static int out[LONG / 8], in[LONG / 8];
    static char room[2 * (sizeof out + MPI_BSEND_OVERHEAD)];
    void *address;
    int is_cancelled, is_there;
    MPI_Status status;
    MPI_Request request;
    MPI_Buffer_attach(room, sizeof room);
    MPI_Bsend_init(out, LONG / 8, MPI_INT, rank, 6, WORLD, &request);
    for (int round = 0; round < 300; round++) {
        pthread_t thread;
        MPI_Request same = request;
        MPI_Start(&request);
        pthread_create(&thread, NULL, cancel, &same);
        for (volatile int pause = 0; pause < 200 * round; pause++) continue;
        MPI_Wait(&request, &status);
        pthread_join(thread, NULL);
        MPI_Test_cancelled(&status, &is_cancelled);
        MPI_Iprobe(rank, 6, WORLD, &is_there, IGNORE);
        CHECK(is_there != is_cancelled);
        if (is_there) MPI_Recv(in, LONG / 8, MPI_INT, rank, 6, WORLD, IGNORE);
    }
    MPI_Request_free(&request);
    MPI_Buffer_detach(&address, &is_there);
}

CASE(an_exchange_that_is_cancelled_in_one_half_alone_says_so) {
    static int out[LONG] = {5};
    int in = 0, flag;
    MPI_Comm comm;
    MPI_Status status;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Isendrecv(out, 1, MPI_INT, NEXT, 7, &in, 1, MPI_INT, PREVIOUS, 8, comm, &request);
    MPI_Probe(PREVIOUS, 7, comm, IGNORE);
    MPI_Barrier(WORLD);
    MPI_Cancel(&request);
    GIVES(MPI_ERR_REQUEST, MPI_Wait(&request, &status));
    MPI_Test_cancelled(&status, &flag);
    CHECK(!flag && in == 0);

    MPI_Isendrecv(out, LONG, MPI_INT, NEXT, 9, &in, 1, MPI_INT, PREVIOUS, 7, comm, &request);
    MPI_Cancel(&request);
    GIVES(MPI_ERR_REQUEST, MPI_Wait(&request, &status));
    MPI_Test_cancelled(&status, &flag);
    CHECK(!flag && in == 5 && status.MPI_TAG == 7);
    MPI_Barrier(WORLD);
    MPI_Iprobe(PREVIOUS, MPI_ANY_TAG, comm, &flag, IGNORE);
    CHECK(!flag);
    MPI_Comm_free(&comm);
}

CASE(an_exchange_that_nothing_matches_can_be_cancelled) {
    static int out[LONG], in[LONG], both[LONG];
    int flag;
    MPI_Status status;
    MPI_Request requests[4];
    MPI_Isendrecv(out, LONG, MPI_INT, NEXT, 7, in, LONG, MPI_INT, PREVIOUS, 8, WORLD, &requests[0]);
    MPI_Isendrecv_replace(both, LONG, MPI_INT, NEXT, 7, PREVIOUS, 8, WORLD, &requests[1]);
    MPI_Isendrecv(out, 1, MPI_INT, MPI_PROC_NULL, 7, &flag, 1, MPI_INT, PREVIOUS, 8, WORLD, &requests[2]);
    MPI_Isendrecv(out, LONG, MPI_INT, NEXT, 7, NULL, 0, MPI_INT, MPI_PROC_NULL, 8, WORLD, &requests[3]);
    for (int i = 0; i < 4; i++) {
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &status);
        MPI_Test_cancelled(&status, &flag);
        CHECK(flag);
    }
}

enum { LATE_COUNT = 300 };
static int late[LATE_COUNT], late_and_spaced[4 * LONG];

static void check_late(void) {
    for (int i = 0; i < LATE_COUNT; i++) CHECK(late[i] == i);
    CHECK(late_and_spaced[0] == 1 && late_and_spaced[4 * LONG - 2] == 2);
}

/* The last receive never gets a message. */
CASE(ending_with_freed_receives_whose_messages_are_still_to_come) {
    MPI_Request requests[LATE_COUNT + 2];
    MPI_Datatype type = spaced_int();
    if (rank == 0) {
        late_and_spaced[0] = 1, late_and_spaced[4 * LONG - 2] = 2;
        MPI_Isend(late_and_spaced, 2 * LONG, type, 1, 0, WORLD, &requests[LATE_COUNT]);
        for (int i = 0; i < LATE_COUNT; i++) late[i] = i, MPI_Isend(&late[i], 1, MPI_INT, 1, 1, WORLD, &requests[i]);
    } else {
        MPI_Irecv(late_and_spaced, 2 * LONG, type, 0, 0, WORLD, &requests[LATE_COUNT]);
        for (int i = 0; i < LATE_COUNT; i++) MPI_Irecv(&late[i], 1, MPI_INT, 0, 1, WORLD, &requests[i]);
    }
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 2, WORLD, &requests[LATE_COUNT + 1]);
    for (int i = 0; i < LATE_COUNT + 2; i++) MPI_Request_free(&requests[i]);
    atexit(check_late);
}

/* These ranks have not met before, and no barrier gives them time to. */
CASE(ending_with_freed_receives_from_any_source) {
    static int seven = 7;
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm);
    for (int i = 0; i < 40; i++) {
        if (i == 20) MPI_Barrier(WORLD), MPI_Barrier(WORLD);
        if (i < 20) MPI_Irecv(&late[i], 1, MPI_INT, MPI_ANY_SOURCE, 0, comm, &request);
        else MPI_Isend(&seven, 1, MPI_INT, (rank + 3) % size, 0, comm, &request);
        MPI_Request_free(&request);
    }
    MPI_Finalize();
    for (int i = 0; i < 20; i++) CHECK(late[i] == 7);
    exit(0);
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
    int flag = 1, before = probes;
    MPI_Iprobe(MPI_ANY_SOURCE, 77, WORLD, &flag, IGNORE);
    CHECK(probes == before + 1 && !flag);
}
