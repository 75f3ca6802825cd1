/* libcomm: collective communication between GPUs, or between processes on host memory.
 *
 * A communicator joins ranks 0 to n-1. It belongs to the CUDA device that was current when it was
 * created, or to host memory. On a GPU, operations are asynchronous on their stream and may be
 * captured in a CUDA graph; calls and launches of graphs run in the order in which they were
 * issued, whatever their streams. On the host, operations ignore the stream and return when done
 * (in a group, at its end). One thread at a time may issue a communicator's operations or launch
 * its graphs; comm_abort, comm_revoke, comm_get_async_error and the queries, but for
 * comm_finished_count, are safe from any thread. */
#ifndef COMM_H
#define COMM_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COMM_VERSION_MAJOR 0
#define COMM_VERSION_MINOR 3
#define COMM_VERSION_PATCH 0
#define COMM_VERSION (COMM_VERSION_MAJOR * 10000 + COMM_VERSION_MINOR * 100 + COMM_VERSION_PATCH)

#define COMM_API __attribute__((visibility("default")))

typedef struct comm *comm_t;
typedef struct comm_registration *comm_registration_t;
typedef struct comm_window *comm_window_t;
typedef struct comm_moe *comm_moe_t;
typedef struct CUstream_st *comm_stream_t; /* the same type as cudaStream_t and CUstream */

typedef struct {
    char bytes[128];
} comm_unique_id_t;

typedef enum {
    COMM_SUCCESS = 0,
    COMM_ERROR_CUDA = 1,     /* a CUDA call failed */
    COMM_ERROR_SYSTEM = 2,   /* a system call failed, or memory or descriptors ran out */
    COMM_ERROR_INTERNAL = 3, /* a fault in libcomm */
    COMM_ERROR_ARGUMENT = 4, /* a bad argument or setting; nothing was enqueued */
    COMM_ERROR_USAGE = 5,    /* a call in the wrong state, or ranks that disagree */
    COMM_ERROR_REMOTE = 6,   /* another rank failed, or cannot be reached */
    COMM_IN_PROGRESS = 7,    /* a non-blocking call has not finished */
    COMM_ERROR_TIMEOUT = 8,  /* a live rank did not arrive in time */
    COMM_ERROR_ABORTED = 9,  /* comm_abort or comm_revoke ended the call */
    COMM_ERROR_REVOKED = 10  /* the state after comm_revoke, and the result of later operations */
} comm_result_t;

typedef enum {
    COMM_INT8 = 0,
    COMM_UINT8 = 1,
    COMM_INT32 = 2,
    COMM_UINT32 = 3,
    COMM_INT64 = 4,
    COMM_UINT64 = 5,
    COMM_FLOAT16 = 6,
    COMM_FLOAT32 = 7,
    COMM_FLOAT64 = 8,
    COMM_BFLOAT16 = 9,
    COMM_FLOAT8_E4M3 = 10,
    COMM_FLOAT8_E5M2 = 11
} comm_type_t;

/* Integers wrap; their average is the wrapped sum divided by the rank count, towards zero. Narrow
 * floats accumulate in float32 within a step; 8-bit floats saturate. Minimum and maximum pass a
 * NaN on. Values above COMM_AVG come from comm_op_create_premul_sum. */
typedef enum {
    COMM_SUM = 0,
    COMM_PROD = 1,
    COMM_MAX = 2,
    COMM_MIN = 3,
    COMM_AVG = 4,
    COMM_OP_LIMIT = 0x7fffffff /* no operator: makes room for created ones */
} comm_op_t;

typedef enum {
    COMM_MEMORY_AUTO = 0, /* the current CUDA device if a GPU is visible, else the host */
    COMM_MEMORY_HOST = 1,
    COMM_MEMORY_GPU = 2
} comm_memory_t;

/* The type in which large float sums cross between hosts. */
typedef enum {
    COMM_WIRE_EXACT = 0, /* their own, unless COMM_WIRE_TYPE names another */
    COMM_WIRE_BFLOAT16 = 1,
    COMM_WIRE_INT8 = 2
} comm_wire_type_t;

/* Start from COMM_CONFIG_INIT. Zero is every field's default, and later releases only append. */
typedef struct {
    size_t size;          /* sizeof(comm_config_t) as the caller compiled it */
    comm_memory_t memory; /* where buffers live; the same on every rank */
    int nonblocking;      /* calls that make, suspend or resume one give COMM_IN_PROGRESS */
    int max_blocks;       /* most thread blocks an operation uses; the smallest cap of all holds */
    int reproducible;     /* as COMM_REPRODUCIBLE=1 */
    const char *name;    /* for messages, comm-status and traces; about 64 bytes of it are copied */
    const char *network; /* between hosts: "Socket", "IB" or a plug-in's name; NCCL_NET wins */
    int traffic_class;   /* the service level on InfiniBand, or the traffic class on RoCE */
    int no_graph_mixing; /* graphs get no event nodes, so the program must order their launches */
    comm_wire_type_t wire_type; /* as COMM_WIRE_TYPE; the same on every rank */
} comm_config_t;

#define COMM_CONFIG_INIT                                                                           \
    { sizeof(comm_config_t), COMM_MEMORY_AUTO, 0, 0, 0, NULL, NULL, 0, 0, COMM_WIRE_EXACT }

#define COMM_SPLIT_NO_COLOR (-1)
#define COMM_SHRINK_LOST (-1)
#define COMM_DEVICE_HOST (-1)
#define COMM_SIGNALS 256
#define COMM_NO_SIGNAL (-1)

/* ---- The library ---- */

/* Gives COMM_VERSION as the library was built. */
COMM_API comm_result_t comm_get_version(int *version);

/* Describes a result code in a few words. */
COMM_API const char *comm_get_error_string(comm_result_t result);

/* Gives the full message of the failure that broke `comm`; if there is none or `comm` is NULL, of
 * the calling thread's latest error, else of the process's; else "". The text is valid until the
 * thread calls this function again. */
COMM_API const char *comm_get_last_error(comm_t comm);

/* Gives the setting `name`, such as "COMM_TIMEOUT", a value for communicators that the process
 * creates from now on. The environment still wins. NULL restores the built-in default. */
COMM_API comm_result_t comm_set_default(const char *name, const char *value);

/* ---- Communicators ---- */

/* Makes the id of one new communicator and opens its rendezvous in this process. Send the id to
 * every rank by any means. With COMM_ID set, a rank may instead call this itself. */
COMM_API comm_result_t comm_get_unique_id(comm_unique_id_t *id);

/* Joins the communicator `id` as `rank` and waits for all `nranks`. To create several ranks from
 * one thread, put the calls in a group. */
COMM_API comm_result_t comm_init_rank(comm_t *comm, int nranks, comm_unique_id_t id, int rank);

/* As comm_init_rank; `config` may be NULL. `*comm` is written before any wait, so that another
 * thread can abort it. If a blocking call fails, `*comm` is NULL. */
COMM_API comm_result_t comm_init_rank_config(comm_t *comm, int nranks, comm_unique_id_t id,
                                             int rank, const comm_config_t *config);

/* Creates `nranks` ranks in this process, rank i on devices[i], which may repeat. NULL means
 * devices 0 to nranks-1, or host memory on a machine without a GPU. */
COMM_API comm_result_t comm_init_all(comm_t *comms, int nranks, const int *devices);

/* Called by every rank: those with one `color` form a new communicator, ordered by `key`, then by
 * old rank. COMM_SPLIT_NO_COLOR gets NULL. A NULL `config` inherits the parent's. */
COMM_API comm_result_t comm_split(comm_t comm, int color, int key, comm_t *child,
                                  const comm_config_t *config);

/* Waits until this rank's operations are done, and returns the failure that broke `comm`, if any.
 * Unlike a wait for their streams, it ends as soon as `comm` fails or is revoked. */
COMM_API comm_result_t comm_synchronize(comm_t comm);

/* As comm_synchronize, but no operation may follow. */
COMM_API comm_result_t comm_finalize(comm_t comm);

/* Waits for this rank's operations, launches of graphs included, but not for other ranks, and frees
 * `comm`, which may be NULL. If a failure has broken `comm` and no call has reported it yet, this
 * one returns it, and frees `comm` all the same. */
COMM_API comm_result_t comm_destroy(comm_t comm);

/* Ends this rank's operations, tells the other ranks, and frees `comm`, which may be NULL. It
 * returns within a second and never synchronises the device. */
COMM_API comm_result_t comm_abort(comm_t comm);

/* Gives COMM_SUCCESS, COMM_IN_PROGRESS, or the failure that broke `comm`. Never blocks. Other
 * calls on a communicator that is still in progress wait for it. */
COMM_API comm_result_t comm_get_async_error(comm_t comm, comm_result_t *state);

/* Gives the number of ranks. */
COMM_API comm_result_t comm_count(comm_t comm, int *nranks);

/* Gives this rank's number. */
COMM_API comm_result_t comm_rank(comm_t comm, int *rank);

/* Gives the CUDA device, or COMM_DEVICE_HOST. */
COMM_API comm_result_t comm_device(comm_t comm, int *device);

/* ---- Recovery ----
 * A shrink or a grow makes a new communicator, and leaves the old one for the caller to free. A
 * NULL `config` inherits the old one's. */

/* Ends this rank's operations and refuses later ones, but frees nothing and does not wait. The
 * other ranks fail. */
COMM_API comm_result_t comm_revoke(comm_t comm);

/* Gives the number of ranks known to be lost, and the lowest `capacity` of them in `ranks`. After a
 * shrink with COMM_SHRINK_LOST, they are those that it left out, the same on all survivors. */
COMM_API comm_result_t comm_lost_ranks(comm_t comm, int *ranks, int capacity, int *count);

/* Called by every rank but the `count` `excluded` ones, also on a broken or revoked communicator.
 * They keep their order. With a count of COMM_SHRINK_LOST it revokes `comm`, and the survivors
 * agree on who is gone. It succeeds on all of them or on none; after COMM_ERROR_REMOTE they may
 * try again. */
COMM_API comm_result_t comm_shrink(comm_t comm, const int *excluded, int count, comm_t *child,
                                   const comm_config_t *config);

/* Gives how many calls of all-reduce (with a norm too), all-gather, reduce-scatter, reduce and
 * broadcast, counted from the first, are sure to have finished well on this rank. After a shrink,
 * it is how many have on all ranks that stayed, the same on each, until further calls finish. */
COMM_API comm_result_t comm_finished_count(comm_t comm, size_t *count);

/* Called by any one rank: makes the id for one grow, to be sent to the newcomers. */
COMM_API comm_result_t comm_get_grow_id(comm_t comm, comm_unique_id_t *id);

/* Called by every rank, which keeps its number; `id` may be NULL. Newcomers call comm_init_rank
 * with `nranks`, the id and the numbers that follow. */
COMM_API comm_result_t comm_grow(comm_t comm, int nranks, const comm_unique_id_t *id, comm_t *child,
                                 const comm_config_t *config);

/* ---- Collectives ----
 * Every rank makes the same calls in the same order, with the same count, type, operator and root.
 * Counts are in elements. Buffers need only their element's alignment. A buffer that a rank does
 * not use may be NULL. Buffers that overlap other than in place are refused. A failed operation
 * fills its output with 0xFF bytes, except for input that is already its own right result, such as
 * the rank's chunk in an all-gather in place. A reduction in place loses its input. */

/* recv = the reduction of every rank's send, the same bits on all. In place: send == recv. */
COMM_API comm_result_t comm_all_reduce(const void *send, void *recv, size_t count, comm_type_t type,
                                       comm_op_t op, comm_t comm, comm_stream_t stream);

/* Chunk i of recv = rank i's send. In place: send == recv + rank * send_count. */
COMM_API comm_result_t comm_all_gather(const void *send, void *recv, size_t send_count,
                                       comm_type_t type, comm_t comm, comm_stream_t stream);

/* recv on rank i = the reduction of chunk i of every send. In place: recv == send + rank *
 * recv_count. */
COMM_API comm_result_t comm_reduce_scatter(const void *send, void *recv, size_t recv_count,
                                           comm_type_t type, comm_op_t op, comm_t comm,
                                           comm_stream_t stream);

/* The root's recv = the reduction of every rank's send. In place: send == recv. */
COMM_API comm_result_t comm_reduce(const void *send, void *recv, size_t count, comm_type_t type,
                                   comm_op_t op, int root, comm_t comm, comm_stream_t stream);

/* Every recv = the root's send. In place: send == recv. */
COMM_API comm_result_t comm_broadcast(const void *send, void *recv, size_t count, comm_type_t type,
                                      int root, comm_t comm, comm_stream_t stream);

/* Chunk i of recv on rank j = chunk j of rank i's send; a chunk has `count` elements. In place:
 * send == recv. */
COMM_API comm_result_t comm_all_to_all(const void *send, void *recv, size_t count, comm_type_t type,
                                       comm_t comm, comm_stream_t stream);

/* Chunk i of the root's recv = rank i's send. In place: send == recv + root * count. */
COMM_API comm_result_t comm_gather(const void *send, void *recv, size_t count, comm_type_t type,
                                   int root, comm_t comm, comm_stream_t stream);

/* recv on rank i = chunk i of the root's send. In place: recv == send + root * count. */
COMM_API comm_result_t comm_scatter(const void *send, void *recv, size_t count, comm_type_t type,
                                    int root, comm_t comm, comm_stream_t stream);

/* ---- All-reduce with RMSNorm ---- */

/* Asks for the normed rows as 8-bit floats, each divided by its scale. */
typedef struct {
    comm_type_t type; /* COMM_FLOAT8_E4M3 or COMM_FLOAT8_E5M2 */
    int per_token;    /* 0 reads one scale; otherwise one is written for each token */
    float *scales;    /* where the communicator's buffers live */
} comm_quantization_t;

/* A collective on `tokens` rows of `hidden` elements, at most 16384, of bfloat16, float16 or
 * float32. new_residual = residual + the sum of every rank's send, and each row of normed = that
 * row of new_residual * weight / sqrt(the mean of the row's squares + epsilon). A token's bits
 * depend on its own data alone: not on the batch, the algorithm, the hosts or the engine.
 * `residual` and `quantization` may be NULL. In place: an output of `type` may be send or residual.
 */
COMM_API comm_result_t comm_all_reduce_norm(const void *send, const void *residual,
                                            const void *weight, void *new_residual, void *normed,
                                            size_t tokens, size_t hidden, comm_type_t type,
                                            float epsilon, const comm_quantization_t *quantization,
                                            comm_t comm, comm_stream_t stream);

/* ---- Point to point ----
 * Sends and receives between two ranks pair up in order, and must agree on the size in bytes. At
 * least eight sends of up to 4 KiB to a peer end before their receives are posted. Any other may
 * wait for its receive, so calls that depend on each other belong in one group.
 * All-to-all, gather and scatter are made of sends and receives, and take their turn among them. */

/* Sends to `peer`, which may be this rank if the receive is in the same group. */
COMM_API comm_result_t comm_send(const void *send, size_t count, comm_type_t type, int peer,
                                 comm_t comm, comm_stream_t stream);

/* Receives from `peer`. */
COMM_API comm_result_t comm_recv(void *recv, size_t count, comm_type_t type, int peer, comm_t comm,
                                 comm_stream_t stream);

/* ---- Windows and one-sided calls ----
 * A window is memory of every rank, into which the others may put data. From its first window on,
 * a rank also has COMM_SIGNALS counters for each peer, which that peer raises and this rank waits
 * for. In a group, puts and signals come before all else, and waits last. comm_device.h has the
 * same calls for kernels. */

/* Called by every rank, with its own part of the window, which lies in one allocation from
 * comm_mem_alloc or cuMemCreate. If `pointer` is NULL, the window gets zeroed memory of its own.
 * The parts may differ in size, but on one host or NVLink domain they start equally far from a page
 * boundary, as whole allocations do. It succeeds on all ranks or on none. In a group, `*window` is
 * written at its end. */
COMM_API comm_result_t comm_window_create(comm_t comm, void *pointer, size_t bytes,
                                          comm_window_t *window);

/* Ends this rank's use of `window`, which may be NULL. The call is local, and does not affect
 * operations already enqueued. It succeeds on a broken or aborted communicator too. */
COMM_API comm_result_t comm_window_destroy(comm_t comm, comm_window_t window);

/* Gives the address of `offset` in the peer's part, or NULL if this rank cannot load and store
 * there. The parts of a host's ranks lie in rank order, the same multiple of 4 GiB apart. */
COMM_API comm_result_t comm_window_peer_pointer(comm_t comm, comm_window_t window, int peer,
                                                size_t offset, void **pointer);

/* Gives a word in host memory that turns non-zero when this rank's operations are ended. Kernels
 * that spin on peer pointers should read it now and then. It lasts as long as those pointers. */
COMM_API comm_result_t comm_get_abort_flag(comm_t comm, const unsigned **flag);

/* Copies `send`, which may be any buffer, to `offset` bytes into the peer's part of `window`, and
 * then raises its `signal` unless that is COMM_NO_SIGNAL. The peer need not make any call. */
COMM_API comm_result_t comm_put(const void *send, size_t count, comm_type_t type, int peer,
                                comm_window_t window, size_t offset, int signal, comm_t comm,
                                comm_stream_t stream);

/* Raises the peer's `signal`. When the peer has waited for it, it sees all earlier puts to it. */
COMM_API comm_result_t comm_signal(int peer, int signal, comm_t comm, comm_stream_t stream);

/* Waits until `peer` has raised `signal` `count` more times than earlier waits have taken. */
COMM_API comm_result_t comm_wait_signal(int peer, int signal, int count, comm_t comm,
                                        comm_stream_t stream);

/* Called by every rank. Rank i gets send_counts[i] elements from send_offsets[i] on, or with NULL
 * offsets those that follow rank i-1's. What a rank receives lies in rank order without gaps, from
 * `offset` bytes into its part of `window`, and recv_counts[i] tells how much came from rank i. The
 * three arrays live where the buffers do, and are used when the operation runs. To exceed either
 * capacity, which is in elements, breaks the communicator. */
COMM_API comm_result_t comm_all_to_all_v(const void *send, size_t send_capacity,
                                         const size_t *send_counts, const size_t *send_offsets,
                                         comm_window_t window, size_t offset, size_t recv_capacity,
                                         size_t *recv_counts, comm_type_t type, comm_t comm,
                                         comm_stream_t stream);

/* ---- Mixtures of experts ----
 * A dispatch takes each token to the ranks that have its experts, where it becomes a row, and a
 * combine adds the rows up at the token's source. Rank r has the experts from r * local_experts on.
 * All arrays live where the buffers do, and are used when the operation runs; tokens, rows and
 * handles are aligned to 16 bytes. Every rank makes the same calls in the same order, with any
 * number of tokens. In a group, these and comm_all_to_all_v run after collectives, sends and
 * receives. Each struct starts with its own size, and zero is the default of its other fields. */

typedef enum {
    COMM_MOE_BY_RANK = 0,  /* a row for each token, those of rank r from row r * max_tokens on */
    COMM_MOE_BY_EXPERT = 1 /* a row for each token and expert, by expert, source rank and token */
} comm_moe_layout_t;

/* A call may be split in two with the same arguments, so that other work runs between them. */
typedef enum { COMM_MOE_WHOLE = 0, COMM_MOE_SEND = 1, COMM_MOE_RECEIVE = 2 } comm_moe_phase_t;

/* All ranks agree on the fields up to `layout`. */
typedef struct {
    size_t size;
    int experts, top_k, hidden;
    int max_tokens;   /* the most that one rank dispatches at a time */
    comm_type_t type; /* bfloat16, float16 or float32 */
    comm_moe_layout_t layout;
    int alignment;  /* by expert: each one's rows start at a multiple of this, after zeros */
    int max_rows;   /* by expert: the capacity of this rank; zero for enough in every case */
    int max_blocks; /* the most thread blocks that a call uses */
} comm_moe_config_t;

typedef struct {
    size_t bytes;        /* that comm_moe_create takes on this rank */
    size_t handle_bytes; /* of a handle, which the caller allocates */
    int rows;            /* that the caller's arrays of rows must have room for */
    int local_experts;   /* experts / nranks, rounded up */
} comm_moe_sizes_t;

/* `width` is top_k by rank, and 1 by expert. Rows that hold no token have expert -1 and weight 0.
 */
typedef struct {
    size_t size;
    size_t count;
    const void *tokens;   /* [count][hidden] */
    const int *experts;   /* [count][top_k]; -1 means none */
    const float *weights; /* [count][top_k], or NULL for ones */
    void *rows;           /* [rows][hidden] */
    int *row_experts;     /* NULL, or [rows][width]: the local expert, or -1 for another rank's */
    float *row_weights;   /* NULL, or [rows][width] */
    int *row_counts;      /* NULL, or the rows of each source rank, or of each local expert */
    void *handle;         /* It gets the routing. */
    int reuses_handle; /* The handle has the routing, and experts, weights and counts are NULL. */
    comm_moe_phase_t phase;
    comm_type_t float8; /* If set, the rows have this type, and a scale for every 128 elements. */
    const float
        *scales;       /* [count][hidden / 128] if the tokens have that type; NULL quantises them */
    float *row_scales; /* [rows][hidden / 128] */
} comm_moe_dispatch_t;

typedef struct {
    size_t size;
    size_t count;             /* as in the dispatch */
    const void *rows;         /* [rows][hidden] */
    const float *row_weights; /* by expert: [rows], by which the rows are multiplied; or NULL */
    void *tokens;             /* [count][hidden] */
    const void *handle;
    comm_moe_phase_t phase;
    const float *row_gradients; /* NULL, or [rows][width], which go back the way of the weights */
    float *gradients;           /* to here: [count][top_k] */
} comm_moe_combine_t;

/* Tells what a config needs. The call is local, and takes no memory. */
COMM_API comm_result_t comm_moe_get_sizes(comm_t comm, const comm_moe_config_t *config,
                                          comm_moe_sizes_t *sizes);

/* Called by every rank, and otherwise like comm_window_create. All layers of one shape can share
 * it, each with a handle of its own. */
COMM_API comm_result_t comm_moe_create(comm_t comm, const comm_moe_config_t *config,
                                       comm_moe_t *moe);

/* As comm_window_destroy. */
COMM_API comm_result_t comm_moe_destroy(comm_t comm, comm_moe_t moe);

/* By rank: gives the `rows` with which a dispatch and a combine save a copy. The first holds its
 * rows until the next call on `moe`. The second may be written between a dispatch and that call. */
COMM_API comm_result_t comm_moe_get_buffers(comm_t comm, comm_moe_t moe, void **dispatch_rows,
                                            void **combine_rows);

/* An expert that does not exist, or more rows than max_rows, breaks the communicator. */
COMM_API comm_result_t comm_moe_dispatch(const comm_moe_dispatch_t *dispatch, comm_moe_t moe,
                                         comm_t comm, comm_stream_t stream);

/* Each token becomes the sum of its rows, whose bits do not depend on the other tokens. */
COMM_API comm_result_t comm_moe_combine(const comm_moe_combine_t *combine, comm_moe_t moe,
                                        comm_t comm, comm_stream_t stream);

/* ---- Groups ---- */

/* Defers this thread's operations, new communicators, suspends and resumes to the outermost
 * comm_group_end. */
COMM_API comm_result_t comm_group_start(void);

/* Starts the deferred calls so that they progress together. If one of them was refused, none
 * starts, and its error is returned again. None starts either if a send or receive would race with
 * another call of its communicator for a buffer; a send and then a receive may share one. */
COMM_API comm_result_t comm_group_end(void);

/* Ends a group like comm_group_end, but starts none of its calls. It gives the time that they
 * would take once all ranks have come, by libcomm's cost model. */
COMM_API comm_result_t comm_group_estimate(float *microseconds);

/* ---- Operators ---- */

/* Makes an operator that sums scalar * input, each product rounded to `type`; ranks may use
 * different scalars. A COMM_MEMORY_HOST scalar is copied now. A COMM_MEMORY_GPU one lives where the
 * communicator's buffers do, and is read when an operation runs. */
COMM_API comm_result_t comm_op_create_premul_sum(comm_op_t *op, const void *scalar,
                                                 comm_type_t type, comm_memory_t scalar_memory,
                                                 comm_t comm);

/* Frees an operator. Operations already issued, in an open group too, are not affected. */
COMM_API comm_result_t comm_op_destroy(comm_op_t op, comm_t comm);

/* ---- Memory ---- */

/* Allocates memory that other ranks can map: on the current CUDA device, or on the host if the
 * machine has no GPU. */
COMM_API comm_result_t comm_mem_alloc(void **pointer, size_t bytes);

/* Frees memory from comm_mem_alloc; NULL is allowed. Operations on it must have finished. */
COMM_API comm_result_t comm_mem_free(void *pointer);

/* Lets the ranks of this host use a buffer where it lies. The call is local. A large collective
 * skips its copies when all ranks have registered their buffers in the same order, and then folds
 * in rank order. Memory that cannot be shared is accepted and left alone. */
COMM_API comm_result_t comm_register(comm_t comm, void *pointer, size_t bytes,
                                     comm_registration_t *registration);

/* Ends a registration, which may be NULL. Operations already enqueued are not affected. It succeeds
 * on a broken communicator too. */
COMM_API comm_result_t comm_deregister(comm_t comm, comm_registration_t registration);

/* Called by every rank: waits for its operations, and frees the communicator's GPU memory. Every
 * send must have been received. Until the resume, operations are refused, and graphs that hold any
 * must not be launched. */
COMM_API comm_result_t comm_suspend(comm_t comm);

/* Called by every rank: takes the memory again, at the same addresses, so graphs work as before. If
 * one rank lacks the memory, all stay suspended and may try again. */
COMM_API comm_result_t comm_resume(comm_t comm);

/* Gives the bytes of GPU memory that a suspend frees and that it leaves, and whether `comm` is
 * suspended. Any of the three may be NULL. The kernels, which communicators share, do not count. */
COMM_API comm_result_t comm_mem_stats(comm_t comm, size_t *releasable, size_t *fixed,
                                      int *is_suspended);

#ifdef __cplusplus
}
#endif

#endif
