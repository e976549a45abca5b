/* What the C tests share. A case is a function that every rank of a job runs. */
#ifndef CASES_H
#define CASES_H

#define _GNU_SOURCE
#include <pthread.h>
#include <ringway.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MS INT64_C(1000000)
#define MIB ((size_t)1 << 20)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Defines a case, and the number of ranks that it needs. */
#define CASE(name, ranks)                                                                       \
    static void name(void);                                                                     \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, ranks, name); } \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) GIVES(RINGWAY_OK, call)
#define GIVES(code, call) expect(__FILE__, __LINE__, #call, code, call)
#define SAYS(text) CHECK(strstr(ringway_error_message(), text))

/* Set by start(). The world is closed after the case, unless the case has made it null. */
extern ringway_comm *world;
extern int rank, size;

void add_case(const char *name, int ranks, void (*body)(void));
__attribute__((noreturn)) void fail(const char *file, int line, const char *what);
void expect(const char *file, int line, const char *call, ringway_code wanted, ringway_code given);

void start(void);
unsigned char *patterned(size_t bytes, int seed);
bool has_pattern(const unsigned char *data, size_t bytes, int seed);
/* How a child process ended, as waitpid() gives it. */
int ending_of(pid_t child);

#endif
