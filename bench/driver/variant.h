/* Reads the arguments of --with and --compare. */
#ifndef BENCH_VARIANT_H
#define BENCH_VARIANT_H

#include "options.h"

/* Reads a text such as "nccl,NCCL_ALGO=Ring,registered" over the values that `variant` has. */
void variant_parse(struct variant *variant, const char *text);

/* Whether the two agree in all settings that NCCL reads only once in a process. */
bool variant_can_share_nccl(const struct variant *left, const struct variant *right);

#endif
