/* What the command line asks for. */
#ifndef BENCH_OPTIONS_H
#define BENCH_OPTIONS_H

#include "comm.h"
#include <stdbool.h>

enum { MAX_SIZES = 4096, MAX_VARIANTS = 16, MAX_SETTINGS = 16, VARIANT_TEXT_BYTES = 512 };
enum launch { LAUNCH_EAGER, LAUNCH_GRAPH, LAUNCH_COUNT };
enum placement { OUT_OF_PLACE, IN_PLACE, PLACEMENT_COUNT };
enum { EVERY_ROOT = -1, MAX_WORKERS = 4096, MAX_LOCAL_RANKS = 64, MAX_OFFSET = 4096 };

/* A library and its settings: one column of the results. */
struct variant {
    const struct library *library;
    char name[VARIANT_TEXT_BYTES], label[16];
    char words[VARIANT_TEXT_BYTES]; /* a copy of the name, which `settings` points into */
    struct setting {
        const char *name, *value;
    } settings[MAX_SETTINGS];
    int setting_count;
    bool registered;
    bool has_windows; /* The registration is by windows, as it always is for NCCL. */
    int offset;       /* the buffers are misaligned by this many elements */
    int hosts;        /* the number of emulated hosts, or 0 to use the real ones */
};

struct options {
    size_t sizes[MAX_SIZES];
    int size_count;
    unsigned collectives, types, ops, launches, placements; /* sets: bit i for value i */
    int root;
    int calls, replays; /* 0 for as many as fit the budget */
    int warmups, checks, budget_ms, timeout_seconds;
    int cycles;   /* passes through the sizes; 0 for no end */
    int blocking; /* the value of -z, with the meaning that it has in nccl-tests */
    bool reports_host_time;
    bool has_own_work;  /* The program times something other than a collective. */
    char notices[2048]; /* lines for the table's heading, on flags that have no meaning here */
    int processes, threads, ranks_per_thread;
    int behind_ms, hop_us;  /* 0 if not given */
    int emulated_nic_hosts; /* hosts that emulated NICs join; 0 without --model-wire */
    bool waits_asleep;
    comm_memory_t memory;
    const char *nccl_path, *json_path;
    struct variant variants[MAX_VARIANTS]; /* libcomm's first, then the peers' */
    int variant_count;
};

extern const char *const launch_names[], *const op_names[], *const short_type_names[];

// NOLINTBEGIN(bugprone-macro-parentheses): `value` is a declarator
#define FOR_EACH_IN(value, set)                                                                    \
    for (int value = 0; (set) >> (value); (value)++)                                               \
        if (((set) >> (value)) & 1)
// NOLINTEND(bugprone-macro-parentheses)

/* Whether there is more to show than nccl-tests' table has columns for. */
static inline bool options_compare(const struct options *options) {
    return options->variant_count > 1;
}

#endif
