/* With no argument, lists the cases and their numbers of ranks. With a name, is one rank of that case. */
#include "cases.h"

#include <sys/wait.h>

ringway_comm *world;
int rank, size;

static struct {
    const char *name;
    int ranks;
    void (*body)(void);
} cases[100];
static size_t case_count;

void add_case(const char *name, int ranks, void (*body)(void)) {
    CHECK(case_count < LENGTH(cases));
    cases[case_count].name = name;
    cases[case_count].ranks = ranks;
    cases[case_count++].body = body;
}

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: rank %d: %s\n  last error: %s\n", file, line, rank, what,
            ringway_error_message());
    _exit(1);
}

void expect(const char *file, int line, const char *call, ringway_code wanted, ringway_code given) {
    if (given == wanted) return;
    fprintf(stderr, "%s instead of %s\n", ringway_error_name((int)given), ringway_error_name((int)wanted));
    fail(file, line, call);
}

void start(void) {
    OK(ringway_start(NULL, &world));
    OK(ringway_rank(world, &rank));
    OK(ringway_size(world, &size));
}

static unsigned char pattern(size_t index, int seed) {
    return (unsigned char)(index * 131 + (index >> 12) + (size_t)seed);
}

unsigned char *patterned(size_t bytes, int seed) {
    unsigned char *data = malloc(bytes + 1);
    CHECK(data);
    for (size_t i = 0; i < bytes; i++) data[i] = pattern(i, seed);
    return data;
}

bool has_pattern(const unsigned char *data, size_t bytes, int seed) {
    for (size_t i = 0; i < bytes; i++)
        if (data[i] != pattern(i, seed)) return false;
    return true;
}

int ending_of(pid_t child) {
    int ending;
    CHECK(child > 0 && waitpid(child, &ending, 0) == child);
    return ending;
}

int main(int argc, char **argv) {
    for (size_t i = 0; i < case_count; i++) {
        if (argc < 2) {
            printf("%s %d\n", cases[i].name, cases[i].ranks);
        } else if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].body();
            if (world) OK(ringway_close(world));
            return 0;
        }
    }
    return argc < 2 ? 0 : 2;
}
