/* Poses as a profiler, and writes each NVTX range to standard error in brackets. */
#include <stdio.h>

/* NVTX's interface to tools. */
enum { TABLE_OF_CALLBACKS = 1, MODULE_CORE = 1, RANGE_PUSH = 9, RANGE_POP = 11 };

typedef void function_t(void);

struct callbacks {
    size_t bytes;
    int (*find_module)(int module, function_t ****slots, unsigned *count);
};

static int push(const char *name) { return fprintf(stderr, "[%s", name) < 0; }
static int pop(void) { return fprintf(stderr, "]") < 0; }

__attribute__((visibility("default"))) int
InitializeInjectionNvtx2(const struct callbacks *(*find_table)(unsigned table));

int InitializeInjectionNvtx2(const struct callbacks *(*find_table)(unsigned table)) {
    function_t ***slots;
    unsigned count;
    if (!find_table(TABLE_OF_CALLBACKS)->find_module(MODULE_CORE, &slots, &count)) return 0;
    *slots[RANGE_PUSH] = (function_t *)push;
    *slots[RANGE_POP] = (function_t *)pop;
    return 1;
}
