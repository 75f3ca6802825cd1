/* Reads the flags, those of nccl-tests among them, into the options. */
#ifndef BENCH_COMMAND_LINE_H
#define BENCH_COMMAND_LINE_H

#include "options.h"

enum { MAX_OWN_FLAGS = 16 };

/* A benchmark of something other than a collective. Its own flags replace those that choose sizes,
 * collectives, operators, roots and placements. */
struct own_command_line {
    const char *purpose; /* the first lines of --help */
    const char *help;    /* the lines for its flags, and for -d */
    comm_type_t type;    /* the default of -d */
    struct own_flag {
        const char *name;         /* of a long flag that takes a value */
        void (*take)(char *text); /* It ends the program if the value is bad. */
    } flags[MAX_OWN_FLAGS];

    /* Optional: it takes only these of the common flags, by their long names with a space around
     * each, and `help` describes them. The only size is then that of -e, and the collectives and
     * the launches are empty sets unless they are given. */
    const char *common_flags;
    size_t last_bytes; /* the default of -e */
    int budget_ms;
};

/* Reads a list of the `count` values that `name` or `other_name`, which may be NULL, has words for.
 * It gives a bit for each. */
unsigned command_line_parse_set(const char *flag, char *text, int count, const char *(*name)(int),
                                const char *(*other_name)(int));

/* `own` is NULL for the collectives' benchmarks. Ends the program on bad usage, --help and
 * --version. */
void command_line_parse(struct options *options, const struct own_command_line *own, int argc,
                        char **argv);

#endif
