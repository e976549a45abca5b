/* Reductions on threads that are not in the default floating-point mode. */
#include "cases.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
/* Flush to zero, denormals are zero, and round up. */
static const unsigned odd_mode = 0x8000 | 0x40 | 0x4000;
static unsigned get_mode(void) { return _mm_getcsr() & ~0x3fu; }
static void set_mode(unsigned mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
/* Flush to zero, and round up. */
static const unsigned odd_mode = 1 << 24 | 1 << 22;
static unsigned get_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return (unsigned)mode;
}
static void set_mode(unsigned mode) { __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode)); }
#endif

#if defined(__x86_64__) || defined(__aarch64__)
CASE(reductions_ignore_and_keep_the_floating_point_mode, 2) {
    /* Set before the start, so that the progress thread inherits it too. */
    unsigned mode = get_mode() | odd_mode;
    set_mode(mode);
    start();
    /* The bits of two denormals, and of 1 and 2^-30, whose sum is inexact. */
    const uint32_t own[2][2] = {{1000, 0x3f800000}, {1001, 0x30800000}};
    const struct {
        ringway_op op;
        uint32_t bits[2];
    } results[] = {{RINGWAY_SUM, {2001, 0x3f800000}},
                   {RINGWAY_MIN, {1000, 0x30800000}},
                   {RINGWAY_MAX, {1001, 0x3f800000}}};
    static uint32_t data[1 << 17][2];
    for (size_t pairs = 1; pairs <= LENGTH(data); pairs *= LENGTH(data)) {
        for (size_t k = 0; k < LENGTH(results); k++) {
            for (size_t i = 0; i < pairs; i++) memcpy(data[i], own[rank], sizeof *data);
            OK(ringway_allreduce(world, data, 2 * pairs, RINGWAY_FLOAT, results[k].op));
            for (size_t i = 0; i < pairs; i++) CHECK(memcmp(data[i], results[k].bits, sizeof *data) == 0);
            CHECK(get_mode() == mode);
        }
    }
}
#endif
