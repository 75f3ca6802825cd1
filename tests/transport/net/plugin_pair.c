#include "plugin_pair.h"

#include "support/fault.h"
#include "support/rig.h"
#include "transport/net/nccl_plugin/search.h"
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

void open_host(struct host *host) {
    RIG_OK(settings_load(&host->settings));
    struct nccl_owner *owner = &host->owner;
    owner->settings = &host->settings;
    owner->failure = &host->failure;
    RIG_OK(nccl_search(&owner->plugin, owner->settings, &owner->gpu, 0));
    RIG_OK(nccl_transport_open(&host->table, &host->context, &host->traits, owner));
}

void reopen_host(struct host *host) {
    host->table->close(host->context);
    open_host(host);
}

void connect_sockets(struct pair *pair) {
    int listener, port = reserve_port(&listener);
    CHECK(listen(listener, 1) == 0);
    pair->ends[SENDER].ring.socket = connect_to_loopback(port);
    pair->ends[RECEIVER].ring.socket = accept(listener, NULL, NULL);
    close(listener);
    for (int i = 0; i < 2; i++) CHECK(fcntl(pair->ends[i].ring.socket, F_SETFL, O_NONBLOCK) == 0);
}

void lay_out(struct pair *pair, struct host *host, comm_transport_ring_t shape) {
    *pair = (struct pair){.host = host};
    size_t bytes = (size_t)shape.depth * shape.slot_bytes;
    for (int i = 0; i < 2; i++) {
        struct end *end = &pair->ends[i];
        end->ring = shape;
        end->ring.sending = i == SENDER;
        end->ring.slots = end->slots;
        end->ring.payload = calloc(1, bytes);
        end->ring.payload_dma_buf = shape.payload_dma_buf ? memfd_create("ring", 0) : -1;
        CHECK(!shape.payload_dma_buf || ftruncate(end->ring.payload_dma_buf, (off_t)bytes) == 0);
    }
    connect_sockets(pair);
}

comm_result_t create_ends(struct pair *pair) {
    const struct host *host = pair->host;
    for (struct end *end = pair->ends; end < pair->ends + 2; end++)
        COMM_TRY(host->table->create(&end->link, host->context, &end->ring, end->address));
    for (int i = 0; i < 2; i++)
        COMM_TRY(host->table->connect(pair->ends[i].link, pair->ends[!i].address));
    return COMM_SUCCESS;
}

comm_result_t establish(struct pair *pair) {
    COMM_TRY(create_ends(pair));
    comm_result_t results[2] = {COMM_IN_PROGRESS, COMM_IN_PROGRESS};
    for (int i = 0; results[0] != COMM_SUCCESS || results[1] != COMM_SUCCESS; i = !i) {
        if (results[i] != COMM_SUCCESS)
            results[i] = pair->host->table->establish(pair->ends[i].link);
        if (results[i] != COMM_IN_PROGRESS) COMM_TRY(results[i]);
    }
    return COMM_SUCCESS;
}

void open_pair(struct pair *pair, struct host *host, comm_transport_ring_t shape) {
    lay_out(pair, host, shape);
    RIG_OK(establish(pair));
}

void destroy_end(struct pair *pair, int which) {
    struct end *end = &pair->ends[which];
    if (!end->ring.payload) return;
    if (end->link) pair->host->table->destroy(end->link);
    close(end->ring.socket);
    if (end->ring.payload_dma_buf >= 0) close(end->ring.payload_dma_buf);
    free(end->ring.payload);
    end->ring.payload = NULL;
}

void close_pair(struct pair *pair, int first) {
    destroy_end(pair, first);
    destroy_end(pair, !first);
}

static comm_transport_slot_t descriptor_of(const struct end *end, uint64_t slot) {
    uint32_t full = end->ring.slot_bytes, lengths[] = {full, 1, 0, full - 1, 24, full / 2, full};
    return (comm_transport_slot_t){lengths[slot % COUNT_OF(lengths)], {slot * 77 + 5, ~slot}};
}

static char *payload_of(const struct end *end, uint64_t slot) {
    return end->ring.payload + slot % end->ring.depth * end->ring.slot_bytes;
}

comm_result_t send_some(struct pair *pair, uint64_t goal) {
    struct end *end = &pair->ends[SENDER];
    for (; end->offered < goal && end->offered < end->done + end->ring.depth; end->offered++) {
        comm_transport_slot_t slot = descriptor_of(end, end->offered);
        end->slots[end->offered % end->ring.depth] = slot;
        memset(payload_of(end, end->offered), (char)(end->offered + 1), slot.bytes);
    }
    if (end->done == end->offered) return COMM_SUCCESS;
    return pair->host->table->progress(end->link, end->offered, &end->done);
}

comm_result_t receive_some(struct pair *pair) {
    struct end *end = &pair->ends[RECEIVER];
    uint64_t slot = end->done;
    COMM_TRY(pair->host->table->progress(end->link, slot + end->ring.depth, &end->done));
    bool described = !end->ring.payload_only || !pair->ends[SENDER].ring.payload_only;
    for (; slot < end->done; slot++) {
        comm_transport_slot_t expected = descriptor_of(end, slot);
        const char *payload = payload_of(end, slot);
        CHECK(!described ||
              !memcmp(&end->slots[slot % end->ring.depth], &expected, sizeof expected));
        CHECK_THAT(expected.bytes == 0 || (*payload == (char)(slot + 1) &&
                                           !memcmp(payload, payload + 1, expected.bytes - 1)),
                   "wrong payload in slot %lu", slot);
    }
    return COMM_SUCCESS;
}

comm_result_t stream_until(struct pair *pair, uint64_t goal) {
    while (pair->ends[SENDER].done < goal || pair->ends[RECEIVER].done < goal) {
        COMM_TRY(send_some(pair, goal));
        COMM_TRY(receive_some(pair));
    }
    return COMM_SUCCESS;
}
