#include "model_wire.h"
#include "../model-wire/fabric.h"
#include "fatal.h"
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <unistd.h>

/* The blocks that each library gets: on a GPU, beside the wire's own, and for one rank. */
enum { GPU_BLOCKS = 96, MOST_RANK_BLOCKS = 24 };

/* The first worker's, which it removes once every process has it mapped. */
static char own_clocks[TEAM_MESSAGE_BYTES];

static void remove_clocks(void) {
    if (*own_clocks) unlink(own_clocks);
    *own_clocks = '\0';
}

static void create_clocks(void) {
    const char *folder = getenv("TMPDIR");
    snprintf(own_clocks, sizeof own_clocks, "%s/model-wire-XXXXXX", folder ? folder : "/tmp");
    int file = mkstemp(own_clocks);
    if (file < 0) fatal(STATUS_FAILED, "cannot create %s: %s", own_clocks, strerror(errno));
    close(file);
}

/* The plug-ins lie beside the program. */
static void name_plugin(bool on_gpu) {
    char program[PATH_MAX] = "", path[PATH_MAX + 32];
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0)
        fatal(STATUS_FAILED, "cannot find this program: %s", strerror(errno));
    snprintf(path, sizeof path, "%.*slibnccl-net-model%s.so", (int)(basename(program) - program),
             program, on_gpu ? "" : "-host");
    if (access(path, R_OK) != 0)
        fatal(STATUS_FAILED, "--model-wire needs %s%s", path,
              on_gpu ? ", which a build with nvcc makes" : "");
    setenv("NCCL_NET_PLUGIN", path, 1);
    setenv("NCCL_NET", "model", 1);
}

static void cap_blocks(int ranks_per_gpu) {
    int blocks = MAX(1, MIN(GPU_BLOCKS / ranks_per_gpu, MOST_RANK_BLOCKS));
    options_suggest("COMM_MAX_BLOCKS", blocks);
    options_suggest("NCCL_MAX_CTAS", blocks);
}

/* With more hardware queues for each process, CUDA fails to start under MPS. */
void model_wire_prepare_process(const struct options *options) {
    if (options->wire_hosts) options_suggest("CUDA_DEVICE_MAX_CONNECTIONS", 8);
}

/* Each rank needs a core for its proxy, and CUDA's threads need some. Real hosts have plenty. */
static void spare_cores(struct worker *worker) {
    if (2L * worker->nranks < sysconf(_SC_NPROCESSORS_ONLN)) return;
    prctl(PR_SET_TIMERSLACK, 10 * 1000L);
    for (int local = 0; local < worker->local_ranks; local++)
        worker->devices[local].waits_asleep = true;
}

void model_wire_begin(struct worker *worker) {
    const struct member *member = worker->member;
    int hosts = worker->options->wire_hosts;
    if (!hosts) return;
    spare_cores(worker);
    if (worker->hosts > 1) worker_refuse(worker, "--model-wire needs all ranks on one machine");
    if (hosts > member->processes)
        worker_refuse(worker, "posing as hosts needs a process for each");
    if (worker_on_gpu(worker) && worker->ranks_per_gpu < worker->nranks)
        worker_refuse(worker, "--model-wire needs all ranks on one GPU. Set CUDA_VISIBLE_DEVICES.");
    if (member->thread == 0) name_plugin(worker_on_gpu(worker));

    char clocks[TEAM_MESSAGE_BYTES] = "";
    if (member->index == 0) {
        create_clocks();
        memcpy(clocks, own_clocks, sizeof clocks);
    }
    team_broadcast(member, clocks, sizeof clocks);
    if (member->thread != 0) return;
    setenv("WIRE_CLOCKS", clocks, 1);
    unsetenv("WIRE_HOST");
    options_suggest("WIRE_HOST", team_posed_host(member, hosts));
    options_suggest("WIRE_NICS", MIN(howmany(worker->nranks, hosts), FABRIC_MAX_NICS));
    /* The wire's NICs have no place on PCIe, so NCCL would think them too far for GPUDirect. */
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 0);
    if (worker_on_gpu(worker)) cap_blocks(worker->ranks_per_gpu);
}

void model_wire_end(const struct worker *worker) {
    if (worker->member->index == 0) remove_clocks();
}
