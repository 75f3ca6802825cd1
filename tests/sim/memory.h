// The memory that the driver knows, and which devices may use it.
#pragma once

#include "machine.h"
#include <atomic>

namespace sim {

struct Multicast;

struct Region {
    enum Kind { allocated, mapped, registered, allocated_on_host };

    bool holds(const void *at, size_t count) const {
        size_t offset = uintptr_t(at) - uintptr_t(start);
        return offset < bytes && count <= bytes - offset;
    }
    bool admits(const Device &device) const { return admitted >> device.ordinal & 1; }

    Kind kind;
    char *start;
    size_t bytes;
    Device *owner;                     // null for host memory
    std::atomic<uint32_t> admitted{0}; // a bit for each ordinal; none once the region has gone
    std::shared_ptr<void> backing;
    uint64_t id;
    std::shared_ptr<Multicast> multicast = nullptr; // if these are multicast addresses
};

using RegionPointer = std::shared_ptr<Region>;

// These need the machine's mutex.
RegionPointer add_region(Region::Kind kind, void *start, size_t bytes, Device *owner);
RegionPointer find_region(const void *at);
void remove_region(const RegionPointer &region);
// Counts `bytes` against the device while the result lives; null if they do not fit.
std::shared_ptr<void> charge(Device &device, size_t bytes);

// Addresses are never used twice, so a stale pointer cannot hit a newer allocation.
char *reserve_addresses(size_t bytes, size_t alignment);
// Puts a file's pages at reserved addresses, or fresh ones if `file` is -1.
void attach_pages(void *start, size_t bytes, int file);

// Where the processor has protection keys, only threads that call this can touch device memory.
void act_as_device();

enum { POISON_BYTE = 0xA5 };

} // namespace sim
