/* The host engine's state, and its links, which collectives and transfers share. */
#ifndef COMM_ENGINE_HOST_STATE_H
#define COMM_ENGINE_HOST_STATE_H

#include "engine/host/handshake.h"
#include "engine/task.h"

enum {
    HOST_CHANNELS = 2, /* A plan for host memory has one block, and so two channels. */
    HOST_TRANSFER_CHANNEL = HOST_CHANNELS,
    HOST_LINK_CHANNELS = HOST_CHANNELS + 1,
};

/* One direction of one channel of the running collective. */
struct pipeline {
    struct cursor at;
    struct host_ports *ports;
    struct fifo_header stamp;
    struct handshake handshake;
};

struct host_collectives {
    struct pipeline pipelines[HOST_CHANNELS * 2];
    int pipeline_count; /* It is zero between collectives. */
    int done;           /* This many of the list have finished. */
};

struct transfer_progress {
    uint64_t start; /* of the next piece */
    bool done;
    /* A link serves its transfers in order. So the unfinished ones form a list for each link, and
     * the first transfers of those lists form another. Both fields are indices, or -1. */
    int next_on_link, first_on_next_link;
};

struct host_transfers {
    struct transfer_progress *progress; /* one for each transfer of the list */
    int capacity, first_on_first_link;
    int done;              /* This many of the list have finished. */
    bool has_dependencies; /* Some receive writes what a send reads. */
};

struct host_one_sided {
    int puts_done, waits_done; /* Each goes through the whole list, and skips the other's calls. */
    uint64_t sent_bytes;       /* of the current put */
    int polled_peer;
    int moe_done; /* This too goes through the whole list. */
    bool moe_has_begun;
};

struct host_engine {
    struct engine base;
    struct host_link *links; /* see host_link_at */
    struct host_ports ports[MAX_ALGORITHMS][HOST_CHANNELS]
                           [2];                 /* The last index is the direction. */
    struct host_ports all_ranks[HOST_CHANNELS]; /* The handshake uses these links. */
    struct host_link stashes[HOST_CHANNELS];
    struct host_link **proxied_senders; /* the links on which collectives send over a network */
    int proxied_sender_count;
    bool has_spare_chain;
    uint32_t traced;                   /* the number of trace records so far */
    uint64_t sequences[HOST_CHANNELS]; /* the number of collectives that each channel has started */
    char *scratch;                     /* room for one piece of scaled input */
    struct host_moe *moe;              /* It is NULL before the first MoE operation. */
    pthread_mutex_t delivery_lock;     /* One thread at a time delivers puts. */

    /* The rest describes the list that is running. */
    const struct task_list *list;
    uint64_t sequence_before;
    struct host_collectives collectives;
    struct host_transfers transfers;
    struct host_one_sided one_sided;
    bool finished, wait_recorded;
    struct host_wait wait;
};

static inline struct host_link *host_link_at(const struct host_engine *engine, int peer,
                                             int channel, bool sending) {
    return &engine->links[((size_t)peer * HOST_LINK_CHANNELS + channel) * 2 + sending];
}

/* Does nothing if the link is already open. */
comm_result_t host_open_link(struct host_engine *engine, int peer, int channel, bool sending);

/* Opens all links that collectives use. */
comm_result_t host_open_collective_links(struct host_engine *engine);

/* Opens the links of the spare chain, once a norm has asked for them. */
comm_result_t host_open_spare_chain(struct host_engine *engine);

static inline void host_trace(struct host_engine *engine, enum trace_event event, bool is_transfer,
                              struct trace_subject subject) {
    trace_put(engine->base.view.trace, &engine->traced,
              (struct trace_record){.sequence = engine->sequences[0],
                                    .subject = subject,
                                    .waited_us = engine->wait.journal->waited_us,
                                    .event = event,
                                    .is_transfer = is_transfer});
}

static inline void host_trace_end(struct host_engine *engine, enum trace_event event,
                                  bool is_transfer) {
    if (engine->base.view.trace) host_trace(engine, event, is_transfer, (struct trace_subject){0});
}

#endif
