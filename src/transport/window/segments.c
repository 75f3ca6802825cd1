#include "transport/window/segments.h"
#include "base/system.h"
#include <search.h>
#include <sys/param.h>
#include <unistd.h>

#define STRIDE_UNIT_BYTES (UINT64_C(4) << 30)

/* Reserved addresses, with a stride for each rank of the domain. None is used twice. */
struct address_range {
    char *base;
    size_t stride, used;
    int segments;
};

/* A rank's allocation, and the offset of its pointer in there. */
struct allocation {
    struct region_name name;
    uint64_t offset;
};

struct segment_part {
    struct allocation allocation;
    char *mapping; /* It is NULL if the rank is not mapped. */
};

/* Ranges that overlap compare as equal. */
static int compare_segments(const void *left, const void *right) {
    const struct segment *a = left, *b = right;
    return a->start + a->own->bytes <= b->start ? -1 : b->start + b->own->bytes <= a->start;
}

static struct segment **find_first(struct segments *segments, const void *pointer) {
    struct segment key = {.own = &(struct region){.bytes = 1}, .start = (char *)pointer};
    return tfind(&key, &segments->by_address, compare_segments);
}

struct segment *segments_find(struct segments *segments, const void *pointer, size_t bytes) {
    pthread_mutex_lock(&segments->lock);
    struct segment **first = find_first(segments, pointer), *found = first ? *first : NULL;
    if (found && bytes > (size_t)(found->start + found->own->bytes - (const char *)pointer))
        found = NULL;
    pthread_mutex_unlock(&segments->lock);
    return found;
}

/* ---- Unmapping ---- */

static void unlist(struct segments *segments, struct segment *segment) {
    struct segment **place = find_first(segments, segment->start);
    if (place && *place == segment && !segment->next_with_own) {
        tdelete(segment, &segments->by_address, compare_segments);
        return;
    }
    while (place && *place && *place != segment) place = &(*place)->next_with_own;
    if (place && *place) *place = segment->next_with_own;
}

static void unmap_parts(const struct member *me, struct segment *segment) {
    for (struct segment_part *part = segment->parts; part < segment->parts + domain_size(me);
         part++) {
        if (part->mapping)
            region_unmap_alias(part->mapping, part->allocation.name.bytes, me->gpu->device);
        part->mapping = NULL;
    }
}

void segments_release_memory(const struct member *me, struct segment *segment) {
    segment->has_multicast = false;
    multicast_free(&segment->multicast);
    unmap_parts(me, segment);
    region_release_memory(segment->own);
}

void segments_release(struct segments *segments, const struct member *me, struct segment *segment) {
    if (!segment) return;
    pthread_mutex_lock(&segments->lock);
    bool is_last = --segment->references == 0;
    if (is_last) unlist(segments, segment);
    struct address_range *range = is_last ? segment->range : NULL;
    if (range) unmap_parts(me, segment);
    if (range && --range->segments == 0) {
        if (segments->range == range) segments->range = NULL;
        region_unreserve(range->base, range->stride * domain_size(me), me->gpu->device);
        free(range);
    }
    pthread_mutex_unlock(&segments->lock);
    if (!is_last) return;
    multicast_free(&segment->multicast);
    region_release(segment->own);
    free(segment->parts);
    free(segment);
}

/* ---- Mapping ---- */

/* With the lock. */
static comm_result_t take_addresses(struct segments *segments, const struct member *me,
                                    struct segment *segment, size_t bytes) {
    struct address_range *range = segments->range;
    if (!range || bytes > range->stride - range->used) {
        struct address_range fresh = {.stride = roundup(bytes, STRIDE_UNIT_BYTES)};
        COMM_TRY(SYSTEM_ALLOCATE(range, 1));
        comm_result_t result =
            region_reserve(&fresh.base, fresh.stride * domain_size(me), me->gpu->device);
        if (result != COMM_SUCCESS) {
            free(range);
            return result;
        }
        *range = fresh;
        segments->range = range;
    }
    range->segments++;
    segment->range = range;
    segment->base = range->base + range->used;
    segment->stride = range->stride;
    range->used += bytes;
    return COMM_SUCCESS;
}

static comm_result_t map_part(const struct member *me, struct segment *segment, int place) {
    struct segment_part *part = &segment->parts[place];
    int peer = domain_rank(me, place), device = me->gpu->device;
    struct region_name name = part->allocation.name;
    if (!local_is_in_process(me, peer)) name.key = OFFER_OF_WINDOW | segment->id;
    struct region *region;
    COMM_TRY(local_open(me, peer, name, device, &region));
    if (!region) return bootstrap_explain_withdrawal(me->peers, peer);
    char *at = segment->base + place * segment->stride - part->allocation.offset;
    comm_result_t result = region_map_alias(region, at, device);
    if (result == COMM_SUCCESS) part->mapping = at;
    region_release(region);
    return result;
}

static comm_result_t map_all_parts(const struct member *me, struct segment *segment) {
    for (int place = 0; place < domain_size(me); place++)
        if (segments_are_mapped(me, domain_rank(me, place))) COMM_TRY(map_part(me, segment, place));
    return COMM_SUCCESS;
}

/* An allocation can only be mapped whole and at a page boundary, so each is shifted until all
 * pointers lie at the same place in their strides. */
static comm_result_t map_parts(struct segments *segments, const struct member *me,
                               struct segment *segment, const struct allocation *all) {
    size_t before = 0, after = 0, page_bytes = segment->own->page_bytes;
    COMM_TRY(SYSTEM_ALLOCATE(segment->parts, domain_size(me)));
    for (int place = 0; place < domain_size(me); place++) {
        int peer = domain_rank(me, place);
        const struct allocation *allocation = &all[peer];
        segment->parts[place].allocation = *allocation;
        if (allocation->offset % page_bytes != all[me->rank].offset % page_bytes)
            return error_set(COMM_ERROR_ARGUMENT,
                             "its part starts %zu bytes into a page of %zu, and rank %d's %zu. "
                             "Give every rank the same offset in its allocation.",
                             all[me->rank].offset % page_bytes, page_bytes, peer,
                             allocation->offset % page_bytes);
        before = MAX(before, allocation->offset);
        after = MAX(after, allocation->name.bytes - allocation->offset);
    }
    pthread_mutex_lock(&segments->lock);
    comm_result_t result = take_addresses(segments, me, segment, before + after);
    pthread_mutex_unlock(&segments->lock);
    COMM_TRY(result);
    segment->base += before;
    return map_all_parts(me, segment);
}

static comm_result_t add_to_tree(struct segments *segments, struct segment *segment) {
    pthread_mutex_lock(&segments->lock);
    struct segment **first = tsearch(segment, &segments->by_address, compare_segments);
    if (first && *first != segment) {
        segment->next_with_own = *first;
        *first = segment;
    }
    pthread_mutex_unlock(&segments->lock);
    return first ? COMM_SUCCESS : system_out_of_memory(1, sizeof *segment);
}

static bool serves(const struct segment *segment, const struct member *me,
                   const struct allocation *all, const char *pointer) {
    for (int place = 0; place < domain_size(me); place++) {
        const struct allocation *had = &segment->parts[place].allocation,
                                *wanted = &all[domain_rank(me, place)];
        if (had->name.key != wanted->name.key ||
            wanted->offset - had->offset != (uint64_t)(pointer - segment->pointer))
            return false;
    }
    return true;
}

static comm_result_t find_or_add(struct segments *segments, const struct member *me,
                                 const struct allocation *all, char *pointer,
                                 struct segment **found) {
    pthread_mutex_lock(&segments->lock);
    struct segment **first = find_first(segments, pointer), *segment = first ? *first : NULL;
    while (segment && !serves(segment, me, all, pointer)) segment = segment->next_with_own;
    if (segment) segment->references++;
    pthread_mutex_unlock(&segments->lock);
    *found = segment;
    if (segment) return COMM_SUCCESS;
    struct region *own;
    COMM_TRY(SYSTEM_ALLOCATE(segment, 1));
    comm_result_t result = region_share(&own, all[me->rank].name.key, me->gpu->device);
    if (result != COMM_SUCCESS) {
        free(segment);
        return result;
    }
    *segment = (struct segment){segments->calls, own, own->base, pointer, .references = 1};
    *found = segment;
    COMM_TRY(map_parts(segments, me, segment, all));
    if (!pointer)
        segment->start = segment->pointer =
            segment->parts[me->plan->domains.index[me->rank]].mapping;
    return add_to_tree(segments, segment);
}

static bool is_mapped_by_other_processes(const struct member *me) {
    for (int place = 0; place < domain_size(me); place++)
        if (segments_are_mapped(me, domain_rank(me, place)) &&
            !local_is_in_process(me, domain_rank(me, place)))
            return true;
    return false;
}

/* Lets other processes map `own`, until withdraw_offer. */
static comm_result_t make_offer(const struct member *me, struct region *own, uint64_t id,
                                int *descriptor) {
    if (!is_mapped_by_other_processes(me)) return COMM_SUCCESS;
    if (local_uses_fabric(me, own->device))
        return local_offer_to_fabric(me, own, OFFER_OF_WINDOW | id);
    COMM_TRY(region_export_once(own, descriptor));
    return bootstrap_offer_descriptor(me->peers, OFFER_OF_WINDOW | id, *descriptor);
}

static void withdraw_offer(const struct member *me, uint64_t id, int descriptor) {
    if (is_mapped_by_other_processes(me))
        bootstrap_withdraw_descriptor(me->peers, OFFER_OF_WINDOW | id);
    if (descriptor >= 0) close(descriptor);
}

comm_result_t segments_restore_memory(const struct member *me, const struct voter *voter,
                                      struct segment *segment) {
    int descriptor = -1;
    comm_result_t result = region_restore_memory(segment->own);
    if (result == COMM_SUCCESS) result = make_offer(me, segment->own, segment->id, &descriptor);
    result = vote(voter, result);
    if (result == COMM_SUCCESS) result = vote(voter, map_all_parts(me, segment));
    withdraw_offer(me, segment->id, descriptor);
    return result;
}

comm_result_t segments_map(struct segments *segments, const struct member *me,
                           const struct voter *voter, comm_result_t result, struct region *own,
                           char *pointer, struct segment **segment) {
    *segment = NULL;
    uint64_t id = ++segments->calls;
    int descriptor = -1;
    if (result == COMM_SUCCESS) result = make_offer(me, own, id, &descriptor);
    struct allocation mine = {0}, *all;
    if (own) mine = (struct allocation){{own->key, own->bytes}, pointer ? pointer - own->base : 0};
    result = vote_and_gather(voter, result, &mine, sizeof mine, &all);
    if (result == COMM_SUCCESS)
        result = vote(voter, find_or_add(segments, me, all, pointer, segment));
    free(all);
    withdraw_offer(me, id, descriptor);
    if (result == COMM_SUCCESS) return result;
    segments_release(segments, me, *segment);
    *segment = NULL;
    return result;
}
