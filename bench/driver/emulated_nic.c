#include "emulated_nic.h"
#include "../model-wire/fabric.h"
#include "environment.h"
#include "fatal.h"
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

/* Each library may use this many blocks on the GPU, which leaves room for the emulated NICs' copy
 * kernels, and this many for one rank. */
enum { GPU_BLOCKS = 96, MAX_RANK_BLOCKS = 24 };

/* The path of the file in which the NICs keep their time. The first worker creates the file, and
 * removes it once every process has mapped it. */
static char clocks_path[TEAM_MESSAGE_BYTES];

static void remove_clocks(void) {
    if (*clocks_path) unlink(clocks_path);
    *clocks_path = '\0';
}

static void create_clocks(void) {
    const char *folder = getenv("TMPDIR");
    snprintf(clocks_path, sizeof clocks_path, "%s/model-wire-XXXXXX", folder ? folder : "/tmp");
    int file = mkstemp(clocks_path);
    if (file < 0) fatal(STATUS_FAILED, "cannot create %s: %s", clocks_path, strerror(errno));
    close(file);
}

/* The plug-ins lie with the benchmarks, in a build or an installation. comm-tune is in bin. */
static void select_plugin(bool on_gpu) {
    static const char *const folders[] = {"", "../bench/", "../libexec/libcomm/"};
    char program[PATH_MAX] = "", path[PATH_MAX + 64] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0)
        fatal(STATUS_FAILED, "cannot find this program: %s", strerror(errno));
    for (size_t i = 0; i < sizeof folders / sizeof *folders && access(path, R_OK) != 0; i++)
        snprintf(path, sizeof path, "%.*s%slibnccl-net-model%s.so",
                 (int)(basename(program) - program), program, folders[i], on_gpu ? "" : "-host");
    if (access(path, R_OK) != 0)
        fatal(STATUS_FAILED, "--model-wire needs %s%s", basename(path),
              on_gpu ? ", which a build with nvcc makes" : "");
    setenv("NCCL_NET_PLUGIN", path, 1);
    setenv("NCCL_NET", "model", 1);
}

static void cap_blocks(int ranks_per_gpu) {
    int blocks = MAX(1, MIN(GPU_BLOCKS / ranks_per_gpu, MAX_RANK_BLOCKS));
    environment_set_default("COMM_MAX_BLOCKS", blocks);
    environment_set_default("NCCL_MAX_CTAS", blocks);
}

/* With more hardware queues for each process, CUDA fails to start under MPS. */
void emulated_nic_prepare_process(const struct options *options) {
    if (options->emulated_nic_hosts) environment_set_default("CUDA_DEVICE_MAX_CONNECTIONS", 8);
}

void emulated_nic_begin(struct worker *worker) {
    const struct team_member *member = worker->member;
    int hosts = worker->options->emulated_nic_hosts;
    if (!hosts) return;
    if (worker->hosts > 1)
        worker_usage_error(worker, "--model-wire needs all ranks on one machine");
    if (hosts > member->processes)
        worker_usage_error(worker, "emulated hosts need a process for each");
    if (worker_on_gpu(worker) && worker->ranks_per_gpu < worker->nranks)
        worker_usage_error(worker,
                           "--model-wire needs all ranks on one GPU. Set CUDA_VISIBLE_DEVICES.");
    if (member->thread == 0) select_plugin(worker_on_gpu(worker));

    char clocks[TEAM_MESSAGE_BYTES] = "";
    if (member->index == 0) {
        create_clocks();
        memcpy(clocks, clocks_path, sizeof clocks);
    }
    team_broadcast(member, clocks, sizeof clocks);
    if (member->thread != 0) return;
    setenv("WIRE_CLOCKS", clocks, 1);
    unsetenv("WIRE_HOST");
    environment_set_default("WIRE_HOST", team_emulated_host(member, hosts));
    environment_set_default("WIRE_NICS", MIN(howmany(worker->nranks, hosts), FABRIC_MAX_NICS));
    /* The emulated NICs have no place on PCIe, so NCCL would think them too far for GPUDirect. */
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 0);
    if (worker_on_gpu(worker)) cap_blocks(worker->ranks_per_gpu);
}

void emulated_nic_end(const struct worker *worker) {
    if (worker->member->index == 0) remove_clocks();
}
