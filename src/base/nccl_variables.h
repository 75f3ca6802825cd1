/* What becomes of each variable of NCCL's user guide, under COMM_LIKE_NCCL. */
#ifndef COMM_BASE_NCCL_VARIABLES_H
#define COMM_BASE_NCCL_VARIABLES_H

#include "base/settings.h"

struct nccl_variable {
    const char *name;
    const char *ours; /* the setting that it stands for; NULL if its own module reads it */
    /* Changes `value`, which is what the rows before have made of the setting, or empty. */
    comm_result_t (*translate)(const struct nccl_variable *row, const char *text, char *value);
    const char *word; /* for `translate`; of one that is not followed, its harmless values */
    const char *note;
};

/* Those that take effect, those that would change where or how data travels but are not followed,
 * and the names of mere tuning. Each ends with a NULL name. */
extern const struct nccl_variable nccl_followed[], nccl_unfollowed[];
extern const char *const nccl_tuning[];

/* Without the spaces around it, in the thread's own memory until the next call. Never NULL. */
const char *nccl_variable(const char *name);

/* ---- nccl_settings.c ---- */

/* Gives what NCCL's variables make of a setting, or nothing. */
comm_result_t nccl_settings_translate(const char *ours, char value[SETTING_TEXT_BYTES]);

/* Says that a setting has its own value, whatever NCCL's variables say. */
void nccl_settings_disown(const char *ours);

/* Replaces the names of settings by those of the variables that they came from. */
void nccl_settings_rename(char *text, size_t bytes);

/* A bit for each row of nccl_unfollowed that is set to a value that matters. */
uint64_t nccl_settings_unfollowed(void);

/* Warns of `own`, unless this process has heard of them before; then it has heard of `all`. */
void nccl_settings_warn(int rank, uint64_t own, uint64_t all);

/* Lists what becomes of each NCCL_* variable that is set, at the info level. */
void nccl_settings_log(int rank);

/* ---- nccl_files.c ---- */

/* Adds NCCL's configuration files to the environment, which wins. Once in a process. */
void nccl_files_read(void);

#endif
