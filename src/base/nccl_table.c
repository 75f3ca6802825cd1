#include "base/nccl_table.h"
#include "base/nccl_algo.h"
#include "base/text.h"
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define PUT(...) (snprintf(value, SETTING_TEXT_BYTES, __VA_ARGS__), true)
#define TRANSLATOR(name)                                                                           \
    static bool name(const struct nccl_variable *row __attribute__((unused)),                      \
                     const char *text __attribute__((unused)), char *value)

enum { DEFAULT_OUTAGE_LIMIT_MS = 20 * 1000 };

const char *nccl_variable(const char *name) {
    static _Thread_local char value[SETTING_TEXT_BYTES + 1];
    const char *text = getenv(name);
    snprintf(value, sizeof value, "%s", text ? text : "");
    return text_trim(value);
}

/* As in NCCL, a number may be decimal, octal or hexadecimal, and what follows it does not matter.
 */
static bool read_number(const char *text, long *number) {
    char *end;
    *number = strtol(text, &end, 0);
    return end > text;
}

/* A negative number is NCCL's way to say that a variable is not set. */
static long number_or(const char *name, long fallback) {
    long number;
    return read_number(nccl_variable(name), &number) && number >= 0 ? number : fallback;
}

static bool is_on(const char *text) {
    return strtol(text, NULL, 0) || setting_is_one_of(text, "true yes on y");
}

bool nccl_variable_is_on(const char *name) { return is_on(nccl_variable(name)); }

TRANSLATOR(copy) { return PUT("%s", text); }
TRANSLATOR(off_if_on) { return !is_on(text) || PUT("0"); }
TRANSLATOR(off_if_off) { return is_on(text) || PUT("0"); }
TRANSLATOR(automatic_if_two) { return strtol(text, NULL, 0) == 2 || PUT("%d", is_on(text)); }

/* The row's word goes before the number. */
TRANSLATOR(copy_number) {
    long number;
    return read_number(text, &number) && (number < 0 || PUT("%s%ld", row->word, number));
}

TRANSLATOR(partition_key) {
    long key;
    return read_number(text, &key) && (key < 0 || PUT("%#lx", key));
}

TRANSLATOR(debug_level) {
    if (strcasecmp(text, "trace") == 0) return PUT("calls");
    return strcasecmp(text, "info") != 0 || PUT("info");
}

TRANSLATOR(debug_topics) {
    bool has_calls = setting_is_one_of("all", text) || setting_is_one_of("coll", text) ||
                     setting_is_one_of("call", text);
    return !*value || !has_calls || *text == '^' || PUT("calls");
}

TRANSLATOR(rule_out) {
    if (is_on(text)) text_append(value, SETTING_TEXT_BYTES, "%s^%s", *value ? "," : "", row->word);
    return true;
}

/* ---- Path levels ---- */

enum path_level { PATH_NONE, PATH_NVLINK, PATH_SWITCH, PATH_SOCKET, PATH_HOST, PATH_UNKNOWN };

static enum path_level read_path_level(const char *text) {
    static const char *const nccl_names[] = {"LOC", "NVL NVB C2C", "PIX PXB P2C PXN", "PHB", "SYS"};
    static const enum path_level by_number[] = {PATH_NONE, PATH_SWITCH, PATH_SWITCH, PATH_SOCKET,
                                                PATH_HOST};
    if (isdigit((unsigned char)*text)) return by_number[MIN(strtoul(text, NULL, 0), 4)];
    enum path_level level = PATH_NONE;
    while (level < PATH_UNKNOWN && !setting_is_one_of(text, nccl_names[level])) level++;
    return level;
}

static const char *const path_words[] = {"", "nvlink", "switch", "socket", "host"};

TRANSLATOR(p2p_level) {
    enum path_level level = read_path_level(text);
    return level != PATH_UNKNOWN && PUT("%s", path_words[level]);
}

TRANSLATOR(rule_out_if_local) {
    return read_path_level(text) != PATH_NONE || rule_out(row, "1", value);
}

/* No NIC is as near as NVLink, so that level turns GPUDirect off too. */
TRANSLATOR(off_if_no_nic_is_near) { return read_path_level(text) > PATH_NVLINK || PUT("0"); }

TRANSLATOR(switch_level_if_off) { return is_on(text) || PUT("switch"); }

TRANSLATOR(nic_level) {
    if (setting_is_one_of(text, "P2C PXN")) return PUT("c2c");
    enum path_level level = read_path_level(text);
    return level != PATH_UNKNOWN && (level <= PATH_NVLINK || PUT("%s", path_words[level]));
}

/* ---- Channels, and requests for a fixed order ---- */

/* NCCL has three names for its number of channels. Zero means that none of them gives a bound. */
static long least_channels(void) {
    long least = MAX(number_or("NCCL_MIN_NCHANNELS", 0), number_or("NCCL_MIN_NRINGS", 0));
    return MAX(least, number_or("NCCL_MIN_CTAS", 0));
}

static long most_channels(void) {
    const long caps[] = {number_or("NCCL_MAX_NCHANNELS", 0), number_or("NCCL_MAX_NRINGS", 0),
                         number_or("NCCL_MAX_CTAS", 0)};
    long most = 0;
    for (size_t i = 0; i < sizeof caps / sizeof *caps; i++)
        if (caps[i] > 0 && (!most || caps[i] < most)) most = caps[i];
    return most;
}

static enum nccl_algo_pin algorithm_pin(void) {
    return nccl_algo_find_pin(nccl_variable("NCCL_ALGO"));
}

/* With one algorithm on a fixed number of channels, NCCL adds in the same order at every size. */
static bool asks_for_fixed_bits(void) {
    long most = most_channels();
    return most > 0 && most <= MAX(least_channels(), 1) && algorithm_pin() != NCCL_ALGO_FREE;
}

TRANSLATOR(off_if_pinned) { return algorithm_pin() == NCCL_ALGO_FREE || PUT("0"); }
TRANSLATOR(on_for_fixed_bits) { return !asks_for_fixed_bits() || PUT("1"); }

/* Reproducible mode gives fixed bits on any number of blocks, so a pin that only asks for them
 * would just make it slow. Inference servers pin a single channel, or name the reduction in
 * NCCL_ALGO. Cloud recipes such as NCCL_ALGO=Ring with 12 channels mean their number, and it stays
 * a cap. */
static bool only_asks_for_fixed_bits(long cap) {
    const char *reproducible = nccl_variable("COMM_REPRODUCIBLE");
    if (*reproducible && !is_on(reproducible)) return false;
    return cap <= least_channels() && asks_for_fixed_bits() &&
           (cap == 1 || algorithm_pin() == NCCL_ALGO_PINNED_BY_NAME);
}

TRANSLATOR(lower_cap) {
    long cap;
    if (!read_number(text, &cap)) return false;
    if (cap <= 0 || only_asks_for_fixed_bits(cap)) return true;
    return (*value && strtol(value, NULL, 10) <= cap) || PUT("%ld", cap);
}

/* ---- NVLS ---- */

TRANSLATOR(off_if_nvls_is_forbidden) {
    return nccl_algo_find_nvls(text) != NCCL_ALGO_FORBIDS_NVLS || PUT("0");
}

TRANSLATOR(nvls_if_demanded) {
    return nccl_algo_find_nvls(text) != NCCL_ALGO_DEMANDS_NVLS || PUT("nvls");
}

/* ---- How long an outage may last ---- */

/* The limit is never lowered: old recipes have values that were meant to lengthen an older default.
 */
static bool raise_outage_limit(const char *text, double milliseconds, char *value) {
    const double year_ms = 365 * 24 * 3600e3;
    long limit_ms = (long)MIN(milliseconds, year_ms);
    return read_number(text, &(long){0}) &&
           (limit_ms <= MAX(strtol(value, NULL, 10), DEFAULT_OUTAGE_LIMIT_MS) ||
            PUT("%ldms", limit_ms));
}

/* These two work out how long NCCL would go on trying, by the rules and defaults in its guide. */
TRANSLATOR(verbs_retry_time) {
    long exponent = number_or("NCCL_IB_TIMEOUT", 20), tries = number_or("NCCL_IB_RETRY_CNT", 7);
    bool is_endless = exponent == 0 || exponent >= 32;
    return raise_outage_limit(
        text, is_endless ? INFINITY : 4.096e-3 * (double)((1L << exponent) * MIN(tries, 7)), value);
}

TRANSLATOR(socket_retry_time) {
    double tries = (double)number_or("NCCL_SOCKET_RETRY_CNT", 34);
    double sleep_ms = (double)number_or("NCCL_SOCKET_RETRY_SLEEP_MSEC", 100);
    return raise_outage_limit(text, (tries + 1) * tries / 2 * sleep_ms, value);
}

#define RETRY_TIME "The time for which NCCL would go on trying, if that is over 20 s"

// clang-format off
const struct nccl_variable nccl_followed[] = {
    {"NCCL_DEBUG", "COMM_DEBUG", debug_level, NULL, "INFO is info, and TRACE is calls. VERSION prints one line"},
    {"NCCL_DEBUG_SUBSYS", "COMM_DEBUG", debug_topics, NULL, "COLL, CALL or ALL makes info calls"},
    {"NCCL_DEBUG_FILE", "COMM_DEBUG_FILE", copy, NULL, "The file is added to, not replaced"},
    {"NCCL_SOCKET_IFNAME", "COMM_SOCKET_IFNAME", copy, NULL, ""},
    {"NCCL_HOSTID", "COMM_HOST_ID", copy, NULL, ""},
    {"NCCL_COMM_ID", "COMM_ID", copy, NULL, ""},
    {"NCCL_IB_HCA", "COMM_IB_HCA", copy, NULL, "Rails and planes in it are passed over"},
    {"NCCL_IB_GID_INDEX", "COMM_IB_GID_INDEX", copy_number, "", ""},
    {"NCCL_IB_TC", "COMM_IB_TRAFFIC_CLASS", copy_number, "", ""},
    {"NCCL_IB_SL", "COMM_IB_SERVICE_LEVEL", copy_number, "", ""},
    {"NCCL_IB_PKEY", "COMM_IB_PARTITION_KEY", copy_number, "index:", "As an index"},
    {"NCCL_IB_PKEY_VALUE", "COMM_IB_PARTITION_KEY", partition_key, NULL, "As a key, which wins"},
    {"NCCL_IB_TIMEOUT", "COMM_OUTAGE_LIMIT", verbs_retry_time, NULL, RETRY_TIME},
    {"NCCL_IB_RETRY_CNT", "COMM_OUTAGE_LIMIT", verbs_retry_time, NULL, "The same"},
    {"NCCL_SOCKET_RETRY_CNT", "COMM_OUTAGE_LIMIT", socket_retry_time, NULL, "The same"},
    {"NCCL_SOCKET_RETRY_SLEEP_MSEC", "COMM_OUTAGE_LIMIT", socket_retry_time, NULL, "The same"},
    {"NCCL_P2P_DISABLE", "COMM_TRANSPORT", rule_out, "p2p", "Rules out p2p"},
    {"NCCL_SHM_DISABLE", "COMM_TRANSPORT", rule_out, "shm", "Rules out shm"},
    {"NCCL_IB_DISABLE", "COMM_TRANSPORT", rule_out, "verbs", "Rules out verbs"},
    {"NCCL_P2P_LEVEL", "COMM_TRANSPORT", rule_out_if_local, "p2p", "LOC rules out p2p"},
    {"NCCL_P2P_LEVEL", "COMM_P2P_LEVEL", p2p_level, NULL, "NVL, NVB and C2C are nvlink; PIX, PXB, P2C and PXN are switch"},
    {"NCCL_MNNVL_ENABLE", "COMM_MNNVL", automatic_if_two, NULL, "2 is auto"},
    {"NCCL_IB_CUDA_SUPPORT", "COMM_GPU_DIRECT", off_if_off, NULL, "0 turns it off"},
    {"NCCL_IB_GDR_LEVEL", "COMM_GPU_DIRECT", off_if_no_nic_is_near, NULL, "LOC, NVL, NVB and C2C turn it off"},
    {"NCCL_NET_GDR_LEVEL", "COMM_GPU_DIRECT", off_if_no_nic_is_near, NULL, "LOC, NVL, NVB and C2C turn it off"},
    {"NCCL_NET_GDR_C2C", "COMM_GPU_DIRECT_LEVEL", switch_level_if_off, NULL, "0 is switch"},
    {"NCCL_IB_GDR_LEVEL", "COMM_GPU_DIRECT_LEVEL", nic_level, NULL, ""},
    {"NCCL_NET_GDR_LEVEL", "COMM_GPU_DIRECT_LEVEL", nic_level, NULL, "PIX and PXB are switch; P2C and PXN are c2c"},
    {"NCCL_PXN_DISABLE", "COMM_PXN", off_if_on, NULL, "1 turns it off"},
    {"NCCL_P2P_PXN_LEVEL", "COMM_PXN", off_if_off, NULL, "0 turns it off"},
    {"NCCL_MAX_CTAS", "COMM_MAX_BLOCKS", lower_cap, NULL, "The lowest of the three counts, unless it [asks for fixed bits](#fixed-bits)"},
    {"NCCL_MAX_NCHANNELS", "COMM_MAX_BLOCKS", lower_cap, NULL, ""},
    {"NCCL_MAX_NRINGS", "COMM_MAX_BLOCKS", lower_cap, NULL, ""},
    {"NCCL_LOCAL_REGISTER", "COMM_ZERO_COPY", off_if_off, NULL, "0 turns it off"},
    {"NCCL_WIN_ENABLE", "COMM_ZERO_COPY", off_if_off, NULL, "0 turns it off"},
    {"NCCL_P2P_DIRECT_DISABLE", "COMM_ZERO_COPY", off_if_on, NULL, "1 turns it off"},
    {"NCCL_ALGO", "COMM_ZERO_COPY", off_if_pinned, NULL,
     "[One algorithm for a reduction](#fixed-bits) turns it off"},
    {"NCCL_ALGO", "COMM_REPRODUCIBLE", on_for_fixed_bits, NULL,
     "One algorithm and a pinned number of channels turn it on"},
    {"NCCL_NVLS_ENABLE", "COMM_NVLS", off_if_off, NULL, "Only 0 counts, since recipes and frameworks set 1 without the user's asking"},
    {"NCCL_ALGO", "COMM_NVLS", off_if_nvls_is_forbidden, NULL, "Leaving NVLS or NVLSTree out for any collective turns it off"},
    {"NCCL_ALGO", "COMM_ALGO", nvls_if_demanded, NULL, "Only NVLS or NVLSTree for all-reduce is nvls"},
    {"NCCL_NET", .note = "[Chooses the network](networks.md#nccls-network-plug-ins)"},
    {"NCCL_NET_PLUGIN", .note = "The same"},
    {"NCCL_NET_FORCE_FLUSH", .note = "1 [flushes](networks.md#gpudirect-rdma) after every receive into GPU memory"},
    {"NCCL_PROTO", .note = "Any value keeps kernels from [polling](networks.md#short-messages) what a plug-in writes"},
    {"NCCL_TOPO_FILE", .note = "[Describes the machine](topology.md#topology-files)"},
    {"NCCL_COMM_BLOCKING", .note = "Overrides the config's `blocking`"},
    {"NCCL_GRAPH_MIXING_SUPPORT", .note = "Overrides the config's `graphUsageMode`"},
    {"NCCL_CONF_FILE", .note = "Is read in place of `~/.nccl.conf`"},
    {0}};

#define UNFOLLOWED(name, harmless, reason) {name, .word = (harmless), .note = (reason)}
#define BY_GID "the GID is chosen without it; set NCCL_IB_GID_INDEX"
#define BY_NVML "NVLink domains are those that NVML reports"

const struct nccl_variable nccl_unfollowed[] = {
    UNFOLLOWED("NCCL_SOCKET_FAMILY", "", "IPv4 and IPv6 are both tried"),
    UNFOLLOWED("NCCL_OOB_NET_ENABLE", "0", "control messages always go by TCP"),
    UNFOLLOWED("NCCL_OOB_NET_IFNAME", "", "control messages go by NCCL_SOCKET_IFNAME"),
    UNFOLLOWED("NCCL_IPC_USE_ABSTRACT_SOCKET", "1", "ranks of a host meet at abstract sockets"),
    UNFOLLOWED("NCCL_CROSS_NIC", "1 2", "collectives keep to rails, but sends cross them unless NVLink forwards them"),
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
    UNFOLLOWED("NCCL_DMABUF_ENABLE", "1", "dma-buf is used where the NIC takes it"),
    UNFOLLOWED("NCCL_PXN_C2C", "1", "set NCCL_PXN_DISABLE"),
    UNFOLLOWED("NCCL_COLLNET_ENABLE", "0", "the network's switches do not reduce"),
    UNFOLLOWED("NCCL_MNNVL_UUID", "", BY_NVML),
    UNFOLLOWED("NCCL_MNNVL_CLIQUE_ID", "", BY_NVML),
    UNFOLLOWED("NCCL_LAUNCH_ORDER_IMPLICIT", "0", "calls of different communicators are not put in order"),
    UNFOLLOWED("NCCL_ENV_PLUGIN", "none", "it is not loaded, so its variables are unknown"),
    UNFOLLOWED("NCCL_PROFILER_PLUGIN", "none", "it is not loaded; see COMM_TRACE"),
    UNFOLLOWED("NCCL_TOPO_DUMP_FILE", "", "it is not written; see comm-topo"),
    {0}};

_Static_assert(sizeof nccl_followed / sizeof *nccl_followed <= 64 &&
               sizeof nccl_unfollowed / sizeof *nccl_unfollowed < 64, "a bit for each row");

/* Without their NCCL_. */
const char *const nccl_tuning[] = {
    "ALLOC_P2P_NET_LL_BUFFERS", "BUFFSIZE", "CGA_CLUSTER_SIZE", "CHECKS_DISABLE", "CHECK_MODE",
    "CHECK_POINTERS", "COLLNET_NODE_THRESHOLD", "CTA_POLICY", "CUMEM_ENABLE", "CUMEM_HOST_ENABLE",
    "DEBUG_TIMESTAMP_FORMAT", "DEBUG_TIMESTAMP_LEVELS", "GDRCOPY_ENABLE", "GDRCOPY_FIFO_ENABLE",
    "GDRCOPY_FLUSH_ENABLE", "GDRCOPY_SYNC_ENABLE", "GRAPH_REGISTER",
    "GRAPH_STREAM_ORDERING", "IB_AR_THRESHOLD", "IB_RETURN_ASYNC_EVENTS", "IB_SPLIT_DATA_ON_QPS",
    "IGNORE_COLLNET_MISMATCH", "IGNORE_CPU_AFFINITY", "IGNORE_NET_MISMATCH", "LAUNCH_MODE",
    "LAUNCH_RACE_FATAL", "LEGACY_CUDA_REGISTER", "LL_THRESHOLD", "MEM_SYNC_DOMAIN", "MIN_CTAS",
    "MIN_NCHANNELS", "MIN_NRINGS", "MULTI_RANK_GPU_ENABLE", "NET_SHARED_BUFFERS",
    "NET_SHARED_COMMS", "NSOCKS_PERTHREAD", "NTHREADS", "NVB_DISABLE", "P2P_LL_THRESHOLD",
    "P2P_NET_CHUNKSIZE", "RAS_ADDR", "RAS_ENABLE", "RAS_TIMEOUT_FACTOR", "RUNTIME_CONNECT",
    "SET_STACK_SIZE", "SET_THREAD_NAME", "SINGLE_RING_THRESHOLD", "SOCKET_MAGIC", "SOCKET_NTHREADS",
    "SOCKET_POLL_TIMEOUT_MSEC", "SYM_GIN_KERNELS_ENABLE", "TREE_THRESHOLD", "TUNER_PLUGIN",
    "UID_STAGGER_RATE", "UID_STAGGER_THRESHOLD", NULL};
// clang-format on
