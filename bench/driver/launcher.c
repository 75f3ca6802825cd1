#include "launcher.h"
#include "contender.h"
#include "emulated_nic.h"
#include "fatal.h"
#include <stdlib.h>

struct run {
    const struct options *options;
    const struct benchmark *benchmark;
};

static int work(const struct team_member *member, const void *argument) {
    const struct run *run = argument;
    const struct options *options = run->options;
    struct worker *worker = allocate_or_die(1, sizeof *worker);
    struct contender *contenders = allocate_or_die(options->variant_count, sizeof *contenders);
    worker_open(worker, member, options);
    emulated_nic_begin(worker);
    for (int i = 0; i < options->variant_count; i++)
        contender_open(&contenders[i], worker, &options->variants[i]);
    emulated_nic_end(worker);
    void *state = NULL;
    uint64_t wrong = run->benchmark->measure(contenders, &state);
    for (int i = 0; i < options->variant_count; i++) contender_close(&contenders[i]);
    if (run->benchmark->finish) run->benchmark->finish(state, wrong);
    team_barrier(member);
    worker_close(worker);
    free(contenders);
    free(worker);
    return wrong ? STATUS_WRONG : 0;
}

int launcher_run(const struct options *options, const struct benchmark *benchmark) {
    emulated_nic_prepare_process(options);
    /* Ranks of one process that share a GPU need a hardware queue each; the default is 8. */
    if (options->threads * options->ranks_per_thread > 1)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    return team_run(options->processes, options->threads, options->timeout_seconds, work,
                    &(struct run){options, benchmark});
}
