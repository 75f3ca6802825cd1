#include "worker.h"
#include "fatal.h"
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum { NAME_BYTES = 80, BUFFER_GRANULE = 4096, WIDEST_ELEMENT_BYTES = 8 };

struct name {
    char bytes[NAME_BYTES];
};

void worker_usage_error(const struct worker *worker, const char *reason) {
    if (worker->member->index != 0) sleep(5); /* the first worker's exit ends the run sooner */
    fatal(STATUS_USAGE, "%s", reason);
}

static int count_equal(const struct name *names, int count, const struct name *wanted) {
    int equal = 0;
    for (int i = 0; i < count; i++) equal += memcmp(&names[i], wanted, sizeof *wanted) == 0;
    return equal;
}

/* Counts the hosts; gives how many workers this host has, and how many come before this one. */
static int count_hosts(struct worker *worker, int *before) {
    const struct team_member *member = worker->member;
    struct name host = {{0}}, *hosts = allocate_or_die(member->count, sizeof *hosts);
    gethostname(host.bytes, sizeof host.bytes - 1);
    team_gather(member, &host, hosts, sizeof host);
    *before = count_equal(hosts, member->index, &host);
    worker->hosts = (int)team_sum(member, *before == 0);
    int neighbours = count_equal(hosts, member->count, &host);
    free(hosts);
    return neighbours;
}

/* GPUs are told apart by their UUIDs, since CUDA_VISIBLE_DEVICES may differ between ranks. */
static int count_ranks_per_gpu(const struct worker *worker) {
    const struct team_member *member = worker->member;
    struct name gpu = {{0}}, *gpus = allocate_or_die(worker->nranks, sizeof *gpus);
    for (int local = 0; local < worker->local_ranks; local++) {
        memcpy(gpu.bytes, worker->devices[local].uuid, sizeof worker->devices[local].uuid);
        team_gather(member, &gpu, gpus + local * member->count, sizeof gpu);
    }
    int most = 0;
    for (int local = 0; local < worker->local_ranks; local++) {
        int sharers =
            count_equal(gpus, worker->nranks, &gpus[local * member->count + member->index]);
        if (sharers > most) most = sharers;
    }
    free(gpus);
    return (int)team_maximum(member, most);
}

static size_t buffer_bytes_for(const struct options *options) {
    size_t largest = WIDEST_ELEMENT_BYTES, offset = 0;
    for (int i = 0; i < options->size_count; i++) largest = MAX(largest, options->sizes[i]);
    for (int i = 0; i < options->variant_count; i++)
        offset = MAX(offset, (size_t)options->variants[i].offset);
    return roundup(largest + offset * WIDEST_ELEMENT_BYTES, BUFFER_GRANULE);
}

static void check_request(const struct worker *worker, int gpus, int ranks_on_host) {
    const struct options *options = worker->options;
    double host_bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    if (options->root >= worker->nranks)
        worker_usage_error(worker, "-r names a rank beyond the last");
    if (gpus > 0) return;
    if (options->memory == COMM_MEMORY_GPU)
        worker_usage_error(worker, "--memory gpu: there is no GPU, or this is a host-only build");
    if (options->launches & 1U << LAUNCH_GRAPH)
        worker_usage_error(worker, "graphs need a GPU, and the buffers are in host memory");
    if (2.0 * worker->buffer_bytes * ranks_on_host > host_bytes)
        worker_usage_error(worker,
                           "two buffers for each rank exceed this host's memory. Lower -e.");
}

void worker_open(struct worker *worker, const struct team_member *member,
                 const struct options *options) {
    int each = options->ranks_per_thread, before;
    *worker = (struct worker){.options = options,
                              .member = member,
                              .nranks = member->count * each,
                              .first_rank = member->index * each,
                              .local_ranks = each,
                              .buffer_bytes = buffer_bytes_for(options)};
    int neighbours = count_hosts(worker, &before);
    int gpus = options->memory == COMM_MEMORY_HOST ? 0 : device_gpu_count();
    int workers_with_gpus = (int)team_sum(member, gpus > 0);
    if (workers_with_gpus % member->count != 0)
        worker_usage_error(worker, "only some ranks have a GPU. Use --memory host.");
    check_request(worker, gpus, neighbours * each);
    for (int local = 0; local < each; local++) {
        struct device *device = &worker->devices[local];
        device_open(device, gpus ? (before * each + local) % gpus : COMM_DEVICE_HOST);
        if (options->waits_asleep) device_stop_spinning(device);
        worker->buffers[local].send = device_allocate(device, worker->buffer_bytes);
        worker->buffers[local].recv = device_allocate(device, worker->buffer_bytes);
        device_poison(device, worker->buffers[local].send, BUFFER_GRANULE);
        device_wait(device);
    }
    if (gpus) worker->ranks_per_gpu = count_ranks_per_gpu(worker);
}

void worker_wait(struct worker *worker) {
    for (int local = 0; local < worker->local_ranks; local++)
        device_wait(worker_select(worker, local));
}

void worker_close(struct worker *worker) {
    for (int local = 0; local < worker->local_ranks; local++) {
        struct device *device = worker_select(worker, local);
        device_free(device, worker->buffers[local].send);
        device_free(device, worker->buffers[local].recv);
        device_close(device);
    }
}
