/* Reads the flags, those of nccl-tests among them, into the options. */
#ifndef BENCH_COMMAND_LINE_H
#define BENCH_COMMAND_LINE_H

#include "options.h"

/* Ends the program on bad usage, --help and --version. */
void command_line_parse(struct options *options, int argc, char **argv);

#endif
