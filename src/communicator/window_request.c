#include "communicator/window_request.h"
#include "base/system.h"
#include "communicator/moe_request.h"

static bool settles(void *comm) {
    enum { PATIENCE_MS = 2 };
    if (!((comm_t)comm)->gpu.context) return engine_is_idle(((comm_t)comm)->resources.engine);
    return communicator_settles(comm, system_now_ms() + PATIENCE_MS);
}

/* What cannot go yet goes at a later call, or with the communicator. */
static void free_retired(comm_t comm) {
    windows_free_retired(&comm->resources.windows, engine_has_graphs(comm->resources.engine),
                         settles, comm);
}

comm_result_t window_request_run(const struct child_request *turn,
                                 const struct window_request *request) {
    comm_t comm = turn->parent;
    struct resources *resources = &comm->resources;
    struct voter voter = {comm->peers, &comm->failure, comm->rank, comm->nranks,
                          request->is_moe ? "create the comm_moe_t" : "create the window"};
    child_await_turn(turn);
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    free_retired(comm);
    comm_result_t result = request->handle ? COMM_SUCCESS : error_null("place for the window");
    buffer_mappings_note_window(resources->mappings);
    result = request->is_moe ? moe_request_run(comm, &voter, result, &request->moe, request->handle)
                             : windows_create(&resources->windows, &voter, result, request->pointer,
                                              request->bytes, request->handle);
    if (result == COMM_SUCCESS)
        result = failure_raise(&comm->failure,
                               async_progress_start(&resources->progress, resources->engine));
    gpu_leave(&comm->gpu, scope);
    child_end_turn(turn);
    return result;
}

comm_result_t window_request_destroy(comm_t comm, comm_window_t handle) {
    COMM_TRY(windows_retire(&comm->resources.windows, handle));
    struct gpu_scope scope = gpu_enter(&comm->gpu);
    free_retired(comm);
    gpu_leave(&comm->gpu, scope);
    return COMM_SUCCESS;
}
