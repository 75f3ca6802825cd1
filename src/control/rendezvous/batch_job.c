#include "control/rendezvous/batch_job.h"
#include "base/text.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct scheduler {
    const char *name;
    const char *job_variable;
    const char *index_variable;    /* This is set if an array's jobs share one job id. */
    const char *required_variable; /* This is set if other programs use `job_variable` too. */
};

/* The first match counts. Flux is last, because its instances often run inside another's job. */
static const struct scheduler schedulers[] = {
    {"Slurm", "SLURM_JOB_ID", NULL, NULL},
    {"Slurm", "SLURM_JOBID", NULL, NULL},
    {"PBS", "PBS_JOBID", NULL, NULL},
    {"LSF", "LSB_JOBID", "LSB_JOBINDEX", NULL},
    {"Grid Engine", "JOB_ID", "SGE_TASK_ID", "SGE_ROOT"},
    {"Cobalt", "COBALT_JOBID", NULL, NULL},
    {"OAR", "OAR_JOB_ID", NULL, NULL},
    {"Flux", "FLUX_ENCLOSING_ID", NULL, NULL}, /* This is the job around several "flux run". */
    {"Flux", "FLUX_JOB_ID", NULL, NULL},
};

static const char *value_of(const char *variable) {
    const char *value = variable ? getenv(variable) : NULL;
    return value && *value ? value : NULL;
}

static const char *slurm_component_id(int component) {
    char variable[64];
    snprintf(variable, sizeof variable, "SLURM_JOB_ID_HET_GROUP_%d", component);
    return value_of(variable);
}

/* Each component of a heterogeneous job has an id of its own, and the first names the whole. A job
 * that such a job submitted inherits the list, but is not in it. */
static const char *slurm_whole_job_id(const char *id) {
    const char *listed;
    for (int component = 0; (listed = slurm_component_id(component)); component++)
        if (strcmp(listed, id) == 0) return slurm_component_id(0);
    return id;
}

void batch_job_name(char name[BATCH_JOB_NAME_BYTES]) {
    *name = '\0';
    for (size_t i = 0; i < sizeof schedulers / sizeof *schedulers && !*name; i++) {
        const struct scheduler *scheduler = &schedulers[i];
        const char *id = value_of(scheduler->job_variable);
        if (!id || (scheduler->required_variable && !value_of(scheduler->required_variable)))
            continue;
        if (strcmp(scheduler->name, "Slurm") == 0) id = slurm_whole_job_id(id);
        text_append(name, BATCH_JOB_NAME_BYTES, "%s job %s", scheduler->name, id);
        /* Outside an array, LSF gives the index as "0" and Grid Engine as "undefined". */
        const char *index = value_of(scheduler->index_variable);
        if (index && *index >= '1' && *index <= '9')
            text_append(name, BATCH_JOB_NAME_BYTES, "[%s]", index);
    }
}
