#include "progress.h"
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

enum { WIDTH = 30, LINES_PER_STEP = 5 };

static const char *shown_step;
static int shown_marks;
static bool is_on_screen;

void progress_show(const struct session *session, const char *step, double share) {
    static const char full[WIDTH + 1] = "##############################";
    if (!session->reports) return;
    bool is_terminal = isatty(STDERR_FILENO);
    int marks = (int)(share * WIDTH);
    if (!is_terminal) marks -= marks % (WIDTH / LINES_PER_STEP);
    if (step == shown_step && marks == shown_marks && is_on_screen == is_terminal) return;
    shown_step = step;
    shown_marks = marks;
    is_on_screen = is_terminal;
    fprintf(stderr, "%s[%-*.*s] %3d%% %s%s", is_terminal ? "\r\033[K" : "", WIDTH, marks, full,
            100 * marks / WIDTH, step, is_terminal ? "" : "\n");
}

void progress_print(const struct session *session, const char *format, ...) {
    if (!session->reports) return;
    if (is_on_screen) fputs("\r\033[K", stderr);
    is_on_screen = false;
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    fflush(stdout);
}
