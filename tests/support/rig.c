#include "rig.h"

#include "base/system.h"
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { RING_BYTES = RIG_DEPTH * RIG_SLOT_BYTES, CONTROL_BYTES = 4096 };

void rig_check(const char *file, int line, comm_result_t result, comm_result_t expected,
               const char *text) {
    if (result != expected || !strstr(error_message(), text))
        rank_fail(file, line, "got %d \"%s\", expected %d \"%s\"", result, error_message(),
                  expected, text);
}

const char *rig_built_file(const char *name) {
    static char path[2 * PATH_MAX];
    char program[PATH_MAX] = "", *tests = NULL;
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) abort();
    for (char *at = program; (at = strstr(at, "/tests/")); at++) tests = at;
    if (tests) *tests = '\0';
    snprintf(path, sizeof path, "%s/%s", program, name);
    return path;
}

comm_result_t rig_open(struct rig *rig, struct rank *rank) {
    rig->rank = rank;
    rig->failure.rank = rank->index;
    RIG_OK(settings_load(&rig->settings));
    comm_unique_id_t *id = (comm_unique_id_t *)((char *)rank->shared + JOB_SHARED_BYTES) - 1;
    if (rank->index == 0) RIG_OK(bootstrap_create_id(id, &rig->settings));
    rank_barrier();
    struct bootstrap_owner control = {&rig->settings, &rig->failure, .journal = &rig->journal};
    COMM_TRY(bootstrap_join(&rig->peers, id, rank->index, rank->count, COMM_SUCCESS, &control));

    for (int i = 0; i < rank->count; i++)
        rig->facts[i] = (struct rank_facts){.host = rig->on_one_host ? 0 : i,
                                            .process = i,
                                            .cores = 16,
                                            .device = COMM_DEVICE_HOST};
    RIG_OK(plan_create(&rig->plan, rig->facts, rank->count, &rig->settings));

    struct network_owner owner = {rig->peers,  &rig->settings, rig->plan, &rig->failure,
                                  rank->index, rig->threaded,  NULL,      &rig->journal};
    comm_result_t result = network_open(&rig->network, &owner);
    return result == COMM_SUCCESS ? result : failure_raise(&rig->failure, result);
}

void rig_close(struct rig *rig) {
    network_close(rig->network);
    bootstrap_leave(rig->peers);
    plan_destroy(rig->plan);
    for (int i = 0; i < rig->link_count; i++) {
        const struct network_link *link = &rig->links[i].link;
        munmap(link->end.payload, RING_BYTES + CONTROL_BYTES);
        if (link->payload_dma_buf >= 0) close(link->payload_dma_buf);
    }
}

struct rig_link *rig_add(struct rig *rig, int peer, int channel, bool sending) {
    int file = memfd_create("ring", MFD_CLOEXEC);
    CHECK(rig->link_count < RIG_MAX_LINKS && ftruncate(file, RING_BYTES + CONTROL_BYTES) == 0);
    char *memory =
        mmap(NULL, RING_BYTES + CONTROL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(memory != MAP_FAILED);
    if (!rig->as_dma_buf) close(file);
    struct fifo_control *control = (struct fifo_control *)(memory + RING_BYTES);
    struct rig_link *added = &rig->links[rig->link_count++];
    added->link = (struct network_link){.peer = peer,
                                        .channel = channel,
                                        .sending = sending,
                                        .end = {control, memory, &control->credit},
                                        .payload_dma_buf = rig->as_dma_buf ? file : -1,
                                        .size = {RIG_DEPTH, RIG_SLOT_BYTES, 0}};
    RIG_OK(network_add_link(rig->network, &added->link));
    return added;
}

struct rig_link *rig_add_one_way(struct rig *rig, int channel) {
    return rig_add(rig, 1 - rig->rank->index, channel, rig->rank->index == 0);
}

void rig_add_both_ways(struct rig *rig, int channel) {
    rig_add(rig, 1 - rig->rank->index, channel, true);
    rig_add(rig, 1 - rig->rank->index, channel, false);
}

uint32_t rig_full_length(uint64_t slot) { return (void)slot, RIG_SLOT_BYTES; }
uint32_t rig_short_length(uint64_t slot) { return 1 + slot % 61; }

static uint32_t mixed_length(uint64_t slot) {
    static const uint32_t lengths[] = {
        1,    0,    0,    24,    RIG_SLOT_BYTES,     7,    4096, 4097,
        8191, 8192, 8193, 40000, RIG_SLOT_BYTES - 1, 1024, 8217};
    return lengths[slot % (sizeof lengths / sizeof *lengths)];
}

/* What the next slot of a link holds. Every word differs between slots, links and places. */
struct contents {
    uint64_t seed, *words;
    uint32_t bytes;
    struct fifo_header header;
};

static struct contents next_contents(const struct rig *rig, const struct rig_link *end) {
    const struct network_link *link = &end->link;
    uint64_t own = rig->rank->index, peer = link->peer;
    uint64_t route = link->sending ? own * RIG_MAX_RANKS + peer : peer * RIG_MAX_RANKS + own;
    struct contents contents = {
        .seed = (end->count << 16 | route << 10 | link->channel) * 0x9e3779b97f4a7c15 + 1,
        .words = (uint64_t *)(link->end.payload + end->count % RIG_DEPTH * RIG_SLOT_BYTES),
        .bytes = (rig->length_of ? rig->length_of : mixed_length)(end->count),
    };
    contents.header = fifo_seal(fifo_stamp(contents.seed >> 4, link->channel, end->count),
                                end->count, contents.bytes);
    return contents;
}

static bool try_send(const struct rig *rig, struct rig_link *end) {
    if (!fifo_has_room(__atomic_load_n(end->link.end.credit, __ATOMIC_ACQUIRE), end->count,
                       RIG_DEPTH))
        return false;
    struct contents contents = next_contents(rig, end);
    for (uint32_t i = 0; i * 8 < contents.bytes; i++) contents.words[i] = contents.seed + i;
    fifo_store_header(end->link.end.control, end->count++, contents.header);
    return true;
}

static bool try_receive(const struct rig *rig, struct rig_link *end) {
    struct fifo_header header = fifo_load_header(end->link.end.control, end->count);
    if (!fifo_has_arrived(header, end->count)) {
        if (!rig->threaded) network_expect(rig->network, end->link.peer, end->link.channel);
        return false;
    }
    struct contents contents = next_contents(rig, end);
    CHECK(header.signature == contents.header.signature);
    CHECK(header.envelope == contents.header.envelope);
    /* The check starts at the end, which is unwritten if a transport reports the slot too early. */
    uint32_t whole = contents.bytes / 8;
    uint64_t tail = contents.seed + whole;
    bool intact = memcmp(&contents.words[whole], &tail, contents.bytes % 8) == 0;
    for (uint32_t i = whole; i-- > 0;) intact &= contents.words[i] == contents.seed + i;
    CHECK_THAT(intact, "wrong payload in slot %lu of channel %d", end->count, end->link.channel);
    __atomic_store_n(end->link.end.credit, ++end->count, __ATOMIC_RELEASE);
    return true;
}

comm_result_t rig_run(struct rig *rig) {
    for (int idle_passes = 0;;) {
        COMM_TRY(failure_check(&rig->failure));
        bool finished = true, moved = false;
        for (struct rig_link *end = rig->links; end < rig->links + rig->link_count; end++) {
            if (end->count == end->goal) continue;
            finished = false;
            moved |= end->link.sending ? try_send(rig, end) : try_receive(rig, end);
        }
        if (finished) return network_flush(rig->network);
        if (!rig->threaded) moved |= network_progress(rig->network);
        idle_passes = moved ? 0 : idle_passes + 1;
        if (idle_passes > 100)
            system_sleep_us(idle_passes < 200 ? 50 : 2000);
        else if (!moved)
            sched_yield();
    }
}

comm_result_t rig_stream(struct rig *rig, uint64_t slots) {
    for (int i = 0; i < rig->link_count; i++) rig->links[i].goal += slots;
    return rig_run(rig);
}

void rig_idle(struct rig *rig, int milliseconds) {
    for (int64_t end_ms = system_now_ms() + milliseconds; system_now_ms() < end_ms;) {
        for (int i = 0; !rig->threaded && i < rig->link_count; i++)
            network_expect(rig->network, rig->links[i].link.peer, rig->links[i].link.channel);
        if (rig->threaded || !network_progress(rig->network)) system_sleep_us(2000);
    }
}
