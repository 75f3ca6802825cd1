/* A transport plug-in that sends each slot over the link's socket with a checksum, and so catches
 * a network that damages data behind TCP's back.
 *
 *   cc -shared -fPIC -O2 checksum_transport.c -o checksum_transport.so
 *   COMM_TRANSPORT_PLUGIN=./checksum_transport.so ./program */
#include <comm_transport.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum part { PART_DESCRIPTOR, PART_PAYLOAD, PART_CHECKSUM, PART_COUNT };

struct link {
    const comm_transport_options_t *options;
    const comm_transport_ring_t *ring;
    enum part part; /* how far the current slot has come */
    size_t offset;
    uint64_t checksum;
};

static comm_result_t fail(const struct link *link, const char *cause) {
    link->options->explain("%s", cause);
    return COMM_ERROR_REMOTE;
}

/* FNV-1a. */
static uint64_t checksum_of(const char *bytes, size_t count) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < count; i++) hash = (hash ^ (unsigned char)bytes[i]) * 0x100000001b3;
    return hash;
}

/* Moves what the socket will take of the current part, and says whether that part is complete. */
static comm_result_t transfer(struct link *link, char *start, size_t bytes, bool *complete) {
    int socket = link->ring->socket, more = link->part == PART_CHECKSUM ? 0 : MSG_MORE;
    while (link->offset < bytes) {
        char *next = start + link->offset;
        ssize_t moved = link->ring->sending
                            ? send(socket, next, bytes - link->offset, MSG_NOSIGNAL | more)
                            : recv(socket, next, bytes - link->offset, 0);
        if (moved < 0 && errno != EAGAIN && errno != EINTR) return fail(link, strerror(errno));
        if (moved == 0 && (link->part != PART_DESCRIPTOR || link->offset > 0))
            return fail(link, "it closed in the middle of a slot");
        if (moved <= 0) return COMM_SUCCESS;
        link->offset += (size_t)moved;
    }
    link->offset = 0;
    *complete = true;
    return COMM_SUCCESS;
}

static comm_result_t progress(void *opaque, uint64_t offered, uint64_t *done) {
    struct link *link = opaque;
    const comm_transport_ring_t *ring = link->ring;
    while (*done < offered) {
        comm_transport_slot_t *slot = &ring->slots[*done % ring->depth];
        char *payload = ring->payload + *done % ring->depth * ring->slot_bytes;
        char *starts[] = {(char *)slot, payload, (char *)&link->checksum};
        size_t lengths[] = {sizeof *slot, slot->bytes, sizeof link->checksum};
        bool complete = false;
        comm_result_t result = transfer(link, starts[link->part], lengths[link->part], &complete);
        if (!complete) return result;

        if (slot->bytes > ring->slot_bytes) return fail(link, "a slot is too long");
        if (link->part == PART_PAYLOAD && ring->sending)
            link->checksum = checksum_of(payload, slot->bytes);
        if (link->part == PART_CHECKSUM) {
            if (!ring->sending && link->checksum != checksum_of(payload, slot->bytes))
                return fail(link, "a slot arrived with the wrong checksum");
            ++*done;
        }
        link->part = (link->part + 1) % PART_COUNT;
    }
    return COMM_SUCCESS;
}

/* The socket is all that the two ends need, so they have no address and never `connect`. */
static comm_result_t create(void **created, void *context, const comm_transport_ring_t *ring,
                            void *address) {
    (void)address;
    const comm_transport_options_t *options = context;
    const int on = 1, seconds = 2; /* probes find a dead path, with Linux's nine tries, in 20 s */
    struct link *link = calloc(1, sizeof *link);
    if (!link || setsockopt(ring->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) ||
        setsockopt(ring->socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on) ||
        setsockopt(ring->socket, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds) ||
        setsockopt(ring->socket, IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof seconds)) {
        options->explain("cannot set up a link: %s", strerror(errno));
        free(link);
        return COMM_ERROR_SYSTEM;
    }
    *link = (struct link){.options = options, .ring = ring};
    *created = link;
    return COMM_SUCCESS;
}

static comm_result_t open_transport(void **context, const comm_transport_options_t *options,
                                    unsigned *traits) {
    *context = (void *)options;
    *traits = COMM_TRANSPORT_ON_SOCKET;
    return COMM_SUCCESS;
}

const comm_transport_t comm_transport_plugin = {
    .version = COMM_TRANSPORT_VERSION,
    .name = "checksum",
    .open = open_transport,
    .create = create,
    .progress = progress,
    .destroy = free,
};
