/* Reads and writes the tuning file. docs/tuning.md has its format, which every later release must
 * read. An error's message says what is wrong, and leaves it to the caller to name the file. */
#ifndef COMM_COLLECTIVES_TUNING_FILE_H
#define COMM_COLLECTIVES_TUNING_FILE_H

#include "collectives/tuning.h"

/* Gives the file that `setting`, the value of COMM_TUNING_FILE, stands for. It is false if there
 * is to be none. */
bool tuning_file_find(const char *setting, char path[SETTING_TEXT_BYTES]);

comm_result_t tuning_file_read(struct tuning *tuning, const char *path);

/* Readers see the old file or the new one, whenever the writer stops. */
comm_result_t tuning_file_write(const struct tuning *tuning, const char *path);

/* Appends a size as the file has it: 512, 64K, 1536K, 2M or max. */
void tuning_file_append_size(char *text, size_t capacity, uint64_t bytes);

#endif
