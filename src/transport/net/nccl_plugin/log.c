#include "transport/net/nccl_plugin/log.h"

#include "base/log.h"
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { LINE_BYTES = 400 };

static _Thread_local struct {
    bool holding;
    int rank;
    char warnings[LINE_BYTES];
} scope;

static void hold(const char *warning) {
    size_t used = strlen(scope.warnings), room = sizeof scope.warnings - used;
    if (snprintf(scope.warnings + used, room, "%s%s", used ? "; " : "", warning) >= (int)room)
        log_info(scope.rank, "network plug-in: %s", warning);
}

void nccl_log_line(int level, unsigned long subsystems, const char *file, int line,
                   const char *format, ...) {
    (void)subsystems, (void)file, (void)line;
    bool warns = level == NCCL_NET_WARN || level == NCCL_NET_ABORT;
    if (level == NCCL_NET_TRACE || (!warns && !log_enabled(LOG_INFO))) return;
    char text[LINE_BYTES] = "";
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    for (size_t end = strlen(text); end > 0 && strchr(".\n ", text[end - 1]);) text[--end] = '\0';

    if (!warns)
        log_info(scope.holding ? scope.rank : NO_RANK, "network plug-in: %s", text);
    else if (scope.holding)
        hold(text);
    else
        log_warn(NO_RANK, "network plug-in: %s", text);
}

void nccl_log_begin(int rank) {
    scope.holding = true;
    scope.rank = rank;
}

void nccl_log_end(void) {
    scope.holding = false;
    if (!*scope.warnings) return;
    log_warn(scope.rank, "network plug-in: %s", scope.warnings);
    *scope.warnings = '\0';
}

void nccl_log_explain(const char *function, int status) {
    static const char *const meanings[] = {
        [NCCL_NET_CUDA_ERROR] = "a CUDA error",
        [NCCL_NET_SYSTEM_ERROR] = "a system error",
        [NCCL_NET_INTERNAL_ERROR] = "an internal error",
        [NCCL_NET_INVALID_ARGUMENT] = "an invalid argument",
        [NCCL_NET_INVALID_USAGE] = "invalid usage",
        [NCCL_NET_REMOTE_ERROR] = "a remote error",
    };
    if (status > NCCL_NET_OK && status <= NCCL_NET_REMOTE_ERROR)
        error_format("%s reports %s", function, meanings[status]);
    else
        error_format("%s reports error %d", function, status);
    if (*scope.warnings) error_format("%s: %s", error_message(), scope.warnings);
    *scope.warnings = '\0';
}
