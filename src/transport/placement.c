#include "transport/placement.h"
#include <stdio.h>
#include <string.h>

static bool has_nic(const struct nic_set *set, const char *nic) {
    for (int i = 0; i < set->count; i++)
        if (strcmp(set->names[i], nic ? nic : "") == 0) return true;
    return false;
}

void nic_set_add(struct nic_set *set, const char *nic) {
    if (set->count < (int)(sizeof set->names / sizeof *set->names) && !has_nic(set, nic))
        snprintf(set->names[set->count++], NIC_NAME_BYTES, "%s", nic ? nic : "");
}

bool placement_has_nvlink(const struct plan *plan, int rank, int other) {
    if (other == rank) return false;
    enum path path = plan_taken_path(plan, rank, other);
    return path == PATH_NVSWITCH || path == PATH_NVLINK;
}

int placement_find_forwarder(const struct placement *placement, int sender, int receiver,
                             int channel) {
    const struct plan *plan = placement->plan;
    int host = plan->hosts.of[sender];
    if (plan->domains.of[sender] == plan->domains.of[receiver] ||
        network_share_rail(placement->network, sender, receiver, channel))
        return NO_RANK;
    for (int i = plan->hosts.start[host]; i < plan->hosts.start[host + 1]; i++)
        if (placement_has_nvlink(plan, sender, plan->hosts.members[i]) &&
            network_share_rail(placement->network, plan->hosts.members[i], receiver, channel))
            return plan->hosts.members[i];
    return NO_RANK;
}

void placement_route(const struct placement *placement, struct network_link *link) {
    if (!placement->forwards || link->channel < placement->plan->channels) return;
    int sender = link->sending ? placement->rank : link->peer;
    int receiver = link->sending ? link->peer : placement->rank;
    link->forwarder = placement_find_forwarder(placement, sender, receiver, link->channel);
    link->is_forwarded = link->forwarder != NO_RANK;
}

/* With GPUDirect, a link takes only its usual NIC and its first spare. */
static bool have_passed(const struct placement *placement, const struct passed_nics *passed,
                        const struct network_link *link) {
    return has_nic(&passed->near, network_pick_nic(placement->network, link, 0)) &&
           has_nic(&passed->any, network_pick_nic(placement->network, link, 1));
}

int placement_choose_holder(const struct placement *placement, const struct network_link *link) {
    if (have_passed(placement, &placement->passed[link->sending], link)) return placement->rank;
    if (link->is_forwarded && link->sending) {
        const struct forwarder *forwarder =
            &placement->forwarders[placement->plan->hosts.index[link->forwarder]];
        if (forwarder->device != COMM_DEVICE_HOST &&
            (placement->takes_any_nic || have_passed(placement, &forwarder->passed, link)))
            return link->forwarder;
    }
    return placement->takes_any_nic ? placement->rank : NO_RANK;
}
