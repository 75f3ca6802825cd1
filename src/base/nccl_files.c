#include "base/nccl_files.h"
#include "base/log.h"
#include "base/nccl_table.h"
#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_BYTES = 1 << 16 };

/* Names and values are ASCII in practice, so UTF-16 needs only to lose its zeros. */
static void drop_marks_and_zeros(char *text, size_t bytes) {
    size_t used = 0, at = 0;
    while (at < bytes && at < 3 && text[at] && strchr("\xEF\xBB\xBF\xFE\xFF", text[at])) at++;
    for (; at < bytes; at++)
        if (text[at]) text[used++] = text[at];
    text[used] = '\0';
}

static char *bare_value(char *value) {
    value = text_trim(value);
    char *end = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;
    if (end) {
        *end = '\0';
        return value + 1;
    }
    for (end = value; (end = strchr(end, '#')); end++)
        if (end > value && (end[-1] == ' ' || end[-1] == '\t')) *end = '\0';
    return text_trim(value);
}

/* False if it is no assignment, comment or empty line. */
static bool take_line(char *line) {
    line = text_trim(line);
    if (!*line || *line == '#') return true;
    char *value = strchr(line, '=');
    if (!value) return false;
    *value++ = '\0';
    if (strncmp(line, "export", 6) == 0 && (line[6] == ' ' || line[6] == '\t')) line += 6;
    line = text_trim(line);
    return *line && !strpbrk(line, " \t") && setenv(line, bare_value(value), false) == 0;
}

static void take_lines(char *text, const char *path) {
    int number = 1, wrong = 0;
    for (char *end; *text; text = end, number++) {
        end = text + strcspn(text, "\r\n");
        size_t break_bytes = strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0';
        *end = '\0';
        end += break_bytes;
        if (!take_line(text) && wrong++ == 0)
            log_warn(NO_RANK, "line %d of %s is not NAME=value. Such lines are ignored.", number,
                     path);
    }
}

static void read_file(const char *path, bool is_named) {
    static char text[MOST_BYTES + 2];
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t bytes = file < 0 ? -1 : read(file, text, MOST_BYTES + 1);
    if (bytes > MOST_BYTES) {
        log_warn(NO_RANK, "%s is longer than %d bytes, and is ignored", path, MOST_BYTES);
    } else if (bytes >= 0) {
        drop_marks_and_zeros(text, bytes);
        take_lines(text, path);
    } else if (is_named || errno != ENOENT) {
        log_warn(NO_RANK, "cannot read %s%s: %m", is_named ? "NCCL_CONF_FILE, " : "", path);
    }
    if (file >= 0) close(file);
}

/* What is read first wins. */
static void read_files(void) {
    char path[PATH_MAX];
    const char *home = getenv("HOME");
    bool is_named = snprintf(path, sizeof path, "%s", nccl_variable("NCCL_CONF_FILE")) > 0;
    if (!is_named) snprintf(path, sizeof path, "%s/.nccl.conf", home ? home : "");
    read_file(path, is_named);
    read_file("/etc/nccl.conf", false);
}

void nccl_files_read(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_files);
}
