#include "fabric.h"

#include "process.h"
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

struct fabric fabric;

/* For each port, this holds the time at which it is next free. */
static struct clocks { _Atomic int64_t out_ns, in_ns; } * clocks;

/* WIRE_SLOW_HOST and WIRE_SLOW_NIC plant a fault: those NICs run at half the speed that they
 * report. Without the second, all of the host's do. */
static int slow_host, slow_nic;

static int read_setting(int *value, const char *name, int otherwise, int lowest, int highest) {
    const char *text = getenv(name);
    char *end = "";
    long number = text && *text ? strtol(text, &end, 10) : otherwise;
    if (*end || number < lowest || number > highest)
        return process_fail("%s=%s is not a number from %d to %d", name, text, lowest, highest);
    *value = (int)number;
    return NCCL_NET_OK;
}

static int open_once(void) {
    if (clocks) return NCCL_NET_OK;
    WIRE_TRY(read_setting(&fabric.host, "WIRE_HOST", 0, 0, FABRIC_MAX_HOSTS - 1));
    WIRE_TRY(read_setting(&fabric.nics, "WIRE_NICS", 1, 1, FABRIC_MAX_NICS));
    WIRE_TRY(read_setting(&fabric.gigabits_s, "WIRE_GBITS", 400, 1, 1000 * 1000));
    WIRE_TRY(read_setting(&fabric.latency_us, "WIRE_US", 3, 0, 1000 * 1000));
    WIRE_TRY(read_setting(&slow_host, "WIRE_SLOW_HOST", -1, -1, FABRIC_MAX_HOSTS - 1));
    WIRE_TRY(read_setting(&slow_nic, "WIRE_SLOW_NIC", -1, -1, FABRIC_MAX_NICS - 1));
    const char *path = getenv("WIRE_CLOCKS");
    if (!path) return process_fail("WIRE_CLOCKS must name a scratch file, the same for all ranks");
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return process_fail("cannot open WIRE_CLOCKS=%s: %s", path, strerror(errno));
    int status =
        process_share((void **)&clocks, file, sizeof *clocks * FABRIC_MAX_HOSTS * FABRIC_MAX_NICS);
    close(file);
    return status;
}

/* Two libraries in one process each start the plug-in. */
int fabric_open(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    int status = open_once();
    pthread_mutex_unlock(&lock);
    return status;
}

int64_t fabric_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Gives the time at which the message's last byte has passed the port. */
static int64_t book_port(_Atomic int64_t *free_ns, int64_t now_ns, int64_t length_ns) {
    int64_t seen_ns = *free_ns, end_ns;
    do end_ns = MAX(seen_ns, now_ns) + length_ns;
    while (!atomic_compare_exchange_weak(free_ns, &seen_ns, end_ns));
    return end_ns;
}

static int slowdown(int port) {
    return port / FABRIC_MAX_NICS == slow_host &&
                   (slow_nic < 0 || port % FABRIC_MAX_NICS == slow_nic)
               ? 2
               : 1;
}

int64_t fabric_book(int from_port, int to_port, uint64_t bytes) {
    int64_t now_ns = fabric_now_ns(), length_ns = (int64_t)(bytes * 8 / fabric.gigabits_s);
    int64_t out_ns = book_port(&clocks[from_port].out_ns, now_ns, length_ns * slowdown(from_port));
    int64_t in_ns = book_port(&clocks[to_port].in_ns, now_ns, length_ns * slowdown(to_port));
    return MAX(out_ns, in_ns) + fabric.latency_us * 1000L;
}
