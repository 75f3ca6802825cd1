#include "base/nccl_variables.h"
#include "base/error.h"
#include "base/text.h"
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define PUT(...) (snprintf(value, SETTING_TEXT_BYTES, __VA_ARGS__), COMM_SUCCESS)
#define TRANSLATOR(name)                                                                           \
    static comm_result_t name(const struct nccl_variable *row __attribute__((unused)),             \
                              const char *text __attribute__((unused)), char *value)

enum { DEFAULT_OUTAGE_LIMIT_MS = 20 * 1000 };

const char *nccl_variable(const char *name) {
    static _Thread_local char value[SETTING_TEXT_BYTES + 1];
    const char *text = getenv(name);
    snprintf(value, sizeof value, "%s", text ? text : "");
    return text_trim(value);
}

/* Leaves `number` alone if the variable is not set. */
static comm_result_t read_number(const char *name, long *number) {
    const char *text = nccl_variable(name);
    if (!*text) return COMM_SUCCESS;
    char *end;
    *number = strtol(text, &end, strcasestr(text, "0x") ? 16 : 10);
    if (!*end && *number >= 0) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT,
                     "%s=\"%s\" is not valid: it accepts a whole number from 0", name, text);
}

static long number_of(const char *name) { return strtol(nccl_variable(name), NULL, 0); }

static bool is_on(const char *text) {
    return strtol(text, NULL, 0) || !strcasecmp(text, "true") || !strcasecmp(text, "yes") ||
           !strcasecmp(text, "on");
}

TRANSLATOR(copy) { return PUT("%s", text); }
TRANSLATOR(off_if_on) { return is_on(text) ? PUT("0") : COMM_SUCCESS; }
TRANSLATOR(off_if_off) { return is_on(text) ? COMM_SUCCESS : PUT("0"); }
TRANSLATOR(key_index) { return PUT("index:%s", text); }
TRANSLATOR(key) { return strcmp(text, "-1") == 0 ? COMM_SUCCESS : PUT("%s", text); }

TRANSLATOR(debug_level) {
    if (strcasecmp(text, "trace") == 0) return PUT("calls");
    return strcasecmp(text, "info") == 0 ? PUT("info") : COMM_SUCCESS;
}

TRANSLATOR(debug_topics) {
    bool has_calls = strcasestr(text, "all,") || strcasecmp(text, "all") == 0;
    for (const char *at = text; (at = strcasestr(at, "ll")); at++)
        has_calls |=
            at >= text + 2 && (!strncasecmp(at - 2, "co", 2) || !strncasecmp(at - 2, "ca", 2));
    return *value && has_calls && *text != '^' ? PUT("calls") : COMM_SUCCESS;
}

TRANSLATOR(rule_out) {
    if (is_on(text)) text_append(value, SETTING_TEXT_BYTES, "%s^%s", *value ? "," : "", row->word);
    return COMM_SUCCESS;
}

enum distance { LOC, PIX, PXB, PHB, SYS, NVL, DISTANCES };

static comm_result_t read_distance(const char *name, const char *text, enum distance *distance) {
    static const char *const words[] = {"LOC", "PIX", "PXB", "PHB", "SYS", "NVL"};
    char *end;
    long number = strtol(text, &end, 10);
    *distance = *end || number < 0 ? DISTANCES : MIN(number, SYS);
    for (int i = 0; i < DISTANCES; i++)
        if (strcasecmp(text, words[i]) == 0) *distance = i;
    if (*distance != DISTANCES) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT,
                     "%s=\"%s\" is not valid: it accepts LOC, NVL, PIX, PXB, PHB, SYS or a whole "
                     "number from 0",
                     name, text);
}

TRANSLATOR(level) {
    static const char *const levels[] = {"", "switch", "switch", "socket", "host", "nvlink"};
    enum distance distance;
    COMM_TRY(read_distance(row->name, text, &distance));
    return distance == NVL && row->word ? COMM_SUCCESS : PUT("%s", levels[distance]);
}

TRANSLATOR(none_if_local) {
    enum distance distance;
    COMM_TRY(read_distance(row->name, text, &distance));
    return distance != LOC ? COMM_SUCCESS : row->word ? rule_out(row, "1", value) : PUT("0");
}

TRANSLATOR(lower_cap) {
    long cap = 0;
    if (*text == '-' && isdigit((unsigned char)text[1])) return COMM_SUCCESS; /* NCCL's unset */
    COMM_TRY(read_number(row->name, &cap));
    return cap > 0 && (!*value || cap < strtol(value, NULL, 10)) ? PUT("%ld", cap) : COMM_SUCCESS;
}

/* One algorithm, for all calls or for some. */
static bool is_pinned(const char *algorithms) { return !strpbrk(algorithms, "^,"); }

TRANSLATOR(off_if_pinned) { return is_pinned(text) ? PUT("0") : COMM_SUCCESS; }

TRANSLATOR(on_if_channels_are_pinned) {
    static const char *const counts[] = {"NCHANNELS", "NRINGS", "CTAS"};
    long least = 1, most = 0;
    if (!is_pinned(text)) return COMM_SUCCESS;
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        char low[32], high[32];
        snprintf(low, sizeof low, "NCCL_MIN_%s", counts[i]);
        snprintf(high, sizeof high, "NCCL_MAX_%s", counts[i]);
        least = MAX(least, number_of(low));
        if (number_of(high) > 0 && (!most || number_of(high) < most)) most = number_of(high);
    }
    return most && least >= most ? PUT("1") : COMM_SUCCESS;
}

/* They never lower it: old recipes have values that were meant to lengthen an older default. */
static comm_result_t raise_outage_limit(double milliseconds, char *value) {
    const double year_ms = 365 * 24 * 3600e3;
    long limit_ms = (long)MIN(milliseconds, year_ms);
    return limit_ms > MAX(strtol(value, NULL, 10), DEFAULT_OUTAGE_LIMIT_MS) ? PUT("%ldms", limit_ms)
                                                                            : COMM_SUCCESS;
}

/* These two are how long NCCL would go on trying, by the rules and defaults in its manual. */
TRANSLATOR(verbs_patience) {
    long exponent = 20, tries = 7;
    COMM_TRY(read_number("NCCL_IB_TIMEOUT", &exponent));
    COMM_TRY(read_number("NCCL_IB_RETRY_CNT", &tries));
    return raise_outage_limit(exponent == 0 || exponent >= 32
                                  ? INFINITY
                                  : 4.096e-3 * (double)((1L << exponent) * MIN(tries, 7)),
                              value);
}

TRANSLATOR(socket_patience) {
    long tries = 34, sleep_ms = 100;
    COMM_TRY(read_number("NCCL_SOCKET_RETRY_CNT", &tries));
    COMM_TRY(read_number("NCCL_SOCKET_RETRY_SLEEP_MSEC", &sleep_ms));
    return raise_outage_limit(((double)tries + 1) * (double)tries / 2 * (double)sleep_ms, value);
}

#define PATIENCE "The time for which NCCL would go on trying, if that is over 20 s"

// clang-format off
const struct nccl_variable nccl_followed[] = {
    {"NCCL_DEBUG", "COMM_DEBUG", debug_level, NULL, "INFO is info, and TRACE is calls"},
    {"NCCL_DEBUG_SUBSYS", "COMM_DEBUG", debug_topics, NULL, "COLL, CALL or ALL makes info calls"},
    {"NCCL_DEBUG_FILE", "COMM_DEBUG_FILE", copy, NULL, "The file is added to, not replaced"},
    {"NCCL_SOCKET_IFNAME", "COMM_SOCKET_IFNAME", copy, NULL, ""},
    {"NCCL_HOSTID", "COMM_HOST_ID", copy, NULL, ""},
    {"NCCL_COMM_ID", "COMM_ID", copy, NULL, ""},
    {"NCCL_IB_HCA", "COMM_IB_HCA", copy, NULL, "Rails and planes in it are passed over"},
    {"NCCL_IB_GID_INDEX", "COMM_IB_GID_INDEX", copy, NULL, ""},
    {"NCCL_IB_TC", "COMM_IB_TRAFFIC_CLASS", copy, NULL, ""},
    {"NCCL_IB_SL", "COMM_IB_SERVICE_LEVEL", copy, NULL, ""},
    {"NCCL_IB_PKEY", "COMM_IB_PARTITION_KEY", key_index, NULL, "As an index"},
    {"NCCL_IB_PKEY_VALUE", "COMM_IB_PARTITION_KEY", key, NULL, "As a key, which wins"},
    {"NCCL_IB_TIMEOUT", "COMM_OUTAGE_LIMIT", verbs_patience, NULL, PATIENCE},
    {"NCCL_IB_RETRY_CNT", "COMM_OUTAGE_LIMIT", verbs_patience, NULL, "The same"},
    {"NCCL_SOCKET_RETRY_CNT", "COMM_OUTAGE_LIMIT", socket_patience, NULL, "The same"},
    {"NCCL_SOCKET_RETRY_SLEEP_MSEC", "COMM_OUTAGE_LIMIT", socket_patience, NULL, "The same"},
    {"NCCL_P2P_DISABLE", "COMM_TRANSPORT", rule_out, "p2p", "Rules out p2p"},
    {"NCCL_SHM_DISABLE", "COMM_TRANSPORT", rule_out, "shm", "Rules out shm"},
    {"NCCL_IB_DISABLE", "COMM_TRANSPORT", rule_out, "verbs", "Rules out verbs"},
    {"NCCL_P2P_LEVEL", "COMM_TRANSPORT", none_if_local, "p2p", "LOC rules out p2p"},
    {"NCCL_P2P_LEVEL", "COMM_P2P_LEVEL", level, NULL, "PIX and PXB are both switch"},
    {"NCCL_IB_CUDA_SUPPORT", "COMM_GPU_DIRECT", off_if_off, NULL, "0 turns it off"},
    {"NCCL_IB_GDR_LEVEL", "COMM_GPU_DIRECT", none_if_local, NULL, "LOC turns it off"},
    {"NCCL_NET_GDR_LEVEL", "COMM_GPU_DIRECT", none_if_local, NULL, "LOC turns it off"},
    {"NCCL_IB_GDR_LEVEL", "COMM_GPU_DIRECT_LEVEL", level, "nic", ""},
    {"NCCL_NET_GDR_LEVEL", "COMM_GPU_DIRECT_LEVEL", level, "nic", ""},
    {"NCCL_MAX_CTAS", "COMM_MAX_BLOCKS", lower_cap, NULL, "The lowest of the three counts"},
    {"NCCL_MAX_NCHANNELS", "COMM_MAX_BLOCKS", lower_cap, NULL, ""},
    {"NCCL_MAX_NRINGS", "COMM_MAX_BLOCKS", lower_cap, NULL, ""},
    {"NCCL_LOCAL_REGISTER", "COMM_ZERO_COPY", off_if_off, NULL, "0 turns it off"},
    {"NCCL_WIN_ENABLE", "COMM_ZERO_COPY", off_if_off, NULL, "0 turns it off"},
    {"NCCL_P2P_DIRECT_DISABLE", "COMM_ZERO_COPY", off_if_on, NULL, "1 turns it off"},
    {"NCCL_ALGO", "COMM_ZERO_COPY", off_if_pinned, NULL,
     "A single algorithm turns it off, so that every run gives the same bits"},
    {"NCCL_ALGO", "COMM_REPRODUCIBLE", on_if_channels_are_pinned, NULL,
     "On for a single algorithm, if the least and the most channels or CTAs are the same"},
    {"NCCL_NET", .note = "[Chooses the network](networks.md#nccls-network-plug-ins)"},
    {"NCCL_NET_PLUGIN", .note = "The same"},
    {"NCCL_TOPO_FILE", .note = "[Describes the machine](topology.md#topology-files)"},
    {"NCCL_COMM_BLOCKING", .note = "Overrides the config's `blocking`"},
    {"NCCL_CONF_FILE", .note = "Is read in place of `~/.nccl.conf`"},
    {0}};

#define UNFOLLOWED(name, harmless, reason) {name, .word = (harmless), .note = (reason)}
#define BY_GID "the GID is chosen without it; set NCCL_IB_GID_INDEX"
#define NO_PXN "no GPU sends by another's NIC"
#define NO_MNNVL "NVLink is not used between hosts"

const struct nccl_variable nccl_unfollowed[] = {
    UNFOLLOWED("NCCL_SOCKET_FAMILY", "", "IPv4 and IPv6 are both tried"),
    UNFOLLOWED("NCCL_OOB_NET_ENABLE", "0", "control messages always go by TCP"),
    UNFOLLOWED("NCCL_OOB_NET_IFNAME", "", "control messages go by NCCL_SOCKET_IFNAME"),
    UNFOLLOWED("NCCL_IPC_USE_ABSTRACT_SOCKET", "1", "ranks of a host meet at abstract sockets"),
    UNFOLLOWED("NCCL_CROSS_NIC", "1 2", "collectives keep to rails where hosts are alike, but sends and receives cross them"),
    UNFOLLOWED("NCCL_NETDEVS_POLICY", "AUTO", "each GPU uses its nearest NICs"),
    UNFOLLOWED("NCCL_IB_MERGE_NICS", "0", "each port is a NIC of its own"),
    UNFOLLOWED("NCCL_NET_MERGE_POLICY", "", "each port is a NIC of its own"),
    UNFOLLOWED("NCCL_NET_MERGE_LEVEL", "LOC 0", "each port is a NIC of its own"),
    UNFOLLOWED("NCCL_IB_ADDR_FAMILY", "AF_INET", BY_GID),
    UNFOLLOWED("NCCL_IB_ADDR_RANGE", "", BY_GID),
    UNFOLLOWED("NCCL_IB_ROCE_VERSION_NUM", "2", BY_GID),
    UNFOLLOWED("NCCL_IB_FIFO_TC", "", "credits travel in the data's traffic class"),
    UNFOLLOWED("NCCL_IB_QPS_PER_CONNECTION", "1", "verbs has one queue pair for each channel"),
    UNFOLLOWED("NCCL_IB_ADAPTIVE_ROUTING", "0", "verbs does not shape its messages for it"),
    UNFOLLOWED("NCCL_IB_OOO_RQ", "0", "verbs takes its messages in order"),
    UNFOLLOWED("NCCL_IB_ECE_ENABLE", "0", "verbs does not negotiate ECE"),
    UNFOLLOWED("NCCL_IB_PCI_RELAXED_ORDERING", "1 2", "verbs asks for it wherever it is to be had"),
    UNFOLLOWED("NCCL_NET_GDR_READ", "1", "GPUDirect is used in both directions or in neither"),
    UNFOLLOWED("NCCL_NET_GDR_C2C", "0", "NICs on the processor need NCCL_NET_GDR_LEVEL=PHB"),
    UNFOLLOWED("NCCL_DMABUF_ENABLE", "1", "dma-buf is used where the NIC takes it"),
    UNFOLLOWED("NCCL_PXN_DISABLE", "1", NO_PXN),
    UNFOLLOWED("NCCL_P2P_PXN_LEVEL", "0", NO_PXN),
    UNFOLLOWED("NCCL_PXN_C2C", "0", NO_PXN),
    UNFOLLOWED("NCCL_COLLNET_ENABLE", "0", "the network's switches do not reduce"),
    UNFOLLOWED("NCCL_NVLS_ENABLE", "0 2", "NVSwitches do not reduce"),
    UNFOLLOWED("NCCL_MNNVL_ENABLE", "0 2", NO_MNNVL),
    UNFOLLOWED("NCCL_MNNVL_UUID", "", NO_MNNVL),
    UNFOLLOWED("NCCL_MNNVL_CLIQUE_ID", "", NO_MNNVL),
    UNFOLLOWED("NCCL_LAUNCH_ORDER_IMPLICIT", "0", "calls of different communicators are not put in order"),
    UNFOLLOWED("NCCL_ENV_PLUGIN", "none", "it is not loaded, so its variables are unknown"),
    UNFOLLOWED("NCCL_PROFILER_PLUGIN", "none", "it is not loaded; see COMM_TRACE"),
    UNFOLLOWED("NCCL_TOPO_DUMP_FILE", "", "it is not written; see comm-topo"),
    {0}};

_Static_assert(sizeof nccl_followed / sizeof *nccl_followed <= 64 &&
               sizeof nccl_unfollowed / sizeof *nccl_unfollowed <= 64, "a bit for each row");

/* Without their NCCL_. */
const char *const nccl_tuning[] = {
    "ALLOC_P2P_NET_LL_BUFFERS", "BUFFSIZE", "CGA_CLUSTER_SIZE", "CHECKS_DISABLE", "CHECK_MODE",
    "CHECK_POINTERS", "COLLNET_NODE_THRESHOLD", "CTA_POLICY", "CUMEM_ENABLE", "CUMEM_HOST_ENABLE",
    "DEBUG_TIMESTAMP_FORMAT", "DEBUG_TIMESTAMP_LEVELS", "GDRCOPY_ENABLE", "GDRCOPY_FIFO_ENABLE",
    "GDRCOPY_FLUSH_ENABLE", "GDRCOPY_SYNC_ENABLE", "GRAPH_MIXING_SUPPORT", "GRAPH_REGISTER",
    "GRAPH_STREAM_ORDERING", "IB_AR_THRESHOLD", "IB_RETURN_ASYNC_EVENTS", "IB_SPLIT_DATA_ON_QPS",
    "IGNORE_COLLNET_MISMATCH", "IGNORE_CPU_AFFINITY", "IGNORE_NET_MISMATCH", "LAUNCH_MODE",
    "LAUNCH_RACE_FATAL", "LEGACY_CUDA_REGISTER", "LL_THRESHOLD", "MEM_SYNC_DOMAIN", "MIN_CTAS",
    "MIN_NCHANNELS", "MIN_NRINGS", "MULTI_RANK_GPU_ENABLE", "NET_SHARED_BUFFERS",
    "NET_SHARED_COMMS", "NSOCKS_PERTHREAD", "NTHREADS", "NVB_DISABLE", "P2P_LL_THRESHOLD",
    "P2P_NET_CHUNKSIZE", "PROTO", "RAS_ADDR", "RAS_ENABLE", "RAS_TIMEOUT_FACTOR", "RUNTIME_CONNECT",
    "SET_STACK_SIZE", "SET_THREAD_NAME", "SINGLE_RING_THRESHOLD", "SOCKET_MAGIC", "SOCKET_NTHREADS",
    "SOCKET_POLL_TIMEOUT_MSEC", "SYM_GIN_KERNELS_ENABLE", "TREE_THRESHOLD", "TUNER_PLUGIN",
    "UID_STAGGER_RATE", "UID_STAGGER_THRESHOLD", NULL};
// clang-format on
