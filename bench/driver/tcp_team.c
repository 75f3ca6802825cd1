#include "tcp_team.h"
#include "base/text.h"
#include "control/bootstrap.h"
#include "device.h"
#include "fatal.h"
#include "number.h"
#include <stdlib.h>
#include <string.h>

/* Under srun the port follows from the job and its step, and lies below the ephemeral ones. */
enum { FIRST_SLURM_PORT = 20000, SLURM_PORTS = 10000, STEPS_APART = 16, LAST_PORT = 65535 };

static struct settings settings;
static struct failure failure;
static struct journal journal;
static struct bootstrap *peers;

bool tcp_team_is_under_torchrun(void) {
    return getenv("LOCAL_RANK") && getenv("RANK") && getenv("WORLD_SIZE");
}

/* A batch script has SLURM_PROCID too, but no step. */
bool tcp_team_is_under_srun(void) {
    const char *tasks = getenv("SLURM_STEP_NUM_TASKS");
    return tasks && strcmp(tasks, "1") != 0;
}

static const char *variable(const char *name) {
    const char *text = getenv(name);
    if (!text) fatal(STATUS_USAGE, "the launcher has not set %s", name);
    return text;
}

static int number_in(const char *name, int lowest, int highest) {
    return (int)number_parse(name, variable(name), lowest, highest);
}

/* The first host of a list such as "gpu[07-12,20],big1" is gpu07. */
static void append_first_host(char *text, size_t bytes, const char *list) {
    for (; *list && *list != ','; list++) {
        if (*list != '[') {
            text_append(text, bytes, "%c", *list);
            continue;
        }
        text_append(text, bytes, "%.*s", (int)strcspn(list + 1, "-,]"), list + 1);
        list = strchr(list, ']');
        if (!list) return;
    }
}

/* torchrun's own store holds MASTER_PORT, so this takes the port beside it. */
static void find_address(char *address, size_t bytes) {
    if (tcp_team_is_under_torchrun()) {
        const char *host = variable("MASTER_ADDR");
        int port = number_in("MASTER_PORT", 1, LAST_PORT);
        text_append(address, bytes, strchr(host, ':') ? "[%s]:%d" : "%s:%d", host,
                    port < LAST_PORT ? port + 1 : port - 1);
        return;
    }
    long step = (long)number_in("SLURM_JOB_ID", 0, INT32_MAX) * STEPS_APART +
                number_in("SLURM_STEP_ID", 0, INT32_MAX);
    append_first_host(address, bytes, variable("SLURM_STEP_NODELIST"));
    text_append(address, bytes, ":%ld", FIRST_SLURM_PORT + step % SLURM_PORTS);
}

static void start(int *process, int *processes) {
    bool torchrun = tcp_team_is_under_torchrun();
    *processes = number_in(torchrun ? "WORLD_SIZE" : "SLURM_STEP_NUM_TASKS", 1, MAX_RANKS);
    failure.rank = *process = number_in(torchrun ? "RANK" : "SLURM_PROCID", 0, *processes - 1);
    device_require(settings_load(&settings));
    if (!*settings.id) find_address(settings.id, sizeof settings.id);
    unsetenv("COMM_ID"); /* The communicators' ids are sent to their ranks. */

    comm_unique_id_t id;
    struct pending_init pending_init = {0};
    device_require(bootstrap_create_id(&id, &settings));
    pending_init_open(&pending_init, &id, *process);
    device_require(bootstrap_join(
        &peers, &id, *process, *processes, COMM_SUCCESS,
        &(struct bootstrap_owner){&settings, &failure, &journal, NULL, &pending_init}));
    pending_init_close(&pending_init);
}

static void stop(void) { bootstrap_leave(peers); }

static void gather_in_place(void *all, int bytes_each) {
    device_require(bootstrap_all_gather(peers, all, bytes_each));
}

const struct mpi_module tcp_team = {
    .start = start, .stop = stop, .gather_in_place = gather_in_place};
