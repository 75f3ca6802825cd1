/* Makes messages name the NCCL variable that the user has set, and not the setting behind it. */
#ifndef COMM_BASE_NCCL_NAMES_H
#define COMM_BASE_NCCL_NAMES_H

#include <stddef.h>
#include <stdint.h>

/* A message with these words is about the two names themselves, and is left as it is. */
#define NCCL_STANDS_FOR "stands for"

/* Each mask has a bit for each row of nccl_followed. Of the `rows` that can give a setting its
 * value, `used` are those that have done so. */
void nccl_names_set_used(uint64_t rows, uint64_t used);
uint64_t nccl_names_used(void);

/* Replaces the names of settings in `text` by those of the variables that they came from. */
void nccl_names_substitute(char *text, size_t bytes);

#endif
