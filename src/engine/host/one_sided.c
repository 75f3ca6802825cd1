#include "engine/host/one_sided.h"
#include "engine/host/device_hardware.h"

#include "comm/device_fifo.h"

static bool deliver_from(struct host_engine *engine, int peer) {
    const struct rank_view *view = &engine->base.view;
    const struct one_sided *one_sided = &view->windows->one_sided;
    if (!one_sided->fifos.ends[peer][false].control) return false;
    network_expect(view->links->network, peer, MESSAGE_CHANNEL);
    if (pthread_mutex_trylock(&engine->delivery_lock) != 0) return false;
    bool moved = false;
    for (uint64_t slot; comm_fifo_take(&one_sided->state.peers[peer].incoming, &slot); moved = true)
        comm_fifo_deliver(ONE_THREAD, &one_sided->state, peer, slot);
    pthread_mutex_unlock(&engine->delivery_lock);
    return moved;
}

bool host_engine_deliver(struct engine *base) {
    bool moved = network_progress(base->view.links->network);
    for (int peer = 0; peer < base->view.nranks; peer++)
        moved |= deliver_from((struct host_engine *)base, peer);
    return network_progress(base->view.links->network) || moved;
}

bool host_engine_is_idle(struct engine *base) {
    pthread_mutex_t *delivery_lock = &((struct host_engine *)base)->delivery_lock;
    if (pthread_mutex_trylock(delivery_lock) != 0) return false;
    pthread_mutex_unlock(delivery_lock);
    return true;
}

/* The peer may itself be waiting for another rank's put to this one, so those get turns too. */
bool host_wait_for(struct host_engine *engine, int peer) {
    engine->wait.peers[WAIT_SIGNAL] = peer;
    engine->one_sided.polled_peer =
        wrap(engine->one_sided.polled_peer + 1, engine->base.view.nranks);
    bool moved = deliver_from(engine, peer);
    return deliver_from(engine, engine->one_sided.polled_peer) || moved;
}

static void put_mapped(const struct rank_view *view, const struct one_sided_call *call) {
    if (call->bytes)
        memmove(windows_peer_pointer(view->windows, call->window, call->peer) + call->offset,
                call->source, call->bytes);
    if (call->signal != COMM_NO_SIGNAL)
        comm_signal_mapped(&view->windows->one_sided.state, view->rank, call->peer,
                           view->plan->domains.index[call->peer], call->signal);
}

/* A slot that does not leave at once is left to the network's own thread, since the peer need not
 * come. */
bool host_put_part(struct host_engine *engine, int peer, struct comm_message whole,
                   const char *source, bool *is_done) {
    struct network *network = engine->base.view.links->network;
    struct comm_fifo *fifo = &engine->base.view.windows->one_sided.state.peers[peer].outgoing;
    uint64_t *sent = &engine->one_sided.sent_bytes;
    *is_done = false;
    if (comm_load_acquire(fifo->credit) < comm_fifo_needed_credit(fifo->next))
        return host_wait_for(engine, peer);
    struct comm_message part = comm_message_part(fifo, whole, *sent);
    comm_fifo_send(ONE_THREAD, fifo, fifo->next++, part, part.bytes ? source + *sent : NULL);
    network_offer(network, peer, MESSAGE_CHANNEL);
    *sent += part.bytes;
    if (*sent < whole.bytes) return true;
    *sent = 0;
    *is_done = true;
    network_progress(network);
    if (comm_load_acquire(fifo->credit) != fifo->next) network_hand_over(network);
    return true;
}

bool host_puts_progress(struct host_engine *engine) {
    const struct rank_view *view = &engine->base.view;
    bool moved = false;
    for (int *done = &engine->one_sided.puts_done; *done < engine->list->one_sided_count; ++*done) {
        const struct one_sided_call *call = &engine->list->one_sided[*done].one_sided;
        if (call->wait_count > 0) continue;
        struct comm_message whole = {call->bytes ? call->window->id : 0, call->offset, call->bytes,
                                     call->signal + 1};
        bool is_done = view->windows->one_sided.state.peers[call->peer].place >= 0;
        if (is_done) put_mapped(view, call);
        moved |= is_done || host_put_part(engine, call->peer, whole, call->source, &is_done);
        if (!is_done) break;
    }
    return moved;
}

bool host_waits_progress(struct host_engine *engine) {
    const struct comm_one_sided *state = &engine->base.view.windows->one_sided.state;
    bool moved = false;
    for (int *done = &engine->one_sided.waits_done; *done < engine->list->one_sided_count;
         ++*done) {
        const struct one_sided_call *call = &engine->list->one_sided[*done].one_sided;
        if (call->wait_count == 0) continue;
        uint64_t index = comm_counter_index(call->peer, call->signal);
        if (comm_load_acquire(&state->arrived[index]) < state->awaited[index] + call->wait_count)
            return host_wait_for(engine, call->peer) || moved;
        state->awaited[index] += call->wait_count;
        moved = true;
    }
    return moved;
}
