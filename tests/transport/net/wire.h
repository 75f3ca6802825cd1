/* Puts a test's processes on the emulated NIC's host build. */
#ifndef TESTS_TRANSPORT_NET_WIRE_H
#define TESTS_TRANSPORT_NET_WIRE_H

#include "support/rig.h"
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* The emulated NIC takes descriptors from other processes, which many systems allow only to root.
 */
static inline void wire_skip_unless_allowed(void) {
    pid_t child = fork();
    if (child == 0)
        _exit(syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getppid(), 0), 1, 0) < 0);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (status != 0) skip_because("the emulated NIC needs the right to trace other processes");
}

/* For this process and those that it forks: names a plug-in of the build, and fresh clocks. */
static inline void wire_use(const char *built_file) {
    char clocks[32];
    snprintf(clocks, sizeof clocks, "/proc/self/fd/%d", memfd_create("clocks", 0));
    setenv("WIRE_CLOCKS", clocks, 1);
    setenv("NCCL_NET_PLUGIN", rig_built_file(built_file), 1);
}

static inline void wire_use_strict(int version) {
    char file[64];
    snprintf(file, sizeof file, "tests/transport/net/libnccl-net-strict%d.so", version);
    wire_use(file);
}

#endif
