/* Both ends of a link over an NCCL plug-in, driven by one thread, with slots that are checked. */
#ifndef TESTS_TRANSPORT_NET_PLUGIN_PAIR_H
#define TESTS_TRANSPORT_NET_PLUGIN_PAIR_H

#include "strict_plugin.h"
#include "transport/net/nccl_plugin/transport.h"

enum { KIB = 1024, MOST_DEPTH = 16, RECEIVER = 0, SENDER = 1 };

/* One rank's transport. A test sets what it wants before `open_host`. */
struct host {
    struct nccl_owner owner;
    struct settings settings;
    struct failure failure;
    const comm_transport_t *table;
    void *context;
    unsigned traits;
    struct strict_counters *counters;
};

struct pair {
    struct host *host;
    struct end {
        comm_transport_ring_t ring;
        comm_transport_slot_t slots[MOST_DEPTH];
        _Alignas(16) char address[COMM_TRANSPORT_MAX_ADDRESS_BYTES];
        void *link;
        uint64_t offered, done;
    } ends[2];
};

void open_host(struct host *host);
void reopen_host(struct host *host);
void connect_sockets(struct pair *pair);
/* Any `payload_dma_buf` in the shape asks for one. */
void lay_out(struct pair *pair, struct host *host, comm_transport_ring_t shape);
comm_result_t create_ends(struct pair *pair);
comm_result_t establish(struct pair *pair);
void open_pair(struct pair *pair, struct host *host, comm_transport_ring_t shape);
void destroy_end(struct pair *pair, int which);
void close_pair(struct pair *pair, int first);
comm_result_t send_some(struct pair *pair, uint64_t goal);
comm_result_t receive_some(struct pair *pair);
comm_result_t stream_until(struct pair *pair, uint64_t goal);

#endif
