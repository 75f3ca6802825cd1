/* NCCL's variables and config structs, turned into libcomm's. */
#include "compat/compat.h"
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define SPACES " \t\r\n"

enum { VALUE_BYTES = 64, DEFAULT_OUTAGE_LIMIT_MS = 20 * 1000 };

static const struct {
    const char *theirs, *ours;
} same_syntax[] = {
    {"NCCL_SOCKET_IFNAME", "COMM_SOCKET_IFNAME"},
    {"NCCL_IB_HCA", "COMM_IB_HCA"},
    {"NCCL_IB_GID_INDEX", "COMM_IB_GID_INDEX"},
    {"NCCL_IB_TC", "COMM_IB_TRAFFIC_CLASS"},
    {"NCCL_IB_SL", "COMM_IB_SERVICE_LEVEL"},
    {"NCCL_HOSTID", "COMM_HOST_ID"},
    {"NCCL_COMM_ID", "COMM_ID"},
    {"NCCL_MAX_CTAS", "COMM_MAX_BLOCKS"},
};

/* NCCL_P2P_LEVEL's words. The first five are also known by their numbers. */
static const struct {
    const char *theirs, *ours;
} p2p_levels[] = {{"LOC", NULL},     {"PIX", "switch"}, {"PXB", "switch"},
                  {"PHB", "socket"}, {"SYS", "host"},   {"NVL", "nvlink"}};

/* Without its leading spaces. */
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value ? value + strspn(value, SPACES) : "";
}

static bool is_on(const char *name) { return strtol(variable(name), NULL, 0) != 0; }

static bool is_blank(const char *text) { return !text[strspn(text, SPACES)]; }

/* Leaves `number` alone if the variable is not set. */
static comm_result_t read_number(const char *name, long *number) {
    const char *text = variable(name);
    if (!*text) return COMM_SUCCESS;
    char *end;
    *number = strtol(text, &end, strcasestr(text, "0x") ? 16 : 10);
    if (is_blank(end) && *number >= 0) return COMM_SUCCESS;
    return compat_fail(COMM_ERROR_ARGUMENT,
                       "%s=\"%s\" is not valid: it accepts a whole number from 0", name, text);
}

static comm_result_t stand_for(const char *theirs, const char *ours, const char *value) {
    comm_result_t result = comm_set_default(ours, *variable(ours) ? NULL : value);
    if (result == COMM_SUCCESS) return COMM_SUCCESS;
    return compat_fail(result, "%s stands for %s, and %s", theirs, ours, comm_get_last_error(NULL));
}

static comm_result_t apply_p2p_level(bool *allows_p2p) {
    enum { HIGHEST_NUMBER = 4, COUNT = sizeof p2p_levels / sizeof *p2p_levels };
    const char *text = *variable("COMM_P2P_LEVEL") ? "" : variable("NCCL_P2P_LEVEL");
    *allows_p2p = true;
    if (!*text) return compat_result(comm_set_default("COMM_P2P_LEVEL", NULL));
    char *end;
    long level = strtol(text, &end, 10);
    level = is_blank(end) ? MIN(level, HIGHEST_NUMBER) : -1;
    for (int i = 0; i < COUNT; i++)
        if (strncasecmp(text, p2p_levels[i].theirs, 3) == 0 && is_blank(text + 3)) level = i;
    if (level < 0)
        return compat_fail(
            COMM_ERROR_ARGUMENT,
            "NCCL_P2P_LEVEL=\"%s\" is not valid: it accepts LOC, NVL, PIX, PXB, PHB, "
            "SYS or a whole number from 0",
            text);
    *allows_p2p = p2p_levels[level].ours;
    return compat_result(comm_set_default("COMM_P2P_LEVEL", p2p_levels[level].ours));
}

static comm_result_t apply_transports(void) {
    bool allows_p2p;
    COMPAT_TRY(apply_p2p_level(&allows_p2p));
    char list[VALUE_BYTES];
    snprintf(list, sizeof list, "tcp,plugin%s%s%s",
             allows_p2p && !is_on("NCCL_P2P_DISABLE") ? ",p2p" : "",
             is_on("NCCL_SHM_DISABLE") ? "" : ",shm", is_on("NCCL_IB_DISABLE") ? "" : ",verbs");
    return compat_result(comm_set_default("COMM_TRANSPORT", list));
}

/* NCCL_IB_PKEY is an index into the port's table. The key itself has a variable that wins. */
static comm_result_t apply_partition(void) {
    static const char ours[] = "COMM_IB_PARTITION_KEY";
    const char *key = variable("NCCL_IB_PKEY_VALUE"), *index = variable("NCCL_IB_PKEY");
    if (*key && strtol(key, NULL, 10) != -1) return stand_for("NCCL_IB_PKEY_VALUE", ours, key);
    char entry[VALUE_BYTES];
    snprintf(entry, sizeof entry, "index:%s", index);
    return stand_for("NCCL_IB_PKEY", ours, *index ? entry : NULL);
}

/* How long NCCL would go on trying, by the rules and defaults in its manual. */
static comm_result_t find_verbs_patience(double *milliseconds) {
    long exponent = 20, tries = 7;
    if (!*variable("NCCL_IB_TIMEOUT") && !*variable("NCCL_IB_RETRY_CNT")) return COMM_SUCCESS;
    COMPAT_TRY(read_number("NCCL_IB_TIMEOUT", &exponent));
    COMPAT_TRY(read_number("NCCL_IB_RETRY_CNT", &tries));
    *milliseconds = exponent == 0 || exponent >= 32
                        ? INFINITY
                        : 4.096e-3 * (double)((1L << exponent) * MIN(tries, 7));
    return COMM_SUCCESS;
}

static comm_result_t find_socket_patience(double *milliseconds) {
    long tries = 34, sleep_ms = 100;
    if (!*variable("NCCL_SOCKET_RETRY_CNT") && !*variable("NCCL_SOCKET_RETRY_SLEEP_MSEC"))
        return COMM_SUCCESS;
    COMPAT_TRY(read_number("NCCL_SOCKET_RETRY_CNT", &tries));
    COMPAT_TRY(read_number("NCCL_SOCKET_RETRY_SLEEP_MSEC", &sleep_ms));
    *milliseconds = ((double)tries + 1) * (double)tries / 2 * (double)sleep_ms;
    return COMM_SUCCESS;
}

/* They never lower it: old recipes have values that were meant to lengthen an older default. */
static comm_result_t apply_outage_limit(void) {
    const double year_ms = 365 * 24 * 3600e3;
    double verbs_ms = 0, socket_ms = 0;
    if (!*variable("COMM_OUTAGE_LIMIT")) {
        COMPAT_TRY(find_verbs_patience(&verbs_ms));
        COMPAT_TRY(find_socket_patience(&socket_ms));
    }
    long limit_ms = (long)MIN(MAX(verbs_ms, socket_ms), year_ms);
    char limit[VALUE_BYTES];
    snprintf(limit, sizeof limit, "%ldms", limit_ms);
    return compat_result(
        comm_set_default("COMM_OUTAGE_LIMIT", limit_ms > DEFAULT_OUTAGE_LIMIT_MS ? limit : NULL));
}

static comm_result_t apply_debug_level(void) {
    const char *level = variable("NCCL_DEBUG");
    bool verbose = strcasestr(level, "info") || strcasestr(level, "trace");
    return compat_result(comm_set_default("COMM_DEBUG", verbose ? "info" : NULL));
}

/* Read anew for each communicator: Python programs set variables after the library has loaded. */
comm_result_t compat_apply_environment(void) {
    /* Frameworks have timeouts of their own, and expect to abort before a failed stream moves. */
    COMPAT_TRY(compat_result(comm_set_default("COMM_TIMEOUT", "off")));
    COMPAT_TRY(compat_result(comm_set_default("COMM_RELEASE_DELAY", "10s")));
    COMPAT_TRY(compat_result(comm_set_default("COMM_LIKE_NCCL", "1")));
    COMPAT_TRY(apply_debug_level());
    COMPAT_TRY(apply_transports());
    COMPAT_TRY(apply_partition());
    COMPAT_TRY(apply_outage_limit());
    for (size_t i = 0; i < sizeof same_syntax / sizeof *same_syntax; i++) {
        const char *theirs = same_syntax[i].theirs;
        COMPAT_TRY(stand_for(theirs, same_syntax[i].ours, getenv(theirs)));
    }
    return COMM_SUCCESS;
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
