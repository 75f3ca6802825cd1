#include "communicator/teardown.h"
#include "base/system.h"

enum { KERNELS_MS = 20, ABORT_MS = 400, EXIT_MS = 2000 };

/* Two references are the user's handle and our caller's, so no other thread is in a call. */
static bool may_leave_cleanly(const struct comm *comm) {
    return !comm->initialising && comm->init_succeeded && comm->settings.like_nccl &&
           comm->references == 2 && failure_result(&comm->failure) == COMM_SUCCESS;
}

static void leave_cleanly(comm_t comm, int64_t end_ms) {
    struct network *network = comm->resources.links.network;
    if (!network || network_flush_until(network, end_ms))
        bootstrap_say_goodbye(comm->peers, end_ms);
}

void teardown_at_abort(comm_t comm) {
    int64_t now_ms = system_now_ms();
    if (may_leave_cleanly(comm) && communicator_settles(comm, now_ms + KERNELS_MS))
        leave_cleanly(comm, now_ms + ABORT_MS);
}

static bool exits_normally;

static void note_status(int status, void *unused) {
    (void)unused;
    exits_normally = status == 0;
}

static void watch_exit(void) { on_exit(note_status, NULL); }

void teardown_watch_exit(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_exit);
}

/* This runs after the program's own exit handlers, which may still call the library. CUDA may be
 * gone by now, so the journal must tell whether a kernel is left. */
__attribute__((destructor(101))) static void tear_down_at_exit(void) {
    int64_t end_ms = system_now_ms() + EXIT_MS;
    comm_t handle, comm;
    for (unsigned place = 0; (handle = handle_table_handle_at(place)); place++) {
        if (communicator_hold(handle, &comm) != COMM_SUCCESS) continue;
        if (!comm->initialising) tracer_flush(comm->tracer);
        if (exits_normally && may_leave_cleanly(comm) && !journal_is_blocked(comm->journal))
            leave_cleanly(comm, end_ms);
        communicator_drop(comm);
    }
}
