/* Collectives and communicators. Each blocking collective runs through its non-blocking form. */
#include "cases.h"

static const size_t counts[] = {1, 0, 2};

#define HOLDS(array, ...) \
    CHECK(memcmp(array, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})) == 0)

CASE(collectives_move_their_blocks, 3) {
    start();
    int32_t base = 10 * rank, input[6], output[6];
    for (int i = 0; i < 6; i++) output[i] = input[i] = base + i;
    /* What only the root uses is null elsewhere. */
    int32_t *root_input = rank == 1 ? input : NULL, *root_output = rank == 1 ? output : NULL;
    const size_t *root_counts = rank == 1 ? counts : NULL;

    OK(ringway_broadcast(world, 1, output, 2, RINGWAY_INT32));
    HOLDS(output, 10, 11, base + 2);
    OK(ringway_gather(world, 1, input, root_output, 2, RINGWAY_INT32));
    if (rank == 1) HOLDS(output, 0, 1, 10, 11, 20, 21);
    OK(ringway_gatherv(world, 1, input, counts[rank], root_output, root_counts, RINGWAY_INT32));
    if (rank == 1) HOLDS(output, 0, 20, 21);
    OK(ringway_scatter(world, 1, root_input, output, 2, RINGWAY_INT32));
    HOLDS(output, 10 + 2 * rank, 11 + 2 * rank);
    OK(ringway_scatterv(world, 1, root_input, root_counts, output, counts[rank], RINGWAY_INT32));
    if (rank == 2) HOLDS(output, 11, 12);
    OK(ringway_allgather(world, input, output, 2, RINGWAY_INT32));
    HOLDS(output, 0, 1, 10, 11, 20, 21);
    OK(ringway_allgatherv(world, input, output, counts, RINGWAY_INT32));
    HOLDS(output, 0, 20, 21);
    OK(ringway_alltoall(world, input, output, 2, RINGWAY_INT32));
    HOLDS(output, 2 * rank, 1 + 2 * rank, 10 + 2 * rank, 11 + 2 * rank, 20 + 2 * rank, 21 + 2 * rank);
    size_t output_counts[] = {counts[rank], counts[rank], counts[rank]};
    OK(ringway_alltoallv(world, input, counts, output, output_counts, RINGWAY_INT32));
    if (rank == 2) HOLDS(output, 1, 2, 11, 12, 21, 22);
    OK(ringway_reduce_scatter(world, input, output, 2, RINGWAY_INT32, RINGWAY_SUM));
    HOLDS(output, 30 + 6 * rank, 33 + 6 * rank);
    OK(ringway_reduce(world, 1, input, 2, RINGWAY_INT32, RINGWAY_MAX));
    if (rank == 1) HOLDS(input, 20, 21, 12);
    else HOLDS(input, base, base + 1);
}

__extension__ typedef __int128 int128;
__extension__ typedef unsigned __int128 uint128;

/* The least of -1 and 1 shows the sign, and the untouched third element the width. */
#define CHECK_TYPE(type, element, least)                                     \
    do {                                                                     \
        type data[] = {(type)(rank ? -1 : 1), (type)(rank + 2), (type)rank}; \
        OK(ringway_allreduce(world, data, 2, element, RINGWAY_MIN));         \
        CHECK(data[0] == least && data[1] == 2 && data[2] == (type)rank);    \
    } while (0)

CASE(each_type_and_operation_is_the_one_named, 2) {
    start();
    CHECK_TYPE(uint8_t, RINGWAY_UINT8, 1);
    CHECK_TYPE(uint16_t, RINGWAY_UINT16, 1);
    CHECK_TYPE(uint32_t, RINGWAY_UINT32, 1);
    CHECK_TYPE(uint64_t, RINGWAY_UINT64, 1);
    CHECK_TYPE(uint128, RINGWAY_UINT128, 1);
    CHECK_TYPE(int8_t, RINGWAY_INT8, -1);
    CHECK_TYPE(int16_t, RINGWAY_INT16, -1);
    CHECK_TYPE(int32_t, RINGWAY_INT32, -1);
    CHECK_TYPE(int64_t, RINGWAY_INT64, -1);
    CHECK_TYPE(int128, RINGWAY_INT128, -1);
    CHECK_TYPE(float, RINGWAY_FLOAT, -1);
    CHECK_TYPE(double, RINGWAY_DOUBLE, -1);

    const int32_t results[][2] = {{RINGWAY_SUM, 22},   {RINGWAY_PRODUCT, 120}, {RINGWAY_MIN, 10},
                                  {RINGWAY_MAX, 12},   {RINGWAY_BIT_AND, 8},   {RINGWAY_BIT_OR, 14},
                                  {RINGWAY_BIT_XOR, 6}};
    for (size_t i = 0; i < LENGTH(results); i++) {
        int32_t value = rank ? 10 : 12;
        OK(ringway_allreduce(world, &value, 1, RINGWAY_INT32, results[i][0]));
        CHECK(value == results[i][1]);
    }
}

CASE(a_refused_collective_fails_on_the_others_and_keeps_the_order, 2) {
    start();
    int32_t value = 1;
    ringway_code expected = rank ? RINGWAY_ERROR_ARGUMENT : RINGWAY_ERROR_MISMATCH;
    ringway_comm *part;
    GIVES(expected, ringway_allreduce(world, rank ? NULL : &value, 1, RINGWAY_INT32, RINGWAY_SUM));
    GIVES(expected, ringway_broadcast(world, rank ? 2 : 1, &value, 1, RINGWAY_INT32));
    GIVES(expected, ringway_comm_split(world, 0, 0, rank ? NULL : &part));
    GIVES(RINGWAY_ERROR_MISMATCH,
          ringway_allreduce(world, &value, 1, rank ? RINGWAY_FLOAT : RINGWAY_INT32, RINGWAY_SUM));
    value = 1;
    OK(ringway_allreduce(world, &value, 1, RINGWAY_INT32, RINGWAY_SUM));
    CHECK(value == 2);
}

CASE(a_collective_whose_input_and_output_overlap_is_refused, 2) {
    start();
    int32_t all[4] = {1, 2, 3, 4};
    size_t ones[] = {1, 1};
    ringway_code codes[] = {
        ringway_gather(world, rank, all + rank, all, 1, RINGWAY_INT32),
        ringway_scatter(world, rank, all, all + rank, 1, RINGWAY_INT32),
        ringway_allgather(world, all + rank, all, 1, RINGWAY_INT32),
        ringway_alltoall(world, all, all + 1, 1, RINGWAY_INT32),
        ringway_alltoallv(world, all + 1, ones, all, ones, RINGWAY_INT32),
        ringway_reduce_scatter(world, all, all, 1, RINGWAY_INT32, RINGWAY_SUM),
    };
    for (size_t i = 0; i < LENGTH(codes); i++) GIVES(RINGWAY_ERROR_ARGUMENT, codes[i]);
    SAYS("the input and the output overlap");
    OK(ringway_alltoall(world, all, all + 2, 1, RINGWAY_INT32));
    CHECK(all[2] == 1 + rank && all[3] == 1 + rank);
}

CASE(duplicates_and_parts_keep_to_themselves, 3) {
    start();
    ringway_comm *duplicate, *part;
    ringway_request *request;
    char letter;
    OK(ringway_comm_dup(world, &duplicate));
    OK(ringway_send(duplicate, rank, 1, "d", 1));
    OK(ringway_sendrecv(world, rank, 1, "w", 1, rank, 1, &letter, 1, NULL));
    CHECK(letter == 'w');

    int part_rank, part_size;
    int32_t members[2];
    OK(ringway_comm_split(world, (uint64_t)rank % 2, -rank, &part));
    OK(ringway_rank(part, &part_rank));
    OK(ringway_size(part, &part_size));
    CHECK(part_size == 2 - rank % 2 && part_rank == (rank == 0));
    OK(ringway_iallgather(part, &rank, members, 1, RINGWAY_INT32, &request));
    OK(ringway_comm_free(part));
    OK(ringway_wait(&request, NULL));
    if (rank != 1) HOLDS(members, 2, 0);
    OK(ringway_comm_free(duplicate));
}

CASE(a_subgroup_is_made_by_its_members_alone_in_the_order_of_the_list, 3) {
    start();
    if (rank == 1) {
        OK(ringway_barrier(world));
        return;
    }
    /* Rank 2 makes its own only once rank 0 has, so neither call can wait for the other. */
    ringway_comm *first, *second;
    if (rank == 2) OK(ringway_recv(world, 0, 1, NULL, 0, NULL));
    OK(ringway_comm_subgroup(world, 2, (int[]){2, 0}, &first));
    OK(ringway_comm_subgroup(world, 2, (int[]){2, 0}, &second));
    if (rank == 0) OK(ringway_send(world, 2, 1, NULL, 0));

    int place, members;
    int32_t world_ranks[2];
    char letter;
    OK(ringway_rank(first, &place));
    OK(ringway_size(first, &members));
    CHECK(members == 2 && place == (rank == 0));
    OK(ringway_allgather(first, &rank, world_ranks, 1, RINGWAY_INT32));
    HOLDS(world_ranks, 2, 0);
    OK(ringway_send(first, 1 - place, 1, "f", 1));
    OK(ringway_sendrecv(second, 1 - place, 1, "s", 1, 1 - place, 1, &letter, 1, NULL));
    CHECK(letter == 's');
    OK(ringway_barrier(world));
    OK(ringway_comm_free(first));
    OK(ringway_comm_free(second));
}

CASE(a_wrong_list_of_ranks_is_refused_and_counts_for_nothing, 2) {
    start();
    ringway_comm *subgroup = world;
    if (rank == 0) {
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, 1, (int[]){1}, &subgroup));
        SAYS("leaves out rank 0");
        CHECK(!subgroup);
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, 0, NULL, &subgroup));
        SAYS("leaves out rank 0");
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, 3, (int[]){0, 1, 0}, &subgroup));
        SAYS("rank 0 is listed twice");
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, 2, (int[]){0, 2}, &subgroup));
        SAYS("rank = 2");
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, 2, (int[]){0, -1}, &subgroup));
        SAYS("rank = -1");
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, 2, NULL, &subgroup));
        SAYS("ranks is null");
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, SIZE_MAX, &rank, &subgroup));
        SAYS("negative");
        GIVES(RINGWAY_ERROR_ARGUMENT, ringway_comm_subgroup(world, 2, (int[]){0, 1}, NULL));
        SAYS("subgroup is null");
    }
    OK(ringway_comm_subgroup(world, 2, (int[]){0, 1}, &subgroup));
    OK(ringway_barrier(subgroup));
    OK(ringway_barrier(world));
    OK(ringway_comm_free(subgroup));
}
