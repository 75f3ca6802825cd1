#include "transport/net/verbs/backend.h"

#include "base/error.h"
#include "transport/net/flush.h"
#include "transport/net/verbs/instance.h"
#include "transport/net/verbs/rails.h"
#include "transport/net/verbs/setup.h"
#include <stdio.h>

static comm_result_t open_backend(struct backend *backend) {
    COMM_TRY(verbs_instance_open(&backend->context, &backend->traits, backend->owner->settings,
                                 backend->owner->rank, backend->options.ring_bytes));
    struct verbs_instance *instance = backend->context;
    instance->gpu_needs_flush = flush_is_needed(backend->owner->gpu);
    backend->table = &verbs_transport;
    return COMM_SUCCESS;
}

/* Ports can be active and lead nowhere, as those for the NVSwitches do where Linux hides that. */
static comm_result_t test_fabric(struct backend *backend, int *objector) {
    struct verbs_instance *instance = backend->context;
    return verbs_rails_probe(&instance->port_table, &instance->port_list, backend->owner, objector);
}

static const struct verbs_candidate *find_port(const struct backend *backend, const char *device,
                                               int channel) {
    const struct verbs_instance *instance = backend->context;
    return verbs_port_list_pick(&instance->port_list, device, channel);
}

/* All usable ports have one link layer, so any of them can answer. */
static bool takes_traffic_class(const struct backend *backend) {
    return verbs_port_takes_traffic_class(&find_port(backend, NULL, 0)->port);
}

/* The usual NIC is the plan's, or another if that does not reach the peer's. Later attempts take
 * the spare NICs in turn, and then the usual one again. */
static const char *pick_device(const struct backend *backend, const struct network_link *link,
                               unsigned attempt) {
    const struct verbs_instance *instance = backend->context;
    if (link->on_spare)
        attempt = 1;
    else if (backend->nic_range == NICS_PLANNED)
        attempt = 0;
    else if (backend->nic_range == NICS_PLANNED_AND_SPARE)
        attempt %= 2;
    const char *paired = instance->port_table.hosts
                             ? verbs_port_table_choose(&instance->port_table, link, attempt)
                             : NULL;
    if (paired) return paired;
    const char *usual = plan_nic(backend->owner->plan,
                                 network_link_nic_rank(link, backend->owner->rank), link->channel);
    if (attempt == 0) return usual;

    const struct verbs_candidate *ports[VERBS_MAX_PORTS];
    int count = verbs_port_list_with_spares(&instance->port_list, usual, link->channel, ports);
    bool may_skip = backend->nic_range == NICS_ANY;
    for (int skipped = 0; may_skip && skipped < count; skipped++, attempt++)
        if (verbs_port_is_up(&ports[attempt % count]->port)) break;
    return ports[attempt % count]->name;
}

static bool has_device(const struct backend *backend, const char *name) {
    const struct verbs_instance *instance = backend->context;
    const struct verbs_candidate *found = verbs_port_list_find(&instance->port_list, name);
    return found && found->state == VERBS_USABLE;
}

static bool share_rail(const struct backend *backend, int a, int b, int channel) {
    const struct verbs_instance *instance = backend->context;
    return instance->port_table.hosts
               ? verbs_port_table_ranks_reach(&instance->port_table, a, b, channel)
               : plan_have_same_nic(backend->owner->plan, a, b, channel);
}

/* A path is named by the port at this end alone. */
static void name_path(const struct backend *backend, const comm_transport_ring_t *ring, int socket,
                      char *name) {
    (void)socket;
    snprintf(name, BOOTSTRAP_PATH_NAME_BYTES, "%s",
             find_port(backend, ring->device, ring->channel)->name);
}

static bool is_on_usual_path(const struct backend *backend, const struct network_link *link,
                             unsigned attempt, int socket) {
    (void)backend, (void)link, (void)socket;
    return attempt == 0;
}

static bool usual_device_is_up(const struct backend *backend, const struct network_link *link) {
    const char *usual = pick_device(backend, link, 0);
    return verbs_port_is_up(&find_port(backend, usual, link->channel)->port);
}

static bool writes_whole_words(void) { return true; }

static const struct failover_ops failover = {
    .errors_blame_path = true,
    .halt = verbs_setup_halt,
    .reopen = verbs_setup_reopen,
    .name_path = name_path,
    .is_on_usual_path = is_on_usual_path,
    .usual_device_is_up = usual_device_is_up,
    .check_health = verbs_setup_check_health,
    .abandon = verbs_setup_abandon,
};

const struct backend_ops verbs_backend = {
    .kind = TRANSPORT_VERBS,
    .failover = &failover,
    .writes_whole_words = writes_whole_words,
    .open = open_backend,
    .test_fabric = test_fabric,
    .takes_traffic_class = takes_traffic_class,
    .pick_device = pick_device,
    .has_device = has_device,
    .share_rail = share_rail,
};
