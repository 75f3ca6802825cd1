/* Finds the other ranks, and connects them by a control plane for the life of a communicator.
 *
 * A blocking call ends with an error as soon as the communicator has failed on any rank. One thread
 * at a time may make the blocking calls. Any thread may make the others. */
#ifndef COMM_CONTROL_BOOTSTRAP_H
#define COMM_CONTROL_BOOTSTRAP_H

#include "base/failure.h"
#include "base/journal.h"
#include "base/settings.h"
#include "control/consensus/membership_change.h"
#include "control/rendezvous/pending_init.h"
#include "control/status/meter.h"

struct bootstrap;

struct bootstrap_owner {
    /* These three must outlive the bootstrap. */
    const struct settings *settings;
    struct failure *failure;
    struct journal *journal;

    /* The other two need only outlive bootstrap_join. This one is the failure of the communicator
     * that the new one comes from, or NULL. Until the ranks have met, only that communicator can
     * tell that one of them has died. */
    const struct failure *parent;
    /* This is the record of this init. It may be NULL if the id was not made under COMM_ID. */
    struct pending_init *pending_init;
};

/* Makes an id whose rendezvous is served by this process, whatever COMM_ID says. */
comm_result_t bootstrap_open_id(comm_unique_id_t *id, const struct settings *settings);

/* Does the same without COMM_ID. With it, the id only encodes that address, and opens nothing. */
comm_result_t bootstrap_create_id(comm_unique_id_t *id, const struct settings *settings);

/* Says that a rank will not come with `id` after all. If this process made the id and no other rank
 * comes soon, the id expires. Any bytes are safe to pass. */
void bootstrap_abandon_id(const comm_unique_id_t *id);

/* Does the same, and also fails the ranks that have come with the id already, with `reason`. */
void bootstrap_cancel_id(const comm_unique_id_t *id, const char *reason);

/* Blocks until all ranks have met. From then on the control thread spreads failures, watches the
 * journal and sets its abort word.
 *
 * `local_result` says how this rank's preparations went, and its message is pending. A rank that
 * has failed already still comes, to tell the others why. An error is raised as the owner's
 * failure, and leaves `*joined` NULL. */
comm_result_t bootstrap_join(struct bootstrap **joined, const comm_unique_id_t *id, int rank,
                             int nranks, comm_result_t local_result,
                             const struct bootstrap_owner *owner);

/* Sends the failure if there is one, and otherwise a goodbye. Then it frees `peers`, which may be
 * NULL. It does not wait for other ranks to leave. */
void bootstrap_leave(struct bootstrap *peers);

/* Only sends that last message, for a process that exits. It waits until `end_ms` at most. */
void bootstrap_say_goodbye(struct bootstrap *peers, int64_t end_ms);

/* A transport that cannot tell when its data has arrived calls this. Operations then go on waiting
 * for what a rank sent before it left. */
void bootstrap_expect_trailing_data(struct bootstrap *peers);

/* Blocks for O(log n) rounds. `all` has `bytes` for each rank, and the caller has filled in its
 * own. With no bytes it is a barrier. */
comm_result_t bootstrap_all_gather(struct bootstrap *peers, void *all, size_t bytes);

/* Takes as many rounds, and gives every rank the `bytes` that rank 0 has in `data`. */
comm_result_t bootstrap_broadcast(struct bootstrap *peers, void *data, size_t bytes);

/* A number shared by exactly those ranks that can pass descriptors to each other, unless
 * COMM_HOST_ID tells them apart. */
uint64_t bootstrap_host_token(const struct settings *settings);

/* The process has made a communicator, so what went wrong before is no cause of later failures. */
void bootstrap_forget_cause(void);

/* The meter for this rank's links with `peer`, or NULL without memory. The rank must time all of
 * those links at the same end. The meter lasts as long as `peers`. */
struct meter *bootstrap_find_meter(struct bootstrap *peers, int peer, bool is_sending,
                                   const char *transport);

/* ---- Recovery: these also work on a communicator that has failed ---- */

/* Fails the communicator, releases its operations at once, and tells the others that this rank is
 * still alive. */
void bootstrap_revoke(struct bootstrap *peers);

/* From now on, failed operations do not hold their streams, whatever COMM_RELEASE_DELAY says. */
void bootstrap_skip_release_delay(struct bootstrap *peers);

/* Works as comm_lost_ranks does, and returns the number of lost ranks. */
int bootstrap_list_lost(struct bootstrap *peers, int *ranks, int capacity);

/* Tells the other ranks that this one goes on without them, so that they do not go on alone. */
void bootstrap_leave_out(struct bootstrap *peers);

/* Blocks until the ranks agree on the `stays` and the `id` of `change`. After a success the caller
 * tries to join that id, and must then make the next call. */
comm_result_t bootstrap_agree_membership(struct bootstrap *peers, struct membership_change *change);

/* Blocks until the ranks agree on whether all of them have joined. `change` must still exist. */
comm_result_t bootstrap_confirm_membership(struct bootstrap *peers, bool has_joined);

/* ---- Sockets for transports ---- */

/* A path is a pair of interfaces, one here and one at `peer`, that should reach each other. This
 * counts the fastest paths, which share no interface, and returns at least 1. Paths keep their
 * numbers for the communicator's life, up or down. The two ends may number them differently. */
int bootstrap_count_paths(struct bootstrap *peers, int peer);

enum {
    BOOTSTRAP_ANY_PATH = -1, /* Whichever address answers first is used, even a slower one. */
    BOOTSTRAP_PATH_NAME_BYTES = 80,
    BOOTSTRAP_TRY_MS = 1200,
};

/* These two need a socket that has been taken and is still connected. A name looks like
 * "eth1 to 10.0.1.7". */
bool bootstrap_takes_path(struct bootstrap *peers, int peer, int path, int socket);
void bootstrap_name_socket(const struct bootstrap *peers, int socket,
                           char name[BOOTSTRAP_PATH_NAME_BYTES]);

/* Starts connecting to `peer`, which need not be expecting it yet, and keeps trying for as long as
 * an outage may last. It uses `path` if that answers at once, and otherwise any path. Connections
 * under one tag are taken in order. It never blocks. */
comm_result_t bootstrap_connect(struct bootstrap *peers, int peer, uint32_t tag, int path);

/* Starts one short try by `path`, for a link's first connection or a later one. It never blocks.
 *
 * The try supersedes every earlier connection to `peer` under `tag` that has not been taken, at
 * both ends, and the acceptor is never given an older connection after a newer one. So a tag must
 * not serve two links. Taken sockets are left alone, so a link may try a better path while it runs.
 *
 * It fails at once where there is no route, and otherwise after BOOTSTRAP_TRY_MS without an answer.
 * If the peer's host answers but its process is stopped, it waits for as long as that stays so. */
comm_result_t bootstrap_try_path(struct bootstrap *peers, int peer, uint32_t tag, int path);

/* Takes the connection under `tag` that this rank made to `peer`, or that `peer` made to this rank.
 * It is a non-blocking TCP socket whose other end knows the secret. `*socket` is -1 until then.
 *
 * A failure to connect is returned once, and does not fail the communicator. For a short try it is
 * COMM_ERROR_TIMEOUT if the path is down, COMM_ERROR_REMOTE if the peer refused, or
 * COMM_ERROR_SYSTEM, with a message like "tried 10.0.1.7:4000: no answer". If the peer has died,
 * the control plane says so within 2 s. The communicator's failure is returned too. */
comm_result_t bootstrap_take_socket(struct bootstrap *peers, int peer, uint32_t tag,
                                    bool is_outgoing, int *socket);

/* Whether `peer` has made a connection under `tag` that has not been taken. */
bool bootstrap_has_socket(struct bootstrap *peers, int peer, uint32_t tag);

/* This count rises whenever bootstrap_take_socket has something new for `peer`. It takes no lock.
 * Read it before taking. */
uint32_t bootstrap_socket_event_count(const struct bootstrap *peers, int peer);

/* The control thread calls `callback` after each such rise, so that it can wake a sleeping thread.
 * It must neither block nor call into the bootstrap. After NULL is set, no call is under way. */
void bootstrap_set_socket_callback(struct bootstrap *peers,
                                   void (*callback)(void *context, int peer), void *context);

/* Closes a taken socket. Until then, forked children close their copies of it. */
void bootstrap_close_socket(int socket);

/* ---- Descriptors between the ranks of one host ---- */

/* Lets this communicator's ranks fetch a duplicate of `descriptor` until it is withdrawn. The
 * caller keeps it open for that long. */
comm_result_t bootstrap_offer_descriptor(struct bootstrap *peers, uint64_t key, int descriptor);
void bootstrap_withdraw_descriptor(struct bootstrap *peers, uint64_t key);

/* Blocks until `peer`'s control thread answers. `*descriptor` is -1 if the peer offers nothing
 * under `key`. Unlike the other blocking calls, any thread may make this one. */
comm_result_t bootstrap_fetch_descriptor(struct bootstrap *peers, int peer, uint64_t key,
                                         int *descriptor);

/* The same for this many bytes, such as a fabric handle, between the ranks of any hosts. They are
 * copied, and are withdrawn like a descriptor. */
enum { BOOTSTRAP_OFFERED_BYTES = 64 };
comm_result_t bootstrap_offer_bytes(struct bootstrap *peers, uint64_t key, const void *bytes);
comm_result_t bootstrap_fetch_bytes(struct bootstrap *peers, int peer, uint64_t key, void *bytes,
                                    bool *is_offered);

/* Gives the error for an offer that `peer` had to keep and has withdrawn. The peer has then heard
 * of a failure before this rank, so this waits a moment for its cause. */
comm_result_t bootstrap_explain_withdrawal(struct bootstrap *peers, int peer);

#endif
