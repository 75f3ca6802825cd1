#include "transport/net/proxy/connection.h"

#include "base/system.h"
#include "control/socket/socket.h"
#include "transport/net/failover/failover_ops.h"
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    CONNECT_POLL_NS = 100 * 1000,
    ERROR_DELAY_NS = 1500 * 1000 * 1000, /* The control plane names a lost rank sooner than this. */
    BULK_BYTES = 32 * 1024,
};

void proxy_connection_open(struct proxy_connection *connection, struct proxy_context *context,
                           const struct network_link *link) {
    const struct backend *backend = &context->backend;
    connection->context = context;
    connection->link = *link;
    bool receiver_times = backend->ops->has_partial_slot != NULL;
    if (link->sending != receiver_times)
        connection->meter = bootstrap_find_meter(context->owner.peers, link->peer, link->sending,
                                                 backend->table->name);
    connection->ring = (comm_transport_ring_t){
        .sending = link->sending,
        .channel = link->channel,
        .device = backend_pick_device(backend, link, 0),
        .socket = -1,
        .depth = link->size.depth,
        .slot_bytes = fifo_stride(link->size.slot_bytes, link->labelled),
        .slots = connection->slots,
        .payload = link->end.payload,
        .payload_dma_buf = link->payload_dma_buf,
        .payload_on_gpu = link->payload_on_gpu || link->payload_dma_buf >= 0,
        .payload_only = link->labelled && backend->traits & COMM_TRANSPORT_PAYLOAD_ONLY,
    };
}

void proxy_connection_close(struct proxy_connection *connection) {
    if (connection->transport_link)
        connection->context->backend.table->destroy(connection->transport_link);
    connection->transport_link = NULL;
    socket_close(&connection->ring.socket);
}

/* ---- Connecting ---- */

static void begin_exchange(struct proxy_connection *connection, int socket) {
    connection->ring.socket = socket;
    connection->address_bytes_sent = connection->address_bytes_received = 0;
    connection->not_before_ns = 0;
    connection->state = PROXY_EXCHANGING_ADDRESSES;
    if (connection->context->failover_ops && connection->context->backend.table->address_bytes)
        socket_watch_host(socket);
}

static comm_result_t create_link(struct proxy_connection *connection, int socket) {
    const struct backend *backend = &connection->context->backend;
    begin_exchange(connection, socket);
    if (connection->context->failover_ops)
        connection->context->failover_ops->name_path(backend, &connection->ring, socket,
                                                     connection->path_name);
    void *created = NULL;
    error_format("it gave no reason");
    COMM_TRY(
        backend->table->create(&created, backend->context, &connection->ring, connection->address));
    connection->transport_link = created;
    if (connection->link.user_buffers)
        backend->ops->set_user_buffers(created, connection->link.user_buffers);
    return COMM_SUCCESS;
}

static comm_result_t take_socket(struct proxy_connection *connection) {
    int socket = -1;
    COMM_TRY(bootstrap_take_socket(connection->context->owner.peers, connection->link.peer,
                                   connection->link.channel, connection->link.sending, &socket));
    return socket < 0 ? COMM_SUCCESS : create_link(connection, socket);
}

static comm_result_t count_transfer(ssize_t transferred, size_t *total) {
    if (transferred > 0) *total += transferred;
    if (transferred > 0 || (transferred < 0 && (errno == EAGAIN || errno == EINTR)))
        return COMM_SUCCESS;
    if (transferred == 0) return error_set(COMM_ERROR_REMOTE, "it closed while connecting");
    error_format_errno("cannot swap addresses");
    return COMM_ERROR_REMOTE;
}

static void close_dma_buf(struct proxy_connection *connection) {
    int *owner = connection->link.dma_buf_owner;
    if (!owner || *owner < 0) return;
    close(*owner);
    *owner = connection->ring.payload_dma_buf = -1;
}

/* The receiving end answers only once it has connected, which tells the sender that it may send. */
static comm_result_t exchange_addresses(struct proxy_connection *connection) {
    const comm_transport_t *table = connection->context->backend.table;
    size_t bytes = table->address_bytes;
    size_t *sent = &connection->address_bytes_sent, *received = &connection->address_bytes_received;
    int socket = connection->ring.socket;
    if (*received < bytes) {
        COMM_TRY(count_transfer(
            recv(socket, connection->peer_address + *received, bytes - *received, 0), received));
        if (*received == bytes)
            COMM_TRY(table->connect(connection->transport_link, connection->peer_address));
    }
    if (*sent < bytes && (connection->link.sending || *received == bytes))
        COMM_TRY(count_transfer(
            send(socket, connection->address + *sent, bytes - *sent, MSG_NOSIGNAL), sent));
    if (*sent < bytes || *received < bytes) return COMM_SUCCESS;
    comm_result_t established =
        table->establish ? table->establish(connection->transport_link) : COMM_SUCCESS;
    if (established != COMM_SUCCESS)
        return established == COMM_IN_PROGRESS ? COMM_SUCCESS : established;

    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = connection};
    if (connection->context->socket_events >= 0 && !connection->link.sending &&
        epoll_ctl(connection->context->socket_events, EPOLL_CTL_ADD, socket, &event) != 0)
        return error_from_errno("cannot watch its socket");
    if (connection->context->failover_ops && connection->link.sending) socket_unwatch_host(socket);
    if (connection->context->failover_ops && !connection->link.sending) socket_keep_alive(socket);
    if (connection->context->backend.ops->registers_once) close_dma_buf(connection);
    connection->state = PROXY_RUNNING;
    return COMM_SUCCESS;
}

static comm_result_t advance_setup(struct proxy_connection *connection, bool *moved) {
    enum proxy_connection_state before = connection->state;
    connection->not_before_ns = system_now_ns() + CONNECT_POLL_NS;
    if (connection->state == PROXY_AWAITING_SOCKET) COMM_TRY(take_socket(connection));
    if (connection->state == PROXY_EXCHANGING_ADDRESSES) COMM_TRY(exchange_addresses(connection));
    *moved = connection->state != before;
    return COMM_SUCCESS;
}

/* ---- Moving slots ---- */

static void note_size(struct proxy_connection *connection, uint64_t bytes) {
    if (bytes >= BULK_BYTES && !connection->context->saw_bulk) connection->context->saw_bulk = true;
}

/* Counts and times the slots from the connection's `done` up to the new `done`. */
static void meter_slots(struct proxy_connection *connection, uint64_t done) {
    uint64_t bytes = 0;
    for (uint64_t slot = connection->done; slot < done; slot++)
        bytes += connection->slots[slot % connection->ring.depth].bytes;
    meter_count(connection->meter, bytes);
    if (!connection->timed_ns) return;
    int64_t now_ns = system_now_ns();
    if (bytes >= BULK_BYTES) meter_time(connection->meter, bytes, now_ns - connection->timed_ns);
    connection->timed_ns = done < connection->offered ? now_ns : 0;
}

static comm_result_t call_progress(struct proxy_connection *connection, uint64_t *done) {
    COMM_TRY(connection->context->backend.table->progress(connection->transport_link,
                                                          connection->offered, done));
    if (*done < connection->done || *done > connection->offered)
        return error_set(COMM_ERROR_INTERNAL, "the transport finished slots it was not offered");
    if (connection->meter && *done > connection->done) meter_slots(connection, *done);
    return COMM_SUCCESS;
}

static comm_result_t send_slots(struct proxy_connection *connection, bool *moved) {
    uint64_t done = connection->done;
    for (; fifo_has_room(done, connection->offered, connection->ring.depth);
         connection->offered++) {
        struct fifo_header header =
            fifo_load_header(connection->link.end.control, connection->offered);
        if (!fifo_has_arrived(header, connection->offered)) break;
        connection->slots[connection->offered % connection->ring.depth] = (comm_transport_slot_t){
            .bytes = fifo_stride(fifo_payload_bytes(header), connection->link.labelled),
            .label = {header.signature, header.envelope}};
        note_size(connection, fifo_payload_bytes(header));
        if (connection->meter && !connection->timed_ns && fifo_payload_bytes(header) >= BULK_BYTES)
            connection->timed_ns = system_now_ns();
        *moved = true;
    }
    if (done == connection->offered) return COMM_SUCCESS;
    COMM_TRY(call_progress(connection, &done));
    if (done == connection->done) return COMM_SUCCESS;
    __atomic_store_n(connection->link.end.credit, done, __ATOMIC_RELEASE);
    connection->done = done;
    *moved = true;
    return COMM_SUCCESS;
}

static uint64_t load_credit(const struct proxy_connection *connection) {
    return __atomic_load_n(connection->link.end.credit, __ATOMIC_ACQUIRE);
}

static comm_result_t publish(struct proxy_connection *connection, uint64_t number) {
    const comm_transport_slot_t *slot = &connection->slots[number % connection->ring.depth];
    struct fifo_header header = {slot->label[0], slot->label[1]};
    if (connection->ring.payload_only)
        header = fifo_seal(fifo_stamp(0, 0, 0), number, 0);
    else if (!fifo_has_arrived(header, number) ||
             slot->bytes != fifo_stride(fifo_payload_bytes(header), connection->link.labelled) ||
             slot->bytes > connection->ring.slot_bytes)
        return error_set(COMM_ERROR_REMOTE, "a slot arrived damaged or out of order");
    note_size(connection, fifo_payload_bytes(header));
    fifo_store_header(connection->link.end.control, number, header);
    return COMM_SUCCESS;
}

/* A kernel that polls a slot may return it while the transport is still at work on it. Its memory
 * is offered again only after both, so that a second copy, after a failover, cannot land on newer
 * data. */
static comm_result_t receive_slots(struct proxy_connection *connection, bool *moved) {
    uint64_t done = connection->done, credit = load_credit(connection);
    connection->offered = connection->link.user_buffers
                              ? connection->link.user_buffers->asked
                              : MIN(credit, done) + connection->ring.depth;
    if (done == connection->offered) return COMM_SUCCESS;
    connection->wants_data = false; /* Clearing it first misses no later arrival. */
    if (connection->meter &&
        !connection->context->backend.ops->has_partial_slot(connection->transport_link))
        connection->timed_ns = system_now_ns();
    COMM_TRY(call_progress(connection, &done));
    for (uint64_t next = connection->done; next < done; next++) COMM_TRY(publish(connection, next));
    *moved = done > connection->done;
    if (!*moved) return COMM_SUCCESS;
    connection->done = done;
    /* The socket announces only new bytes, and more may be there already. */
    if (connection->context->socket_events >= 0) connection->wants_data = true;
    return COMM_SUCCESS;
}

/* ---- Progress and errors ---- */

void proxy_connection_lock(struct proxy_connection *connection) {
    for (int tries = 1; !proxy_connection_try_lock(connection); tries++)
        if (tries % 4096)
            system_relax();
        else
            sched_yield();
}

void proxy_connection_fail(struct proxy_connection *connection, comm_result_t error) {
    connection->error = error == COMM_IN_PROGRESS ? COMM_ERROR_INTERNAL : error;
    snprintf(connection->error_text, sizeof connection->error_text, "%s", error_message());
    connection->not_before_ns = system_now_ns() + (error == COMM_ERROR_REMOTE ? ERROR_DELAY_NS : 0);
    connection->state = PROXY_FAILED;
}

comm_result_t proxy_connection_error(const struct proxy_connection *connection) {
    return error_set(connection->error, "the %s link %s rank %d failed: %s",
                     connection->context->backend.table->name,
                     connection->link.sending ? "to" : "from", connection->link.peer,
                     connection->error_text);
}

bool proxy_connection_retire_if_failed(struct proxy_connection *connection) {
    if (connection->state != PROXY_FAILED) return false;
    if (!atomic_exchange(&connection->locked, true)) shutdown(connection->ring.socket, SHUT_RDWR);
    return true;
}

void proxy_connection_release_user_buffers(struct proxy_connection *connection) {
    if (!connection->link.user_buffers) return;
    proxy_connection_lock(connection);
    proxy_connection_fail(connection, failure_result(connection->context->owner.failure));
    proxy_connection_unlock(connection);
}

/* While an end connects, any fault on the far side is worth another try. */
static void handle_error(struct proxy_connection *connection, comm_result_t error) {
    bool may_recover =
        error == COMM_ERROR_TIMEOUT ||
        (error == COMM_ERROR_REMOTE && connection->state == PROXY_EXCHANGING_ADDRESSES);
    if (!connection->context->failover_ops || !may_recover ||
        connection->state == PROXY_AWAITING_SOCKET) {
        proxy_connection_fail(connection, error);
        return;
    }
    snprintf(connection->error_text, sizeof connection->error_text, "%s", error_message());
    connection->fault_count++;
    proxy_connection_halt(connection);
    event_loop_wake(connection->context->failover_member);
}

bool proxy_connection_progress(struct proxy_connection *connection) {
    bool moved = false;
    comm_result_t result = COMM_SUCCESS;
    if (connection->state == PROXY_FAILED) {
        if (system_now_ns() >= connection->not_before_ns)
            failure_raise(connection->context->owner.failure, proxy_connection_error(connection));
    } else if (!proxy_connection_is_set_up(connection)) {
        result = advance_setup(connection, &moved);
    } else if (connection->transport_link) {
        result = connection->link.sending ? send_slots(connection, &moved)
                                          : receive_slots(connection, &moved);
    }
    if (result != COMM_SUCCESS) handle_error(connection, result);
    return moved;
}

bool proxy_connection_has_unsent(const struct proxy_connection *connection) {
    if (!connection->link.sending) return false;
    /* If the credit moves meanwhile, the header may be a lap ahead and tells nothing. */
    for (;;) {
        uint64_t next = load_credit(connection);
        if (fifo_has_arrived(fifo_load_header(connection->link.end.control, next), next))
            return true;
        if (load_credit(connection) == next) return false;
    }
}

bool proxy_connection_is_overtaken(const struct proxy_connection *connection) {
    return !connection->link.sending && connection->link.labelled &&
           load_credit(connection) > connection->done;
}

/* ---- For failover ---- */

void proxy_connection_progress_setup(struct proxy_connection *connection) {
    if (!proxy_connection_is_set_up(connection)) proxy_connection_progress(connection);
}

uint64_t proxy_connection_halt(struct proxy_connection *connection) {
    uint64_t resume_offset = 0;
    if (connection->state == PROXY_FAILED) return resume_offset;
    connection->state = PROXY_HALTED;
    comm_result_t result =
        connection->transport_link
            ? connection->context->failover_ops->halt(connection->transport_link, &resume_offset)
            : COMM_SUCCESS;
    if (result != COMM_SUCCESS) proxy_connection_fail(connection, result);
    socket_reset(&connection->ring.socket);
    if (!connection->link.sending) connection->wants_data = true;
    return resume_offset;
}

void proxy_connection_reopen(struct proxy_connection *connection, int socket, unsigned attempt,
                             uint64_t resume_offset) {
    const struct backend *backend = &connection->context->backend;
    if (connection->state == PROXY_FAILED) {
        socket_reset(&socket);
        return;
    }
    connection->ring.device = backend_pick_device(backend, &connection->link, attempt);
    begin_exchange(connection, socket);
    comm_result_t result = connection->context->failover_ops->reopen(
        &connection->transport_link, backend->context, &connection->ring, resume_offset,
        connection->address);
    if (result != COMM_SUCCESS) handle_error(connection, result);
}

bool proxy_connection_has_unacknowledged(struct proxy_connection *connection) {
    const struct failover_ops *ops = connection->context->failover_ops;
    return ops && ops->has_unacknowledged && connection->link.sending &&
           connection->transport_link && ops->has_unacknowledged(connection->transport_link);
}

void proxy_connection_replace_socket(struct proxy_connection *connection, int socket) {
    proxy_connection_close(connection);
    comm_result_t result = create_link(connection, socket);
    if (result != COMM_SUCCESS) handle_error(connection, result);
    connection->wants_data = true;
}
