#include "base/log.h"
#include "base/file.h"
#include "base/nccl_names.h"
#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Atomic enum log_level current_level = LOG_WARN;
static _Thread_local const struct rank_table *current_table;

/* A process opens its file once. A forked child writes to its parent's until it has settings. */
static atomic_int file = -1;
static _Atomic pid_t file_opener;

void log_set_level(enum log_level level) { current_level = level; }
bool log_enabled(enum log_level level) { return level <= current_level; }

const struct rank_table *log_use_rank_table(const struct rank_table *rank_table) {
    const struct rank_table *previous = current_table;
    current_table = rank_table;
    return previous;
}

/* It appends, so processes that are given one name lose no line. */
void log_set_file(const char *pattern) {
    if (!*pattern || atomic_exchange(&file_opener, getpid()) == getpid()) return;
    char path[PATH_MAX];
    text_expand_path(path, sizeof path, pattern);
    if (strcmp(path, "/dev/stderr") == 0) return;
    int opened = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
    if (opened < 0) log_warn(NO_RANK, "cannot open COMM_DEBUG_FILE, %s: %m", path);
    int inherited = atomic_exchange(&file, opened);
    if (inherited >= 0) close(inherited);
}

static void write_prefix(char *line, size_t bytes, int rank) {
    const struct rank_identity *known = rank_table_find(current_table, rank);
    struct rank_identity identity = known ? *known : identity_of_process();
    snprintf(line, bytes, "libcomm ");
    if (rank != NO_RANK) text_append(line, bytes, "rank %d", rank);
    if (known) text_append(line, bytes, " of %s", current_table->label);
    if (rank != NO_RANK) text_append(line, bytes, identity.job_rank == NO_RANK ? " " : ", ");
    identity_describe(&identity, line, bytes);
    text_append(line, bytes, ": ");
}

static void report_lost_line(void) {
    static atomic_flag has_reported = ATOMIC_FLAG_INIT;
    char line[256];
    int bytes =
        snprintf(line, sizeof line,
                 "libcomm: lines are missing from the log file, which cannot be written: %m\n");
    if (!atomic_flag_test_and_set(&has_reported)) file_write(STDERR_FILENO, line, bytes);
}

__attribute__((format(printf, 3, 0))) static void log_line(enum log_level level, int rank,
                                                           const char *format, va_list values) {
    if (!log_enabled(level)) return;
    int saved_errno = errno, descriptor = file;
    char text[ERROR_MESSAGE_BYTES], line[2 * ERROR_MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, values);
    nccl_names_substitute(text, sizeof text);
    if (level == LOG_WARN) rank_table_explain(current_table, text, sizeof text);
    write_prefix(line, sizeof line, rank);
    text_append_printable(line, sizeof line, text);
    size_t bytes = strlen(line);
    line[bytes] = '\n';
    if (descriptor < 0 || level == LOG_WARN) file_write(STDERR_FILENO, line, bytes + 1);
    if (descriptor >= 0 && !file_write(descriptor, line, bytes + 1)) report_lost_line();
    errno = saved_errno;
}

void log_warn(int rank, const char *format, ...) {
    va_list values;
    va_start(values, format);
    log_line(LOG_WARN, rank, format, values);
    va_end(values);
}

void log_info(int rank, const char *format, ...) {
    va_list values;
    va_start(values, format);
    log_line(LOG_INFO, rank, format, values);
    va_end(values);
}
