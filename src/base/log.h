/* Lines on standard error or in the log file, each written whole and prefixed with who speaks. */
#ifndef COMM_BASE_LOG_H
#define COMM_BASE_LOG_H

#include "base/rank_table.h"

enum { ERROR_MESSAGE_BYTES = 2048 };

enum log_level { LOG_NONE, LOG_WARN, LOG_INFO, LOG_CALLS };

/* Process-wide; settings_load sets them. With a file, only warnings go to standard error too. */
void log_set_level(enum log_level level);
void log_set_file(const char *pattern);
bool log_enabled(enum log_level level);

/* Says whose ranks this thread's lines speak of, if any. Gives the rank_table to put back. */
const struct rank_table *log_use_rank_table(const struct rank_table *rank_table);

/* `rank` may be NO_RANK. */
__attribute__((format(printf, 2, 3))) void log_warn(int rank, const char *format, ...);
__attribute__((format(printf, 2, 3))) void log_info(int rank, const char *format, ...);

#endif
