/* What the C tests share. A case is a function that every rank of a job runs. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE

#define CASE(name)                                                                       \
    static void name(void);                                                              \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define GIVES(class, call) CHECK(class_of(call) == (class))

extern int rank, size;

void add_case(const char *name, void (*body)(void));
__attribute__((noreturn)) void fail(const char *file, int line, const char *what);
int class_of(int code);
/* An int, and then a gap as long. */
MPI_Datatype spaced_int(void);
/* Waits for a value to appear, and makes no call of MPI's. */
void await(volatile int *place, int value);
