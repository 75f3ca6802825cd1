/* NCCL's one-sided calls. */
#include "compat/errors.h"
#include "compat/nccl_api.h"
#include "compat/windows.h"

/* Each of NCCL's contexts has signals of its own. */
enum { CONTEXTS = 8, SIGNALS = COMM_SIGNALS / CONTEXTS };

static comm_result_t check_signal(const char *call, int signal, int context, unsigned flags) {
    if ((unsigned)signal < SIGNALS && (unsigned)context < CONTEXTS && flags == 0)
        return COMM_SUCCESS;
    return compat_fail(COMM_ERROR_ARGUMENT,
                       "%s: the signal, %d, must be 0 to %d, the context, %d, 0 to %d, and the "
                       "flags, %u, 0",
                       call, signal, SIGNALS - 1, context, CONTEXTS - 1, flags);
}

static int our_signal(int signal, int context) { return context * SIGNALS + signal; }

comm_result_t ncclPutSignal(const void *send, size_t count, comm_type_t type, int peer,
                            struct compat_window *window, size_t offset, int signal, int context,
                            unsigned flags, comm_t comm, comm_stream_t stream) {
    COMM_TRY(check_signal(__func__, signal, context, flags));
    struct registered found;
    COMM_TRY(compat_window_find(__func__, comm, window, &found));
    return compat_result(comm_put(send, count, type, peer, found.window, offset,
                                  our_signal(signal, context), comm, stream));
}

comm_result_t ncclSignal(int peer, int signal, int context, unsigned flags, comm_t comm,
                         comm_stream_t stream) {
    COMM_TRY(check_signal(__func__, signal, context, flags));
    return compat_result(comm_signal(peer, our_signal(signal, context), comm, stream));
}

static comm_result_t wait_for(const struct compat_wait *wait, comm_t comm, comm_stream_t stream) {
    return comm_wait_signal(wait->peer, our_signal(wait->signal, wait->context), wait->count, comm,
                            stream);
}

/* In a group, the waits share one kernel, and none starts if one is refused. */
comm_result_t ncclWaitSignal(int count, struct compat_wait *waits, comm_t comm,
                             comm_stream_t stream) {
    if (count <= 0 || !waits)
        return compat_fail(COMM_ERROR_ARGUMENT, "ncclWaitSignal needs at least one descriptor");
    for (int i = 0; i < count; i++)
        COMM_TRY(check_signal(__func__, waits[i].signal, waits[i].context, 0));
    if (count == 1) return compat_result(wait_for(waits, comm, stream));
    comm_result_t result = comm_group_start();
    for (int i = 0; i < count && result == COMM_SUCCESS; i++)
        result = wait_for(&waits[i], comm, stream);
    comm_result_t ended = comm_group_end();
    return compat_result(result != COMM_SUCCESS ? result : ended);
}
