#include "transport/p2p.h"
#include "base/log.h"
#include "base/system.h"
#include "transport/probe.h"
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

/* An arena opens with a page for its struct probe_area. */
enum { PAGE_BYTES = 4096, PROBE_THREADS = 32 };
_Static_assert(sizeof(struct probe_area) <= PAGE_BYTES && (int)PROBE_PEERS == (int)FACTS_MAX_PEERS,
               "every peer has its words");

int p2p_visible_device(const uint8_t *uuid) {
    int count = 0;
    cuda.device_count(&count);
    for (int device = 0; device < count; device++) {
        uint8_t candidate[16];
        if (cuda.device_uuid(candidate, device) == CUDA_OK &&
            memcmp(candidate, uuid, sizeof candidate) == 0)
            return device;
    }
    return -1;
}

static bool may_access(const struct rank_facts *from, const struct rank_facts *to) {
    if (!gpu_attribute(from->device, CUDA_VIRTUAL_MEMORY)) return false;
    if (from->process != to->process && !gpu_attribute(from->device, CUDA_SHAREABLE_MEMORY))
        return false;
    int device = p2p_visible_device(to->uuid), possible = 0;
    if (device < 0 || device == from->device) return true;
    return cuda.device_can_access_peer(&possible, from->device, device) == CUDA_OK && possible;
}

uint64_t p2p_query_access(const struct rank_facts *facts, int nranks, int rank) {
    if (nranks > 1 && !gpu_attribute(facts[rank].device, CUDA_VIRTUAL_MEMORY))
        log_info(rank, "no peer access, as the GPU lacks CUDA's virtual memory management");
    uint64_t access = 0;
    for (int peer = 0, index = 0; peer < nranks && index < FACTS_MAX_PEERS; peer++)
        if (facts[peer].host == facts[rank].host)
            access |= (uint64_t)may_access(&facts[rank], &facts[peer]) << index++;
    return access;
}

static int own_index(const struct member *me) { return me->plan->domains.index[me->rank]; }

static int tracked_count(const struct member *me) {
    return local_count(me) < FACTS_MAX_PEERS ? local_count(me) : FACTS_MAX_PEERS;
}

static struct region *own_arena(const struct p2p *p2p, const struct member *me) {
    return own_index(me) < FACTS_MAX_PEERS ? p2p->arenas[own_index(me)] : NULL;
}

/* What a rank tells the others of its arena. */
struct arena_map {
    struct region_name name;
    uint32_t
        inbox_pages[FACTS_MAX_PEERS]; /* These offsets are by the sender's index on the host. */
};

static comm_result_t create_arena(struct p2p *p2p, const struct member *me, comm_stream_t stream,
                                  struct arena_map *map) {
    size_t bytes = PAGE_BYTES;
    for (int i = 0; i < tracked_count(me); i++) {
        if (!local_uses(me, local_rank(me, i), TRANSPORT_P2P)) continue;
        p2p->own_inboxes[i] = bytes;
        map->inbox_pages[i] = bytes / PAGE_BYTES;
        bytes += local_inbox_bytes(me, local_rank(me, i), false);
    }
    if (bytes == PAGE_BYTES) return COMM_SUCCESS;
    struct region **arena = &p2p->arenas[own_index(me)];
    COMM_TRY(region_create(arena, bytes, me->gpu->device));
    CUDA_TRY(fill_async, (*arena)->base, 0, bytes, stream);
    CUDA_TRY(fill_async, (*arena)->base, PROBE_BYTE, sizeof(uint64_t), stream);
    CUDA_TRY(stream_synchronize, stream);
    return local_offer(me, *arena, &map->name);
}

/* The arenas that CUDA has refused to map. */
struct refusals {
    uint64_t *masks; /* Each rank has a bit for each index on its host. */
    int peer;        /* This is the last peer that this rank could not map. */
    char reason[ERROR_MESSAGE_BYTES / 4];
};

/* A peer that CUDA refuses to map hears nothing from us, and so falls back with us. */
static comm_result_t map_and_probe(struct p2p *p2p, const struct member *me, comm_stream_t stream,
                                   const struct arena_map *maps, struct refusals *refusals) {
    for (int i = 0; i < tracked_count(me); i++) {
        int peer = local_rank(me, i);
        if (!local_uses(me, peer, TRANSPORT_P2P)) continue;
        comm_result_t result =
            local_open(me, peer, maps[peer].name, me->gpu->device, &p2p->arenas[i]);
        if (result == COMM_ERROR_CUDA) {
            log_info(me->rank, "cannot map the GPU memory of rank %d: %s", peer, error_message());
            refusals->masks[me->rank] |= 1ULL << i;
            refusals->peer = peer;
            snprintf(refusals->reason, sizeof refusals->reason, "%s", error_message());
            continue;
        }
        COMM_TRY(result);
        if (!p2p->arenas[i]) continue;
        p2p->keys[i] = maps[peer].name.key;
        p2p->peer_inboxes[i] = (size_t)maps[peer].inbox_pages[own_index(me)] * PAGE_BYTES;
        struct probe probe = {(struct probe_area *)p2p->arenas[own_index(me)]->base,
                              (struct probe_area *)p2p->arenas[i]->base, own_index(me), i};
        COMM_TRY(kernels_launch(me->kernels,
                                kernels_find(me->kernels, "probe")->functions[0][COMM_UINT8], 1,
                                PROBE_THREADS, &probe, stream));
    }
    return CUDA_CALL(stream_synchronize, stream);
}

/* The cause is in how the job was started, so one rank speaks for all, and only once. */
static void warn_of_refusals(const struct member *me, const struct refusals *refusals) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    int first = -1, count = 0;
    for (int rank = me->plan->nranks - 1; rank >= 0; rank--)
        if (refusals->masks[rank]) {
            first = rank;
            count++;
        }
    if (first != me->rank || atomic_flag_test_and_set(&has_warned)) return;
    bool is_hidden = p2p_visible_device(me->plan->facts[refusals->peer].uuid) < 0;
    log_warn(me->rank,
             "cannot map the GPU memory of rank %d: %s. %d of %d ranks have such a peer, and reach "
             "it through host memory, which is slower.%s",
             refusals->peer, refusals->reason, count, me->plan->nranks,
             is_hidden ? " Its GPU is hidden from this process: give every process all of the "
                         "host's GPUs, in CUDA_VISIBLE_DEVICES and in its container, and let it "
                         "choose one with cudaSetDevice."
                       : "");
}

static comm_result_t read_probes(const struct region *arena, const struct member *me,
                                 comm_stream_t stream, const uint64_t *refused,
                                 uint64_t *peer_access) {
    struct probe_area probes;
    CUDA_TRY(copy_async, &probes, arena->base, sizeof probes, stream);
    CUDA_TRY(stream_synchronize, stream);
    for (int i = 0; i < tracked_count(me); i++) {
        int peer = local_rank(me, i);
        if (!local_uses(me, peer, TRANSPORT_P2P) ||
            (probes.written[i] == PROBE_VALUE && probes.read[i] == PROBE_VALUE))
            continue;
        *peer_access &= ~(1ULL << i);
        if ((refused[me->rank] >> i | refused[peer] >> own_index(me)) & 1) continue;
        log_warn(
            me->rank,
            "a test transfer from the GPU of rank %d did not arrive%s, so the two will not use "
            "peer access. Check PCIe ACS and the IOMMU.",
            peer, probes.written[i] == PROBE_VALUE ? " when this rank read it" : "");
    }
    return COMM_SUCCESS;
}

/* The second gather also says that every rank's probes have run. */
static comm_result_t exchange_arenas(struct p2p *p2p, const struct member *me, comm_stream_t stream,
                                     struct arena_map *maps, struct refusals *refusals) {
    COMM_TRY(SYSTEM_ALLOCATE(refusals->masks, me->plan->nranks));
    COMM_TRY(create_arena(p2p, me, stream, &maps[me->rank]));
    COMM_TRY(bootstrap_all_gather(me->peers, maps, sizeof *maps));
    COMM_TRY(map_and_probe(p2p, me, stream, maps, refusals));
    COMM_TRY(bootstrap_all_gather(me->peers, refusals->masks, sizeof *refusals->masks));
    warn_of_refusals(me, refusals);
    return COMM_SUCCESS;
}

comm_result_t p2p_open(struct p2p *p2p, const struct member *me, comm_stream_t stream,
                       uint64_t *peer_access) {
    struct arena_map *maps;
    struct refusals refusals = {0};
    COMM_TRY(SYSTEM_ALLOCATE(maps, me->plan->nranks));
    comm_result_t result = exchange_arenas(p2p, me, stream, maps, &refusals);
    free(maps);
    const struct region *arena = own_arena(p2p, me);
    local_withdraw(me, arena);
    if (result == COMM_SUCCESS && arena)
        result = read_probes(arena, me, stream, refusals.masks, peer_access);
    free(refusals.masks);
    return result;
}

void p2p_close(struct p2p *p2p) {
    for (int i = 0; i < FACTS_MAX_PEERS; i++) region_release(p2p->arenas[i]);
    *p2p = (struct p2p){0};
}

size_t p2p_bytes(const struct p2p *p2p, const struct member *me) {
    return region_bytes(own_arena(p2p, me));
}

static bool is_imported(const struct p2p *p2p, const struct member *me, int index) {
    return p2p->arenas[index] && !local_is_in_process(me, local_rank(me, index));
}

void p2p_release_memory(struct p2p *p2p, const struct member *me) {
    region_release_memory(own_arena(p2p, me));
    for (int i = 0; i < tracked_count(me); i++)
        if (is_imported(p2p, me, i)) region_release_memory(p2p->arenas[i]);
}

comm_result_t p2p_restore_memory(struct p2p *p2p, const struct member *me, comm_stream_t stream) {
    struct region *arena = own_arena(p2p, me);
    if (!arena) return COMM_SUCCESS;
    COMM_TRY(region_restore_memory(arena));
    CUDA_TRY(fill_async, arena->base, 0, arena->bytes, stream);
    CUDA_TRY(stream_synchronize, stream);
    return local_offer(me, arena, &(struct region_name){0});
}

comm_result_t p2p_remap(struct p2p *p2p, const struct member *me) {
    for (int i = 0; i < tracked_count(me); i++) {
        if (!is_imported(p2p, me, i)) continue;
        int peer = local_rank(me, i);
        struct region_handle handle;
        bool is_offered;
        COMM_TRY(local_fetch(me, peer, p2p->keys[i], me->gpu->device, &handle, &is_offered));
        if (!is_offered)
            return error_set(COMM_ERROR_REMOTE, "rank %d failed while sharing memory", peer);
        COMM_TRY(region_restore_from(p2p->arenas[i], handle));
    }
    return COMM_SUCCESS;
}

void p2p_withdraw(const struct p2p *p2p, const struct member *me) {
    local_withdraw(me, own_arena(p2p, me));
}

struct fifo_end p2p_end(const struct p2p *p2p, const struct member *me, int peer, int channel,
                        bool sending) {
    int index = me->plan->domains.index[peer];
    return local_end(me, peer, p2p->arenas[own_index(me)]->base + p2p->own_inboxes[index],
                     p2p->arenas[index]->base + p2p->peer_inboxes[index], channel, sending);
}
