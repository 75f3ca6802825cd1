/* Finding the other ranks, and the control plane that connects them for a communicator's life.
 *
 * Blocking calls end with an error as soon as the communicator has failed, here or on any rank.
 * They are made by one thread at a time; the others are safe from any thread. */
#ifndef COMM_CONTROL_BOOTSTRAP_H
#define COMM_CONTROL_BOOTSTRAP_H

#include "base/failure.h"
#include "base/journal.h"
#include "base/settings.h"
#include "control/rendezvous/booking.h"
#include "control/status/meter.h"

struct bootstrap;

/* These outlive the bootstrap. */
struct bootstrap_owner {
    const struct settings *settings;
    struct failure *failure;
    struct journal *journal;
    /* Of the communicator that this one comes from, or NULL. Until the ranks have met, only it can
     * tell that one of them has died. It need only outlive bootstrap_join. */
    const struct failure *parent;
    /* Of this init. It may be NULL for an id without COMM_ID, and need only outlive bootstrap_join.
     */
    struct booking *booking;
};

/* Opens a meeting in this process, whatever COMM_ID says. */
comm_result_t bootstrap_open_id(comm_unique_id_t *id, const struct settings *settings);

/* The same, but with `settings->id` it only encodes that address and a ticket. */
comm_result_t bootstrap_create_id(comm_unique_id_t *id, const struct settings *settings);

/* Says that a rank will not come with `id` after all. If this process made it and no other rank
 * comes soon, it expires. Any bytes are safe to pass. */
void bootstrap_abandon_id(const comm_unique_id_t *id);

/* The same, but ranks that have come with it already fail too, with `reason`. */
void bootstrap_cancel_id(const comm_unique_id_t *id, const char *reason);

/* Blocks until all ranks have met. `local_result` is how this rank's preparations went, its
 * message pending: a rank that has already failed still comes, to tell the others why. From here
 * on a control thread spreads failures, watches the journal and sets its abort word. An error is
 * raised as the owner's failure, and leaves `*joined` NULL. */
comm_result_t bootstrap_join(struct bootstrap **joined, const comm_unique_id_t *id, int rank,
                             int nranks, comm_result_t local_result,
                             const struct bootstrap_owner *owner);

/* Spreads the failure if there is one, else says goodbye, and frees `peers`, which may be NULL.
 * It does not wait for other ranks to leave. */
void bootstrap_leave(struct bootstrap *peers);

/* Only the goodbye, for a process that exits. It waits until `end_ms` at most. */
void bootstrap_say_goodbye(struct bootstrap *peers, int64_t end_ms);

/* For a transport that cannot tell when data has arrived: what a rank sent before it left is then
 * waited for. */
void bootstrap_expect_trailing_data(struct bootstrap *peers);

/* Blocks; O(log n) rounds. `all` has `bytes` for each rank, and this rank's are filled in. With no
 * bytes it is a barrier. */
comm_result_t bootstrap_all_gather(struct bootstrap *peers, void *all, size_t bytes);

/* A number shared by exactly those ranks that can pass descriptors to each other, unless
 * COMM_HOST_ID tells them apart. */
uint64_t bootstrap_host_token(const struct settings *settings);

/* The process has made a communicator, so what went wrong before is no cause of later failures. */
void bootstrap_forget_cause(void);

/* The one for this rank's links with `peer`, all of which it times at the same end. It lasts as
 * long as `peers`. NULL without memory. */
struct meter *bootstrap_find_meter(struct bootstrap *peers, int peer, bool is_sending,
                                   const char *transport);

/* ---- After a loss; these work on a communicator that has failed ---- */

/* Fails it, releases its operations at once, and tells the others that this rank lives. */
void bootstrap_revoke(struct bootstrap *peers);

/* From now on, failed operations do not hold their streams, whatever COMM_RELEASE_DELAY says. */
void bootstrap_skip_release_delay(struct bootstrap *peers);

/* As comm_lost_ranks; gives their number. */
int bootstrap_list_lost(struct bootstrap *peers, int *ranks, int capacity);

/* Tells the other ranks that this one goes on without them, so that they do not go on alone. */
void bootstrap_leave_out(struct bootstrap *peers);

/* Some of the ranks, which agree to make a new communicator. */
struct assembly {
    uint8_t *stays;                /* for each rank: 1 if it takes part */
    bool finds_lost;               /* those that are gone are left out, and are no error */
    bool needs_health;             /* a failure ends it, as some ranks may then never come */
    const atomic_bool *aborted[2]; /* either ends it */
    comm_unique_id_t id;
    struct failure doom; /* raised if their init cannot end well */
};

/* Blocks until they agree on `stays` and `id`. After a success the caller tries to join that id,
 * and must then call bootstrap_confirm, which the assembly must outlive. That blocks until they
 * agree on whether all have joined. */
comm_result_t bootstrap_assemble(struct bootstrap *peers, struct assembly *assembly);
comm_result_t bootstrap_confirm(struct bootstrap *peers, bool has_joined);

/* ---- Sockets for transports ---- */

/* A path is a pair of interfaces, one here and one at `peer`, that should reach each other. This
 * counts the fastest ones, which share no interface: at least 1. Paths keep their numbers for the
 * communicator's life, up or down. The two ends may number them differently. */
int bootstrap_count_paths(struct bootstrap *peers, int peer);

enum {
    BOOTSTRAP_ANY_PATH = -1, /* whichever address answers first, over slower interfaces too */
    BOOTSTRAP_PATH_NAME_BYTES = 80,
    BOOTSTRAP_TRY_MS = 1200,
};

/* Both of a taken socket, while it is connected. A name is like "eth1 to 10.0.1.7". */
bool bootstrap_takes_path(struct bootstrap *peers, int peer, int path, int socket);
void bootstrap_name_socket(const struct bootstrap *peers, int socket,
                           char name[BOOTSTRAP_PATH_NAME_BYTES]);

/* Starts connecting to `peer`, which need not be expecting it yet, for as long as an outage may
 * last: by `path` if that answers at once, else by any. Connections under one tag are taken in
 * order. Never blocks. */
comm_result_t bootstrap_dial(struct bootstrap *peers, int peer, uint32_t tag, int path);

/* Starts one short try by `path`, for a link's first connection or a later one. Never blocks.
 *
 * It supersedes every earlier dial to `peer` under `tag` that has not been taken, at both ends, and
 * the acceptor is never given an older connection after a newer. So a tag must not serve two links.
 * Taken sockets are left alone, so a link may try a better path while it runs.
 *
 * It fails at once where there is no route, else after BOOTSTRAP_TRY_MS without an answer. If the
 * peer's host answers but its process is stopped, it waits for as long as that stays so. */
comm_result_t bootstrap_dial_path(struct bootstrap *peers, int peer, uint32_t tag, int path);

/* Takes the connection that this rank dialed to `peer`, or that `peer` dialed to it, under `tag`:
 * a non-blocking TCP socket whose other end has proved the secret. Gives -1 until it is there.
 *
 * A failed dial is given once, as an error, and does not fail the communicator. That of
 * bootstrap_dial_path is COMM_ERROR_TIMEOUT if the path is down, COMM_ERROR_REMOTE if it was
 * refused (if the rank has died, the control plane says so within 2 s), or COMM_ERROR_SYSTEM; its
 * message is like "tried 10.0.1.7:4000: no answer". The communicator's failure is given too. */
comm_result_t bootstrap_take_socket(struct bootstrap *peers, int peer, uint32_t tag,
                                    bool is_outgoing, int *socket);

/* Rises whenever bootstrap_take_socket has something new for `peer`. It costs one load. Read it
 * before taking. */
uint32_t bootstrap_socket_news(const struct bootstrap *peers, int peer);

/* Has `ring` called after each such rise, on the control thread, to wake a thread that sleeps. It
 * must neither block nor call into the bootstrap. With NULL, no call is under way on return. */
void bootstrap_set_socket_bell(struct bootstrap *peers, void (*ring)(void *context, int peer),
                               void *context);

/* Closes a taken socket. Until then, forked children close their copies of it. */
void bootstrap_close_socket(int socket);

/* ---- Descriptors between the ranks of one host ---- */

/* Lets this communicator's ranks fetch a duplicate of `descriptor` until it is withdrawn. The
 * caller keeps it open for that long. */
comm_result_t bootstrap_offer_descriptor(struct bootstrap *peers, uint64_t key, int descriptor);
void bootstrap_withdraw_descriptor(struct bootstrap *peers, uint64_t key);

/* Blocks until `peer`'s control thread answers. Gives -1 if it offers nothing under `key`. Unlike
 * the other blocking calls, it may be made from any thread. */
comm_result_t bootstrap_fetch_descriptor(struct bootstrap *peers, int peer, uint64_t key,
                                         int *descriptor);

#endif
