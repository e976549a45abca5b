/* Wrong arguments, and the ways in which a job ends. */
#include <signal.h>

#include "cases.h"

CASE(a_wrong_argument_gives_its_class) {
    int data[4] = {0}, len;
    char text[MPI_MAX_ERROR_STRING];
    MPI_Datatype type, stale;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Comm comm = WORLD;
    MPI_Win window;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    GIVES(MPI_ERR_RANK, MPI_Send(data, 1, MPI_INT, size, 0, WORLD));
    GIVES(MPI_ERR_TAG, MPI_Send(data, 1, MPI_INT, 0, -5, WORLD));
    GIVES(MPI_ERR_COUNT, MPI_Recv(data, -1, MPI_INT, 0, 0, WORLD, IGNORE));
    GIVES(MPI_ERR_BUFFER, MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD));
    GIVES(MPI_ERR_BUFFER, MPI_Bsend(data, 1, MPI_INT, 0, 0, WORLD));
    GIVES(MPI_ERR_BUFFER, MPI_Allreduce(data, data, 1, MPI_INT, MPI_SUM, WORLD));
    GIVES(MPI_ERR_COMM, MPI_Barrier(MPI_COMM_NULL));
    GIVES(MPI_ERR_COMM, MPI_Comm_free(&comm));
    GIVES(MPI_ERR_ARG, MPI_Isend(data, 1, MPI_INT, 0, 0, WORLD, NULL));
    GIVES(MPI_ERR_ROOT, MPI_Bcast(data, 1, MPI_INT, -7, WORLD));
    GIVES(MPI_ERR_OP, MPI_Allreduce(data, data + 2, 1, MPI_FLOAT, MPI_BAND, WORLD));
    GIVES(MPI_ERR_TOPOLOGY, MPI_Cartdim_get(WORLD, &len));
    GIVES(MPI_ERR_DIMS, MPI_Dims_create(7, 2, (int[]){2, 0}));
    GIVES(MPI_ERR_TRUNCATE, MPI_Pack(data, 2, MPI_INT, text, 7, &(int){0}, WORLD));
    GIVES(MPI_ERR_COUNT, MPI_Type_contiguous_c(INT64_MAX, MPI_INT, &type));
    MPI_Type_contiguous(2, MPI_INT, &type);
    GIVES(MPI_ERR_TYPE, MPI_Send(data, 1, stale = type, 0, 0, WORLD));
    MPI_Type_free(&type);
    GIVES(MPI_ERR_TYPE, MPI_Type_size(stale, &len));
    for (type = MPI_INT, len = 0; MPI_Type_dup(type, &type) == MPI_SUCCESS;) CHECK(++len <= 2048);

    MPI_Irecv(data, 1, MPI_INT, 0, 0, WORLD, &requests[0]);
    MPI_Cancel(&requests[0]);
    requests[1] = requests[0];
    GIVES(MPI_ERR_REQUEST, MPI_Waitall(2, requests, statuses));
    MPI_Wait(&requests[0], IGNORE);
    GIVES(MPI_ERR_REQUEST, MPI_Wait(&requests[1], IGNORE));
    MPI_Isend(data + 2, 2, MPI_INT, rank, 0, WORLD, &requests[0]);
    MPI_Irecv(data, 1, MPI_INT, rank, 0, WORLD, &requests[1]);
    GIVES(MPI_ERR_IN_STATUS, MPI_Waitall(2, requests, statuses));
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE);

    int code = MPI_Win_create(data, 4, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Error_string(code, text, &len);
    CHECK(class_of(code) == MPI_ERR_UNSUPPORTED_OPERATION && strstr(text, "MPI_Win_create"));
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

CASE(a_request_keeps_the_handler_of_a_communicator_that_is_freed) {
    int data[3] = {0};
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_dup(MPI_COMM_SELF, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Irecv(data, 1, MPI_INT, 0, 0, comm, &request);
    MPI_Send(data + 1, 2, MPI_INT, 0, 0, comm);
    MPI_Comm_free(&comm);
    GIVES(MPI_ERR_TRUNCATE, MPI_Wait(&request, IGNORE));
}

CASE(a_matched_message_keeps_the_handler_of_a_communicator_that_is_freed) {
    int data[2] = {0};
    for (int waits = 0; waits < 2; waits++) {
        MPI_Comm comm;
        MPI_Message message;
        MPI_Request request;
        MPI_Comm_dup(MPI_COMM_SELF, &comm);
        MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
        MPI_Send(data, 2, MPI_INT, 0, 0, comm);
        MPI_Mprobe(0, 0, comm, &message, IGNORE);
        MPI_Comm_free(&comm);
        if (!waits) MPI_Imrecv(data, 1, MPI_INT, &message, &request);
        GIVES(MPI_ERR_TRUNCATE, waits ? MPI_Mrecv(data, 1, MPI_INT, &message, IGNORE) : MPI_Wait(&request, IGNORE));
    }
}

CASE(a_key_that_is_freed_twice_keeps_its_attribute) {
    int key, same, flag;
    void *value;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &key, NULL);
    MPI_Comm_set_attr(WORLD, key, &rank);
    for (int i = 0; i < 2; i++) same = key, MPI_Comm_free_keyval(&same);
    MPI_Comm_get_attr(WORLD, key, &value, &flag);
    CHECK(flag && value == &rank);
}

CASE(ending_by_abort) {
    if (rank == 1) MPI_Abort(WORLD, 42);
    sleep(600);
}

CASE(ending_by_an_error) {
    if (rank == 1) MPI_Send(&rank, 1, MPI_INT, 99, 0, WORLD);
}

CASE(ending_by_a_death) {
    if (rank == 1) raise(SIGKILL);
    sleep(600);
}

CASE(ending_with_a_full_budget) {
    for (int i = 0; i < 10000000; i++) MPI_Send(&i, 1, MPI_INT, !rank, 0, WORLD);
}
