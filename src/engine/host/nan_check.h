/* Looks for a NaN or an infinity in a reduction's input, for COMM_CHECK_NAN. */
#ifndef COMM_ENGINE_HOST_NAN_CHECK_H
#define COMM_ENGINE_HOST_NAN_CHECK_H

#include "base/journal.h"
#include "collectives/work.h"

void host_check_nan(struct journal *journal, const struct work *work, uint64_t sequence);

#endif
