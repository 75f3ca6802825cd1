/* Takes an NCCL plug-in's log lines into libcomm's log, and its warnings into libcomm's errors.
 *
 * A plug-in says why a call fails by logging a warning. So between nccl_log_begin and nccl_log_end
 * a thread's warnings are held, and are printed only if no error has taken them for its message. */
#ifndef COMM_TRANSPORT_NET_NCCL_PLUGIN_LOG_H
#define COMM_TRANSPORT_NET_NCCL_PLUGIN_LOG_H

#include "base/error.h"
#include "transport/net/nccl_plugin/abi.h"

/* This is the logging function that a plug-in is given. */
__attribute__((format(printf, 5, 6))) nccl_net_logger_t nccl_log_line;

void nccl_log_begin(int rank);
void nccl_log_end(void);

/* Sets the error for a plug-in's function, under NCCL's name for it, that returned `status`. */
__attribute__((cold)) void nccl_log_explain(const char *function, int status);

static inline comm_result_t nccl_log_check(const char *function, comm_result_t error, int status) {
    if (status == NCCL_NET_OK) return COMM_SUCCESS;
    nccl_log_explain(function, status);
    return error;
}

#endif
