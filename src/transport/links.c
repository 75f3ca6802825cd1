#include "transport/links.h"
#include "base/system.h"
#include "transport/gpu_direct.h"
#include "transport/pxn.h"

uint64_t links_first_slot;

/* Adds up the payloads of the collectives' links to other hosts. */
static size_t count_proxied_bytes(const struct links *links) {
    const struct member *me = &links->me;
    size_t bytes = 0;
    for (int peer = 0; peer < me->plan->nranks; peer++)
        for (int end = 0; me->link_plan->sizes[peer] && links_are_proxied(links, peer) &&
                          end < 2 * me->plan->channels;
             end++)
            bytes += staging_bytes(&links->staging,
                                   link_plan_size(me->link_plan, peer, end / 2, end % 2));
    return bytes;
}

comm_result_t links_open(struct links *links, const struct settings *settings,
                         struct failure *failure, const struct journal *journal,
                         comm_stream_t stream) {
    const struct member *me = &links->me;
    if (me->plan->hosts.largest > 1) COMM_TRY(shm_attach(&links->shm, me));
    if (!me->plan->networked) return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(links->proxied, me->plan->nranks));
    struct network_owner owner = {me->peers, settings,         me->plan, failure,
                                  me->rank,  me->plan->on_gpu, me->gpu,  journal};
    COMM_TRY(network_open(&links->network, &owner));
    links->staging =
        (struct staging){.gpu = me->gpu,
                         .network = links->network,
                         .takes_user_buffers = network_takes_user_buffers(links->network)};
    if (!me->plan->on_gpu) return COMM_SUCCESS;
    links->placement = (struct placement){me->plan, links->network, .rank = me->rank};
    links->staging.placement = &links->placement;
    COMM_TRY(gpu_direct_decide(&links->staging.gpu_direct, &links->placement, me, links->network,
                               settings, stream));
    COMM_TRY(pxn_decide(&links->placement, links->staging.gpu_direct, me, links->network, settings,
                        stream));
    return staging_reserve(&links->staging, count_proxied_bytes(links));
}

static comm_result_t add_proxied(struct links *links, int peer, int channel, bool sending) {
    struct staged_link *added = NULL;
    comm_result_t result = staging_add(
        &links->staging, &added,
        (struct network_link){.peer = peer,
                              .channel = channel,
                              .sending = sending,
                              .size = link_plan_size(links->me.link_plan, peer, channel, sending)});
    if (result == COMM_SUCCESS) result = network_add_link(links->network, &added->link);
    if (result != COMM_SUCCESS) {
        staging_free_links(&links->staging, &added);
        return result;
    }
    added->next = links->proxied[peer];
    links->proxied[peer] = added;
    return COMM_SUCCESS;
}

static const struct staged_link *find_proxied(const struct links *links, int peer, int channel,
                                              bool sending) {
    const struct staged_link *proxied = links->proxied[peer];
    while (proxied && (proxied->link.channel != channel || proxied->link.sending != sending))
        proxied = proxied->next;
    return proxied;
}

struct user_buffers *links_user_buffers(const struct links *links, int peer, int channel,
                                        bool sending) {
    return links_are_proxied(links, peer)
               ? find_proxied(links, peer, channel, sending)->link.user_buffers
               : NULL;
}

static comm_result_t get_proxied(struct links *links, int peer, int channel, bool sending,
                                 struct fifo_end *end) {
    const struct staged_link *proxied = find_proxied(links, peer, channel, sending);
    if (!proxied) COMM_TRY(add_proxied(links, peer, channel, sending));
    *end = (proxied ? proxied : links->proxied[peer])->link.end;
    return COMM_SUCCESS;
}

bool links_are_labelled(const struct links *links, int peer) {
    return links_are_proxied(links, peer) && links->proxied[peer] &&
           links->proxied[peer]->link.labelled;
}

comm_result_t links_get(struct links *links, int peer, int channel, bool sending,
                        struct fifo_end *end) {
    const struct member *me = &links->me;
    switch (plan_transport(me->plan, me->rank, peer)) {
    case TRANSPORT_P2P: *end = p2p_end(&links->p2p, me, peer, channel, sending); break;
    case TRANSPORT_SHM: return shm_end(&links->shm, me, peer, channel, sending, end);
    default: return get_proxied(links, peer, channel, sending, end);
    }
    return COMM_SUCCESS;
}

size_t links_gpu_bytes(const struct links *links) {
    return p2p_bytes(&links->p2p, &links->me) + region_bytes(links->nvls.memory) +
           links->staging.gpu_bytes;
}

void links_halt(struct links *links) {
    if (links->network) network_halt(links->network);
}

/* A NIC holds on to memory for as long as that is registered, so the connections go first. */
void links_release_memory(struct links *links) {
    if (links->network) network_drop_links(links->network);
    for (int peer = 0; links->network && peer < links->me.plan->nranks; peer++)
        staging_release_memory(&links->staging, links->proxied[peer]);
    p2p_withdraw(&links->p2p, &links->me);
    p2p_release_memory(&links->p2p, &links->me);
    nvls_release_memory(&links->nvls);
}

comm_result_t links_restore_memory(struct links *links, comm_stream_t stream) {
    for (int peer = 0; links->network && peer < links->me.plan->nranks; peer++)
        COMM_TRY(staging_restore_memory(&links->staging, links->proxied[peer]));
    return p2p_restore_memory(&links->p2p, &links->me, stream);
}

comm_result_t links_remap(struct links *links) { return p2p_remap(&links->p2p, &links->me); }

comm_result_t links_restart(struct links *links) {
    p2p_withdraw(&links->p2p, &links->me);
    if (!links->network) return COMM_SUCCESS;
    COMM_TRY(network_restart(links->network));
    for (int peer = 0; peer < links->me.plan->nranks; peer++)
        for (const struct staged_link *staged = links->proxied[peer]; staged; staged = staged->next)
            COMM_TRY(network_add_link(links->network, &staged->link));
    return COMM_SUCCESS;
}

void links_disconnect(struct links *links) {
    if (!links->network) return;
    network_disconnect(links->network);
    links->disconnected = links->network;
    links->network = NULL;
}

void links_close(struct links *links) {
    network_close(links->disconnected);
    for (int peer = 0; links->proxied && peer < links->me.plan->nranks; peer++)
        staging_free_links(&links->staging, &links->proxied[peer]);
    staging_close(&links->staging);
    free(links->proxied);
    shm_detach(&links->shm, links->me.gpu);
    nvls_close(&links->nvls);
    p2p_close(&links->p2p);
}
