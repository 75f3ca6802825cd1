/* Reads the arguments of --with and --compare. */
#ifndef BENCH_VARIANT_H
#define BENCH_VARIANT_H

#include "options.h"

/* Reads a text such as "nccl,NCCL_ALGO=Ring,registered" over the values that `variant` has. */
void variant_parse(struct variant *variant, const char *text);

bool variant_same_settings(const struct variant *left, const struct variant *right);

#endif
