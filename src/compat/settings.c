/* The drop-in's defaults, and NCCL's growing structs. */
#include "compat/compat.h"
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* The loader knows a library by one name. This one has NCCL's other, and only needs the drop-in. */
__attribute__((constructor)) static void answer_to_both_names(void) {
    /* Not by $ORIGIN, which is the sanitizer's folder in a program that has one. */
    static const char alias[] = "libnccl.so";
    Dl_info own;
    if (!dladdr(alias, &own)) return;
    int folder_length = (int)(basename(own.dli_fname) - own.dli_fname);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", folder_length, own.dli_fname, alias);
    if (!dlopen(path, RTLD_LAZY)) dlerror();
}

/* Frameworks have timeouts of their own, and expect to abort before a failed stream moves. */
comm_result_t compat_set_defaults(void) {
    COMPAT_TRY(compat_result(comm_set_default("COMM_TIMEOUT", "off")));
    COMPAT_TRY(compat_result(comm_set_default("COMM_RELEASE_DELAY", "forever")));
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
