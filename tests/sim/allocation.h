// What a handle of virtual memory management stands for. These need the machine's mutex.
#pragma once

#include "memory.h"
#include <unistd.h>

namespace sim {

constexpr size_t GRANULE_BYTES = 2 << 20;

struct File {
    explicit File(int opened) : descriptor(opened) {}
    ~File() { close(descriptor); }

    int descriptor;
};

struct Allocation {
    std::shared_ptr<File> file;
    size_t bytes;
    Device *owner; // null for a multicast object
    int handle_types;
    std::shared_ptr<void> backing; // null if imported
    std::shared_ptr<Multicast> multicast;
};

Allocation &allocation_of(const Call &call, cuda_allocation_t handle);
cuda_allocation_t handle_of(Allocation *allocation);

// Gives what creating an allocation with these handle types would.
int check_handle_types(const Call &call, int handle_types);

// The file of a new allocation, or null without a descriptor to spare.
std::shared_ptr<File> create_file(size_t bytes, const Device *owner);

} // namespace sim
