/* --model-wire: the settings that put posed hosts on the plug-in of bench/model-wire. */
#ifndef BENCH_MODEL_WIRE_H
#define BENCH_MODEL_WIRE_H

#include "worker.h"

/* Before CUDA starts. */
void model_wire_prepare_process(const struct options *options);

/* Every worker calls these together, before and after the libraries are opened. */
void model_wire_begin(struct worker *worker);
void model_wire_end(const struct worker *worker);

#endif
