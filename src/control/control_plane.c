#include "control/control_plane.h"
#include "base/log.h"
#include "base/system.h"
#include <sys/param.h>

enum {
    IDLE_AFTER_MS = 1000,
    /* A failed rank waits this long for its notice to get out. A healthy one outlasts an outage. */
    LEAVE_FAILED_MS = 200,
    LEAVING_POLL_MS = 2,
};

/* ---- Incoming sockets and messages ---- */

static void accept_socket(void *argument, int socket, const struct greeting *greeting,
                          struct auth_key key) {
    (void)key; /* A rank's listener has only one key for each purpose. */
    struct bootstrap *plane = argument;
    enum purpose purpose = greeting->purpose;
    if (purpose == PURPOSE_STATUS && plane->has_started)
        status_server_accept(socket);
    else if (greeting->rank < 0 || greeting->rank >= plane->context.nranks)
        socket_close(&socket);
    else if (purpose == PURPOSE_SOCKET)
        data_sockets_accept(plane->data_sockets, socket, greeting);
    else if (purpose == PURPOSE_DESCRIPTOR || purpose == PURPOSE_BYTES)
        fd_passing_accept(plane->fd_passing, socket, greeting);
    else if (purpose == PURPOSE_CONSENSUS)
        membership_accept(plane->membership, socket, greeting);
    else if (purpose == PURPOSE_CALLBACK && !plane->has_started)
        connection_replace(&plane->callback, socket);
    else
        mesh_accept(plane->mesh, socket, greeting);
}

void control_plane_dispatch(struct bootstrap *plane, struct peer_connection *link,
                            const struct message *message) {
    switch (message->type) {
    case MESSAGE_DATA: gather_receive(plane->gather, link, message); break;
    case MESSAGE_CLAIM: stall_receive_claim(plane->stall, &message->claim); break;
    case MESSAGE_LOSS: losses_note(plane->losses, &message->notice); break;
    case MESSAGE_CAUSE: first_cause_receive(&plane->first_cause, &message->cause); break;
    case MESSAGE_NAN: first_nan_receive(plane->first_nan, &message->nan); break;
    case MESSAGE_LEFT_OUT: membership_note_left_out(plane->membership); break;
    case MESSAGE_FAILURE:
        failures_spread(plane->failures,
                        error_set(message->notice.result, "%s", message->notice.text));
        break;
    case MESSAGE_QUERY:
    case MESSAGE_ANSWER:
    case MESSAGE_GOODBYE: progress_receive(plane->progress, link, message); break;
    default: break;
    }
}

static void on_message(void *plane, struct peer_connection *link, const struct message *message) {
    control_plane_dispatch(plane, link, message);
}

static void on_loss(void *plane, const struct notice *loss) {
    losses_note(((struct bootstrap *)plane)->losses, loss);
}

static void on_connect(void *plane, struct peer_connection *link) {
    progress_query(((struct bootstrap *)plane)->progress, link);
}

/* ---- A step of the control thread ---- */

static int64_t next_tick_ms(const struct bootstrap *plane, int64_t now_ms) {
    bool is_busy = now_ms < watchdog_busy_ms(plane->watchdog) + IDLE_AFTER_MS ||
                   gather_awaited_rank(plane->gather) != NO_RANK || losses_first(plane->losses) ||
                   plane->context.failed_ms;
    return event_loop_next_beat(plane->ticked_ms, is_busy ? TICK_MS : IDLE_TICK_MS);
}

static void watch(struct bootstrap *plane, int64_t until_ms) {
    struct poller *poller = &plane->context.member.poller;
    listener_watch(plane->listener, poller);
    mesh_watch(plane->mesh, poller);
    data_sockets_watch(plane->data_sockets, poller);
    membership_watch(plane->membership, poller);
    poller_wake_at(poller, until_ms);
}

static void step_parts(struct bootstrap *plane) {
    struct context *context = &plane->context;
    int64_t now_ms = system_now_ms();
    bool is_leaving = context_is_leaving(context), is_tick = now_ms >= next_tick_ms(plane, now_ms);
    comm_result_t result = listener_step(plane->listener, &context->member.poller);
    if (result != COMM_SUCCESS && !is_leaving) failure_raise(context->failure, result);
    bool is_ring_open = mesh_step(plane->mesh, now_ms);
    data_sockets_step(plane->data_sockets);
    membership_step(plane->membership, now_ms);
    if (!is_leaving && !context_has_failed(context)) {
        gather_step(plane->gather);
        if ((is_tick || is_ring_open) && !losses_first(plane->losses)) mesh_close_ring(plane->mesh);
        if (is_tick) watchdog_tick(plane->watchdog, now_ms);
        if (is_tick) stats_tick(plane->stats, now_ms);
    }
    if (is_tick && !is_leaving) first_nan_tick(plane->first_nan, now_ms);
    failures_step(plane->failures, now_ms);
    if (is_leaving) progress_send_goodbyes(plane->progress);
    if (is_tick) plane->ticked_ms = now_ms;
    context->has_ended =
        is_leaving && (now_ms >= context->leave_by_ms || mesh_is_flushed(plane->mesh));
    if (context->has_ended)
        pthread_cond_broadcast(&context->changed);
    else
        watch(plane, is_leaving ? now_ms + LEAVING_POLL_MS : next_tick_ms(plane, now_ms));
}

static void step(void *argument) {
    struct bootstrap *plane = argument;
    log_use_rank_table(plane->context.failure->rank_table);
    if (!plane->context.has_ended) step_parts(plane);
    log_use_rank_table(NULL);
}

/* ---- Start and end ---- */

comm_result_t control_plane_create(struct bootstrap **created, const struct settings *settings,
                                   struct failure *failure, struct journal *journal, int rank,
                                   int nranks) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    (*created)->process = system_process_token();
    (*created)->context = (struct context){
        settings,
        failure,
        journal,
        rank,
        nranks,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .member = {.step = step, .context = *created, .lock = &(*created)->context.lock},
        .leave_by_ms = NEVER};
    return COMM_SUCCESS;
}

comm_result_t control_plane_create_parts(struct bootstrap *plane) {
    struct context *context = &plane->context;
    struct address_book *book = &plane->book;
    while (1 << context->levels < context->nranks) context->levels++;
    COMM_TRY(
        address_book_init(book, context->rank, context->nranks, context->settings->socket_ifname));
    COMM_TRY(mesh_create(&plane->mesh, context, book,
                         (struct mesh_handlers){on_message, on_loss, on_connect, plane}));
    struct mesh *mesh = plane->mesh;
    plane->first_cause = (struct first_cause_relay){.context = context, .mesh = mesh};
    COMM_TRY(losses_create(&plane->losses, context, mesh, &plane->first_cause));
    COMM_TRY(failures_create(&plane->failures, context, mesh, plane->losses, &plane->first_cause));
    COMM_TRY(gather_create(&plane->gather, context, mesh, plane->failures));
    COMM_TRY(progress_create(&plane->progress, context, mesh, plane->failures));
    COMM_TRY(data_sockets_create(&plane->data_sockets, context, book));
    COMM_TRY(fd_passing_create(&plane->fd_passing, context, book, mesh));
    COMM_TRY(membership_create(&plane->membership, context, book, mesh, plane->losses));
    COMM_TRY(first_nan_create(&plane->first_nan, context, mesh));
    COMM_TRY(stats_create(&plane->stats, context, plane->progress, plane->gather, plane->losses,
                          plane->membership, plane->first_nan));
    COMM_TRY(stall_create(&plane->stall, context, book, mesh, plane->failures, plane->progress));
    plane->status_source = (struct status_source){context, book, .stats = plane->stats};
    return watchdog_create(&plane->watchdog,
                           (struct watchdog_inputs){context, mesh, plane->losses, plane->failures,
                                                    plane->progress, plane->gather, plane->stall});
}

static comm_result_t open_listener(struct bootstrap *plane, int reserved_port) {
    const struct context *context = &plane->context;
    struct listener_options options = {.secret = context->secret,
                                       .port_range = context->settings->port_range,
                                       .reserved_port = reserved_port,
                                       .also_local = true,
                                       .only_listed = *context->settings->socket_ifname,
                                       .admit = accept_socket,
                                       .context = plane};
    COMM_TRY(listener_open(&plane->listener, &plane->book.endpoints[context->rank], &options));
    /* A rank that has no descriptor left closes its listener again, so that it can still connect to
     * the rendezvous and say so. */
    int spare = socket_open(AF_UNIX);
    if (spare >= 0) {
        socket_close(&spare);
        return COMM_SUCCESS;
    }
    error_format_errno("cannot open the control plane's descriptors");
    listener_close(plane->listener);
    plane->listener = NULL;
    return COMM_ERROR_SYSTEM;
}

comm_result_t control_plane_listen(struct bootstrap *plane, const struct unique_id *id) {
    plane->status_source.id = *id;
    plane->status_source.joining_ms = system_now_ms();
    COMM_TRY(status_server_add(&plane->status_source));
    comm_result_t result = open_listener(plane, id->endpoint.port);
    plane->is_observed = result == COMM_SUCCESS;
    if (!plane->is_observed) status_server_remove(&plane->status_source);
    return result;
}

comm_result_t control_plane_start(struct bootstrap *plane,
                                  const struct endpoint neighbours[RANK_BITS]) {
    mesh_start(plane->mesh, neighbours);
    plane->has_started = true;
    COMM_TRY(event_loop_join(&plane->context.member, EVENT_LOOP_CONTROL));
    first_cause_register(&plane->first_cause);
    return COMM_SUCCESS;
}

void control_plane_stop(struct bootstrap *plane, int64_t end_ms) {
    struct context *context = &plane->context;
    first_nan_flush(plane->first_nan);
    pthread_mutex_lock(&context->lock);
    context->leave_by_ms = MIN(end_ms, NEVER - 1);
    context_wake(context);
    while (!context->has_ended) pthread_cond_wait(&context->changed, &context->lock);
    pthread_mutex_unlock(&context->lock);
}

void control_plane_free(struct bootstrap *plane) {
    struct context *context = &plane->context;
    if (event_loop_has(&context->member)) {
        int64_t limit_ms =
            context_has_failed(context) ? LEAVE_FAILED_MS : context_patience_ms(context);
        control_plane_stop(plane, deadline_after(system_now_ms(), limit_ms));
        first_cause_unregister(&plane->first_cause);
        event_loop_leave(&context->member);
    }
    if (plane->is_observed) status_server_remove(&plane->status_source);
    watchdog_free(plane->watchdog);
    stall_free(plane->stall);
    stats_free(plane->stats);
    first_nan_free(plane->first_nan);
    listener_close(plane->listener);
    mesh_free(plane->mesh);
    data_sockets_free(plane->data_sockets);
    fd_passing_free(plane->fd_passing);
    membership_free(plane->membership);
    progress_free(plane->progress);
    gather_free(plane->gather);
    failures_free(plane->failures);
    losses_free(plane->losses);
    address_book_free(&plane->book);
    poller_free(&context->member.poller);
    pthread_cond_destroy(&context->changed);
    pthread_mutex_destroy(&context->lock);
    free(plane);
}
