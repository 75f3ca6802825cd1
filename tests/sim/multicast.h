// Multicast objects, as virtual memory management and kernels see them.
#pragma once

#include "memory.h"

namespace sim {

// What SIM_MULTICAST says now.
bool reports_multicast();

// These three need the machine's mutex. The first takes the file of an object.
std::shared_ptr<Multicast> open_multicast(int file);
// Does what cuMemMap does with one, which first waits until all devices have been added.
int map_multicast(const Call &call, const std::shared_ptr<Multicast> &object, void *start,
                  size_t bytes);
bool is_in_team(const Multicast &object, const Device &device);

} // namespace sim
