// Fabric handles, which stand for a memory file of another process. These need the machine's mutex.
#pragma once

#include "machine.h"

namespace sim {

// Each gives what the driver's call would.
int fabric_allows_creation();

// The handle is good for as long as this process keeps `file` open.
int fabric_export(void *handle, int file);

// `*file` becomes a new descriptor.
int fabric_import(const Call &call, const void *handle, int *file);

} // namespace sim
