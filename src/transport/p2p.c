#include "transport/p2p.h"
#include "base/log.h"
#include "base/system.h"
#include "transport/probe.h"
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { PAGE_BYTES = 4096, PROBE_THREADS = 32 };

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

static struct region *own_arena(const struct p2p *p2p, const struct member *me) {
    return p2p->peers ? p2p->peers[own_index(me)].arena : NULL;
}

/* An arena opens with a beacon, and then the words for each peer's test transfer. */
static size_t probe_offset(int index) {
    return sizeof(uint64_t) + index * sizeof(struct probe_words);
}

/* What a rank tells the others of its arena. */
struct arena_map {
    struct region_name name; /* Its key is zero if the arena cannot be shared. */
    uint64_t inboxes[];      /* These offsets are by the sender's index in the domain. */
};

/* What the ranks gather as they open. */
struct opening {
    struct p2p *p2p;
    const struct member *me;
    comm_stream_t stream;
    char *maps;
    bool *refusals;   /* Each rank tells, by index in its domain, whose arenas it has not mapped. */
    int refused_peer; /* This is the last peer that CUDA has refused this rank. */
    char reason[ERROR_MESSAGE_BYTES / 4];
};

static size_t map_bytes(const struct plan *plan) {
    return sizeof(struct arena_map) + plan->domains.largest * sizeof(uint64_t);
}

static struct arena_map *map_of(const struct opening *opening, int rank) {
    return (struct arena_map *)(opening->maps + rank * map_bytes(opening->me->plan));
}

static bool *refusals_of(const struct opening *opening, int rank) {
    return opening->refusals + (size_t)rank * opening->me->plan->domains.largest;
}

#define SET_FABRIC_FAULT(p2p, ...)                                                                 \
    snprintf((p2p)->fabric_fault, sizeof(p2p)->fabric_fault, __VA_ARGS__)

static comm_result_t create_arena(const struct opening *opening) {
    struct p2p *p2p = opening->p2p;
    const struct member *me = opening->me;
    struct arena_map *map = map_of(opening, me->rank);
    size_t probes_bytes = roundup(probe_offset(p2p->count), PAGE_BYTES), bytes = probes_bytes;
    for (int i = 0; i < p2p->count; i++) {
        if (!local_uses(me, domain_rank(me, i), TRANSPORT_P2P)) continue;
        p2p->peers[i].own_inbox = map->inboxes[i] = bytes;
        bytes += local_inbox_bytes(me, domain_rank(me, i), false);
    }
    if (bytes == probes_bytes) return COMM_SUCCESS;
    struct region **arena = &p2p->peers[own_index(me)].arena;
    COMM_TRY(local_create(me, bytes, arena));
    CUDA_TRY(fill_async, (*arena)->base, 0, bytes, opening->stream);
    CUDA_TRY(fill_async, (*arena)->base, PROBE_BYTE, sizeof(uint64_t), opening->stream);
    CUDA_TRY(stream_synchronize, opening->stream);
    comm_result_t result = local_offer(me, *arena, &map->name);
    if (result != COMM_ERROR_CUDA || !plan_uses_mnnvl(me->plan, me->rank)) return result;
    SET_FABRIC_FAULT(p2p, "%.255s", error_message());
    map->name.key = 0;
    return COMM_SUCCESS;
}

static comm_result_t map_and_probe(struct opening *opening, int index) {
    const struct member *me = opening->me;
    int rank = domain_rank(me, index);
    const struct arena_map *map = map_of(opening, rank);
    struct p2p_peer *peer = &opening->p2p->peers[index];
    bool *is_refused = &refusals_of(opening, me->rank)[index];
    *is_refused = !map->name.key || *opening->p2p->fabric_fault;
    if (*is_refused) return COMM_SUCCESS;
    comm_result_t result = local_open(me, rank, map->name, me->gpu->device, &peer->arena);
    *is_refused = result == COMM_ERROR_CUDA;
    if (*is_refused) {
        log_info(me->rank, "cannot map the GPU memory of rank %d: %s", rank, error_message());
        opening->refused_peer = rank;
        snprintf(opening->reason, sizeof opening->reason, "%s", error_message());
        if (plan_uses_mnnvl(me->plan, me->rank))
            SET_FABRIC_FAULT(
                opening->p2p,
                "it cannot map the memory of rank %d: %.112s. Check that both have the "
                "same IMEX channel, and the daemons with `nvidia-imex-ctl -N`",
                rank, opening->reason);
        return COMM_SUCCESS;
    }
    if (!peer->arena) return result;
    peer->key = map->name.key;
    peer->peer_inbox = map->inboxes[own_index(me)];
    char *own = own_arena(opening->p2p, me)->base, *theirs = peer->arena->base;
    struct probe probe = {(uint64_t *)theirs, (struct probe_words *)(own + probe_offset(index)),
                          (struct probe_words *)(theirs + probe_offset(own_index(me)))};
    return kernels_launch(me->kernels, kernels_find(me->kernels, "probe")->functions[0][COMM_UINT8],
                          1, PROBE_THREADS, &probe, opening->stream);
}

/* The cause is in how the job was started, so one rank speaks for all, and only once. */
static void warn_of_refusals(const struct opening *opening) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    const struct member *me = opening->me;
    int first = -1, count = 0;
    for (int rank = me->plan->nranks - 1; rank >= 0; rank--)
        if (!plan_uses_mnnvl(me->plan, rank) &&
            memchr(refusals_of(opening, rank), true, me->plan->domains.largest)) {
            first = rank;
            count++;
        }
    if (first != me->rank || atomic_flag_test_and_set(&has_warned)) return;
    bool is_hidden = p2p_visible_device(me->plan->facts[opening->refused_peer].uuid) < 0;
    log_warn(me->rank,
             "cannot map the GPU memory of rank %d: %s. %d of %d ranks have such a peer, and reach "
             "it through host memory, which is slower.%s",
             opening->refused_peer, opening->reason, count, me->plan->nranks,
             is_hidden ? " Its GPU is hidden from this process: give every process all of the "
                         "host's GPUs, in CUDA_VISIBLE_DEVICES and in its container, and let it "
                         "choose one with cudaSetDevice."
                       : "");
}

/* A peer that CUDA refuses to map hears nothing from us, and so falls back with us. */
static void judge_probe(const struct opening *opening, int index, struct probe_words words,
                        uint64_t *peer_access) {
    const struct member *me = opening->me;
    int peer = domain_rank(me, index);
    if (!local_uses(me, peer, TRANSPORT_P2P) ||
        (words.written == PROBE_VALUE && words.read == PROBE_VALUE))
        return;
    bool uses_fabric = plan_uses_mnnvl(me->plan, me->rank);
    if (!uses_fabric) *peer_access &= ~(1ULL << index);
    if (refusals_of(opening, me->rank)[index] || refusals_of(opening, peer)[own_index(me)]) return;
    const char *when = words.written == PROBE_VALUE ? " when this rank read it" : "";
    if (!uses_fabric)
        log_warn(
            me->rank,
            "a test transfer from the GPU of rank %d did not arrive%s, so the two will not use "
            "peer access. Check PCIe ACS and the IOMMU.",
            peer, when);
    else if (!*opening->p2p->fabric_fault)
        SET_FABRIC_FAULT(
            opening->p2p,
            "a test transfer from the GPU of rank %d did not arrive%s. Check `nvidia-smi "
            "nvlink --status` on both hosts, and the NVLink switches",
            peer, when);
}

static comm_result_t read_probes(const struct opening *opening, uint64_t *peer_access) {
    const struct region *arena = own_arena(opening->p2p, opening->me);
    if (!arena) return COMM_SUCCESS;
    int count = opening->p2p->count;
    struct probe_words *words;
    COMM_TRY(SYSTEM_ALLOCATE(words, count));
    comm_result_t result = CUDA_CALL(copy_async, words, arena->base + probe_offset(0),
                                     count * sizeof *words, opening->stream);
    if (result == COMM_SUCCESS) result = CUDA_CALL(stream_synchronize, opening->stream);
    for (int i = 0; i < count && result == COMM_SUCCESS; i++)
        judge_probe(opening, i, words[i], peer_access);
    free(words);
    return result;
}

/* The second gather also says that every rank's probes have run. */
static comm_result_t exchange_arenas(struct opening *opening) {
    const struct member *me = opening->me;
    size_t nranks = me->plan->nranks, largest = me->plan->domains.largest;
    COMM_TRY(SYSTEM_ALLOCATE(opening->maps, nranks * map_bytes(me->plan)));
    COMM_TRY(SYSTEM_ALLOCATE(opening->refusals, nranks * largest));
    COMM_TRY(create_arena(opening));
    COMM_TRY(bootstrap_all_gather(me->peers, opening->maps, map_bytes(me->plan)));
    for (int i = 0; i < opening->p2p->count; i++)
        if (local_uses(me, domain_rank(me, i), TRANSPORT_P2P)) COMM_TRY(map_and_probe(opening, i));
    CUDA_TRY(stream_synchronize, opening->stream);
    COMM_TRY(bootstrap_all_gather(me->peers, opening->refusals, largest * sizeof(bool)));
    warn_of_refusals(opening);
    return COMM_SUCCESS;
}

comm_result_t p2p_open(struct p2p *p2p, const struct member *me, comm_stream_t stream,
                       uint64_t *peer_access) {
    COMM_TRY(SYSTEM_ALLOCATE(p2p->peers, domain_size(me)));
    p2p->count = domain_size(me);
    struct opening opening = {p2p, me, .stream = stream};
    comm_result_t result = exchange_arenas(&opening);
    p2p_withdraw(p2p, me);
    if (result == COMM_SUCCESS) result = read_probes(&opening, peer_access);
    free(opening.maps);
    free(opening.refusals);
    return result;
}

void p2p_close(struct p2p *p2p) {
    for (int i = 0; i < p2p->count; i++) region_release(p2p->peers[i].arena);
    free(p2p->peers);
    *p2p = (struct p2p){0};
}

size_t p2p_bytes(const struct p2p *p2p, const struct member *me) {
    return region_bytes(own_arena(p2p, me));
}

static bool is_imported(const struct p2p *p2p, const struct member *me, int index) {
    return p2p->peers[index].arena && !local_is_in_process(me, domain_rank(me, index));
}

void p2p_release_memory(struct p2p *p2p, const struct member *me) {
    region_release_memory(own_arena(p2p, me));
    for (int i = 0; i < p2p->count; i++)
        if (is_imported(p2p, me, i)) region_release_memory(p2p->peers[i].arena);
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
    for (int i = 0; i < p2p->count; i++) {
        if (!is_imported(p2p, me, i)) continue;
        int peer = domain_rank(me, i);
        struct region_handle handle;
        bool is_offered;
        COMM_TRY(local_fetch(me, peer, p2p->peers[i].key, me->gpu->device, &handle, &is_offered));
        if (!is_offered) return bootstrap_explain_withdrawal(me->peers, peer);
        COMM_TRY(region_restore_from(p2p->peers[i].arena, handle));
    }
    return COMM_SUCCESS;
}

void p2p_withdraw(const struct p2p *p2p, const struct member *me) {
    local_withdraw(me, own_arena(p2p, me));
}

struct fifo_end p2p_end(const struct p2p *p2p, const struct member *me, int peer, int channel,
                        bool sending) {
    const struct p2p_peer *other = &p2p->peers[me->plan->domains.index[peer]];
    return local_end(me, peer, own_arena(p2p, me)->base + other->own_inbox,
                     other->arena->base + other->peer_inbox, channel, sending);
}
