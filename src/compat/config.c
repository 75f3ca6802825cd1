#include "compat/config.h"
#include "base/nccl_table.h"
#include "base/settings.h"
#include "compat/errors.h"
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Frameworks have timeouts of their own, and rely on a failed stream standing still until they act.
 */
comm_result_t compat_set_defaults(void) {
    COMM_TRY(compat_result(comm_set_default("COMM_TIMEOUT", "off")));
    COMM_TRY(compat_result(comm_set_default("COMM_RELEASE_DELAY", "forever")));
    COMM_TRY(compat_result(comm_set_default("COMM_MERGE_GROUPS", "1")));
    return compat_result(comm_set_default("COMM_LIKE_NCCL", "1"));
}

comm_result_t compat_read_struct(void *ours, size_t bytes, const void *theirs) {
    if (!theirs) return COMM_SUCCESS;
    struct compat_header header;
    memcpy(&header, theirs, sizeof header);
    if (header.magic != COMPAT_MAGIC || header.size < sizeof header)
        return compat_fail(COMM_ERROR_ARGUMENT, "the config is not initialised: start it from "
                                                "NCCL's initializer, such as "
                                                "NCCL_CONFIG_INITIALIZER");
    memcpy(ours, theirs, MIN(header.size, bytes));
    return COMM_SUCCESS;
}

/* A field that has no effect. Without a reason it only tunes NCCL's own workings, and is listed at
 * the info level. With one, any value but zero asks for something that a user would miss. */
struct unused_field {
    const char *name;
    size_t offset;
    const char *reason;
};

#define NO_CTA_POLICY "collectives always run as kernels; maxCTAs limits their blocks"
#define FIELD(name) #name, offsetof(struct compat_config, name)
#define CALL_FIELD(name) "one call's " #name, offsetof(struct compat_call_config, name)

static const struct unused_field unused_fields[] = {
    {FIELD(collnetEnable), "the network's switches do not reduce"},
    {FIELD(CTAPolicy), NO_CTA_POLICY},
    {FIELD(launchOrderImplicit), "calls of different communicators are not put in order"},
    {FIELD(cgaClusterSize), NULL},
    {FIELD(minCTAs), NULL},
    {FIELD(splitShare), NULL},
    {FIELD(shrinkShare), NULL},
    {FIELD(nvlsCTAs), NULL},
    {FIELD(nChannelsPerNetPeer), NULL},
    {FIELD(nvlinkCentricSched), NULL},
    {FIELD(numRmaCtx), NULL},
    {FIELD(maxP2pPeers), NULL},
    {FIELD(graphStreamOrdering), NULL},
    {FIELD(numRmaSig), NULL},
    {FIELD(rmaEagerInit), NULL},
    {FIELD(hostCftMode), NULL},
    {FIELD(nvlsHostMode), NULL},
    {0}};

static const struct unused_field unused_call_fields[] = {
    {CALL_FIELD(maxCTAs), "only the communicator's maxCTAs limits the blocks"},
    {CALL_FIELD(CTAPolicy), NO_CTA_POLICY},
    {CALL_FIELD(minCTAs), NULL},
    {CALL_FIELD(nvlsCTAs), NULL},
    {CALL_FIELD(cgaClusterSize), NULL},
    {0}};

/* `reported` has a bit for each of `fields`. An older release's struct ends before some of them. */
static void report_unused(const struct unused_field *fields, _Atomic uint32_t *reported,
                          const struct compat_header *config) {
    for (int i = 0; fields[i].name; i++) {
        const struct unused_field *field = &fields[i];
        if (field->offset + sizeof(int) > config->size) continue;
        int value;
        memcpy(&value, (const char *)config + field->offset, sizeof value);
        if (value == COMPAT_UNSET || (field->reason && value == 0)) continue;
        if (atomic_fetch_or(reported, 1U << i) & 1U << i) continue;
        if (field->reason)
            log_warn(NO_RANK, "%s=%d in the config is not followed: %s", field->name, value,
                     field->reason);
        else
            log_info(NO_RANK, "%s=%d in the config is tuning with no meaning here", field->name,
                     value);
    }
}

/* The values of graphUsageMode. */
enum { NO_GRAPHS, ONE_GRAPH, MIXED_GRAPHS };

/* As in NCCL, these variables replace the config's values. */
static void apply_variables(struct compat_config *config) {
    const char *blocking = nccl_variable("NCCL_COMM_BLOCKING");
    if (setting_is_one_of(blocking, "0 1")) config->blocking = *blocking == '1';
    if (strtol(nccl_variable("NCCL_MAX_CTAS"), NULL, 0) > 0) config->maxCTAs = COMPAT_UNSET;
    const char *mixing = nccl_variable("NCCL_GRAPH_MIXING_SUPPORT");
    if (setting_is_one_of(mixing, "0 1"))
        config->graphUsageMode = *mixing == '1' ? MIXED_GRAPHS : NO_GRAPHS;
}

comm_result_t compat_translate_config(comm_config_t *ours, const struct compat_config *config) {
    static _Atomic uint32_t reported;
    struct compat_config theirs = {
        .blocking = COMPAT_UNSET, .maxCTAs = COMPAT_UNSET, .graphUsageMode = COMPAT_UNSET};
    COMM_TRY(compat_read_struct(&theirs, sizeof theirs, config));
    COMM_TRY(compat_set_defaults());
    if (config) {
        settings_load(&(struct settings){0}); /* for the log's level; the init reports any error */
        report_unused(unused_fields, &reported, &theirs.header);
    }
    apply_variables(&theirs);
    *ours = (comm_config_t){.size = sizeof *ours,
                            .nonblocking = theirs.blocking == 0,
                            .max_blocks = theirs.maxCTAs == COMPAT_UNSET ? 0 : theirs.maxCTAs,
                            .name = theirs.commName,
                            .network = theirs.netName,
                            .traffic_class = MAX(theirs.trafficClass, 0),
                            .no_graph_mixing = theirs.graphUsageMode == NO_GRAPHS ||
                                               theirs.graphUsageMode == ONE_GRAPH};
    return COMM_SUCCESS;
}

comm_result_t compat_check_call_config(const struct compat_call_config *config) {
    static _Atomic uint32_t reported;
    static atomic_flag has_reported_algorithm = ATOMIC_FLAG_INIT;
    struct compat_call_config theirs = {0};
    COMM_TRY(compat_read_struct(&theirs, sizeof theirs, config));
    if (theirs.launchCompletionEvent)
        return compat_fail(COMM_ERROR_USAGE, "launchCompletionEvent is not supported by libcomm. "
                                             "Record the event on the stream instead.");
    report_unused(unused_call_fields, &reported, &theirs.header);
    if (theirs.algSelection && *theirs.algSelection &&
        !atomic_flag_test_and_set(&has_reported_algorithm))
        log_warn(NO_RANK,
                 "one call's algSelection=%s in the config is not followed: libcomm has algorithms "
                 "of its own. COMM_REPRODUCIBLE=1 fixes the order of additions.",
                 theirs.algSelection);
    return COMM_SUCCESS;
}
