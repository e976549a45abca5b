/* Collectives on data with gaps, and those whose operations are not the engine's own. */
#include <complex.h>

#include "cases.h"

enum { MOST_RANKS = 8, LONG = 100000 };

CASE(ranks_may_describe_the_same_data_differently) {
    int step = 1 + rank % 2, all[4 * MOST_RANKS], counts[MOST_RANKS], places[MOST_RANKS], mine[2];
    MPI_Datatype type = step == 2 ? spaced_int() : MPI_INT;
    for (int i = 0; i < size; i++) counts[i] = 2, places[i] = 2 * (size - 1 - i);
    memset(all, -1, sizeof all);
    all[step * places[rank]] = rank, all[step * (places[rank] + 1)] = -rank;
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, counts, places, type, WORLD);
    for (int i = 0; i < size; i++) CHECK(all[step * places[i]] == i && all[step * (places[i] + 1)] == -i);
    for (int root = 0; root < size; root++) {
        MPI_Scatter(all, 2, type, mine, 1, MPI_2INT, root, WORLD);
        CHECK(mine[0] == size - 1 - rank);
        MPI_Gather(root == rank ? MPI_IN_PLACE : mine, 2, MPI_INT, all, 2, type, root, WORLD);
        MPI_Scatterv(all, counts, places, type, mine, 2, MPI_INT, root, WORLD);
        CHECK(mine[0] == rank && mine[1] == -rank);
    }
    MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, all, counts, places, type, WORLD);
    for (int i = 0; i < size; i++) CHECK(all[step * places[i]] == rank && (step == 1 || all[4 * i + 1] == -1));
}

/* Programs run rounds of messages from any source with one tag, and only make a communicator in between. */
CASE(no_rank_leaves_a_constructor_before_all_have_entered_it) {
    MPI_Group all;
    MPI_Comm line;
    MPI_Comm_group(WORLD, &all);
    MPI_Cart_create(WORLD, 1, &size, (int[]){0}, 0, &line);
    for (int way = 0; way < 8; way++) {
        MPI_Comm made;
        MPI_Request request;
        int is_early = 0, none[MOST_RANKS] = {0};
        if (rank == 0) usleep(20000), MPI_Iprobe(MPI_ANY_SOURCE, 9, WORLD, &is_early, IGNORE);
        CHECK(!is_early);
        if (way == 0) MPI_Comm_dup(WORLD, &made);
        if (way == 1) MPI_Comm_idup(WORLD, &made, &request), MPI_Wait(&request, IGNORE);
        if (way == 2) MPI_Comm_create(WORLD, all, &made);
        if (way == 3) MPI_Comm_create_group(WORLD, all, 0, &made);
        if (way == 4) MPI_Cart_create(WORLD, 1, &size, none, 0, &made);
        if (way == 5) MPI_Cart_sub(line, none, &made);
        if (way == 6) MPI_Graph_create(WORLD, size, none, none, 0, &made);
        if (way == 7) MPI_Dist_graph_create_adjacent(WORLD, 0, none, none, 0, none, none, MPI_INFO_NULL, 0, &made);
        if (rank > 0) MPI_Send(NULL, 0, MPI_INT, 0, 9, WORLD);
        for (int other = 1; rank == 0 && other < size; other++) MPI_Recv(NULL, 0, MPI_INT, other, 9, WORLD, IGNORE);
        MPI_Comm_free(&made);
    }
}

CASE(the_first_rank_of_an_exclusive_scan_may_give_any_buffer_for_the_result) {
    int own = 1, sum = 0;
    MPI_Exscan(&own, rank ? &sum : &own, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(own == 1 && sum == rank);
}

static int refuse_on_rank_0(MPI_Comm comm, int key, void *state, void *value, void *copy, int *flag) {
    (void)comm, (void)key, (void)state, (void)value, (void)copy, *flag = 0;
    return rank == 0 ? MPI_ERR_OTHER : MPI_SUCCESS;
}

CASE(a_duplicate_that_fails_on_one_rank_keeps_the_order_of_collectives) {
    int key, sum = 1;
    MPI_Comm comm, copy;
    MPI_Request requests[2];
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Comm_create_keyval(refuse_on_rank_0, MPI_COMM_NULL_DELETE_FN, &key, NULL);
    MPI_Comm_set_attr(comm, key, NULL);
    GIVES(rank == 0 ? MPI_ERR_OTHER : MPI_SUCCESS, MPI_Comm_idup(comm, &copy, &requests[0]));
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm, &requests[1]);
    CHECK(MPI_Wait(&requests[0], IGNORE) == MPI_SUCCESS && MPI_Wait(&requests[1], IGNORE) == MPI_SUCCESS && sum == size);
}

CASE(blocks_that_are_received_may_overlap) {
    int out[MOST_RANKS], in[2] = {-1, -1}, ones[MOST_RANKS], zeros[MOST_RANKS] = {0};
    for (int i = 0; i < size; i++) out[i] = 5, ones[i] = 1;
    MPI_Alltoallv(out, ones, zeros, MPI_INT, in, ones, zeros, MPI_INT, WORLD);
    CHECK(in[0] == 5 && in[1] == -1);
}

CASE(a_root_whose_buffers_overlap_can_call_again) {
    int all[MOST_RANKS] = {0}, ones[MOST_RANKS], places[MOST_RANKS];
    for (int i = 0; i < size; i++) ones[i] = 1, places[i] = i;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) GIVES(MPI_ERR_BUFFER, MPI_Gather(all, 1, MPI_INT, all, 1, MPI_INT, 0, WORLD));
    if (rank == 0) GIVES(MPI_ERR_BUFFER, MPI_Scatterv(all, ones, places, MPI_INT, all, 1, MPI_INT, 0, WORLD));
    GIVES(MPI_ERR_BUFFER, MPI_Allgatherv(all + rank, 1, MPI_INT, all, ones, places, MPI_INT, WORLD));
    GIVES(MPI_ERR_BUFFER, MPI_Alltoallv(all, ones, places, MPI_INT, all, ones, places, MPI_INT, WORLD));
    GIVES(MPI_ERR_BUFFER, MPI_Reduce_local(all, all, 1, MPI_INT, MPI_SUM));
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Gather(&rank, 1, MPI_INT, all, 1, MPI_INT, 0, WORLD);
    CHECK(rank > 0 || all[size - 1] == size - 1);
}

/* Appends decimal digits, which does not commute. */
typedef struct {
    char gap;
    long digits;
    short len;
} Text;

static void append(void *left, void *right, int *count, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    CHECK(bytes == 10);
    for (Text *from = left, *to = right; to < (Text *)right + *count; from++, to++) {
        long shifted = from->digits;
        for (int i = 0; i < to->len; i++) shifted *= 10;
        *to = (Text){0, shifted + to->digits, from->len + to->len};
    }
}

CASE(an_operation_that_does_not_commute_sees_its_own_layout_in_rank_order) {
    static Text out[LONG], in[LONG];
    MPI_Datatype fields, type;
    MPI_Op op;
    MPI_Request request;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){8, 16}, (MPI_Datatype[]){MPI_LONG, MPI_SHORT}, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(Text), &type);
    MPI_Type_commit(&type);
    MPI_Op_create(append, 0, &op);
    long before[MOST_RANKS + 1] = {0};
    for (int i = 0; i < size; i++) before[i + 1] = 10 * before[i] + i + 1;
    for (int i = 0; i < LONG; i++) out[i] = (Text){0, rank + 1, 1}, in[i].gap = 7;
    MPI_Exscan(out, in, 3, type, op, WORLD);
    CHECK(in[2].digits == before[rank]);
    MPI_Reduce_scatter_block(out, in, 2, type, op, WORLD);
    CHECK(in[1].digits == before[size]);
    MPI_Iallreduce(out, in, LONG, type, op, WORLD, &request);
    MPI_Op_free(&op);
    MPI_Type_free(&type);
    MPI_Wait(&request, IGNORE);
    for (int i = 0; i < LONG; i++) CHECK(in[i].digits == before[size] && in[i].gap == 7);
}

typedef struct {
    long double value;
    int index;
} Pair;

static void keep_left(void *left, void *right, int *count, MPI_Datatype *type) {
    CHECK(*type == MPI_LONG_DOUBLE_INT && (uintptr_t)left % _Alignof(Pair) == 0 && (uintptr_t)right % _Alignof(Pair) == 0);
    memcpy(right, left, *count * sizeof(Pair));
}

CASE(an_operation_may_write_the_padding_of_a_single_element) {
    Pair out[MOST_RANKS], in;
    MPI_Op op;
    MPI_Op_create(keep_left, 0, &op);
    for (int i = 0; i < size; i++) out[i] = (Pair){10 * rank + i, i};
    MPI_Reduce_scatter_block(out, &in, 1, MPI_LONG_DOUBLE_INT, op, WORLD);
    CHECK(in.value == rank && in.index == rank);
}

CASE(predefined_operations_advance_with_no_further_call) {
    static struct {
        double value;
        int index;
    } out[LONG], in[LONG];
    static int flags[2 * LONG];
    MPI_Request requests[2];
    for (int i = 0; i < LONG; i++) out[i].value = (rank + 1) / 2, out[i].index = 100 - rank, flags[2 * i] = rank ? 5 : 0;
    MPI_Iallreduce(out, in, LONG, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD, &requests[0]);
    MPI_Iallreduce(MPI_IN_PLACE, flags, LONG, spaced_int(), MPI_LOR, WORLD, &requests[1]);
    await(&in[LONG - 1].index, 101 - size);
    await(&flags[2 * LONG - 2], size > 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

CASE(long_doubles_keep_all_their_digits) {
    long double sum = rank ? 0x1p-60L : 1, least = -1 - rank * 0x1p-62L;
    long double complex product = I, expected = 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &least, 1, MPI_LONG_DOUBLE, MPI_MIN, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &product, 1, MPI_C_LONG_DOUBLE_COMPLEX, MPI_PROD, WORLD);
    for (int i = 0; i < size; i++) expected *= I;
    CHECK(sum == 1 + (size - 1) * 0x1p-60L && least == -1 - (size - 1) * 0x1p-62L && product == expected);
}

CASE(persistent_collectives_start_in_any_order) {
    int values[2], sums[2];
    MPI_Request requests[2];
    for (int i = 0; i < 2; i++) MPI_Allreduce_init(&values[i], &sums[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[i]);
    for (int round = 0; round < 3; round++) {
        values[0] = round, values[1] = 100;
        for (int i = 0; i < 2; i++) MPI_Start(&requests[(i + rank) % 2]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(sums[0] == round * size && sums[1] == 100 * size);
    }
}

CASE(a_ring_of_any_size_tells_its_two_sides_apart) {
    int sizes[3] = {0}, in[2];
    MPI_Comm ring;
    MPI_Dims_create(2 * 2 * 2 * 3 * 3 * 7, 3, sizes);
    CHECK(sizes[0] == 9 && sizes[1] == 8 && sizes[2] == 7);
    MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 1, &ring);
    MPI_Neighbor_alltoall((int[]){2 * rank, 2 * rank + 1}, 1, MPI_INT, in, 1, MPI_INT, ring);
    CHECK(in[0] == 2 * ((rank + size - 1) % size) + 1 && in[1] == 2 * ((rank + 1) % size));
}

CASE(each_group_of_an_intercommunicator_gets_the_others_result) {
    if (size < 2) return;
    int side = rank % 2, sum, expected = 0, merged_rank;
    MPI_Comm half, both, merged;
    MPI_Comm_split(WORLD, side, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, !side, 9, &both);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, both);
    for (int i = !side; i < size; i += 2) expected += i;
    MPI_Intercomm_merge(both, !side, &merged);
    MPI_Comm_rank(merged, &merged_rank);
    CHECK(sum == expected && merged_rank == rank / 2 + (side ? 0 : size / 2));
}
