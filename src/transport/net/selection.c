#include "transport/net/selection.h"

#include "base/log.h"
#include "base/system.h"
#include "transport/net/comm_plugin.h"
#include "transport/net/nccl_plugin/search.h"
#include "transport/net/nccl_plugin/transport.h"
#include "transport/net/requests.h"
#include "transport/net/tcp/backend.h"
#include "transport/net/verbs/backend.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* How one rank fared with one transport. The ranks gather these. */
struct verdict {
    enum { VERDICT_USABLE, VERDICT_ABSENT, VERDICT_UNUSABLE } state;
    enum request_source demanded_by; /* A rank that names this transport forbids falling back. */
    char text[376]; /* This is the transport's name if it is usable, and otherwise the cause. */
};

static void open_here(struct backend *backend, const struct backend_ops *ops,
                      struct verdict *verdict) {
    *backend = (struct backend){.ops = ops, .owner = backend->owner, .options = backend->options};
    enum transport demand = nccl_search_demand(backend->owner->settings);
    comm_result_t result;
    if (demand && demand != ops->kind && ops->kind != TRANSPORT_TCP) {
        backend->traits = COMM_TRANSPORT_ABSENT;
        result = error_set(COMM_ERROR_SYSTEM, "%s names another network there",
                           requests_describe_source(requests_network_source()));
    } else {
        error_format("it gave no reason");
        result = ops->open(backend);
    }
    verdict->demanded_by = demand == ops->kind ? requests_network_source() : REQUEST_NONE;
    verdict->state = result == COMM_SUCCESS                    ? VERDICT_USABLE
                     : backend->traits & COMM_TRANSPORT_ABSENT ? VERDICT_ABSENT
                                                               : VERDICT_UNUSABLE;
    snprintf(verdict->text, sizeof verdict->text, "%.*s", (int)sizeof verdict->text - 1,
             result == COMM_SUCCESS ? backend->table->name : error_message());
}

/* Gives the first rank that cannot use the transport, or NO_RANK. A fault counts before absence. */
static int find_objector(struct verdict *verdicts, int nranks) {
    int absent = NO_RANK;
    for (int rank = 0; rank < nranks; rank++) {
        verdicts[rank].text[sizeof verdicts->text - 1] = '\0';
        if (verdicts[rank].state == VERDICT_UNUSABLE) return rank;
        if (verdicts[rank].state == VERDICT_ABSENT && absent == NO_RANK) absent = rank;
    }
    return absent;
}

static bool is_absent_everywhere(const struct verdict *verdicts, int nranks) {
    for (int rank = 0; rank < nranks; rank++)
        if (verdicts[rank].state != VERDICT_ABSENT) return false;
    return true;
}

static enum request_source find_demand(const struct verdict *verdicts, int nranks) {
    for (int rank = 0; rank < nranks; rank++)
        if (verdicts[rank].demanded_by) return verdicts[rank].demanded_by;
    return REQUEST_NONE;
}

static comm_result_t check_same_name(const struct verdict *verdicts, int nranks) {
    for (int rank = 1; rank < nranks; rank++)
        if (strcmp(verdicts[rank].text, verdicts[0].text) != 0)
            return error_set(COMM_ERROR_USAGE,
                             "the network plug-ins differ: rank 0 loaded \"%s\", rank %d \"%s\"",
                             verdicts[0].text, rank, verdicts[rank].text);
    return COMM_SUCCESS;
}

static comm_result_t test_fabric(struct backend *backend, struct verdict *verdicts, int *objector) {
    COMM_TRY(backend->ops->test_fabric(backend, objector));
    if (*objector != NO_RANK)
        snprintf(verdicts[*objector].text, sizeof verdicts->text, "%.255s", error_message());
    return COMM_SUCCESS;
}

/* Leaves `backend` open if every rank can use it. Otherwise the pending message is the reason. */
static comm_result_t try_everywhere(struct backend *backend, const struct backend_ops *ops,
                                    struct verdict *verdicts) {
    const struct network_owner *owner = backend->owner;
    int nranks = owner->plan->nranks;
    open_here(backend, ops, &verdicts[owner->rank]);
    COMM_TRY(bootstrap_all_gather(owner->peers, verdicts, sizeof *verdicts));
    int objector = find_objector(verdicts, nranks);
    if (objector == NO_RANK && ops->test_fabric)
        COMM_TRY(test_fabric(backend, verdicts, &objector));
    if (objector == NO_RANK) return check_same_name(verdicts, nranks);

    backend_close(backend);
    error_format("the %s transport is unusable on rank %d: %s", settings_transport_name(ops->kind),
                 objector, verdicts[objector].text);
    enum request_source demand = find_demand(verdicts, nranks);
    if (demand)
        return error_set(COMM_ERROR_SYSTEM, "%s allows no other network, and %s",
                         requests_describe_source(demand), error_message());
    if (objector != owner->rank || !(owner->settings->transports & TRANSPORT_TCP))
        return COMM_SUCCESS;
    if (!is_absent_everywhere(verdicts, nranks))
        log_warn(owner->rank, "%s. Falling back to %s.", error_message(),
                 ops->kind == TRANSPORT_VERBS ? "TCP" : "the built-in transports");
    else if (ops != &nccl_transport_backend) /* Having no such plug-in is the usual case. */
        log_info(owner->rank, "%s", error_message());
    return COMM_SUCCESS;
}

static comm_result_t try_in_order(struct backend *backend, struct verdict *verdicts) {
    const struct settings *settings = backend->owner->settings;
    error_format("it names no network transport");
    if (settings->transports & TRANSPORT_PLUGIN) {
        bool has_own = *settings->transport_plugin;
        if (has_own) COMM_TRY(comm_plugin_check(settings->transport_plugin));
        COMM_TRY(try_everywhere(backend, has_own ? &comm_plugin_backend : &nccl_transport_backend,
                                verdicts));
    }
    if (!backend->table && settings->transports & TRANSPORT_VERBS)
        COMM_TRY(try_everywhere(backend, &verbs_backend, verdicts));
    if (!backend->table && settings->transports & TRANSPORT_TCP)
        open_here(backend, &tcp_backend, verdicts);
    if (!backend->table)
        return error_set(COMM_ERROR_SYSTEM, "COMM_TRANSPORT rules out tcp, and %s",
                         error_message());
    return COMM_SUCCESS;
}

comm_result_t selection_open_backend(struct backend *backend, const struct network_owner *owner) {
    const struct plan *plan = owner->plan;
    /* Each channel has a ring neighbour and up to two tree neighbours, in both directions. */
    size_t rings = (size_t)plan->network_channels * 2 * (plan->nranks > 3 ? 3 : plan->nranks - 1);
    backend->owner = owner;
    backend->options = (comm_transport_options_t){
        .explain = error_format,
        .devices = owner->settings->ib_hca,
        .gid_index = owner->settings->ib_gid_index,
        .ring_bytes = rings * plan->network.depth * plan->ring_slot_bytes,
    };
    struct verdict *verdicts;
    COMM_TRY(SYSTEM_ALLOCATE(verdicts, plan->nranks));
    comm_result_t result = try_in_order(backend, verdicts);
    free(verdicts);
    return result == COMM_SUCCESS ? requests_report_ignored(backend) : result;
}
