#include "transport/net/proxy/connection.h"

#include "base/system.h"
#include "control/sockets.h"
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum {
    CONNECT_POLL_NS = 100 * 1000,
    GRACE_NS = 1500 * 1000 * 1000, /* longer than the control plane takes to name a lost rank */
    BULK_BYTES = 32 * 1024,
};

void pump_open(struct pump *pump, struct pumps *all, const struct network_link *link) {
    const struct network_owner *owner = &all->owner;
    pump->all = all;
    pump->link = *link;
    /* A socket takes a slot long before it has left, so there only the receiver can tell. */
    if (link->sending != (all->carrier.table == &tcp_transport))
        pump->meter =
            bootstrap_find_meter(owner->peers, link->peer, link->sending, all->carrier.table->name);
    pump->ring = (comm_transport_ring_t){
        .sending = link->sending,
        .channel = link->channel,
        .device = carrier_device(&all->carrier, owner, link, 0),
        .socket = -1,
        .depth = link->size.depth,
        .slot_bytes = fifo_stride(link->size.slot_bytes, link->labelled),
        .slots = pump->slots,
        .payload = link->end.payload,
        .payload_dma_buf = link->payload_dma_buf,
        .payload_on_gpu = link->payload_on_gpu || link->payload_dma_buf >= 0,
        .payload_only = link->labelled,
    };
}

static void disconnect(struct pump *pump) {
    if (pump->transport_link) pump->all->carrier.table->destroy(pump->transport_link);
    pump->transport_link = NULL;
    socket_close(&pump->ring.socket);
}

void pump_close(struct pump *pump) {
    healing_end(&pump->healing);
    disconnect(pump);
}

/* ---- Connecting ---- */

/* The ranks of a host, and the channels of each, take the equal paths in turn. */
int pump_path(const struct pump *pump, unsigned attempt) {
    const struct network_owner *owner = &pump->all->owner;
    if (pump->all->carrier.kind != TRANSPORT_TCP) return BOOTSTRAP_ANY_PATH;
    unsigned count = bootstrap_count_paths(owner->peers, pump->link.peer),
             turn = attempt % (count + 1);
    if (turn == count) return BOOTSTRAP_ANY_PATH;
    return (int)((owner->plan->local_index[owner->rank] + pump->link.channel + turn) % count);
}

static void begin_swap(struct pump *pump, int socket) {
    pump->ring.socket = socket;
    pump->address_bytes_sent = pump->address_bytes_received = 0;
    pump->not_before_ns = 0;
    pump->state = PUMP_SWAPPING_ADDRESSES;
    if (pump->all->mender && pump->all->carrier.table->address_bytes) socket_watch_host(socket);
}

static comm_result_t create_link(struct pump *pump, int socket) {
    const struct carrier *carrier = &pump->all->carrier;
    begin_swap(pump, socket);
    if (pump->all->mender) pump_name_way(pump, pump->way);
    void *created = NULL;
    error_format("it gave no reason");
    COMM_TRY(carrier->table->create(&created, carrier->context, &pump->ring, pump->address));
    pump->transport_link = created;
    if (pump->link.loans) tcp_use_loans(created, pump->link.loans);
    return COMM_SUCCESS;
}

static comm_result_t take_socket(struct pump *pump) {
    int socket = -1;
    COMM_TRY(bootstrap_take_socket(pump->all->owner.peers, pump->link.peer, pump->link.channel,
                                   pump->link.sending, &socket));
    return socket < 0 ? COMM_SUCCESS : create_link(pump, socket);
}

static comm_result_t count_transfer(ssize_t transferred, size_t *total) {
    if (transferred > 0) *total += transferred;
    if (transferred > 0 || (transferred < 0 && (errno == EAGAIN || errno == EINTR)))
        return COMM_SUCCESS;
    if (transferred == 0) return error_set(COMM_ERROR_REMOTE, "it closed while connecting");
    error_format_errno("cannot swap addresses");
    return COMM_ERROR_REMOTE;
}

/* The receiving end answers only once it has connected, which tells the sender that it may send. */
static comm_result_t swap_addresses(struct pump *pump) {
    const comm_transport_t *table = pump->all->carrier.table;
    size_t bytes = table->address_bytes;
    size_t *sent = &pump->address_bytes_sent, *received = &pump->address_bytes_received;
    int socket = pump->ring.socket;
    if (*received < bytes) {
        COMM_TRY(count_transfer(recv(socket, pump->peer_address + *received, bytes - *received, 0),
                                received));
        if (*received == bytes) COMM_TRY(table->connect(pump->transport_link, pump->peer_address));
    }
    if (*sent < bytes && (pump->link.sending || *received == bytes))
        COMM_TRY(
            count_transfer(send(socket, pump->address + *sent, bytes - *sent, MSG_NOSIGNAL), sent));
    if (*sent < bytes || *received < bytes) return COMM_SUCCESS;
    comm_result_t established =
        table->establish ? table->establish(pump->transport_link) : COMM_SUCCESS;
    if (established != COMM_SUCCESS)
        return established == COMM_IN_PROGRESS ? COMM_SUCCESS : established;

    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = pump};
    if (pump->all->arrivals >= 0 && !pump->link.sending &&
        epoll_ctl(pump->all->arrivals, EPOLL_CTL_ADD, socket, &event) != 0)
        return error_from_errno("cannot watch its socket");
    if (pump->all->mender && pump->link.sending) socket_unwatch_host(socket);
    if (pump->all->mender && !pump->link.sending) socket_keep_beating(socket);
    pump->state = PUMP_RUNNING;
    return COMM_SUCCESS;
}

static comm_result_t advance_connection(struct pump *pump, bool *moved) {
    enum pump_state before = pump->state;
    pump->not_before_ns = system_now_ns() + CONNECT_POLL_NS;
    if (pump->state == PUMP_AWAITING_SOCKET) COMM_TRY(take_socket(pump));
    if (pump->state == PUMP_SWAPPING_ADDRESSES) COMM_TRY(swap_addresses(pump));
    *moved = pump->state != before;
    return COMM_SUCCESS;
}

/* ---- Moving slots ---- */

static void note_size(struct pump *pump, uint64_t bytes) {
    if (bytes >= BULK_BYTES && !pump->all->saw_bulk) pump->all->saw_bulk = true;
}

/* Of the slots from the pump's `done` up to this one. */
static void meter_slots(struct pump *pump, uint64_t done) {
    uint64_t bytes = 0;
    for (uint64_t slot = pump->done; slot < done; slot++)
        bytes += pump->slots[slot % pump->ring.depth].bytes;
    meter_count(pump->meter, bytes);
    if (!pump->timed_ns) return;
    int64_t now_ns = system_now_ns();
    if (bytes >= BULK_BYTES) meter_time(pump->meter, bytes, now_ns - pump->timed_ns);
    pump->timed_ns = done < pump->offered ? now_ns : 0;
}

static comm_result_t call_progress(struct pump *pump, uint64_t *done) {
    COMM_TRY(pump->all->carrier.table->progress(pump->transport_link, pump->offered, done));
    if (*done < pump->done || *done > pump->offered)
        return error_set(COMM_ERROR_INTERNAL, "the transport finished slots it was not offered");
    if (pump->meter && *done > pump->done) meter_slots(pump, *done);
    return COMM_SUCCESS;
}

static comm_result_t ship(struct pump *pump, bool *moved) {
    uint64_t done = pump->done;
    for (; fifo_has_room(done, pump->offered, pump->ring.depth); pump->offered++) {
        struct fifo_header header = fifo_load_header(pump->link.end.control, pump->offered);
        if (!fifo_has_arrived(header, pump->offered)) break;
        pump->slots[pump->offered % pump->ring.depth] = (comm_transport_slot_t){
            .bytes = fifo_stride(fifo_payload_bytes(header), pump->link.labelled),
            .label = {header.signature, header.envelope}};
        note_size(pump, fifo_payload_bytes(header));
        if (pump->meter && !pump->timed_ns && fifo_payload_bytes(header) >= BULK_BYTES)
            pump->timed_ns = system_now_ns();
        *moved = true;
    }
    if (done == pump->offered) return COMM_SUCCESS;
    COMM_TRY(call_progress(pump, &done));
    if (done == pump->done) return COMM_SUCCESS;
    __atomic_store_n(pump->link.end.credit, done, __ATOMIC_RELEASE);
    pump->done = done;
    *moved = true;
    return COMM_SUCCESS;
}

static uint64_t load_credit(const struct pump *pump) {
    return __atomic_load_n(pump->link.end.credit, __ATOMIC_ACQUIRE);
}

static comm_result_t publish(struct pump *pump, uint64_t number) {
    const comm_transport_slot_t *slot = &pump->slots[number % pump->ring.depth];
    struct fifo_header header = {slot->label[0], slot->label[1]};
    if (pump->link.labelled)
        header = fifo_seal(fifo_stamp(0, 0, 0), number, 0);
    else if (!fifo_has_arrived(header, number) || slot->bytes != fifo_payload_bytes(header) ||
             slot->bytes > pump->ring.slot_bytes)
        return error_set(COMM_ERROR_REMOTE, "a slot arrived damaged or out of order");
    note_size(pump, fifo_payload_bytes(header));
    fifo_store_header(pump->link.end.control, number, header);
    return COMM_SUCCESS;
}

static comm_result_t deliver(struct pump *pump, bool *moved) {
    uint64_t done = pump->done;
    pump->offered =
        pump->link.loans ? pump->link.loans->asked : load_credit(pump) + pump->ring.depth;
    if (done == pump->offered) return COMM_SUCCESS;
    pump->wanted = false; /* before looking, so that no later arrival is missed */
    if (pump->meter && !tcp_is_within_slot(pump->transport_link)) pump->timed_ns = system_now_ns();
    COMM_TRY(call_progress(pump, &done));
    for (uint64_t next = pump->done; next < done; next++) COMM_TRY(publish(pump, next));
    *moved = done > pump->done;
    if (!*moved) return COMM_SUCCESS;
    pump->done = done;
    /* The socket announces only new bytes, and more may be there already. */
    if (pump->all->arrivals >= 0) pump->wanted = true;
    return COMM_SUCCESS;
}

/* ---- Taking turns ---- */

void pump_lock(struct pump *pump) {
    for (int tries = 1; !pump_try_lock(pump); tries++)
        if (tries % 4096)
            system_relax();
        else
            sched_yield();
}

void pump_break(struct pump *pump, comm_result_t error) {
    pump->error = error == COMM_IN_PROGRESS ? COMM_ERROR_INTERNAL : error;
    snprintf(pump->error_text, sizeof pump->error_text, "%s", error_message());
    pump->not_before_ns = system_now_ns() + (error == COMM_ERROR_REMOTE ? GRACE_NS : 0);
    pump->state = PUMP_BROKEN;
}

comm_result_t pump_error(const struct pump *pump) {
    return error_set(pump->error, "the %s link %s rank %d failed: %s",
                     pump->all->carrier.table->name, pump->link.sending ? "to" : "from",
                     pump->link.peer, pump->error_text);
}

bool pump_retire_if_broken(struct pump *pump) {
    if (pump->state != PUMP_BROKEN) return false;
    if (!atomic_exchange(&pump->locked, true)) shutdown(pump->ring.socket, SHUT_RDWR);
    return true;
}

void pump_end_loans(struct pump *pump) {
    if (!pump->link.loans) return;
    pump_lock(pump);
    pump_break(pump, failure_result(pump->all->owner.failure));
    pump_unlock(pump);
}

/* While an end connects, any fault on the far side is worth another try. */
static void handle_error(struct pump *pump, comm_result_t error) {
    bool is_cut = error == COMM_ERROR_TIMEOUT ||
                  (error == COMM_ERROR_REMOTE && pump->state == PUMP_SWAPPING_ADDRESSES);
    if (!pump->all->mender || !is_cut || pump->state == PUMP_AWAITING_SOCKET) {
        pump_break(pump, error);
        return;
    }
    snprintf(pump->error_text, sizeof pump->error_text, "%s", error_message());
    pump->cuts++;
    pump_halt(pump);
    loop_wake(&pump->all->tender.member);
}

bool pump_take_turn(struct pump *pump) {
    bool moved = false;
    comm_result_t result = COMM_SUCCESS;
    if (pump->state == PUMP_BROKEN) {
        if (system_now_ns() >= pump->not_before_ns)
            failure_raise(pump->all->owner.failure, pump_error(pump));
    } else if (!pump_has_connected(pump)) {
        result = advance_connection(pump, &moved);
    } else if (pump->transport_link) {
        result = pump->link.sending ? ship(pump, &moved) : deliver(pump, &moved);
    }
    if (result != COMM_SUCCESS) handle_error(pump, result);
    return moved;
}

bool pump_has_unsent(const struct pump *pump) {
    if (!pump->link.sending) return false;
    /* If the credit moves meanwhile, the header may be a lap ahead and tells nothing. */
    for (;;) {
        uint64_t next = load_credit(pump);
        if (fifo_has_arrived(fifo_load_header(pump->link.end.control, next), next)) return true;
        if (load_credit(pump) == next) return false;
    }
}

/* ---- For healing ---- */

void pump_advance(struct pump *pump) {
    if (!pump_has_connected(pump)) pump_take_turn(pump);
}

uint64_t pump_halt(struct pump *pump) {
    uint64_t mark = 0;
    if (pump->state == PUMP_BROKEN) return mark;
    pump->state = PUMP_HALTED;
    comm_result_t result =
        pump->transport_link ? pump->all->mender->halt(pump->transport_link, &mark) : COMM_SUCCESS;
    if (result != COMM_SUCCESS) pump_break(pump, result);
    socket_reset(&pump->ring.socket);
    if (!pump->link.sending) pump_want(pump);
    return mark;
}

void pump_reopen(struct pump *pump, int socket, unsigned attempt, uint64_t mark) {
    const struct carrier *carrier = &pump->all->carrier;
    if (pump->state == PUMP_BROKEN) {
        socket_reset(&socket);
        return;
    }
    pump->ring.device = carrier_device(carrier, &pump->all->owner, &pump->link, attempt);
    begin_swap(pump, socket);
    comm_result_t result = pump->all->mender->reopen(&pump->transport_link, carrier->context,
                                                     &pump->ring, mark, pump->address);
    if (result != COMM_SUCCESS) handle_error(pump, result);
}

bool pump_owes(struct pump *pump) {
    const struct mender *mender = pump->all->mender;
    return mender && mender->owes && pump->link.sending && pump->transport_link &&
           mender->owes(pump->transport_link);
}

void pump_start_over(struct pump *pump, int socket) {
    disconnect(pump);
    comm_result_t result = create_link(pump, socket);
    if (result != COMM_SUCCESS) handle_error(pump, result);
    pump_want(pump);
}

void pump_name_way(const struct pump *pump, char way[BOOTSTRAP_PATH_NAME_BYTES]) {
    if (pump->all->carrier.kind == TRANSPORT_TCP)
        bootstrap_name_socket(pump->all->owner.peers, pump->ring.socket, way);
    else
        snprintf(way, BOOTSTRAP_PATH_NAME_BYTES, "%s",
                 carrier_name_device(&pump->all->carrier, &pump->ring));
}
