/* Turns NCCL's config structs into libcomm's, and sets the drop-in's defaults. */
#ifndef COMM_COMPAT_CONFIG_H
#define COMM_COMPAT_CONFIG_H

#include "comm.h"
#include "compat/nccl_types.h"

/* Makes libcomm behave like NCCL and read its variables. Call it before every id and communicator.
 */
comm_result_t compat_set_defaults(void);

/* Copies a caller's struct, which may be NULL or of any release, over the defaults in `ours`. */
comm_result_t compat_read_struct(void *ours, size_t bytes, const void *theirs);

/* Sets the defaults and translates `config`, which may be NULL. Each field that is set but has no
 * effect is reported once in a process. */
comm_result_t compat_translate_config(comm_config_t *ours, const struct compat_config *config);

/* Reports the hints of one call in the same way, and refuses what cannot be ignored. */
comm_result_t compat_check_call_config(const struct compat_call_config *config);

#endif
