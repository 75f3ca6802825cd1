/* The command line. */
#ifndef BENCH_OPTIONS_H
#define BENCH_OPTIONS_H

#include "comm.h"
#include <stdbool.h>

enum { LIST_ITEMS = 4096, MOST_VARIANTS = 16, MOST_SETTINGS = 16, VARIANT_TEXT_BYTES = 512 };
enum launch { LAUNCH_EAGER, LAUNCH_GRAPH, LAUNCH_COUNT };
enum placement { OUT_OF_PLACE, IN_PLACE, PLACEMENT_COUNT };
enum { EVERY_ROOT = -1, MOST_RANKS = 4096, MOST_LOCAL_RANKS = 64, MOST_OFFSET = 4096 };

/* A library and its settings: one column of the results. */
struct variant {
    const struct library *library;
    char name[VARIANT_TEXT_BYTES], label[16];
    char words[VARIANT_TEXT_BYTES]; /* what `settings` points into */
    struct setting {
        const char *name, *value;
    } settings[MOST_SETTINGS];
    int setting_count;
    bool registered;
    int offset; /* in elements */
    int hosts;  /* how many the processes pose as; 0 for the truth */
};

struct options {
    size_t sizes[LIST_ITEMS];
    int size_count;
    unsigned collectives, types, ops, launches, placements; /* sets: bit i for value i */
    int root;
    int calls, replays; /* 0: as many as fit the budget */
    int warmups, checks, budget_ms, timeout_seconds;
    int cycles;   /* 0 for ever */
    int blocking; /* as nccl-tests has it */
    bool reports_host_time;
    char notices[2048]; /* lines for the heading */
    int processes, threads, ranks_per_thread;
    int behind_ms, hop_us; /* 0 if not given */
    int wire_hosts;        /* 0 without --model-wire */
    comm_memory_t memory;
    const char *nccl_path, *json_path;
    struct variant variants[MOST_VARIANTS]; /* libcomm's first, then the peers' */
    int variant_count;
};

extern const char *const launch_names[], *const op_names[], *const short_type_names[];

// NOLINTBEGIN(bugprone-macro-parentheses): `value` is a declarator
#define FOR_EACH_IN(value, set)                                                                    \
    for (int value = 0; (set) >> (value); (value)++)                                               \
        if (((set) >> (value)) & 1)
// NOLINTEND(bugprone-macro-parentheses)

/* Exits on bad usage, --help and --version. */
void options_parse(struct options *options, int argc, char **argv);

/* Whether there is more to show than nccl-tests' table has columns for. */
bool options_compare(const struct options *options);

/* A whole number within the limits, or any number of K, M or G. Exits naming `what` if not. */
size_t options_number(const char *what, const char *text, size_t lowest, size_t highest);

/* Sets a variable of the environment, unless the user has. */
void options_suggest(const char *name, int value);

#endif
