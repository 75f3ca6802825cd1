#include "process.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The headers of Linux before 5.6 lack these. The numbers are the same on x86-64 and Arm. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_pidfd_getfd
#define SYS_pidfd_getfd 438
#endif

static nccl_net_logger_t *_Atomic log_line;

void process_set_logger(nccl_net_logger_t *logger) { log_line = logger; }

void process_warn(const char *format, ...) {
    char text[256];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    nccl_net_logger_t *logger = log_line;
    logger(NCCL_NET_WARN, ~0UL, __FILE__, __LINE__, "emulated NIC: %s", text);
}

int process_share(void **memory, int descriptor, size_t bytes) {
    struct stat file;
    if (descriptor < 0 || fstat(descriptor, &file) != 0 ||
        ((size_t)file.st_size < bytes && ftruncate(descriptor, (off_t)bytes) != 0))
        return process_fail("cannot make a shared file: %s", strerror(errno));
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (mapped == MAP_FAILED) return process_fail("cannot map a shared file: %s", strerror(errno));
    *memory = mapped;
    return NCCL_NET_OK;
}

int process_borrow(int *borrowed, int pid, int descriptor) {
    int process = (int)syscall(SYS_pidfd_open, pid, 0);
    *borrowed = process < 0 ? -1 : (int)syscall(SYS_pidfd_getfd, process, descriptor, 0);
    int error = errno;
    if (process >= 0) close(process);
    if (*borrowed >= 0) return NCCL_NET_OK;
    return process_fail("cannot borrow a descriptor of process %d: %s. Ranks must be on one "
                        "machine, and be allowed to trace each other",
                        pid, strerror(error));
}
