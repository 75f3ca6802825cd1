#include "engine/host/transfers.h"
#include "base/system.h"
#include <string.h>

static bool move_piece(struct host_engine *engine, const struct transfer *transfer,
                       struct transfer_progress *progress) {
    struct host_link *link =
        host_link_at(engine, transfer->peer, HOST_TRANSFER_CHANNEL, transfer->sending);
    struct fifo_header stamp = fifo_stamp(transfer_signature(transfer), 0, 0);
    uint32_t bytes = piece_length(progress->start, transfer->bytes, transfer->piece_bytes);
    const struct transfer_progress *earlier =
        transfer->after < 0 ? NULL : &engine->transfers.progress[transfer->after];
    if (earlier && !earlier->done && earlier->start < progress->start + bytes) return false;
    if (transfer->peer == engine->base.view.rank) {
        if (bytes && transfer->output != transfer->input)
            memcpy(transfer->output + progress->start, transfer->input + progress->start, bytes);
    } else if (transfer->sending) {
        if (!host_link_has_room(link, &engine->wait, WAIT_SEND)) return false;
        const char *piece = bytes ? transfer->input + progress->start : NULL;
        if (bytes && (engine->transfers.has_dependencies ||
                      !host_link_use_user_buffer(link, piece, bytes, true)))
            memcpy(host_link_slot(link), piece, bytes);
        host_link_publish(link, stamp, bytes);
        if (link->network) network_offer(link->network, link->peer, link->channel);
    } else {
        char *piece = bytes ? transfer->output + progress->start : NULL;
        host_link_use_user_buffer(link, piece, bytes, false);
        if (!host_link_has_arrived(link, stamp, &engine->wait, WAIT_RECEIVE)) return false;
        if (bytes && host_link_received(link) != piece)
            memcpy(piece, host_link_received(link), bytes);
        host_link_release(link);
    }
    progress->start += transfer->piece_bytes;
    progress->done = !transfer_has_piece(transfer, progress->start);
    engine->transfers.done += progress->done;
    return true;
}

bool host_transfers_progress(struct host_engine *engine) {
    bool moved = false;
    for (int *first = &engine->transfers.first_on_first_link; *first >= 0;) {
        struct transfer_progress *progress = &engine->transfers.progress[*first];
        moved |= move_piece(engine, &engine->list->transfers[*first].transfer, progress);
        if (!progress->done) {
            first = &progress->first_on_next_link;
        } else if (progress->next_on_link >= 0) {
            *first = progress->next_on_link;
            engine->transfers.progress[*first].first_on_next_link = progress->first_on_next_link;
        } else {
            *first = progress->first_on_next_link;
        }
    }
    return moved;
}

/* The transfers of one peer stand together in the list. */
static void queue_transfers(struct host_engine *engine, const struct task_list *list) {
    int *end_of_links = &engine->transfers.first_on_first_link,
        latest[2] = {-1, -1}; /* by direction */
    *end_of_links = -1;
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        int before = latest[transfer->sending];
        latest[transfer->sending] = i;
        engine->transfers.progress[i] =
            (struct transfer_progress){.next_on_link = -1, .first_on_next_link = -1};
        if (before >= 0 && list->transfers[before].transfer.peer == transfer->peer) {
            engine->transfers.progress[before].next_on_link = i;
        } else {
            *end_of_links = i;
            end_of_links = &engine->transfers.progress[i].first_on_next_link;
        }
    }
}

comm_result_t host_transfers_prepare(struct host_engine *engine, const struct task_list *list) {
    if (list->transfer_count > engine->transfers.capacity) {
        free(engine->transfers.progress);
        engine->transfers.capacity = 0;
        COMM_TRY(SYSTEM_ALLOCATE(engine->transfers.progress, list->transfer_count));
        engine->transfers.capacity = list->transfer_count;
    }
    queue_transfers(engine, list);
    engine->transfers.has_dependencies = false;
    for (int i = 0; i < list->transfer_count; i++) {
        const struct transfer *transfer = &list->transfers[i].transfer;
        engine->transfers.has_dependencies |= transfer->after >= 0;
        if (transfer->peer != engine->base.view.rank)
            COMM_TRY(
                host_open_link(engine, transfer->peer, HOST_TRANSFER_CHANNEL, transfer->sending));
    }
    return COMM_SUCCESS;
}
