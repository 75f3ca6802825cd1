#include "options.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool option_on_gpu(void) {
    const char *engine = getenv("TEST_ENGINE");
    return engine && strcmp(engine, "gpu") == 0;
}

bool option_on_simulator(void) {
    const char *libraries = getenv("LD_LIBRARY_PATH");
    return option_on_gpu() && libraries && strstr(libraries, "tests/sim");
}

long option_number(const char *name, long fallback) {
    const char *text = getenv(name);
    return text && *text ? strtol(text, NULL, 0) : fallback;
}

bool option_allows(const char *name, const char *item) {
    const char *list = getenv(name);
    if (!list || !*list) return true;
    for (;; list++) {
        size_t length = strcspn(list, ",");
        if (length == strlen(item) && strncmp(list, item, length) == 0) return true;
        list += length;
        if (!*list) return false;
    }
}

bool option_allows_ranks(int nranks) {
    char text[16];
    snprintf(text, sizeof text, "%d", nranks);
    return option_allows("TEST_RANKS", text);
}

size_t option_scaled(size_t amount) {
    size_t scaled = amount * option_number("TEST_EFFORT", 100) / 100;
    return scaled ? scaled : 1;
}

size_t option_share(size_t amount) {
    return option_scaled(amount) < amount ? option_scaled(amount) : amount;
}

void skip_because(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message("skipped: ");
    vprint_message(format, arguments);
    print_message("\n");
    va_end(arguments);
    skip();
}

void option_apply_filter(void) {
    const char *pattern = getenv("TEST_FILTER");
    if (pattern && *pattern) cmocka_set_test_filter(pattern);
    pattern = getenv("TEST_EXCEPT");
    if (pattern && *pattern) cmocka_set_skip_filter(pattern);
}
