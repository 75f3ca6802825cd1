#include "transport/net/verbs/port_list.h"

#include "base/error.h"
#include "base/log.h"
#include "transport/net/verbs/queue_pair.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { MOST_PORTS_OF_DEVICE = 8 };

_Static_assert((int)VERBS_MAX_PORTS <= FACTS_MAX_OFFERED_NICS, "every port can be offered");

/* Keeps the pending message, if no faster port has been refused. */
static void note_refusal(struct verbs_port_list *port_list, int gigabits_s) {
    log_info(NO_RANK, "verbs: %s", error_message());
    if (gigabits_s < port_list->refused_gigabits_s) return;
    port_list->refused_gigabits_s = gigabits_s;
    snprintf(port_list->refusal, sizeof port_list->refusal, "%.255s", error_message());
}

static comm_result_t try_queue_pair(const struct verbs_port *port) {
    if (port->device->has_pairs) return COMM_SUCCESS;
    struct ibv_cq *completions;
    COMM_TRY(verbs_pair_create_completions(&completions, port, 2));
    struct verbs_pair pair = {0};
    comm_result_t result = verbs_pair_create(&pair, port, completions, 1, 1);
    verbs_pair_destroy(&pair);
    verbs.destroy_cq(completions);
    port->device->has_pairs = result == COMM_SUCCESS;
    return result;
}

static comm_result_t check_candidate(struct verbs_candidate *candidate) {
    struct verbs_port *port = &candidate->port;
    const char *name = port->device->name;
    candidate->state = VERBS_UNFIT;
    if (snprintf(candidate->name, NIC_NAME_BYTES, port->number > 1 ? "%s:%d" : "%s", name,
                 port->number) >= NIC_NAME_BYTES)
        return error_set(COMM_ERROR_SYSTEM, "the name of %s is too long", name);
    comm_result_t result = verbs_port_read(port);
    if (port->gigabits_s && !port->endpoint.is_roce &&
        verbs_device_manages_switches(port->device)) {
        port->gigabits_s = 0;
        return error_set(COMM_ERROR_SYSTEM, "%s only manages the NVSwitches", name);
    }
    if (result == COMM_SUCCESS) COMM_TRY(try_queue_pair(port));
    candidate->state = result == COMM_SUCCESS ? VERBS_USABLE : VERBS_WAITING;
    return result;
}

/* A machine can have hundreds of virtual functions, and those that are down must leave room. */
static void keep(struct verbs_port_list *port_list, const struct verbs_candidate *candidate) {
    int place = port_list->count;
    for (int i = 0; place == VERBS_MAX_PORTS && i < VERBS_MAX_PORTS; i++)
        if (port_list->candidates[i].state > candidate->state) place = i;
    if (place == VERBS_MAX_PORTS) {
        verbs_device_release(candidate->port.device);
        return;
    }
    verbs_device_release(port_list->candidates[place].port.device);
    port_list->candidates[place] = *candidate;
    port_list->count = MAX(port_list->count, place + 1);
}

static void add_ports_of(struct verbs_port_list *port_list, const char *name,
                         const struct settings *settings) {
    for (int number = 1, port_count = MOST_PORTS_OF_DEVICE; number <= port_count; number++) {
        if (!setting_list_matches(settings->ib_hca, name, number)) continue;
        struct verbs_candidate candidate = {.port = {.settings = settings, .number = number}};
        if (verbs_device_acquire(&candidate.port.device, name) != COMM_SUCCESS) {
            note_refusal(port_list, 0);
            return;
        }
        port_count = candidate.port.device->port_count;
        if (number > port_count) {
            verbs_device_release(candidate.port.device);
            return;
        }
        if (check_candidate(&candidate) != COMM_SUCCESS)
            note_refusal(port_list, candidate.port.gigabits_s);
        keep(port_list, &candidate);
    }
}

/* InfiniBand and RoCE do not reach each other, and the slower is there for storage or management.
 */
static void choose_link_layer(struct verbs_port_list *port_list) {
    struct verbs_candidate *end = port_list->candidates + port_list->count;
    int gigabits_s[2] = {0, 0};
    for (const struct verbs_candidate *at = port_list->candidates; at < end; at++)
        if (at->state == VERBS_USABLE) gigabits_s[at->port.endpoint.is_roce] += at->port.gigabits_s;
    bool takes_roce = gigabits_s[1] > gigabits_s[0];
    for (struct verbs_candidate *at = port_list->candidates; at < end; at++) {
        if (at->port.endpoint.is_roce != takes_roce) at->state = VERBS_UNFIT;
        if (at->state == VERBS_USABLE)
            port_list->fastest_gigabits_s = MAX(port_list->fastest_gigabits_s, at->port.gigabits_s);
    }
}

static int compare_names(const void *left, const void *right) {
    const struct verbs_candidate *a = left, *b = right;
    return strverscmp(a->name, b->name);
}

comm_result_t verbs_port_list_open(struct verbs_port_list *port_list,
                                   const struct settings *settings) {
    if (verbs_is_absent()) return error_set(COMM_ERROR_SYSTEM, "the machine has no RDMA device");
    struct ibv_device **devices;
    int count;
    COMM_TRY(verbs_device_list(&devices, &count));
    for (int i = 0; i < count; i++) add_ports_of(port_list, devices[i]->name, settings);
    verbs.free_device_list(devices);
    choose_link_layer(port_list);
    qsort(port_list->candidates, port_list->count, sizeof *port_list->candidates, compare_names);
    if (port_list->fastest_gigabits_s) return COMM_SUCCESS;
    if (*port_list->refusal) return error_set(COMM_ERROR_SYSTEM, "%s", port_list->refusal);
    return error_set(COMM_ERROR_SYSTEM, "no RDMA device matches COMM_IB_HCA=%s", settings->ib_hca);
}

void verbs_port_list_close(struct verbs_port_list *port_list) {
    while (port_list->count > 0)
        verbs_device_release(port_list->candidates[--port_list->count].port.device);
}

static bool is_fast(const struct verbs_port_list *port_list, int index, int allowed_factor) {
    const struct verbs_candidate *candidate = &port_list->candidates[index];
    return candidate->state == VERBS_USABLE &&
           candidate->port.gigabits_s * allowed_factor >= port_list->fastest_gigabits_s;
}

bool verbs_port_list_is_fast_enough(const struct verbs_port_list *port_list, int index) {
    return is_fast(port_list, index, 2);
}

int verbs_port_list_offer(const struct verbs_port_list *port_list, bool for_gpu,
                          struct offered_nic nics[FACTS_MAX_OFFERED_NICS]) {
    int count = 0;
    for (int i = 0; i < port_list->count; i++) {
        const struct verbs_candidate *candidate = &port_list->candidates[i];
        if (candidate->state == VERBS_USABLE)
            nics[count++] = (struct offered_nic){candidate->name, candidate->port.device->folder,
                                                 (float)candidate->port.gigabits_s / 8, true,
                                                 !is_fast(port_list, i, for_gpu ? 2 : 1)};
    }
    return count;
}

const struct verbs_candidate *verbs_port_list_find(const struct verbs_port_list *port_list,
                                                   const char *name) {
    for (const struct verbs_candidate *at = port_list->candidates;
         at < port_list->candidates + port_list->count; at++)
        if (at->state != VERBS_UNFIT && strcmp(at->name, name) == 0) return at;
    return NULL;
}

const struct verbs_candidate *verbs_port_list_pick(const struct verbs_port_list *port_list,
                                                   const char *name, int channel) {
    const struct verbs_candidate *found = name ? verbs_port_list_find(port_list, name) : NULL;
    for (int i = 0; !found; i = (i + 1) % port_list->count)
        if (is_fast(port_list, i, 1) && channel-- == 0) found = &port_list->candidates[i];
    return found;
}

/* Ports whose names are neighbours tend to be near each other. The exclusive or also gives each
 * port a first spare of its own. */
int verbs_port_list_with_spares(const struct verbs_port_list *port_list, const char *name,
                                int channel, const struct verbs_candidate *ports[VERBS_MAX_PORTS]) {
    ports[0] = verbs_port_list_pick(port_list, name, channel);
    int count = 1, first = (int)(ports[0] - port_list->candidates);
    for (int step = 1; step < VERBS_MAX_PORTS; step++)
        if ((first ^ step) < port_list->count &&
            verbs_port_list_is_fast_enough(port_list, first ^ step))
            ports[count++] = &port_list->candidates[first ^ step];
    return count;
}
