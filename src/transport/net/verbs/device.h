/* libibverbs, loaded at run time, and its devices, which all communicators of a process share. */
#ifndef COMM_TRANSPORT_NET_VERBS_DEVICE_H
#define COMM_TRANSPORT_NET_VERBS_DEVICE_H

#include "comm.h"
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>

/* The exported functions. Posting and polling are inline, and reach the driver by themselves. */
// clang-format off
#define VERBS_FUNCTIONS(X)                                                                         \
    X(fork_init) X(get_device_list) X(free_device_list) X(open_device) X(close_device)             \
    X(query_device) X(query_port) X(query_gid) X(query_pkey) X(alloc_pd) X(dealloc_pd)             \
    X(reg_mr_iova2) X(dereg_mr) X(create_cq) X(destroy_cq) X(create_qp) X(modify_qp) X(destroy_qp) \
    X(wc_status_str) X(get_async_event) X(ack_async_event) X(event_type_str)
// clang-format on

struct verbs_library {
#define DECLARE(name) __typeof__(ibv_##name) *(name);
    VERBS_FUNCTIONS(DECLARE)
#undef DECLARE
    /* It is NULL in a libibverbs that is too old. */
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *domain, uint64_t offset, size_t bytes,
                                    uint64_t address, int descriptor, int access);
};

/* The first verbs_device_list fills it in. */
extern struct verbs_library verbs;

struct verbs_device {
    struct ibv_context *context;
    struct ibv_pd *domain;
    const char *name;
    const char *folder; /* This is its folder in sysfs. */
    int port_count;

    atomic_uint changes;          /* This counts the events after which a port may have changed. */
    atomic_bool is_dead;          /* Its driver has given it up, and it must be opened anew. */
    atomic_bool has_pairs;        /* It has been seen to make a reliable-connected queue pair. */
    _Atomic int manages_switches; /* It is 1 for yes, -1 for no, and zero until someone asks. */

    _Atomic int64_t next_poll_ms; /* Its events are next read at this time. */
    struct verbs_device *next;
    int users;
};

/* Whether anything in sysfs matches a pattern such as "class/infiniband/mlx*". */
bool verbs_device_sysfs_has(const char *pattern);

/* Gives at least one device. Release the list with verbs.free_device_list. */
comm_result_t verbs_device_list(struct ibv_device ***list, int *count);

/* The device stays open until its last user has released it. An error gives NULL, which
 * may be released too. */
comm_result_t verbs_device_acquire(struct verbs_device **device, const char *name);
void verbs_device_release(struct verbs_device *device);

/* These log and count the device's asynchronous events. The second does so only now and then. */
void verbs_device_read_events(struct verbs_device *device);
void verbs_device_poll_events(struct verbs_device *device, int64_t now_ms);

/* Whether it only manages the NVSwitches of its board. Linux tells only root. */
bool verbs_device_manages_switches(struct verbs_device *device);

#endif
