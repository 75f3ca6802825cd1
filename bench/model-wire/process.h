/* What the emulated NIC needs of its process: a log, shared memory, and others' descriptors. */
#ifndef BENCH_MODEL_WIRE_PROCESS_H
#define BENCH_MODEL_WIRE_PROCESS_H

#include "transport/net/nccl_plugin/abi.h"

#define WIRE_TRY(call)                                                                             \
    do {                                                                                           \
        int tried = (call);                                                                        \
        if (tried != NCCL_NET_OK) return tried;                                                    \
    } while (0)

void process_set_logger(nccl_net_logger_t *logger);

/* Logs a warning, which the library that loaded the plug-in takes for the cause of an error. */
__attribute__((format(printf, 1, 2), cold)) void process_warn(const char *format, ...);
#define process_fail(...) (process_warn(__VA_ARGS__), NCCL_NET_SYSTEM_ERROR)

/* Maps a file for all who have it open, and first makes it `bytes` long if it is shorter. */
int process_share(void **memory, int descriptor, size_t bytes);

/* A copy of a descriptor of process `pid`, for the caller to close. */
int process_borrow(int *borrowed, int pid, int descriptor);

#endif
