/* Makes the settings for --model-wire, which joins emulated hosts by the emulated NICs of
 * bench/model-wire. */
#ifndef BENCH_EMULATED_NIC_H
#define BENCH_EMULATED_NIC_H

#include "worker.h"

/* This must be called before CUDA starts. */
void emulated_nic_prepare_process(const struct options *options);

/* Every worker calls these together, before and after the libraries are opened. */
void emulated_nic_begin(struct worker *worker);
void emulated_nic_end(const struct worker *worker);

#endif
