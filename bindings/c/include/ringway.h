/* Ringway: tagged messages that move while the application computes. The manual is docs/c.md.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * These rules hold for every function, unless it says otherwise.
 *
 * - It returns RINGWAY_OK or an error code. ringway_error_message() then has the cause. Ignoring
 *   the code draws a warning, unless you cast it to void.
 * - Any thread may call it at any time, but not from a signal handler.
 * - A handle is a token and not an address. One that is null, stale or of another kind gives an error.
 * - Any other pointer must be valid for the size given with it. A buffer may be null if it is empty, and a
 *   status if you do not want it.
 * - A buffer that is given to a request is the library's until a call reports that the request has ended.
 * - A handle or a pointer that it makes is null if it fails.
 */

#ifndef RINGWAY_H
#define RINGWAY_H

/* Generated from bindings/c/src by cbindgen: UPDATE_HEADER=1 cargo test -p ringway-c */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if SIZE_MAX < UINT64_MAX
#error "Ringway needs a 64-bit target"
#endif

/** The version of this header. ringway_version() gives the library's. */
#define RINGWAY_VERSION "0.1.0"
#define RINGWAY_VERSION_MAJOR 0
#define RINGWAY_VERSION_MINOR 1
#define RINGWAY_VERSION_PATCH 0

/* GCC accepts a cast to void only for the standard attribute. __extension__ allows that before C23. */
#if defined(__GNUC__) && !defined(__clang__) && defined(__has_c_attribute) && !defined(__cplusplus)
#if __has_c_attribute(__nodiscard__)
#define RINGWAY_NODISCARD __extension__ [[__nodiscard__]]
#endif
#elif defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 7 && defined(__cplusplus)
#define RINGWAY_NODISCARD [[nodiscard]]
#endif
#ifndef RINGWAY_NODISCARD
#define RINGWAY_NODISCARD __attribute__((__warn_unused_result__))
#endif

/**
 * As a source: any rank. Such a receive also hears of lost ranks: each fails one.
 */
#define RINGWAY_ANY_SOURCE -1

/**
 * As a destination or a source: no neighbour, as MPI_PROC_NULL. A send, receive, probe or claim with it
 * succeeds at once and touches no buffer. Its status has this as the source, a tag of 0 and no bytes.
 */
#define RINGWAY_NULL_RANK -2147483647

/**
 * In a status or an error: no rank is concerned. It is not valid as a source.
 */
#define RINGWAY_NO_RANK -2

/**
 * As the tag of a receive or a probe: any tag. Every other value is an ordinary tag.
 */
#define RINGWAY_ANY_TAG UINT64_MAX

/**
 * As a timeout: none. So is any other negative value.
 */
#define RINGWAY_FOREVER -1

/**
 * What a call or a request came to. Later versions may add codes.
 */
typedef enum ringway_code {
    /**
     * Success.
     */
    RINGWAY_OK = 0,
    /**
     * An argument is wrong. Nothing was sent or received.
     */
    RINGWAY_ERROR_ARGUMENT = 1,
    /**
     * A handle is null, stale or of another kind, or its request is held by a queue or another wait.
     */
    RINGWAY_ERROR_HANDLE = 2,
    /**
     * A setting is wrong.
     */
    RINGWAY_ERROR_CONFIG = 3,
    /**
     * The job could not be joined.
     */
    RINGWAY_ERROR_STARTUP = 4,
    /**
     * A peer went away without closing. Other peers are not affected.
     */
    RINGWAY_ERROR_PEER_LOST = 5,
    /**
     * A peer has closed, so it takes and sends no more messages.
     */
    RINGWAY_ERROR_PEER_CLOSED = 6,
    /**
     * One side lacks the resources for a connection. A later request tries again.
     */
    RINGWAY_ERROR_NO_CONNECTION = 7,
    /**
     * A receive or probe takes any source, and every other rank is gone.
     */
    RINGWAY_ERROR_NO_PEERS = 8,
    /**
     * A message was longer than its buffer. It is consumed, and the status has its true length.
     */
    RINGWAY_ERROR_TRUNCATED = 9,
    /**
     * The ranks of a collective did not make the same call.
     */
    RINGWAY_ERROR_MISMATCH = 10,
    /**
     * A cancel won.
     */
    RINGWAY_ERROR_CANCELLED = 11,
    /**
     * The time was up. Every request is still in flight, unharmed.
     */
    RINGWAY_ERROR_TIMEOUT = 12,
    /**
     * There is no request to wait for.
     */
    RINGWAY_ERROR_EMPTY = 13,
    /**
     * This rank has closed.
     */
    RINGWAY_ERROR_CLOSED = 14,
    /**
     * The handle was inherited through fork().
     */
    RINGWAY_ERROR_FORKED = 15,
    /**
     * Closing found sends that had failed with nobody told.
     */
    RINGWAY_ERROR_UNDELIVERED = 16,
    /**
     * The operating system refused something.
     */
    RINGWAY_ERROR_SYSTEM = 17,
    /**
     * A bug in Ringway. Please report its message.
     */
    RINGWAY_ERROR_INTERNAL = 18,
} ringway_code;

/**
 * A group of ranks, with a space of tags of its own.
 */
typedef struct ringway_comm ringway_comm;

/**
 * Settings to start with. It is the one kind of handle that a forked child may use.
 */
typedef struct ringway_config ringway_config;

/**
 * A message that a claim has taken out of matching, so that no other thread can receive it.
 */
typedef struct ringway_message ringway_message;

/**
 * Holds any number of requests, and gives them out as they end. A call costs the same however many it holds.
 */
typedef struct ringway_queue ringway_queue;

/**
 * An operation in flight. It advances whether or not anyone waits for it, and ends exactly once.
 */
typedef struct ringway_request ringway_request;

/**
 * Fills `all` with every rank's `own`, of `bytes` each, in the order of the ranks, as MPI_Allgather does.
 * It returns 0 on success, and must neither throw nor longjmp.
 */
typedef int (*ringway_allgather_fn)(const void *own, void *all, size_t bytes, void *context);

/**
 * A message that did not reach its receiver.
 */
typedef struct ringway_undelivered {
    /**
     * The receiver's rank in the world.
     */
    int dest;
    /**
     * Why its send failed.
     */
    enum ringway_code error;
    /**
     * The message's tag, or for a collective how many its communicator had started before it.
     */
    uint64_t tag;
    /**
     * The message's length.
     */
    size_t bytes;
} ringway_undelivered;

/**
 * How a request ended. A call that takes one always fills it.
 */
typedef struct ringway_status {
    /**
     * The sender's rank. After an error, the peer that the error names, or RINGWAY_NO_RANK.
     */
    int source;
    /**
     * RINGWAY_OK, or why it failed.
     */
    enum ringway_code error;
    /**
     * The message's tag. It is 0 after any error but RINGWAY_ERROR_TRUNCATED.
     */
    uint64_t tag;
    /**
     * The message's length. It is 0 after any error but RINGWAY_ERROR_TRUNCATED.
     */
    size_t bytes;
} ringway_status;

/**
 * A request that has come out of a queue.
 */
typedef struct ringway_completion {
    /**
     * The handle that it had, which is now stale. It is null if no request came out.
     */
    struct ringway_request *request;
    /**
     * What was pushed with it.
     */
    void *context;
    /**
     * How it ended.
     */
    struct ringway_status status;
} ringway_completion;

/**
 * What a collective's buffers hold: one of RINGWAY_BYTE to RINGWAY_DOUBLE. All ranks must give the same.
 */
typedef int ringway_type;

/**
 * How a reduction combines elements: one of RINGWAY_SUM to RINGWAY_BIT_XOR. Integer arithmetic wraps.
 */
typedef int ringway_op;

/**
 * Untyped bytes, which are the same as RINGWAY_UINT8.
 */
#define RINGWAY_BYTE 1

/**
 * `uint8_t`.
 */
#define RINGWAY_UINT8 1

/**
 * `uint16_t`.
 */
#define RINGWAY_UINT16 2

/**
 * `uint32_t`.
 */
#define RINGWAY_UINT32 3

/**
 * `uint64_t`.
 */
#define RINGWAY_UINT64 4

/**
 * `unsigned __int128`.
 */
#define RINGWAY_UINT128 5

/**
 * `int8_t`.
 */
#define RINGWAY_INT8 6

/**
 * `int16_t`.
 */
#define RINGWAY_INT16 7

/**
 * `int32_t`.
 */
#define RINGWAY_INT32 8

/**
 * `int64_t`.
 */
#define RINGWAY_INT64 9

/**
 * `__int128`.
 */
#define RINGWAY_INT128 10

/**
 * `float`.
 */
#define RINGWAY_FLOAT 11

/**
 * `double`.
 */
#define RINGWAY_DOUBLE 12

/**
 * Addition.
 */
#define RINGWAY_SUM 101

/**
 * Multiplication.
 */
#define RINGWAY_PRODUCT 102

/**
 * The least value, or NaN if any is.
 */
#define RINGWAY_MIN 103

/**
 * The greatest value, or NaN if any is.
 */
#define RINGWAY_MAX 104

/**
 * Bitwise and, for integers.
 */
#define RINGWAY_BIT_AND 105

/**
 * Bitwise or, for integers.
 */
#define RINGWAY_BIT_OR 106

/**
 * Bitwise exclusive or, for integers.
 */
#define RINGWAY_BIT_XOR 107

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Why this thread's last failed call failed, in UTF-8. It is never null, and holds until the thread's next
 * failure.
 */
const char *ringway_error_message(void);

/**
 * The peer that this thread's last failure names, as a rank of the communicator used, or RINGWAY_NO_RANK.
 */
int ringway_error_rank(void);

/**
 * A code's name, such as "RINGWAY_ERROR_PEER_LOST", or "unknown". The text is static.
 */
const char *ringway_error_name(int code);

/**
 * Makes the default settings, and reads neither variables nor a file.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_config_new(struct ringway_config **config);

/**
 * Reads the file that RINGWAY_CONFIG names, if any, and then the other RINGWAY_ variables.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_config_from_env(struct ringway_config **config);

/**
 * Reads a TOML file of settings, and no variables.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_config_from_file(const char *path, struct ringway_config **config);

/**
 * Sets a setting from the text that its variable would hold, as in ("memory_budget", "64MiB"). A refusal
 * changes nothing. Two threads must not set one config at once, or one's change may be lost.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_config_set(struct ringway_config *config, const char *name, const char *value);

/**
 * Lists every setting as JSON: {"spin": {"value": "50us", "origin": ...}, ...}. The secret is hidden.
 * Release the text with ringway_free().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_config_json(struct ringway_config *config, char **json);

/**
 * Releases settings. A job that started with them does not need them.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_config_free(struct ringway_config *config);

/**
 * The version of the library that is loaded, such as "0.1.0". The text is static.
 */
const char *ringway_version(void);

/**
 * Joins the job that the launcher or the settings describe, and waits for all of its ranks. With neither,
 * this is rank 0 of 1. A null `config` stands for ringway_config_from_env().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_start(struct ringway_config *config, struct ringway_comm **world);

/**
 * Joins a job as `rank` of `size` through your own allgather, whatever launcher started it.
 *
 * `allgather` is called once, on this thread, with `context`. Its bytes hold the job's secret. A rank with a
 * bad setting calls it too, so that the others fail instead of waiting.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_start_with(struct ringway_config *config,
                                     int rank,
                                     int size,
                                     ringway_allgather_fn allgather,
                                     void *context,
                                     struct ringway_comm **world);

/**
 * Leaves the job, and releases `world` even if it returns RINGWAY_ERROR_UNDELIVERED.
 *
 * It withdraws this rank's receives and tells its peers, whose unmatched sends to it fail. It then waits for
 * its own sends while their peers live. Afterwards the library touches no buffer. Other handles are still to
 * be released. A rank that exits without closing is lost to its peers.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_close(struct ringway_comm *world);

/**
 * Like ringway_close(), but fails what is left once the time is up, and lists what was not delivered.
 *
 * `count`, unless it is null, gets the number of such messages. `list` gets the first of them: at most
 * `capacity`, and at most 100.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_close_timeout(struct ringway_comm *world,
                                        int64_t timeout_ns,
                                        struct ringway_undelivered *list,
                                        size_t capacity,
                                        size_t *count);

/**
 * Leaves the job at once, as a rank that has failed, and releases `world`. This rank's requests fail, and
 * its peers see it as lost. Unlike MPI_Abort, it ends no process.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_abort(struct ringway_comm *world);

/**
 * This process's rank, from 0.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_rank(struct ringway_comm *comm, int *rank);

/**
 * The number of ranks.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_size(struct ringway_comm *comm, int *size);

/**
 * The same ranks, with messages and collectives that never meet the original's. It does not wait: every
 * rank's first duplicate of a communicator is one communicator, every rank's second is another, and so on.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_comm_dup(struct ringway_comm *comm, struct ringway_comm **duplicate);

/**
 * A communicator of `count` ranks of `comm`, in which `ranks[i]` has rank i. Only those ranks call this, each
 * with the same list, which names no rank twice.
 *
 * It sends nothing and does not wait, so the survivors of a lost rank can use it to go on with collectives.
 * Every member's first call with a list gives one communicator, every member's second another, and so on.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_comm_subgroup(struct ringway_comm *comm,
                                        size_t count,
                                        const int *ranks,
                                        struct ringway_comm **subgroup);

/**
 * A communicator of the ranks that give the same `color`, in the order of their keys and then of their
 * ranks. It is a collective.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_comm_split(struct ringway_comm *comm,
                                     uint64_t color,
                                     int64_t key,
                                     struct ringway_comm **part);

/**
 * Starts a ringway_comm_split(). The call that ends the request writes `*part`, which must live until then.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_comm_isplit(struct ringway_comm *comm,
                                      uint64_t color,
                                      int64_t key,
                                      struct ringway_comm **part,
                                      struct ringway_request **request);

/**
 * Releases any communicator but the world, which ringway_close() releases. Its requests carry on.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_comm_free(struct ringway_comm *comm);

/**
 * What this rank has done so far, on all communicators, as JSON. Release the text with ringway_free().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_stats_json(struct ringway_comm *comm, char **json);

/**
 * Sends, and returns once the kernel has the bytes. That may or may not wait for the receiver.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_send(struct ringway_comm *comm,
                               int dest,
                               uint64_t tag,
                               const void *data,
                               size_t bytes);

/**
 * Starts a ringway_send(). Starting a request never blocks, and the request advances with no further call.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_isend(struct ringway_comm *comm,
                                int dest,
                                uint64_t tag,
                                const void *data,
                                size_t bytes,
                                struct ringway_request **request);

/**
 * Sends, and returns once a receive has matched the message and the kernel has the bytes.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_ssend(struct ringway_comm *comm,
                                int dest,
                                uint64_t tag,
                                const void *data,
                                size_t bytes);

/**
 * Starts a ringway_ssend().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_issend(struct ringway_comm *comm,
                                 int dest,
                                 uint64_t tag,
                                 const void *data,
                                 size_t bytes,
                                 struct ringway_request **request);

/**
 * Waits for a message of at most `bytes`, and puts it at the start of `data`.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_recv(struct ringway_comm *comm,
                               int source,
                               uint64_t tag,
                               void *data,
                               size_t bytes,
                               struct ringway_status *status);

/**
 * Starts a ringway_recv(). Several receives may name the same memory, whose bytes then come from any of
 * them.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_irecv(struct ringway_comm *comm,
                                int source,
                                uint64_t tag,
                                void *data,
                                size_t bytes,
                                struct ringway_request **request);

/**
 * Waits for a message, and allocates to fit it. `*data` is aligned to 16 bytes, or null if the message is
 * empty. Release it with ringway_free().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_recv_alloc(struct ringway_comm *comm,
                                     int source,
                                     uint64_t tag,
                                     void **data,
                                     struct ringway_status *status);

/**
 * Starts a ringway_recv_alloc(). The call that ends the request writes `*data`, which must live until then.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_irecv_alloc(struct ringway_comm *comm,
                                      int source,
                                      uint64_t tag,
                                      void **data,
                                      struct ringway_request **request);

/**
 * Sends and receives at once, so that a ring of such calls cannot deadlock. The status is that of the
 * message received. If the send fails, a receive that is still unmatched is withdrawn.
 *
 * The buffers may overlap, as in MPI_Sendrecv_replace. The outgoing one is then copied first.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_sendrecv(struct ringway_comm *comm,
                                   int dest,
                                   uint64_t send_tag,
                                   const void *outgoing,
                                   size_t outgoing_bytes,
                                   int source,
                                   uint64_t recv_tag,
                                   void *incoming,
                                   size_t incoming_bytes,
                                   struct ringway_status *status);

/**
 * Waits for a message that a receive with these arguments would take, and leaves it.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_probe(struct ringway_comm *comm,
                                int source,
                                uint64_t tag,
                                struct ringway_status *status);

/**
 * Starts a ringway_probe(), as a request. The counterpart of MPI_Iprobe is ringway_try_probe().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_iprobe(struct ringway_comm *comm,
                                 int source,
                                 uint64_t tag,
                                 struct ringway_request **request);

/**
 * Probes without waiting, and polls the connections once if no such message is known. If one has been sent,
 * repeated calls will find it.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_try_probe(struct ringway_comm *comm,
                                    int source,
                                    uint64_t tag,
                                    bool *found,
                                    struct ringway_status *status);

/**
 * A matched probe: waits for a message, and reserves it for the caller.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_claim(struct ringway_comm *comm,
                                int source,
                                uint64_t tag,
                                struct ringway_message **message,
                                struct ringway_status *status);

/**
 * Starts a ringway_claim(). The call that ends the request writes `*message`, which must live until then.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_iclaim(struct ringway_comm *comm,
                                 int source,
                                 uint64_t tag,
                                 struct ringway_message **message,
                                 struct ringway_request **request);

/**
 * Claims a message if one is there, and otherwise succeeds with a null `*message`. It never waits for a
 * peer's application, but may take a round trip.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_try_claim(struct ringway_comm *comm,
                                    int source,
                                    uint64_t tag,
                                    struct ringway_message **message,
                                    struct ringway_status *status);

/**
 * Receives a claimed message, and releases its handle unless an argument is wrong.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_message_recv(struct ringway_message *message,
                                       void *data,
                                       size_t bytes,
                                       struct ringway_status *status);

/**
 * Starts a ringway_message_recv().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_message_irecv(struct ringway_message *message,
                                        void *data,
                                        size_t bytes,
                                        struct ringway_request **request);

/**
 * Discards a claimed message. Its send succeeds.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_message_free(struct ringway_message *message);

/**
 * Waits for a request to end, and returns how it ended. A request that has ended is released, and `*request`
 * is made null, here and in the other waits. A wait sleeps, and signals do not interrupt it.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_wait(struct ringway_request **request, struct ringway_status *status);

/**
 * Like ringway_wait(), but gives RINGWAY_ERROR_TIMEOUT once the time is up. The request is then still in
 * flight.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_wait_timeout(struct ringway_request **request,
                                       int64_t timeout_ns,
                                       struct ringway_status *status);

/**
 * If the request has ended, sets `*done` and does what ringway_wait() does. Otherwise it clears `*done` and
 * succeeds. It polls the connections once, so a loop on it sees a message about as soon as a wait does. No
 * request needs this call in order to advance.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_test(struct ringway_request **request, bool *done, struct ringway_status *status);

/**
 * Waits for every request, skipping null entries, and returns the first failure in the array. One failure
 * does not affect the rest. `statuses` is null, or has `count` entries.
 *
 * If a handle is wrong, nothing is waited for and no status is written.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_wait_all(size_t count,
                                   struct ringway_request **requests,
                                   struct ringway_status *statuses);

/**
 * Waits for one request, skipping null entries, and returns how it ended. It takes the one that ended first,
 * so none is starved. `*index` is its place, or SIZE_MAX if none ended: RINGWAY_ERROR_TIMEOUT, or
 * RINGWAY_ERROR_EMPTY if all are null. The cost grows with `count`: for hundreds, use a queue.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_wait_any(size_t count,
                                   struct ringway_request **requests,
                                   int64_t timeout_ns,
                                   size_t *index,
                                   struct ringway_status *status);

/**
 * Tries to end a request early, even while a queue holds it or another thread waits for it. The request is
 * still to be waited for, and ends with RINGWAY_ERROR_CANCELLED if the cancel won.
 *
 * It wins for a receive that is unmatched, and for a send that has not left. It never wins for a collective.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_cancel(struct ringway_request *request);

/**
 * Releases a request without waiting, and makes `*request` null. An unmatched receive is withdrawn. Anything
 * else carries on, so its buffer must live until a peer's reply shows that it has ended, or until
 * ringway_close().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_request_free(struct ringway_request **request);

/**
 * Makes an empty queue.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_queue_new(struct ringway_queue **queue);

/**
 * Gives a request to the queue, with any `context`. Until it comes out, its handle serves only to cancel it.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_queue_push(struct ringway_queue *queue,
                                     struct ringway_request *request,
                                     void *context);

/**
 * Takes out a request that has ended, and returns how it ended. If none comes out, it gives
 * RINGWAY_ERROR_TIMEOUT once the time is up, or RINGWAY_ERROR_EMPTY at once if the queue holds none. A
 * timeout of 0 polls the connections once, and never waits.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_queue_wait(struct ringway_queue *queue,
                                     int64_t timeout_ns,
                                     struct ringway_completion *completion);

/**
 * The number of requests that the queue holds, ended or not.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_queue_length(struct ringway_queue *queue, size_t *length);

/**
 * A descriptor for poll() or epoll, readable while a request is ready to come out. It belongs to the queue:
 * neither read it nor close it.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_queue_descriptor(struct ringway_queue *queue, int *descriptor);

/**
 * Releases a queue, and its requests as ringway_request_free() does. A wait that is under way keeps it until
 * it returns.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_queue_free(struct ringway_queue *queue);

/**
 * Returns once every rank has called it.
 *
 * Every rank of a communicator makes the same collectives in the same order, in either form. One whose
 * arguments are refused counts in that order too, and fails on the ranks that depend on it. Counts are in
 * elements. Blocks lie in rank order with no gaps, and an input must not overlap its output.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_barrier(struct ringway_comm *comm);

/**
 * Copies the root's `count` elements to every rank. The root's are only read.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_broadcast(struct ringway_comm *comm,
                                    int root,
                                    void *data,
                                    size_t count,
                                    ringway_type element);

/**
 * Puts every rank's `count` elements in the root's `output`, in rank order. Other ranks' `output` is not
 * used.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_gather(struct ringway_comm *comm,
                                 int root,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 ringway_type element);

/**
 * Like ringway_gather(), with `counts[i]` elements from rank i. Only the root reads `counts`.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_gatherv(struct ringway_comm *comm,
                                  int root,
                                  const void *input,
                                  size_t count,
                                  void *output,
                                  const size_t *counts,
                                  ringway_type element);

/**
 * Gives each rank its `count` elements of the root's `input`. Other ranks' `input` is not used.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_scatter(struct ringway_comm *comm,
                                  int root,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  ringway_type element);

/**
 * Like ringway_scatter(), with `counts[i]` elements for rank i. Only the root reads `counts`.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_scatterv(struct ringway_comm *comm,
                                   int root,
                                   const void *input,
                                   const size_t *counts,
                                   void *output,
                                   size_t count,
                                   ringway_type element);

/**
 * Puts every rank's `count` elements in every rank's `output`, in rank order.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_allgather(struct ringway_comm *comm,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    ringway_type element);

/**
 * Like ringway_allgather(), with `counts[i]` elements from rank i.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_allgatherv(struct ringway_comm *comm,
                                     const void *input,
                                     void *output,
                                     const size_t *counts,
                                     ringway_type element);

/**
 * Block j of rank i's `input` becomes block i of rank j's `output`. A block has `count` elements.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_alltoall(struct ringway_comm *comm,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   ringway_type element);

/**
 * Like ringway_alltoall(), with a count for each block.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_alltoallv(struct ringway_comm *comm,
                                    const void *input,
                                    const size_t *input_counts,
                                    void *output,
                                    const size_t *output_counts,
                                    ringway_type element);

/**
 * Combines all ranks' `data` into the root's. Other ranks' is only read.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_reduce(struct ringway_comm *comm,
                                 int root,
                                 void *data,
                                 size_t count,
                                 ringway_type element,
                                 ringway_op op);

/**
 * Combines all ranks' `data` into every rank's. A float result has the same bits on every rank.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_allreduce(struct ringway_comm *comm,
                                    void *data,
                                    size_t count,
                                    ringway_type element,
                                    ringway_op op);

/**
 * Combines all ranks' `input`, and gives each rank its block of `count` elements.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_reduce_scatter(struct ringway_comm *comm,
                                         const void *input,
                                         void *output,
                                         size_t count,
                                         ringway_type element,
                                         ringway_op op);

/**
 * Starts a ringway_barrier().
 *
 * A collective advances with no further call, reductions included. Its arrays of counts are read only while
 * it is being started.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_ibarrier(struct ringway_comm *comm, struct ringway_request **request);

/**
 * Starts a ringway_broadcast().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_ibroadcast(struct ringway_comm *comm,
                                     int root,
                                     void *data,
                                     size_t count,
                                     ringway_type element,
                                     struct ringway_request **request);

/**
 * Starts a ringway_gather().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_igather(struct ringway_comm *comm,
                                  int root,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  ringway_type element,
                                  struct ringway_request **request);

/**
 * Starts a ringway_gatherv().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_igatherv(struct ringway_comm *comm,
                                   int root,
                                   const void *input,
                                   size_t count,
                                   void *output,
                                   const size_t *counts,
                                   ringway_type element,
                                   struct ringway_request **request);

/**
 * Starts a ringway_scatter().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_iscatter(struct ringway_comm *comm,
                                   int root,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   ringway_type element,
                                   struct ringway_request **request);

/**
 * Starts a ringway_scatterv().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_iscatterv(struct ringway_comm *comm,
                                    int root,
                                    const void *input,
                                    const size_t *counts,
                                    void *output,
                                    size_t count,
                                    ringway_type element,
                                    struct ringway_request **request);

/**
 * Starts a ringway_allgather().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_iallgather(struct ringway_comm *comm,
                                     const void *input,
                                     void *output,
                                     size_t count,
                                     ringway_type element,
                                     struct ringway_request **request);

/**
 * Starts a ringway_allgatherv().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_iallgatherv(struct ringway_comm *comm,
                                      const void *input,
                                      void *output,
                                      const size_t *counts,
                                      ringway_type element,
                                      struct ringway_request **request);

/**
 * Starts a ringway_alltoall().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_ialltoall(struct ringway_comm *comm,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    ringway_type element,
                                    struct ringway_request **request);

/**
 * Starts a ringway_alltoallv().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_ialltoallv(struct ringway_comm *comm,
                                     const void *input,
                                     const size_t *input_counts,
                                     void *output,
                                     const size_t *output_counts,
                                     ringway_type element,
                                     struct ringway_request **request);

/**
 * Starts a ringway_reduce().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_ireduce(struct ringway_comm *comm,
                                  int root,
                                  void *data,
                                  size_t count,
                                  ringway_type element,
                                  ringway_op op,
                                  struct ringway_request **request);

/**
 * Starts a ringway_allreduce().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_iallreduce(struct ringway_comm *comm,
                                     void *data,
                                     size_t count,
                                     ringway_type element,
                                     ringway_op op,
                                     struct ringway_request **request);

/**
 * Starts a ringway_reduce_scatter().
 */
RINGWAY_NODISCARD
enum ringway_code ringway_ireduce_scatter(struct ringway_comm *comm,
                                          const void *input,
                                          void *output,
                                          size_t count,
                                          ringway_type element,
                                          ringway_op op,
                                          struct ringway_request **request);

/**
 * Allocates page-aligned memory that is cheaper to send from than other memory: it lies in huge pages where
 * it can, and is registered with the ring. It holds zeroes, or what an earlier such buffer held.
 * Release it with ringway_free(), before or after ringway_close().
 *
 * On a host with several ranks, one of more than 256 KiB lies in a memory file instead, and the others
 * copy large messages straight out of it. They can then read all such buffers of this engine. Never map
 * other memory over one. A fork copies those that are in use, and the child may lack what other threads
 * write to them meanwhile.
 *
 * While it is registered, which ends a tenth of a second after the last large send, it is locked in memory,
 * and an madvise() that would discard its pages fails. Do not get round that, by MADV_DONTNEED_LOCKED or by
 * unlocking or remapping a part of it.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_alloc(struct ringway_comm *world, size_t bytes, void **data);

/**
 * Releases memory or text that this library gave out. No request may be using it. Null is allowed. Any other
 * address that is not the start of such memory gives RINGWAY_ERROR_ARGUMENT.
 */
RINGWAY_NODISCARD
enum ringway_code ringway_free(void *data);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RINGWAY_H */
