/* Runs the cases whose names contain the argument. Those that end the job run only when they are named in full. */
#include "cases.h"

int rank, size;
static struct {
    const char *name;
    void (*body)(void);
} cases[64];
static int case_count;

void add_case(const char *name, void (*body)(void)) {
    cases[case_count].name = name;
    cases[case_count++].body = body;
}

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: rank %d: %s\n", file, line, rank, what);
    _exit(3);
}

int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

MPI_Datatype spaced_int(void) {
    MPI_Datatype type;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &type);
    MPI_Type_commit(&type);
    return type;
}

void await(volatile int *place, int value) {
    for (int waited_ms = 0; *place != value; waited_ms++) {
        CHECK(waited_ms < 60000);
        usleep(1000);
    }
}

static int at_finalize(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm, (void)key, (void)state;
    MPI_Barrier(WORLD);
    if (rank == 0) printf("%s", (char *)value);
    return MPI_SUCCESS;
}

int main(int argc, char **argv) {
    int level, key, ran = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    CHECK(level == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (int i = 0; i < case_count; i++) {
        const char *name = cases[i].name, *wanted = argc > 1 ? argv[1] : "";
        if (strncmp(name, "ending_", 7) == 0 ? strcmp(name, wanted) != 0 : !strstr(name, wanted)) continue;
        cases[i].body();
        MPI_Barrier(WORLD);
        ran++;
    }
    CHECK(ran > 0);
    /* They run newest first. */
    static char last[32], first[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Get_library_version(first, &level);
    sprintf(last, " passed on %d ranks\n", size);
    for (int i = 0; i < 2; i++) {
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, at_finalize, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, i == 0 ? last : first);
    }
    return MPI_Finalize();
}
