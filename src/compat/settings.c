/* NCCL's variables and config structs, turned into libcomm's. */
#include "compat/compat.h"
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static const struct {
    const char *theirs, *ours;
} same_syntax[] = {
    {"NCCL_SOCKET_IFNAME", "COMM_SOCKET_IFNAME"},
    {"NCCL_IB_HCA", "COMM_IB_HCA"},
    {"NCCL_IB_GID_INDEX", "COMM_IB_GID_INDEX"},
    {"NCCL_HOSTID", "COMM_HOST_ID"},
    {"NCCL_COMM_ID", "COMM_ID"},
    {"NCCL_MAX_CTAS", "COMM_MAX_BLOCKS"},
};

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

static bool is_on(const char *name) { return strtol(variable(name), NULL, 0) != 0; }

static comm_result_t apply_transports(void) {
    char list[64];
    snprintf(list, sizeof list, "tcp,plugin%s%s%s", is_on("NCCL_P2P_DISABLE") ? "" : ",p2p",
             is_on("NCCL_SHM_DISABLE") ? "" : ",shm", is_on("NCCL_IB_DISABLE") ? "" : ",verbs");
    return compat_result(comm_set_default("COMM_TRANSPORT", list));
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
    COMPAT_TRY(apply_debug_level());
    COMPAT_TRY(apply_transports());
    for (size_t i = 0; i < sizeof same_syntax / sizeof *same_syntax; i++) {
        const char *theirs = same_syntax[i].theirs, *ours = same_syntax[i].ours;
        bool overridden = *variable(ours);
        comm_result_t result = comm_set_default(ours, overridden ? NULL : getenv(theirs));
        if (result != COMM_SUCCESS)
            return compat_fail(result, "%s stands for %s, and %s", theirs, ours,
                               comm_get_last_error(NULL));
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
