/* Settings, start-up through a callback, and statistics. */
#include "cases.h"

#include <sys/socket.h>

static bool lists(ringway_config *config, const char *text) {
    char *json;
    OK(ringway_config_json(config, &json));
    bool found = strstr(json, text);
    OK(ringway_free(json));
    return found;
}

CASE(settings_come_from_variables_files_and_code, 1) {
    ringway_config *config;
    setenv("RINGWAY_SPIN", "17us", 1);
    OK(ringway_config_new(&config));
    CHECK(!lists(config, "17us"));
    OK(ringway_config_free(config));

    char path[] = "/tmp/ringway-c-XXXXXX";
    int file = mkstemp(path);
    CHECK(dprintf(file, "spin = \"23us\"\n") > 0 && close(file) == 0);
    OK(ringway_config_from_file(path, &config));
    CHECK(unlink(path) == 0 && lists(config, "23us"));
    OK(ringway_config_free(config));
    GIVES(RINGWAY_ERROR_CONFIG, ringway_config_from_file(path, &config));
    SAYS(path);

    OK(ringway_config_from_env(&config));
    GIVES(RINGWAY_ERROR_CONFIG, ringway_config_set(config, "spin", "soon"));
    GIVES(RINGWAY_ERROR_CONFIG, ringway_config_set(config, "backedn", "epoll"));
    SAYS("backend");
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_config_set(config, "spin", "\xff"));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_config_set(config, NULL, "0"));
    OK(ringway_config_set(config, "backend", "epoll"));
    CHECK(lists(config, "17us"));
    OK(ringway_start(config, &world));
    OK(ringway_config_free(config));

    char *json;
    OK(ringway_stats_json(world, &json));
    CHECK(json[0] == '{' && strstr(json, "\"epoll\""));
    OK(ringway_free(json));
    CHECK(strcmp(ringway_version(), RINGWAY_VERSION) == 0);
}

static int swap(const void *own, void *all, size_t bytes, void *socket) {
    char *blocks = all;
    memcpy(blocks + (size_t)rank * bytes, own, bytes);
    CHECK(send(*(int *)socket, own, bytes, 0) == (ssize_t)bytes);
    CHECK(recv(*(int *)socket, blocks + (size_t)(1 - rank) * bytes, bytes, MSG_WAITALL) == (ssize_t)bytes);
    return 0;
}

static int refuse(const void *own, void *all, size_t bytes, void *context) {
    (void)own, (void)all, (void)bytes, (void)context;
    return 42;
}

CASE(forked_workers_start_through_a_callback, 1) {
    ringway_config *config;
    int sockets[2];
    OK(ringway_config_new(&config));
    OK(ringway_config_set(config, "interface", "lo"));
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_start_with(config, 0, 2, NULL, NULL, &world));
    GIVES(RINGWAY_ERROR_STARTUP, ringway_start_with(config, 0, 2, refuse, NULL, &world));
    SAYS("it returned 42");

    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    pid_t child = fork();
    rank = child == 0;
    close(sockets[1 - rank]);

    /* A rank that cannot start does not leave the other waiting. */
    setenv("RINGWAY_SPIN", "soon", 1);
    GIVES(rank ? RINGWAY_ERROR_CONFIG : RINGWAY_ERROR_STARTUP,
          ringway_start_with(rank ? NULL : config, rank, 2, swap, &sockets[rank], &world));
    SAYS(rank ? "RINGWAY_SPIN" : "rank 1 could not start");

    int32_t sum = rank + 1;
    OK(ringway_start_with(config, rank, 2, swap, &sockets[rank], &world));
    OK(ringway_allreduce(world, &sum, 1, RINGWAY_INT32, RINGWAY_SUM));
    CHECK(sum == 3);
    OK(ringway_close(world));
    world = NULL;
    OK(ringway_config_free(config));
    if (child) CHECK(ending_of(child) == 0);
}

static ringway_comm *left_open;

static void close_at_exit(void) {
    GIVES(RINGWAY_ERROR_ARGUMENT, ringway_send(left_open, 7, 1, NULL, 0));
    SAYS("dest = 7");
    OK(ringway_barrier(left_open));
    OK(ringway_close(left_open));
}

CASE(an_exit_handler_can_communicate_and_close, 2) {
    start();
    OK(ringway_barrier(world));
    left_open = world;
    world = NULL;
    CHECK(atexit(close_at_exit) == 0);
}
