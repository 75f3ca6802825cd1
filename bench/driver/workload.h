/* What each collective reads and writes: its sizes, its inputs and its right result. */
#ifndef BENCH_WORKLOAD_H
#define BENCH_WORKLOAD_H

#include "call.h"
#include "device.h"

struct collective_traits {
    const char *name;
    bool reduces, has_root, can_be_in_place;
    bool sends_chunks, receives_chunks; /* the buffer holds a chunk for each rank */
};

extern const struct collective_traits collective_traits[COLLECTIVE_COUNT];

/* As in nccl-tests, a size is that of the larger buffer, rounded down to whole elements. */
size_t workload_count(const struct call *call, size_t bytes);
size_t workload_bytes(const struct call *call);

/* Gives bus bandwidth over algorithm bandwidth, which is the share of the size that crosses a
 * rank's link. */
double workload_bus_factor(const struct call *call);

/* Points the call into two buffers; in place, into the second alone. */
void workload_place(struct call *call, char *send, char *recv);

/* Gives the device the tiles for the call's collective, type and operator. */
void workload_load(struct device *device, const struct call *call);

/* Writes the inputs and poisons the rest of the output. Each `input_set` gives other inputs. */
void workload_prepare(const struct device *device, const struct call *call, uint64_t input_set);
uint64_t workload_count_wrong(const struct device *device, const struct call *call,
                              uint64_t input_set);

#endif
