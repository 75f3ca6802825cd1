#include "transport/net/requests.h"

#include "base/log.h"
#include "base/nccl_variables.h"
#include "base/system.h"
#include "transport/net/nccl_plugin/search.h"

enum request_source requests_network_source(void) {
    return *nccl_variable("NCCL_NET") ? REQUEST_FROM_VARIABLE : REQUEST_FROM_CONFIG;
}

const char *requests_describe_source(enum request_source source) {
    return source == REQUEST_FROM_VARIABLE ? "NCCL_NET" : "the communicator's config";
}

/* Each of these two leaves a warning as the pending message if it returns true. */
static bool ignores_network_name(const struct backend *backend, const struct settings *settings) {
    if (!*settings->network || nccl_search_demand(settings) == backend->ops->kind) return false;
    const char *cause = *settings->transport_plugin ? "COMM_TRANSPORT_PLUGIN is set"
                                                    : "COMM_TRANSPORT rules it out";
    error_format("%s names the network %.64s, but %s, so %s is used",
                 requests_describe_source(requests_network_source()), settings->network, cause,
                 backend->table->name);
    return true;
}

static bool takes_traffic_class(const struct backend *backend) {
    if (backend->ops->takes_traffic_class) return backend->ops->takes_traffic_class(backend);
    error_format("the %s transport has no traffic classes", backend->table->name);
    return false;
}

static bool ignores_traffic_class(const struct backend *backend, const struct settings *settings) {
    if (settings->traffic_class < 0 || takes_traffic_class(backend)) return false;
    error_format("the config's traffic class %d is not used: %s", settings->traffic_class,
                 error_message());
    return true;
}

enum { REQUEST_KINDS = 2 };
static bool (*const ignores_request[REQUEST_KINDS])(const struct backend *,
                                                    const struct settings *) = {
    ignores_network_name, ignores_traffic_class};

comm_result_t requests_report_ignored(const struct backend *backend) {
    const struct network_owner *owner = backend->owner;
    static atomic_bool has_warned[REQUEST_KINDS];
    uint8_t *ignored; /* Each rank has a byte, with a bit for each kind of request. */
    COMM_TRY(SYSTEM_ALLOCATE(ignored, owner->plan->nranks));
    for (int i = 0; i < REQUEST_KINDS; i++)
        ignored[owner->rank] |= ignores_request[i](backend, owner->settings) << i;
    comm_result_t result = bootstrap_all_gather(owner->peers, ignored, sizeof *ignored);
    unsigned to_report = result == COMM_SUCCESS ? ignored[owner->rank] : 0;
    for (int rank = 0; rank < owner->rank; rank++) to_report &= ~ignored[rank];
    free(ignored);
    for (int i = 0; i < REQUEST_KINDS; i++) {
        if (!(to_report >> i & 1) || !ignores_request[i](backend, owner->settings)) continue;
        bool is_repeat = atomic_exchange(&has_warned[i], true);
        (is_repeat ? log_info : log_warn)(owner->rank, "%s", error_message());
    }
    return result;
}
