#include "base/settings.h"
#include "base/error.h"
#include "base/nccl_files.h"
#include "base/nccl_table.h"
#include "base/nccl_variables.h"
#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

static const char *const levels[] = {"none", "warn", "info", "calls", NULL};
static const char *const algorithms[] = {"auto",         "ring",  "tree", "direct",
                                         "hierarchical", "chain", "nvls", NULL};
static const char *const protocols[] = {"auto", "latency", "bandwidth", NULL};
static const char *const wire_types[] = {"exact", "bfloat16", "int8", NULL};
static const char *const p2p_levels[] = {"switch", "nvlink", "socket", "host", NULL};
static const char *const nic_levels[] = {"c2c", "switch", "socket", "host", NULL};
static const char *const transports[] = {"p2p", "shm", "tcp", "verbs", "plugin", NULL};

#define SPACES " \t\r\n"
#define FIELD(field) offsetof(struct settings, field)

const struct setting settings_table[] = {
    {"COMM_DEBUG", FIELD(debug), "warn", SETTING_CHOICE, .words = levels,
     .help =
         "What is logged: nothing, errors and warnings, also each choice made, or also each call."},
    {"COMM_DEBUG_FILE", FIELD(debug_file), "", SETTING_TEXT,
     .help =
         "A file to add the log to, with %h for the host and %p for the process id. Only errors "
         "and warnings then go to standard error too."},
    {"COMM_TRACE", FIELD(trace), "", SETTING_TEXT,
     .help = "A file to add a Perfetto trace of every operation to, with the same %h and %p."},
    {"COMM_CHECK_NAN", FIELD(check_nan), "0", SETTING_SWITCH,
     .help =
         "Reports the first NaN or infinity in a reduction's input, and the rank that made it."},
    {"COMM_ALGO", FIELD(algorithm), "auto", SETTING_CHOICE, .words = algorithms,
     .help = "Forces an algorithm. The same on every rank."},
    {"COMM_PROTO", FIELD(protocol), "auto", SETTING_CHOICE, .words = protocols,
     .help = "Forces a protocol. The same on every rank."},
    {"COMM_TUNING_FILE", FIELD(tuning_file), "", SETTING_TEXT,
     .help = "The file that comm-tune writes and jobs follow, or none. If unset, it is "
             "~/.config/libcomm/tuning.conf. All ranks take rank 0's copy."},
    {"COMM_NVLS", FIELD(nvls), "auto", SETTING_TRISTATE,
     .help = "Whether NVSwitches reduce and multicast. With 1 they do wherever that should be "
             "quicker, and with auto only where COMM_ALGO or the tuning file says so. A rank's 0 "
             "holds for all."},
    {"COMM_TRANSPORT", FIELD(transports), "all", SETTING_SET, .words = transports,
     .help = "The transports that may be used. Two ranks of a host use what both allow, and hosts "
             "what all ranks allow."},
    {"COMM_P2P_LEVEL", FIELD(p2p_level), "switch", SETTING_CHOICE, .words = p2p_levels,
     .help = "The least that two GPUs must share to use p2p: NVLink, a PCIe switch, a processor "
             "socket or the host. The strictest of all ranks holds."},
    {"COMM_MNNVL", FIELD(mnnvl), "auto", SETTING_TRISTATE,
     .help = "Whether the hosts of an NVLink domain use p2p between them. If that fails its test "
             "transfers, all ranks use the network, but with 1 init fails."},
    {"COMM_MAX_BLOCKS", FIELD(max_blocks), "auto", SETTING_NUMBER,
     .help = "The most thread blocks that an operation uses."},
    {"COMM_REPRODUCIBLE", FIELD(reproducible), "0", SETTING_SWITCH,
     .help = "Reduces in one fixed order, so that the same inputs give the same bits."},
    {"COMM_WIRE_TYPE", FIELD(wire_type), "exact", SETTING_CHOICE, .words = wire_types,
     .help = "The type in which float sums and averages of 1 MiB or more cross between hosts. The "
             "narrow ones send fewer bytes, and round."},
    {"COMM_ZERO_COPY", FIELD(zero_copy), "1", SETTING_SWITCH,
     .help = "Whether ranks may work straight on each other's windows and registered buffers."},
    {"COMM_MERGE_GROUPS", FIELD(merges_groups), "0", SETTING_SWITCH,
     .help = "On in the drop-in. If it is on for all ranks, the collectives of a group run side by "
             "side on a GPU. All ranks must then group them alike, as with NCCL."},
    {"COMM_LIKE_NCCL", FIELD(like_nccl), "0", SETTING_SWITCH,
     .help =
         "On in the drop-in. NCCL's variables and files count, all-gather and broadcast compare "
         "bytes and not types, a call or a group may receive into memory that it sends, and a rank "
         "whose "
         "operations have ended may abort or exit without breaking the communicator."},
    {"COMM_INIT_TIMEOUT", FIELD(init_timeout_ms), "10min", SETTING_DURATION,
     .help = "How long init waits for a missing rank."},
    {"COMM_STALL_WARNING", FIELD(stall_warning_ms), "60s", SETTING_DURATION,
     .help = "How long an operation waits before one report names the missing ranks."},
    {"COMM_TIMEOUT", FIELD(timeout_ms), "30min", SETTING_DURATION,
     .help = "How long an operation waits for a live rank before it fails."},
    {"COMM_OUTAGE_LIMIT", FIELD(outage_limit_ms), "20s", SETTING_DURATION,
     .help = "The longest network outage that is survived. One that lasts is an error within 10 s "
             "more."},
    {"COMM_RELEASE_DELAY", FIELD(release_delay_ms), "off", SETTING_DELAY,
     .help = "How long a failed GPU operation holds its stream, unless the communicator is "
             "aborted, revoked, shrunk or destroyed first. The drop-in's default is forever."},
    {"COMM_ID", FIELD(id), "", SETTING_HOST_PORT,
     .help = "Where rank 0 listens. With it, every rank may call comm_get_unique_id itself. A "
             "loopback address listens on loopback only."},
    {"COMM_SECRET", FIELD(secret), "", SETTING_TEXT,
     .help = "With COMM_ID, what a rank must know to join. Without it, ranks of another batch job "
             "are refused, but anyone else who can reach the port can join."},
    {"COMM_HOST_ID", FIELD(host_id), "", SETTING_TEXT,
     .help = "Ranks with different values act as if they were on different hosts."},
    {"COMM_SOCKET_IFNAME", FIELD(socket_ifname), "", SETTING_TEXT,
     .help = "The interfaces whose addresses a rank offers: prefixes (eth,ib), whole names (=eth0) "
             "or all but some (^docker)."},
    {"COMM_PORT_RANGE", FIELD(port_range), "any", SETTING_PORTS,
     .help = "The TCP ports to listen on: one for each rank of each communicator on a host, and "
             "one for all of a process's open unique ids."},
    {"COMM_IB_HCA", FIELD(ib_hca), "", SETTING_TEXT,
     .help = "The verbs devices to use, listed like interfaces, with an optional port (mlx5_0:1)."},
    {"COMM_IB_GID_INDEX", FIELD(ib_gid_index), "auto", SETTING_NUMBER, .automatic = -1,
     .help = "The entry of the GID table that RoCE uses."},
    {"COMM_IB_TRAFFIC_CLASS", FIELD(ib_traffic_class), "auto", SETTING_FIELD, .most = 255,
     .help = "The traffic class of verbs packets, by which RoCE switches pick a lossless queue: "
             "four times the DSCP, plus the ECN bits. With auto, the config's traffic class or 0."},
    {"COMM_IB_SERVICE_LEVEL", FIELD(ib_service_level), "auto", SETTING_FIELD, .most = 15,
     .help = "The service level of verbs packets. With auto, on InfiniBand, the config's traffic "
             "class or 0."},
    {"COMM_IB_PARTITION_KEY", FIELD(ib_partition_key), "auto", SETTING_PARTITION,
     .help = "The InfiniBand partition to use. With auto, the first in each port's table."},
    {"COMM_GPU_DIRECT", FIELD(gpu_direct), "auto", SETTING_TRISTATE,
     .help = "Whether NICs read and write GPU memory (GPUDirect RDMA). With auto, those near "
             "enough do, "
             "once test transfers have passed on every rank."},
    {"COMM_GPU_DIRECT_LEVEL", FIELD(gpu_direct_level), "c2c", SETTING_CHOICE, .words = nic_levels,
     .help = "What is near enough: the GPU's PCIe switch, its processor socket or the host. With "
             "c2c it is the socket for a GPU that NVLink-C2C joins to it, as on Grace hosts, and "
             "else the switch."},
    {"COMM_PXN", FIELD(pxn), "auto", SETTING_TRISTATE,
     .help = "Whether a send to another rail first goes over NVLink to the GPU on that rail. It "
             "needs GPUDirect. With auto, it does on all networks but those of aws-ofi-nccl."},
    {"COMM_TRANSPORT_PLUGIN", FIELD(transport_plugin), "", SETTING_TEXT,
     .help = "The path of a network transport to load."},
    {"COMM_TOPO_FILE", FIELD(topo_file), "", SETTING_TEXT,
     .help = "A file that describes this machine: an hwloc export, which replaces discovery, or "
             "one in NCCL's XML, which corrects it."},
    {"COMM_PLAN_FOR", FIELD(plan_for), "", SETTING_TEXT,
     .help = "Such a file of another machine, whose plan the ranks run: to time that plan on "
             "a shared GPU."},
    {0}};

enum { SETTING_COUNT = sizeof settings_table / sizeof *settings_table - 1, NAME_BYTES = 64 };

static pthread_mutex_t defaults_lock = PTHREAD_MUTEX_INITIALIZER;
static char defaults[SETTING_COUNT][SETTING_TEXT_BYTES];

static bool is_blank(const char *text) { return !text || !text[strspn(text, SPACES)]; }

static const struct setting *find_setting(const char *name) {
    for (const struct setting *setting = settings_table; setting->name; setting++)
        if (strcmp(setting->name, name) == 0) return setting;
    return NULL;
}

comm_result_t settings_parse(struct settings *settings, const struct setting *setting,
                             const char *text) {
    text += strspn(text, SPACES);
    size_t length = strlen(text);
    while (length > 0 && strchr(SPACES, text[length - 1])) length--;
    if (length >= SETTING_TEXT_BYTES)
        return error_set(COMM_ERROR_ARGUMENT, "%s is too long: it accepts at most %d characters",
                         setting->name, SETTING_TEXT_BYTES - 1);
    char trimmed[SETTING_TEXT_BYTES], accepted[128];
    snprintf(trimmed, sizeof trimmed, "%.*s", (int)length, text);
    if (setting_parse(setting, trimmed, (char *)settings + setting->offset)) return COMM_SUCCESS;
    setting_describe_values(setting, accepted, sizeof accepted);
    return error_set(COMM_ERROR_ARGUMENT, "%s=\"%s\" is not valid: it accepts %s", setting->name,
                     trimmed, accepted);
}

/* The Levenshtein distance, for which `typed` may be in any case. */
static int edit_distance(const char *typed, const char *name) {
    int row[NAME_BYTES], length = (int)strnlen(name, NAME_BYTES - 1);
    for (int j = 0; j < NAME_BYTES; j++) row[j] = j;
    for (const char *end = typed + strnlen(typed, NAME_BYTES); typed < end; typed++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            int replacing = diagonal + (toupper((unsigned char)*typed) != name[j - 1]);
            diagonal = row[j];
            row[j] = MIN(replacing, MIN(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static const char *nearest_name(const char *typed) {
    const char *nearest = settings_table[0].name;
    for (const struct setting *setting = settings_table; setting->name; setting++)
        if (edit_distance(typed, setting->name) < edit_distance(typed, nearest))
            nearest = setting->name;
    return nearest;
}

static void warn_of_unknown_names(void) {
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, "COMM_", strlen("COMM_")) != 0) continue;
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (!find_setting(name))
            log_warn(NO_RANK, "%s is not a setting and is ignored. Did you mean %s?", name,
                     nearest_name(name));
    }
}

/* The caller holds defaults_lock. */
static const char *fallback_of(int index) {
    return is_blank(defaults[index]) ? settings_table[index].built_in : defaults[index];
}

static const char *text_of(int index) {
    const char *text = getenv(settings_table[index].name);
    return is_blank(text) ? fallback_of(index) : text;
}

/* Cloud images set it for every program, so as in NCCL, a file that is not there is no error. */
void settings_take_nccl_topo_file(struct settings *settings) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    const char *path = getenv("NCCL_TOPO_FILE");
    if (*settings->topo_file || is_blank(path)) return;
    if (settings_parse(settings, find_setting("COMM_TOPO_FILE"), path) == COMM_SUCCESS &&
        access(settings->topo_file, R_OK) == 0) {
        settings->topo_variable = "NCCL_TOPO_FILE";
        return;
    }
    *settings->topo_file = '\0';
    if (!atomic_flag_test_and_set(&has_warned))
        log_warn(NO_RANK, "NCCL_TOPO_FILE=%s cannot be read, and is ignored", path);
}

void settings_log(const struct settings *settings, int rank) {
    if (settings->like_nccl) nccl_variables_log(rank);
    pthread_mutex_lock(&defaults_lock);
    for (int i = 0; i < SETTING_COUNT; i++)
        if (strcmp(text_of(i), settings_table[i].built_in) != 0 &&
            strcmp(settings_table[i].name, "COMM_SECRET") != 0)
            log_info(rank, "%s=%s", settings_table[i].name, text_of(i));
    pthread_mutex_unlock(&defaults_lock);
}

static comm_result_t load_setting(struct settings *settings, int index) {
    const struct setting *setting = &settings_table[index];
    char translated[SETTING_TEXT_BYTES] = "";
    if (settings->like_nccl && is_blank(getenv(setting->name)))
        COMM_TRY(nccl_variables_translate(setting, translated));
    else
        nccl_variables_override(setting->name);
    settings->infers_reproducible |= *translated && setting->offset == FIELD(reproducible);
    return settings_parse(settings, setting, *translated ? translated : text_of(index));
}

comm_result_t settings_load(struct settings *settings) {
    *settings = (struct settings){.topo_variable = "COMM_TOPO_FILE", .traffic_class = -1};
    comm_result_t result = COMM_SUCCESS;
    pthread_mutex_lock(&defaults_lock);
    load_setting(settings, (int)(find_setting("COMM_LIKE_NCCL") - settings_table));
    if (settings->like_nccl) nccl_files_read();
    for (int i = 0; i < SETTING_COUNT; i++)
        if (load_setting(settings, i) != COMM_SUCCESS) {
            result = COMM_ERROR_ARGUMENT;
            settings_parse(settings, &settings_table[i], fallback_of(i));
        }
    pthread_mutex_unlock(&defaults_lock);
    log_set_level(settings->debug);
    log_set_file(settings->debug_file);
    snprintf(settings->network, sizeof settings->network, "%.*s", SETTING_TEXT_BYTES - 1,
             nccl_variable("NCCL_NET"));
    if (result == COMM_SUCCESS) settings_take_nccl_topo_file(settings);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, warn_of_unknown_names);
    return result;
}

comm_result_t settings_set_default(const char *name, const char *value) {
    if (!name) return error_set(COMM_ERROR_ARGUMENT, "comm_set_default: the name is NULL");
    const struct setting *setting = find_setting(name);
    if (!setting)
        return error_set(COMM_ERROR_ARGUMENT, "%s is not a setting. Did you mean %s?", name,
                         nearest_name(name));
    struct settings trial = {0};
    value = is_blank(value) ? "" : value + strspn(value, SPACES);
    if (*value) COMM_TRY(settings_parse(&trial, setting, value));
    if (trial.like_nccl) nccl_files_read();
    pthread_mutex_lock(&defaults_lock);
    snprintf(defaults[setting - settings_table], SETTING_TEXT_BYTES, "%s", value);
    pthread_mutex_unlock(&defaults_lock);
    return COMM_SUCCESS;
}

#define WORD_AT(words, index)                                                                      \
    ((size_t)(index) < sizeof(words) / sizeof *(words)-1 ? (words)[index] : "unknown")

const char *settings_protocol_name(enum protocol protocol) { return WORD_AT(protocols, protocol); }

const char *settings_transport_name(enum transport transport) {
    return WORD_AT(transports, __builtin_ffs(transport) - 1);
}
