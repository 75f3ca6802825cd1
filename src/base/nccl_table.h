/* The table of what becomes of each variable in NCCL's user guide, under COMM_LIKE_NCCL. */
#ifndef COMM_BASE_NCCL_TABLE_H
#define COMM_BASE_NCCL_TABLE_H

#include "base/setting_values.h"

struct nccl_variable {
    const char *name;
    const char *setting; /* the setting that it stands for; NULL if another module reads it */
    /* Changes `value`, which is empty or what earlier rows have made of the setting. It returns
     * false if `text`, the variable's value, makes no sense. */
    bool (*translate)(const struct nccl_variable *row, const char *text, char *value);
    const char *word; /* an argument for `translate`; in nccl_unfollowed, the harmless values */
    const char *note; /* for the manual; in nccl_unfollowed, also the reason in the warning */
};

/* The variables that take effect. This table and the next two end with a NULL name. */
extern const struct nccl_variable nccl_followed[];

/* The variables that would change where or how data travels, but are not followed. */
extern const struct nccl_variable nccl_unfollowed[];

/* The names, without NCCL_, of variables that only tune NCCL's own workings. */
extern const char *const nccl_tuning[];

/* A variable's value without the spaces around it, or "". It is valid until the thread's next call.
 */
const char *nccl_variable(const char *name);

/* Whether it is a number other than zero, or a word such as "true". */
bool nccl_variable_is_on(const char *name);

#endif
