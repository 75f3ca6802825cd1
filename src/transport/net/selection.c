#include "transport/net/selection.h"

#include "base/log.h"
#include "base/nccl_variables.h"
#include "base/system.h"
#include "transport/net/nccl_plugin/transport.h"
#include "transport/net/nccl_search.h"
#include "transport/net/verbs/rails.h"
#include "transport/net/verbs/setup.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_VERSION = 2 }; /* of the interface in comm_transport.h */

/* Where the name of a communicator's network came from. */
enum name_source { NAME_NONE, NAME_FROM_VARIABLE, NAME_FROM_CONFIG };

/* How one rank fared with one transport. */
struct verdict {
    enum { VERDICT_USABLE, VERDICT_ABSENT, VERDICT_UNUSABLE } state;
    enum name_source demanded_by; /* A rank that names this transport forbids falling back. */
    char text[376];               /* the transport's name if it is usable, else the cause */
};

static enum name_source find_name_source(void) {
    return *nccl_variable("NCCL_NET") ? NAME_FROM_VARIABLE : NAME_FROM_CONFIG;
}

static const char *describe_source(enum name_source source) {
    return source == NAME_FROM_VARIABLE ? "NCCL_NET" : "the communicator's config";
}

static bool is_complete(const comm_transport_t *table) {
    return table->name && table->create && table->progress && table->destroy &&
           (table->connect || table->address_bytes == 0) &&
           table->address_bytes <= COMM_TRANSPORT_MAX_ADDRESS_BYTES;
}

comm_result_t carrier_load_plugin(const comm_transport_t **table, const char *path) {
    /* Never unloaded: threads or exit handlers of the plug-in may outlive the communicator. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return error_set(COMM_ERROR_ARGUMENT, "cannot load COMM_TRANSPORT_PLUGIN: %s", dlerror());
    const comm_transport_t *found = dlsym(library, "comm_transport_plugin");
    dlclose(library);
    if (!found)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s does not define comm_transport_plugin", path);
    if (found->version < OLDEST_VERSION)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s was built for interface version %u, which "
                         "libcomm no longer loads. Rebuild it against the current comm_transport.h",
                         path, found->version);
    if (found->version > COMM_TRANSPORT_VERSION)
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s has interface version %u, but the newest that "
                         "this libcomm knows is %d",
                         path, found->version, COMM_TRANSPORT_VERSION);
    if (!is_complete(found))
        return error_set(COMM_ERROR_ARGUMENT,
                         "COMM_TRANSPORT_PLUGIN=%s lacks a name or a required function, or its "
                         "addresses exceed %d bytes",
                         path, COMM_TRANSPORT_MAX_ADDRESS_BYTES);
    *table = found;
    return COMM_SUCCESS;
}

void carrier_close(struct carrier *carrier) {
    if (carrier->table && carrier->table->close) carrier->table->close(carrier->context);
    carrier->table = NULL;
    if (carrier->rails) verbs_rails_free(carrier->rails);
    free(carrier->rails);
    carrier->rails = NULL;
}

const char *carrier_device(const struct carrier *carrier, const struct network_owner *owner,
                           const struct network_link *link, unsigned attempt) {
    if (!carrier->rails) return plan_nic(owner->plan, owner->rank, link->channel);
    const char *usual = verbs_rails_choose(carrier->rails, owner, link);
    if (link->on_spare)
        attempt = 1;
    else if (carrier->range == NICS_PLANNED)
        attempt = 0;
    else if (carrier->range == NICS_PLANNED_AND_SPARE)
        attempt %= 2;
    if (attempt == 0) return usual;

    const struct verbs_candidate *turns[VERBS_MAX_PORTS];
    const struct verbs_opened *context = carrier->context;
    int count = verbs_choice_list_turns(&context->choice, usual, link->channel, turns);
    /* An end that passed over a port by itself would leave the rail of the other. */
    bool may_skip = carrier->range == NICS_ANY && !carrier->rails->usable;
    for (int skipped = 0; may_skip && skipped < count; skipped++, attempt++)
        if (verbs_port_is_up(&turns[attempt % count]->port)) break;
    return turns[attempt % count]->name;
}

bool carrier_usual_device_is_up(const struct carrier *carrier, const struct network_owner *owner,
                                const struct network_link *link) {
    const struct verbs_opened *context = carrier->context;
    return !carrier->rails ||
           verbs_port_is_up(&verbs_choice_pick(&context->choice,
                                               carrier_device(carrier, owner, link, 0),
                                               link->channel)
                                 ->port);
}

const char *carrier_name_device(const struct carrier *carrier, const comm_transport_ring_t *ring) {
    const struct verbs_opened *context = carrier->context;
    return verbs_choice_pick(&context->choice, ring->device, ring->channel)->name;
}

const struct mender *carrier_mender(const struct carrier *carrier) {
    if (carrier->table == &tcp_transport) return &tcp_mender;
    return carrier->table == &verbs_transport ? &verbs_mender : NULL;
}

static comm_result_t open_table(struct carrier *carrier, const struct network_owner *owner,
                                const comm_transport_t *table) {
    error_format("it gave no reason");
    if (table == &verbs_transport)
        COMM_TRY(verbs_open(&carrier->context, &carrier->traits, owner->settings, owner->rank,
                            carrier->options.ring_bytes));
    if (table->open) COMM_TRY(table->open(&carrier->context, &carrier->options, &carrier->traits));
    carrier->table = table;
    return COMM_SUCCESS;
}

static comm_result_t report_absence(struct carrier *carrier) {
    carrier->traits = COMM_TRANSPORT_ABSENT;
    return COMM_ERROR_SYSTEM;
}

static comm_result_t open_nccl_plugin(struct carrier *carrier, const struct network_owner *owner) {
    const struct plan *plan = owner->plan;
    struct nccl_owner user = {
        .settings = owner->settings,
        .failure = owner->failure,
        .gpu = owner->gpu ? *owner->gpu : (struct gpu){.device = COMM_DEVICE_HOST},
        .rank = owner->rank,
        .local_index = plan->local_index[owner->rank],
        .local_ranks = plan_host_size(plan, plan->host_of[owner->rank]),
    };
    COMM_TRY(nccl_search(&user.plugin, user.settings, &user.gpu, user.rank));
    if (user.plugin)
        return nccl_transport_open(&carrier->table, &carrier->context, &carrier->traits, &user);
    error_format("neither COMM_TRANSPORT_PLUGIN nor NCCL_NET_PLUGIN names a plug-in there");
    return report_absence(carrier);
}

/* `table` is NULL for NCCL's plug-in, if there is one. */
static void open_here(struct carrier *carrier, const struct network_owner *owner,
                      enum transport kind, const comm_transport_t *table, struct verdict *verdict) {
    *carrier = (struct carrier){.kind = kind, .options = carrier->options};
    enum transport demand = nccl_search_demand(owner->settings);
    comm_result_t result;
    if (demand && demand != kind && kind != TRANSPORT_TCP) {
        error_format("%s names another network there", describe_source(find_name_source()));
        result = report_absence(carrier);
    } else {
        result = table ? open_table(carrier, owner, table) : open_nccl_plugin(carrier, owner);
    }
    verdict->demanded_by = demand == kind ? find_name_source() : NAME_NONE;
    verdict->state = result == COMM_SUCCESS                    ? VERDICT_USABLE
                     : carrier->traits & COMM_TRANSPORT_ABSENT ? VERDICT_ABSENT
                                                               : VERDICT_UNUSABLE;
    snprintf(verdict->text, sizeof verdict->text, "%.*s", (int)sizeof verdict->text - 1,
             result == COMM_SUCCESS ? carrier->table->name : error_message());
}

/* The first rank that stands in the way of a transport, or NO_RANK. */
static int find_obstacle(struct verdict *verdicts, int nranks) {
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

static enum name_source find_demand(const struct verdict *verdicts, int nranks) {
    for (int rank = 0; rank < nranks; rank++)
        if (verdicts[rank].demanded_by) return verdicts[rank].demanded_by;
    return NAME_NONE;
}

static comm_result_t check_same_name(const struct verdict *verdicts, int nranks) {
    for (int rank = 1; rank < nranks; rank++)
        if (strcmp(verdicts[rank].text, verdicts[0].text) != 0)
            return error_set(COMM_ERROR_USAGE,
                             "the network plug-ins differ: rank 0 loaded \"%s\", rank %d \"%s\"",
                             verdicts[0].text, rank, verdicts[rank].text);
    return COMM_SUCCESS;
}

/* Ports can be active and lead nowhere, as those for the NVSwitches do where Linux hides that. */
static comm_result_t try_rails(struct carrier *carrier, const struct network_owner *owner,
                               struct verdict *verdicts, int *obstacle) {
    const struct verbs_opened *context = carrier->context;
    COMM_TRY(SYSTEM_ALLOCATE(carrier->rails, 1));
    COMM_TRY(verbs_rails_try(carrier->rails, &context->choice, owner, obstacle));
    if (*obstacle != NO_RANK)
        snprintf(verdicts[*obstacle].text, sizeof verdicts->text, "%.255s", error_message());
    return COMM_SUCCESS;
}

/* Leaves `carrier` open if every rank can use `kind`, else the reason as the pending message. */
static comm_result_t try_everywhere(struct carrier *carrier, const struct network_owner *owner,
                                    enum transport kind, const comm_transport_t *table,
                                    struct verdict *verdicts) {
    int nranks = owner->plan->nranks;
    open_here(carrier, owner, kind, table, &verdicts[owner->rank]);
    COMM_TRY(bootstrap_all_gather(owner->peers, verdicts, sizeof *verdicts));
    int obstacle = find_obstacle(verdicts, nranks);
    if (obstacle == NO_RANK && kind == TRANSPORT_VERBS)
        COMM_TRY(try_rails(carrier, owner, verdicts, &obstacle));
    if (obstacle == NO_RANK) return check_same_name(verdicts, nranks);

    carrier_close(carrier);
    error_format("the %s transport is unusable on rank %d: %s", settings_transport_name(kind),
                 obstacle, verdicts[obstacle].text);
    enum name_source demand = find_demand(verdicts, nranks);
    if (demand)
        return error_set(COMM_ERROR_SYSTEM, "%s allows no other network, and %s",
                         describe_source(demand), error_message());
    if (obstacle != owner->rank || !(owner->settings->transports & TRANSPORT_TCP))
        return COMM_SUCCESS;
    if (!is_absent_everywhere(verdicts, nranks))
        log_warn(owner->rank, "%s. Falling back to %s.", error_message(),
                 kind == TRANSPORT_VERBS ? "TCP" : "the built-in transports");
    else if (table)
        log_info(owner->rank, "%s", error_message());
    return COMM_SUCCESS;
}

static comm_result_t choose(struct carrier *carrier, const struct network_owner *owner,
                            struct verdict *verdicts) {
    const struct settings *settings = owner->settings;
    error_format("it names no network transport");
    if (settings->transports & TRANSPORT_PLUGIN) {
        const comm_transport_t *plugin = NULL;
        if (*settings->transport_plugin)
            COMM_TRY(carrier_load_plugin(&plugin, settings->transport_plugin));
        COMM_TRY(try_everywhere(carrier, owner, TRANSPORT_PLUGIN, plugin, verdicts));
    }
    if (!carrier->table && settings->transports & TRANSPORT_VERBS)
        COMM_TRY(try_everywhere(carrier, owner, TRANSPORT_VERBS, &verbs_transport, verdicts));
    if (!carrier->table && settings->transports & TRANSPORT_TCP)
        open_here(carrier, owner, TRANSPORT_TCP, &tcp_transport, verdicts);
    if (!carrier->table)
        return error_set(COMM_ERROR_SYSTEM, "COMM_TRANSPORT rules out tcp, and %s",
                         error_message());
    return COMM_SUCCESS;
}

/* ---- Requests that the chosen transport does not meet ---- */

/* Each of these two leaves a warning as the pending message if it returns true. */
static bool ignores_network_name(const struct carrier *carrier, const struct settings *settings) {
    if (!*settings->network || nccl_search_demand(settings) == carrier->kind) return false;
    const char *cause = *settings->transport_plugin ? "COMM_TRANSPORT_PLUGIN is set"
                                                    : "COMM_TRANSPORT rules it out";
    error_format("%s names the network %.64s, but %s, so %s is used",
                 describe_source(find_name_source()), settings->network, cause,
                 carrier->table->name);
    return true;
}

static bool takes_traffic_class(const struct carrier *carrier, const struct settings *settings) {
    if (carrier->kind == TRANSPORT_VERBS) {
        const struct verbs_opened *context = carrier->context;
        return verbs_port_takes_traffic_class(&verbs_choice_pick(&context->choice, NULL, 0)->port);
    }
    if (carrier->kind == TRANSPORT_PLUGIN && !*settings->transport_plugin)
        return nccl_transport_takes_traffic_class(carrier->context);
    error_format("the %s transport has no traffic classes", carrier->table->name);
    return false;
}

static bool ignores_traffic_class(const struct carrier *carrier, const struct settings *settings) {
    if (settings->traffic_class < 0 || takes_traffic_class(carrier, settings)) return false;
    error_format("the config's traffic class %d is not used: %s", settings->traffic_class,
                 error_message());
    return true;
}

enum { REQUEST_KINDS = 2 };
static bool (*const ignores_request[REQUEST_KINDS])(const struct carrier *,
                                                    const struct settings *) = {
    ignores_network_name, ignores_traffic_class};

/* The lowest rank that made such a request warns. Programs make many communicators alike, so a
 * process warns once for each kind of request, and logs the later ones at the info level. */
static comm_result_t report_ignored_requests(const struct carrier *carrier,
                                             const struct network_owner *owner) {
    static atomic_bool has_warned[REQUEST_KINDS];
    uint8_t *ignored; /* by rank, with a bit for each kind of request */
    COMM_TRY(SYSTEM_ALLOCATE(ignored, owner->plan->nranks));
    for (int i = 0; i < REQUEST_KINDS; i++)
        ignored[owner->rank] |= ignores_request[i](carrier, owner->settings) << i;
    comm_result_t result = bootstrap_all_gather(owner->peers, ignored, sizeof *ignored);
    unsigned to_report = result == COMM_SUCCESS ? ignored[owner->rank] : 0;
    for (int rank = 0; rank < owner->rank; rank++) to_report &= ~ignored[rank];
    free(ignored);
    for (int i = 0; i < REQUEST_KINDS; i++) {
        if (!(to_report >> i & 1) || !ignores_request[i](carrier, owner->settings)) continue;
        bool is_repeat = atomic_exchange(&has_warned[i], true);
        (is_repeat ? log_info : log_warn)(owner->rank, "%s", error_message());
    }
    return result;
}

comm_result_t carrier_agree(struct carrier *carrier, const struct network_owner *owner) {
    const struct plan *plan = owner->plan;
    /* Each channel has a ring neighbour and up to two tree neighbours, in both directions. */
    size_t rings = (size_t)plan->network_channels * 2 * (plan->nranks > 3 ? 3 : plan->nranks - 1);
    carrier->options = (comm_transport_options_t){
        .explain = error_format,
        .devices = owner->settings->ib_hca,
        .gid_index = owner->settings->ib_gid_index,
        .ring_bytes = rings * plan->network.depth * plan->ring_slot_bytes,
    };
    struct verdict *verdicts;
    COMM_TRY(SYSTEM_ALLOCATE(verdicts, plan->nranks));
    comm_result_t result = choose(carrier, owner, verdicts);
    free(verdicts);
    return result == COMM_SUCCESS ? report_ignored_requests(carrier, owner) : result;
}
