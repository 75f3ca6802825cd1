/* The emulated NIC's DMA engine: two resident thread blocks that copy what the host orders.
 *
 * It retires after 20 ms without work, so that synchronising the device still returns. */
#ifndef BENCH_MODEL_WIRE_ENGINE_H
#define BENCH_MODEL_WIRE_ENGINE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Gives NULL, or CUDA's words for what failed. It loads the kernel now, because loading it later
 * would wait for the kernels that wait for it. */
const char *engine_open(void);

/* Copies, and then stores `value` at `flag`. */
void engine_order(const void *from, void *to, uint32_t bytes, uint32_t *flag, uint32_t value);

/* Launches the engine if it has retired. */
void engine_wake(void);

#ifdef __cplusplus
}
#endif

#endif
