/* The emulated NIC's DMA engine: two resident thread blocks that copy what a rank orders. */
#ifndef BENCH_MODEL_WIRE_ENGINE_H
#define BENCH_MODEL_WIRE_ENGINE_H

#include <stdint.h>

enum { ENGINE_ORDERS = 4096 };

/* Copies, and then stores `value` at `flag`. The addresses are those of the NIC's process. */
struct engine_order {
    uint64_t from, to, flag;
    uint32_t bytes, value;
};

/* It is in host memory that the rank shares with the NIC's process. */
struct engine_queue {
    struct engine_order orders[ENGINE_ORDERS];
    uint64_t ordered;
};

#ifdef __cplusplus
extern "C" {
#endif

/* `queue` is pinned. The result is NULL, or CUDA's words for what failed. */
const char *engine_start(struct engine_queue *queue);

/* Drops the orders that have not begun, and waits for the others. */
void engine_stop(struct engine_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
