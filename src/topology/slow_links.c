#include "topology/slow_links.h"
#include "base/log.h"
#include "topology/ports.h"
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { MOST_FAULTS = 256, SUBJECT_BYTES = 64 };

/* One link of 18 is a loss of 5.6%. */
static const float TOLERANCE = 0.97F;

/* ---- Comparing ---- */

struct comparison {
    float own, fastest;
    int twins, faster_twins, fastest_index;
};

static void compare_with(struct comparison *comparison, int index, float speed) {
    comparison->twins++;
    comparison->faster_twins += comparison->own < TOLERANCE * speed;
    if (speed <= comparison->fastest) return;
    comparison->fastest = speed;
    comparison->fastest_index = index;
}

/* Where only a few twins are faster, it is they that differ. */
static bool is_slow(const struct comparison *comparison) {
    return comparison->faster_twins > 0 && 2 * comparison->faster_twins >= comparison->twins;
}

/* Of a host's processes, that of its first rank reports. */
static bool speaks_for_host(const struct rank_facts *facts, int rank) {
    int first = 0;
    while (facts[first].host != facts[rank].host) first++;
    return facts[first].process == facts[rank].process;
}

/* Records a fault, and tells whether the process has not seen it before. */
static bool is_new(const struct rank_facts *facts, const char *part, const char *kind) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char seen[MOST_FAULTS][SUBJECT_BYTES];
    static int count;
    char subject[SUBJECT_BYTES];
    snprintf(subject, sizeof subject, "%llx %.31s %.8s", (unsigned long long)facts->host, part,
             kind);
    pthread_mutex_lock(&lock);
    int index = 0;
    while (index < count && strcmp(seen[index], subject) != 0) index++;
    bool is_added = index == count && count < MOST_FAULTS;
    if (is_added) memcpy(seen[count++], subject, sizeof subject);
    pthread_mutex_unlock(&lock);
    return is_added;
}

/* ---- The GPUs and NICs of a plan ---- */

static float nvlink_gigabytes_s(const struct rank_facts *facts) {
    uint32_t total = facts->nvlinks.switch_gigabytes_s;
    for (int i = 0; i < FACTS_MAX_NVLINK_PEERS; i++) total += facts->nvlinks.peers[i].gigabytes_s;
    return (float)total;
}

/* A card without an NVLink bridge is not at fault for the bridges of others. */
static bool are_nvlink_twins(const struct rank_facts *own, const struct rank_facts *other) {
    bool is_bridged = !other->nvlinks.switch_gigabytes_s && !other->nvlinks.peers[1].gigabytes_s;
    return own->has_measured_nvlinks && other->has_measured_nvlinks &&
           !(is_bridged && nvlink_gigabytes_s(own) == 0);
}

/* An idle GPU lowers its PCIe link's rate, so only the width tells anything. */
static void check_gpu(const struct plan *plan, int rank, int speaker) {
    const struct rank_facts *own = &plan->facts[rank];
    struct comparison nvlinks = {.own = nvlink_gigabytes_s(own)}, lanes = {.own = own->pcie_lanes};
    for (int twin = 0; twin < plan->nranks; twin++) {
        const struct rank_facts *other = &plan->facts[twin];
        if (other->model != own->model ||
            (other->host == own->host && other->place.address == own->place.address))
            continue;
        if (are_nvlink_twins(own, other)) compare_with(&nvlinks, twin, nvlink_gigabytes_s(other));
        if (own->pcie_lanes && other->pcie_lanes) compare_with(&lanes, twin, other->pcie_lanes);
    }
    if (is_slow(&nvlinks) && is_new(own, own->bus_id, "NVLink") && speaker != NO_RANK)
        log_warn(speaker,
                 "the GPU of rank %d, at %s, has NVLinks for %.0f GB/s, and that of rank %d, of "
                 "the same model, for %.0f GB/s. That slows all ranks. Check `nvidia-smi nvlink "
                 "--status` on its host.",
                 rank, own->bus_id, nvlinks.own, nvlinks.fastest_index, nvlinks.fastest);
    if (is_slow(&lanes) && is_new(own, own->bus_id, "PCIe") && speaker != NO_RANK)
        log_warn(speaker,
                 "the GPU of rank %d, at %s, has a PCIe link of %.0f lanes, and that of rank %d, "
                 "of the same model, one of %.0f. Check the card and its slot.",
                 rank, own->bus_id, lanes.own, lanes.fastest_index, lanes.fastest);
}

/* This also serves hosts that have only one NIC. */
static void check_nic(const struct plan *plan, int rank, int speaker) {
    const struct nearest_nics *own = &plan->facts[rank].nics;
    struct comparison speed = {.own = own->gigabytes_s};
    for (int twin = 0; twin < plan->nranks && own->gigabytes_s; twin++) {
        const struct nearest_nics *other = &plan->facts[twin].nics;
        if (plan->hosts.of[twin] != plan->hosts.of[rank] && other->gigabytes_s &&
            strcmp(other->names[0], own->names[0]) == 0)
            compare_with(&speed, twin, other->gigabytes_s);
    }
    if (is_slow(&speed) && is_new(&plan->facts[rank], own->names[0], "NIC") && speaker != NO_RANK)
        log_warn(speaker,
                 "%s carries %.0f GB/s for rank %d, and %.0f GB/s on the host of rank %d. That "
                 "slows all ranks. Check its port's rate and its PCIe link.",
                 own->names[0], speed.own, rank, speed.fastest, speed.fastest_index);
}

void slow_links_check_plan(const struct plan *plan, int rank) {
    int host = plan->hosts.of[rank], speaker = speaks_for_host(plan->facts, rank) ? rank : NO_RANK;
    for (int i = plan->hosts.start[host]; i < plan->hosts.start[host + 1]; i++) {
        if (plan->facts[plan->hosts.members[i]].model)
            check_gpu(plan, plan->hosts.members[i], speaker);
        check_nic(plan, plan->hosts.members[i], speaker);
    }
}

/* ---- The devices of one host ---- */

/* Cards for storage often have the same chip as those for the GPUs, but seldom the same board. */
static bool are_one_model(const struct pci_node *a, const struct pci_node *b) {
    return a->vendor && a->vendor == b->vendor && a->device == b->device &&
           a->subsystem_device == b->subsystem_device;
}

static void check_offered(const struct rank_facts *facts, const struct offered_nic *nics,
                          const struct pci_node *cards, int count, int own, int speaker) {
    struct comparison port = {.own = nics[own].gigabytes_s},
                      link = {.own = cards[own].link_gigabytes_s};
    for (int twin = 0; twin < count; twin++) {
        if (twin == own || !are_one_model(&cards[own], &cards[twin])) continue;
        if (port.own > 0) compare_with(&port, twin, nics[twin].gigabytes_s);
        if (link.own > 0) compare_with(&link, twin, cards[twin].link_gigabytes_s);
    }
    if (!(is_slow(&port) || is_slow(&link)) || !is_new(facts, nics[own].name, "NIC") ||
        speaker == NO_RANK)
        return;
    if (is_slow(&port))
        log_warn(speaker,
                 "%s runs at %.0f Gb/s, and %s, a card of the same model, at %.0f Gb/s. Check its "
                 "cable and its switch's port.",
                 nics[own].name, 8 * port.own, nics[port.fastest_index].name, 8 * port.fastest);
    else
        log_warn(speaker,
                 "%s has a PCIe link of %.0f GB/s, and %s, a card of the same model, one of %.0f "
                 "GB/s. Check the card and its slot.",
                 nics[own].name, link.own, nics[link.fastest_index].name, link.fastest);
}

void slow_links_check_offered(const struct rank_facts *facts, int rank,
                              const struct offered_nic *nics, int count) {
    int speaker = speaks_for_host(facts, rank) ? rank : NO_RANK;
    struct pci_node cards[FACTS_MAX_OFFERED_NICS] = {0};
    for (int i = 0; i < count; i++)
        if (nics[i].pci_path) cards[i] = ports_read_function(nics[i].pci_path);
    for (int i = 0; i < count; i++) check_offered(&facts[rank], nics, cards, count, i, speaker);
}
