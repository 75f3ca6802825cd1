#include "transport/net/verbs/instance.h"

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "comm_transport.h"
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* Only a test registration shows whether the rings fit, because a privileged process is exempt
 * from the memlock limit. */
static comm_result_t try_memlock(const struct verbs_port *port, size_t bytes) {
    struct rlimit limit;
    if (bytes == 0 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur / 2 >= bytes)
        return COMM_SUCCESS;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return error_from_errno("cannot map %zu bytes", bytes);
    struct ibv_mr *region;
    comm_result_t result = verbs_port_register(&region, port, memory, -1, bytes, 0, false);
    if (region) verbs.dereg_mr(region);
    munmap(memory, bytes);
    return result;
}

/* A driver that knows dma-bufs gets as far as rejecting the descriptor. */
static bool takes_dma_buf(const struct verbs_device *device) {
    return verbs.reg_dmabuf_mr && !verbs.reg_dmabuf_mr(device->domain, 0, 4096, 0, -1, 0) &&
           errno == EBADF;
}

/* With nvidia-peermem, or nv_peer_mem before it, GPU memory registers like any other. */
static bool takes_gpu_pointer(void) {
    return verbs_device_sysfs_has("module/nvidia_peermem") ||
           verbs_device_sysfs_has("kernel/mm/memory_peers/nv_mem*");
}

static comm_result_t check_ports(const struct verbs_instance *instance, unsigned *traits,
                                 size_t ring_bytes) {
    static atomic_bool has_warned;
    const struct verbs_port_list *port_list = &instance->port_list;
    COMM_TRY(try_memlock(&verbs_port_list_pick(port_list, NULL, 0)->port, ring_bytes));
    *traits = COMM_TRANSPORT_DMA_BUF | (takes_gpu_pointer() ? COMM_TRANSPORT_GPU_POINTER : 0);
    for (int i = 0; i < port_list->count; i++) {
        const struct verbs_port *port = &port_list->candidates[i].port;
        if (port_list->candidates[i].state != VERBS_USABLE) continue;
        if (!takes_dma_buf(port->device)) *traits &= ~COMM_TRANSPORT_DMA_BUF;
        log_info(instance->rank, "verbs: %s port %d is usable: %s, GID %d, MTU %d, %d Gb/s",
                 port->device->name, port->number, port->endpoint.is_roce ? "RoCE" : "InfiniBand",
                 port->gid_index, 128 << port->endpoint.mtu, port->gigabits_s);
    }
    if (port_list->refused_gigabits_s > port_list->fastest_gigabits_s &&
        !atomic_exchange(&has_warned, true))
        log_warn(instance->rank, "verbs uses ports of %d Gb/s and not of %d Gb/s, because %s",
                 port_list->fastest_gigabits_s, port_list->refused_gigabits_s, port_list->refusal);
    return COMM_SUCCESS;
}

void verbs_instance_close(void *opaque) {
    struct verbs_instance *instance = opaque;
    verbs_port_table_free(&instance->port_table);
    verbs_port_list_close(&instance->port_list);
    free(instance);
}

comm_result_t verbs_instance_open(void **opened, unsigned *traits, const struct settings *settings,
                                  int rank, size_t ring_bytes) {
    struct verbs_instance *instance;
    COMM_TRY(SYSTEM_ALLOCATE(instance, 1));
    instance->rank = rank;
    if (verbs_is_absent()) *traits = COMM_TRANSPORT_ABSENT;
    comm_result_t result = verbs_port_list_open(&instance->port_list, settings);
    if (result == COMM_SUCCESS) result = check_ports(instance, traits, ring_bytes);
    if (result == COMM_SUCCESS)
        *opened = instance;
    else
        verbs_instance_close(instance);
    return result;
}
