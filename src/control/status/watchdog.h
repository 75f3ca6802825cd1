/* Reads the journal on every tick, and fails the communicator if an operation cannot end well.
 *
 * That is so after a mismatch, and when the operation needs a rank that has left or is lost. A wait
 * for a rank that is merely late is left to stall.h. */
#ifndef COMM_CONTROL_STATUS_WATCHDOG_H
#define COMM_CONTROL_STATUS_WATCHDOG_H

#include "control/peers/gather.h"
#include "control/status/stall.h"

struct watchdog;

/* The parts of the control plane that the watchdog uses. They outlive it. */
struct watchdog_inputs {
    struct context *context;
    struct mesh *mesh;
    struct losses *losses;
    struct failures *failures;
    struct progress *progress;
    struct gather *gather;
    struct stall *stall;
};

comm_result_t watchdog_create(struct watchdog **created, struct watchdog_inputs inputs);
void watchdog_free(struct watchdog *watchdog);

void watchdog_tick(struct watchdog *watchdog, int64_t now_ms);

/* When a tick last saw an operation start, wait or fail. */
int64_t watchdog_busy_ms(const struct watchdog *watchdog);

/* Takes the lock. bootstrap.h describes it. */
void watchdog_expect_trailing_data(struct watchdog *watchdog);

#endif
