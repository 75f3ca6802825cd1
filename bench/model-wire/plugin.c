/* The emulated NIC: an NCCL network plug-in that stands in for RDMA NICs between emulated hosts,
 * which are processes on one machine.
 *
 * The receiver posts a buffer and the sender writes into it, so real data moves. No message
 * completes before the NICs of fabric.h would have delivered it. Nor does its data land in a GPU
 * long before, where a kernel that polls the data itself would get ahead of the NIC. */
#include "fabric.h"
#include "gpu.h"
#include "process.h"
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    DEPTH = NCCL_NET_REQUESTS,
    LONGEST_WRITE_NS = 1000 * 1000 * 1000,
    COPY_NS =
        30 * 1000, /* A copy starts this long before it is due, as the engine may need that. */
};

/* Registered memory. */
struct region {
    bool on_gpu;
    struct gpu_export allocation; /* For host memory it has only a base and a size. */
    /* The engine cannot reach this process's private memory, so what is sent from there to a GPU
     * passes through a shared copy of the region. The first such message makes it. */
    char *copy;
    uint64_t copy_on_gpu;
};

struct message {
    /* The receiver writes these. */
    struct region region;
    uint64_t address, room_bytes;
    /* The sender writes these. */
    uint64_t bytes;
    int64_t due_ns;
};

/* Shared by a connection's two ends. Message n is messages[n % DEPTH]. */
struct wire {
    _Atomic uint64_t posted, sent;
    _Atomic uint32_t landed[DEPTH]; /* It becomes n + 1 once the data of message n is in place. */
    atomic_bool connected, receiver_closed, writing;
    int receiver_pid, receiver_port;
    struct message messages[DEPTH];
};

struct request {
    struct end *end;
    uint64_t number;
    bool busy;
    void *data; /* Only a send has this field and the next. */
    struct region *region;
};

struct end {
    struct wire *wire;
    uint64_t wire_on_gpu;   /* This is its address for the engine of a sending end. */
    uint64_t sent, written; /* These count the messages of a sending end. */
    int port;
    struct request requests[DEPTH];
};

struct listener {
    struct end *end; /* The listener holds it until it has been accepted. */
    int descriptor;
};

/* The inode tells whether the descriptor is still the wire's. */
struct address {
    int pid, descriptor;
    uint64_t inode;
};

#define ALLOCATE(pointer)                                                                          \
    (((pointer) = calloc(1, sizeof *(pointer))) ? NCCL_NET_OK : process_fail("out of memory"))

/* ---- Devices ---- */

static int wire_init(nccl_net_logger_t *logger) {
    process_set_logger(logger);
    WIRE_TRY(fabric_open());
    return gpu_open();
}

static int wire_count_devices(int *count) {
    *count = fabric.nics;
    return NCCL_NET_OK;
}

/* It writes member by member, since the caller's struct ends where version 8's does. */
static int wire_describe_device(int nic, struct nccl_net_properties *properties) {
    static const char *const names[FABRIC_MAX_NICS] = {"wire0", "wire1", "wire2", "wire3",
                                                       "wire4", "wire5", "wire6", "wire7"};
    if (nic < 0 || nic >= fabric.nics) return process_fail("there is no NIC %d", nic);
    properties->name = names[nic];
    properties->pci_path = NULL;
    properties->guid = nic + 1;
    properties->memory_kinds = NCCL_NET_HOST | (gpu_is_supported ? NCCL_NET_GPU : 0);
    properties->v8.registers_globally = 1;
    properties->v8.port = (struct nccl_net_port){.megabits_s = fabric.gigabits_s * 1000,
                                                 .number = 1,
                                                 .most_connections = 65536,
                                                 .most_grouped_receives = 1};
    return NCCL_NET_OK;
}

/* ---- Connections ---- */

static int open_end(struct end **end, int nic, int descriptor) {
    struct wire *wire;
    WIRE_TRY(process_share((void **)&wire, descriptor, sizeof *wire));
    int status = ALLOCATE(*end);
    if (status == NCCL_NET_OK)
        **end = (struct end){.wire = wire, .port = fabric_port(nic)};
    else
        munmap(wire, sizeof *wire);
    return status;
}

static int wire_close_sender(void *connection) {
    struct end *end = connection;
    munmap(end->wire, sizeof *end->wire);
    free(end);
    return NCCL_NET_OK;
}

/* Afterwards the sender writes no more into this process. A sender that was killed may seem to be
 * writing for ever. */
static int wire_close_receiver(void *connection) {
    struct wire *wire = ((struct end *)connection)->wire;
    wire->receiver_closed = true;
    for (int64_t end_ns = fabric_now_ns() + LONGEST_WRITE_NS;
         wire->writing && fabric_now_ns() < end_ns;)
        sched_yield();
    return wire_close_sender(connection);
}

static int wire_close_listener(void *opaque) {
    struct listener *listener = opaque;
    if (listener->end) wire_close_receiver(listener->end);
    if (listener->descriptor >= 0) close(listener->descriptor);
    free(listener);
    return NCCL_NET_OK;
}

static uint64_t inode_of(int descriptor) {
    struct stat file;
    return fstat(descriptor, &file) == 0 ? file.st_ino : 0;
}

static int wire_listen(int nic, void *handle, void **opened) {
    struct listener *listener;
    WIRE_TRY(ALLOCATE(listener));
    listener->descriptor = memfd_create("wire", MFD_CLOEXEC);
    int status = open_end(&listener->end, nic, listener->descriptor);
    if (status != NCCL_NET_OK) {
        wire_close_listener(listener);
        return status;
    }
    listener->end->wire->receiver_pid = getpid();
    listener->end->wire->receiver_port = listener->end->port;
    struct address address = {getpid(), listener->descriptor, inode_of(listener->descriptor)};
    memcpy(handle, &address, sizeof address);
    *opened = listener;
    return NCCL_NET_OK;
}

static int wire_connect(int nic, void *handle, void **connection, void **offload) {
    (void)offload;
    struct address address;
    memcpy(&address, handle, sizeof address);
    int descriptor;
    WIRE_TRY(process_borrow(&descriptor, address.pid, address.descriptor));
    struct end *end = NULL;
    int status = inode_of(descriptor) == address.inode
                     ? open_end(&end, nic, descriptor)
                     : process_fail("process %d has stopped listening", address.pid);
    if (status == NCCL_NET_OK && gpu_is_supported)
        status = gpu_pin(&end->wire_on_gpu, descriptor, sizeof *end->wire);
    close(descriptor);
    if (status != NCCL_NET_OK && end) wire_close_sender(end);
    WIRE_TRY(status);
    end->wire->connected = true;
    *connection = end;
    return NCCL_NET_OK;
}

static int wire_accept(void *opaque, void **connection, void **offload) {
    (void)offload;
    struct listener *listener = opaque;
    *connection = NULL;
    if (!listener->end || !listener->end->wire->connected) return NCCL_NET_OK;
    *connection = listener->end;
    close(listener->descriptor);
    *listener = (struct listener){.descriptor = -1};
    return NCCL_NET_OK;
}

/* ---- Memory ---- */

static int wire_deregister(void *connection, void *opaque) {
    (void)connection;
    struct region *region = opaque;
    if (region && region->allocation.descriptor >= 0) close(region->allocation.descriptor);
    if (region && region->copy) munmap(region->copy, region->allocation.bytes);
    free(region);
    return NCCL_NET_OK;
}

static int wire_register(void *connection, void *data, size_t bytes, int kind, void **registered) {
    struct region *region;
    WIRE_TRY(ALLOCATE(region));
    *region =
        (struct region){.on_gpu = kind != NCCL_NET_HOST,
                        .allocation = {.base = (uintptr_t)data, .bytes = bytes, .descriptor = -1}};
    int status = region->on_gpu ? gpu_export(&region->allocation, data) : NCCL_NET_OK;
    if (status == NCCL_NET_OK)
        *registered = region;
    else
        wire_deregister(connection, region);
    return status;
}

/* ---- Messages ---- */

static struct request *start_request(struct end *end, uint64_t number) {
    end->requests[number % DEPTH] = (struct request){end, number, .busy = true};
    return &end->requests[number % DEPTH];
}

static int make_copy(struct region *region) {
    int descriptor = memfd_create("wire-copy", MFD_CLOEXEC);
    int status = process_share((void **)&region->copy, descriptor, region->allocation.bytes);
    if (status == NCCL_NET_OK)
        status = gpu_pin(&region->copy_on_gpu, descriptor, region->allocation.bytes);
    if (descriptor >= 0) close(descriptor);
    return status;
}

/* Gives the address at which the engine can read a message. */
static int find_source(uint64_t *address, struct region *region, const void *data, size_t bytes) {
    if (!region) return process_fail("it cannot send to a GPU from memory that is not registered");
    if (region->on_gpu) return gpu_translate(address, &region->allocation, (uintptr_t)data);
    if (!region->copy_on_gpu) WIRE_TRY(make_copy(region));
    size_t offset = (uintptr_t)data - region->allocation.base;
    memcpy(region->copy + offset, data, bytes);
    *address = region->copy_on_gpu + offset;
    return NCCL_NET_OK;
}

static int write_to_gpu(struct end *end, uint64_t number, const void *data, struct region *from) {
    struct wire *wire = end->wire;
    const struct message *message = &wire->messages[number % DEPTH];
    size_t flag_offset = (char *)&wire->landed[number % DEPTH] - (char *)wire;
    struct engine_order order = {
        .flag = end->wire_on_gpu + flag_offset, .bytes = message->bytes, .value = number + 1};
    WIRE_TRY(find_source(&order.from, from, data, message->bytes));
    WIRE_TRY(gpu_translate(&order.to, &message->region.allocation, message->address));
    gpu_start_write(&order);
    return NCCL_NET_OK;
}

static int write_to_host(struct wire *wire, uint64_t number, void *data) {
    const struct message *message = &wire->messages[number % DEPTH];
    struct iovec from = {data, message->bytes}, to = {(void *)message->address, message->bytes};
    if (message->bytes > 0 &&
        process_vm_writev(wire->receiver_pid, &from, 1, &to, 1, 0) != (ssize_t)message->bytes)
        return process_fail("cannot write to process %d: %s", wire->receiver_pid, strerror(errno));
    wire->landed[number % DEPTH] = number + 1;
    return NCCL_NET_OK;
}

static int write_message(struct end *end, uint64_t number, void *data, struct region *from) {
    const struct message *message = &end->wire->messages[number % DEPTH];
    if (end->wire->receiver_closed) return process_fail("the receiver has closed");
    if (message->bytes > 0 && message->region.on_gpu) return write_to_gpu(end, number, data, from);
    if (message->bytes > 0 && from && from->on_gpu)
        return process_fail("it cannot send from GPU memory to host memory");
    return write_to_host(end->wire, number, data);
}

static int write_those_due(struct end *end) {
    struct wire *wire = end->wire;
    while (end->written < end->sent) {
        const struct request *request = &end->requests[end->written % DEPTH];
        const struct message *message = &wire->messages[end->written % DEPTH];
        if (message->region.on_gpu && fabric_now_ns() + COPY_NS < message->due_ns) break;
        wire->writing = true;
        int status = write_message(end, end->written++, request->data, request->region);
        atomic_store_explicit(&wire->writing, false, memory_order_release);
        WIRE_TRY(status);
    }
    return NCCL_NET_OK;
}

static int wire_send(void *connection, void *data, int bytes, int tag, void *region,
                     void **request) {
    (void)tag;
    struct end *end = connection;
    struct wire *wire = end->wire;
    uint64_t number = wire->sent;
    *request = NULL;
    if (number == wire->posted || end->requests[number % DEPTH].busy) return NCCL_NET_OK;
    struct message *message = &wire->messages[number % DEPTH];
    if ((uint64_t)bytes > message->room_bytes)
        return process_fail("a send of %d bytes meets a receive of %zu", bytes,
                            (size_t)message->room_bytes);
    message->bytes = bytes;
    message->due_ns = fabric_book(end->port, wire->receiver_port, bytes);
    struct request *started = start_request(end, number);
    started->data = data;
    started->region = region;
    end->sent = number + 1;
    WIRE_TRY(write_those_due(end));
    wire->sent = number + 1;
    *request = started;
    return NCCL_NET_OK;
}

static int wire_receive(void *connection, int count, void **data, int *bytes, int *tags,
                        void **regions, void **request) {
    (void)tags;
    struct end *end = connection;
    uint64_t number = end->wire->posted;
    *request = NULL;
    if (count != 1) return process_fail("it cannot group %d receives", count);
    if (end->requests[number % DEPTH].busy) return NCCL_NET_OK;
    struct message *message = &end->wire->messages[number % DEPTH];
    message->region = *regions ? *(struct region *)*regions : (struct region){.on_gpu = false};
    message->address = (uintptr_t)*data;
    message->room_bytes = *bytes;
    end->wire->posted = number + 1;
    *request = start_request(end, number);
    return NCCL_NET_OK;
}

/* The engine has fenced before it says that a message has landed. */
static int wire_flush(void *connection, int count, void **data, int *bytes, void **regions,
                      void **request) {
    (void)connection, (void)count, (void)data, (void)bytes, (void)regions;
    *request = NULL;
    return NCCL_NET_OK;
}

static int wire_test(void *opaque, int *done, int *bytes) {
    struct request *request = opaque;
    struct wire *wire = request->end->wire;
    const struct message *message = &wire->messages[request->number % DEPTH];
    WIRE_TRY(write_those_due(request->end));
    *done = wire->sent > request->number &&
            wire->landed[request->number % DEPTH] == (uint32_t)request->number + 1 &&
            fabric_now_ns() >= message->due_ns;
    if (*done && bytes) *bytes = (int)message->bytes;
    request->busy = !*done;
    return NCCL_NET_OK;
}

/* Version 8's table ends with two functions for offloading, which may be NULL. */
__attribute__((visibility("default"))) const struct {
    struct nccl_net_table table;
    void *offloading[2];
} ncclNetPlugin_v8 = {.table = {
                          .name = "model",
                          .init.v6 = wire_init,
                          .count_devices = wire_count_devices,
                          .describe_device = wire_describe_device,
                          .listen.v6 = wire_listen,
                          .connect.v7 = wire_connect,
                          .accept.v7 = wire_accept,
                          .register_memory.v8 = wire_register,
                          .deregister = wire_deregister,
                          .send.v6 = wire_send,
                          .receive.v6 = wire_receive,
                          .flush = wire_flush,
                          .test = wire_test,
                          .close_sender = wire_close_sender,
                          .close_receiver = wire_close_receiver,
                          .close_listener = wire_close_listener,
                      }};
