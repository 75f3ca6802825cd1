#include "communicator/tuning_exchange.h"
#include "base/system.h"
#include "base/text.h"
#include "collectives/tuning_file.h"
#include <string.h>
#include <unistd.h>

/* A process warns once, however many communicators it makes. The reason is the pending message. */
static void warn(const char *path) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&has_warned))
        log_warn(0,
                 "the tuning file %s is not followed: %s. Run comm-tune again, or set "
                 "COMM_TUNING_FILE=none.",
                 path, error_message());
}

comm_result_t tuning_exchange_name_device(const struct gpu *gpu, char name[TUNING_NAME_BYTES]) {
    char text[1024] = "", *model = text;
    if (gpu->context) {
        CUDA_TRY(device_name, text, sizeof text, gpu->device);
    } else {
        system_read_text("/proc/cpuinfo", text, sizeof text);
        model = strstr(text, "model name");
        model = model ? strchr(model, ':') : NULL;
    }
    *name = '\0';
    if (!gpu->context) text_append(name, TUNING_NAME_BYTES, "host memory%s", model ? " of " : "");
    if (!model) return COMM_SUCCESS;
    model += !gpu->context;
    text_append_printable(name, TUNING_NAME_BYTES, text_trim(strsep(&model, "#\n")));
    return COMM_SUCCESS;
}

static void forget(struct comm *comm) {
    free(comm->tuning);
    comm->tuning = NULL;
}

/* Only a file that the user has named must exist. */
static comm_result_t read_file(struct comm *comm) {
    char path[SETTING_TEXT_BYTES];
    const char *setting = comm->settings.tuning_file;
    if (!tuning_file_find(setting, path) || (!*setting && access(path, F_OK) != 0))
        return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(comm->tuning, 1));
    if (tuning_file_read(comm->tuning, path) == COMM_SUCCESS) return COMM_SUCCESS;
    warn(comm->tuning->path);
    forget(comm);
    return COMM_SUCCESS;
}

static comm_result_t copy_from_parent(struct comm *comm) {
    if (!comm->parent->tuning) return COMM_SUCCESS;
    COMM_TRY(SYSTEM_ALLOCATE(comm->tuning, 1));
    memcpy(comm->tuning, comm->parent->tuning, sizeof *comm->tuning);
    return COMM_SUCCESS;
}

/* Forgets the tuning unless every rank has its device. */
static comm_result_t compare_devices(struct comm *comm, bool *fits) {
    char name[TUNING_NAME_BYTES];
    COMM_TRY(tuning_exchange_name_device(&comm->gpu, name));
    fits[comm->rank] = tuning_same_name(name, comm->tuning->device);
    COMM_TRY(bootstrap_all_gather(comm->peers, fits, sizeof *fits));
    const bool *misfit = memchr(fits, false, comm->nranks);
    if (!misfit) return COMM_SUCCESS;
    if (misfit == &fits[comm->rank] && !comm->parent) {
        error_format("it is for another machine, with %s, and rank %d has %s", comm->tuning->device,
                     comm->rank, name);
        warn(comm->tuning->path);
    }
    forget(comm);
    return COMM_SUCCESS;
}

comm_result_t tuning_exchange_run(struct comm *comm) {
    if (comm->rank == 0 && comm->parent) COMM_TRY(copy_from_parent(comm));
    if (comm->rank == 0 && !comm->parent) COMM_TRY(read_file(comm));
    bool exists = comm->tuning, *fits;
    COMM_TRY(bootstrap_broadcast(comm->peers, &exists, sizeof exists));
    if (!exists) return COMM_SUCCESS;
    if (comm->rank != 0) COMM_TRY(SYSTEM_ALLOCATE(comm->tuning, 1));
    COMM_TRY(bootstrap_broadcast(comm->peers, comm->tuning, sizeof *comm->tuning));
    COMM_TRY(SYSTEM_ALLOCATE(fits, comm->nranks));
    comm_result_t result = compare_devices(comm, fits);
    free(fits);
    comm->settings.tuning = comm->tuning;
    return result;
}

/* Some ranks of a machine may have better links than all of them, so in a child, links that no
 * table has are no sign of another machine. */
void tuning_exchange_log(const struct comm *comm) {
    const struct tuning *tuning = comm->tuning;
    if (!tuning || comm->rank != 0 || comm->nranks == 1) return;
    const struct plan *plan = comm->resources.plan;
    const struct tuning_table *table = tuning_find_table(tuning, plan),
                              *other = tuning_find_other_links(tuning, plan),
                              own = tuning_describe(plan);
    if (table) {
        log_info(0, "the tuning file %s is followed, by its table for %d x %d ranks on %s",
                 tuning->path, table->hosts, table->ranks_per_host, table->links);
    } else if (other && !comm->parent) {
        error_format("it is for another machine, whose links are %s, and these are %s",
                     other->links, own.links);
        warn(tuning->path);
    } else {
        log_info(0, "the tuning file %s has no table for %d x %d ranks on %s", tuning->path,
                 own.hosts, own.ranks_per_host, own.links);
    }
}
