// Virtual memory management. An allocation is a memory file, which other processes can map.
#include "allocation.h"
#include "fabric.h"
#include "multicast.h"
#include <algorithm>
#include <cstring>
#include <fcntl.h>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

using namespace sim;

namespace {

// Follows the data in the file.
struct Label {
    char magic[8];
    uint64_t process_token, bytes, device_number, host;
};

constexpr char MAGIC[8] = "sim-gpu";

constexpr uint64_t NO_DEVICE = UINT64_MAX; // in the label of a multicast object

Handles<Allocation> allocations;
auto &own_mappings = *new std::map<char *, Allocation>; // of allocations that were not imported
auto &reservations = *new std::map<char *, size_t>;

std::vector<RegionPointer> mappings_in(void *start, size_t bytes) {
    std::vector<RegionPointer> found;
    for (size_t offset = 0; offset < bytes;) {
        RegionPointer region = find_region((char *)start + offset);
        if (region) found.push_back(region);
        offset += region ? region->bytes : GRANULE_BYTES;
    }
    return found;
}

std::vector<RegionPointer> whole_mappings(const Call &call, void *start, size_t bytes) {
    std::vector<RegionPointer> found = mappings_in(start, bytes);
    size_t covered = 0;
    for (const RegionPointer &region : found)
        if (region->kind == Region::mapped && region->start == (char *)start + covered)
            covered += region->bytes;
    call.require(bytes > 0 && covered == bytes, "the range is not made of whole mappings");
    return found;
}

Device *owner_of(const Label &label) {
    if (label.host != uint64_t(machine.fabric.host())) return &machine.fabric.remote;
    for (Device &device : machine.devices)
        if (uint64_t(device.number) == label.device_number) return &device;
    return &machine.hidden[label.device_number];
}

void synchronise_if_asked(Call &call) {
    if (!machine.synchronous_mapping) return;
    for (Device &device : machine.devices) call.wait_for_device(device);
}

void poison(int file, size_t bytes) {
    std::string granule(GRANULE_BYTES, char(POISON_BYTE));
    for (size_t offset = 0; offset < bytes; offset += GRANULE_BYTES)
        if (pwrite(file, granule.data(), GRANULE_BYTES, offset) < 0) fail("cannot poison: %m");
}

} // namespace

Allocation &sim::allocation_of(const Call &call, cuda_allocation_t handle) {
    return allocations.get(call, reinterpret_cast<Allocation *>(handle));
}

cuda_allocation_t sim::handle_of(Allocation *allocation) {
    return reinterpret_cast<cuda_allocation_t>(allocations.add(allocation));
}

int sim::check_handle_types(const Call &call, int handle_types) {
    call.require(!(handle_types & ~(CUDA_HANDLE_DESCRIPTOR | CUDA_HANDLE_FABRIC)),
                 "the handle type is not one of Linux");
    return handle_types & CUDA_HANDLE_FABRIC ? fabric_allows_creation() : CUDA_OK;
}

std::shared_ptr<File> sim::create_file(size_t bytes, const Device *owner) {
    int file = memfd_create(MAGIC, MFD_CLOEXEC);
    if (file < 0) return nullptr;
    Label label{{},
                machine.process_token,
                bytes,
                owner ? uint64_t(owner->number) : NO_DEVICE,
                uint64_t(machine.fabric.host())};
    memcpy(label.magic, MAGIC, sizeof MAGIC);
    if (pwrite(file, &label, sizeof label, bytes) < 0) fail("cannot size a memory file: %m");
    return std::make_shared<File>(file);
}

int cuMemGetAllocationGranularity(size_t *bytes, const cuda_allocation_properties *, int) {
    *bytes = GRANULE_BYTES;
    return machine.no_virtual_memory ? int(NOT_SUPPORTED) : CUDA_OK;
}

int cuMemCreate(cuda_allocation_t *handle, size_t bytes,
                const cuda_allocation_properties *properties, unsigned long long) {
    Call call;
    call.require(bytes > 0 && bytes % GRANULE_BYTES == 0, "the size is not whole granules");
    call.require(properties->type == CUDA_ALLOCATION_PINNED &&
                     properties->location_type == CUDA_LOCATION_DEVICE,
                 "the properties do not ask for device memory");
    if (machine.no_virtual_memory) return NOT_SUPPORTED;
    if (int status = check_handle_types(call, properties->handle_types)) return status;
    Device *device = device_at(properties->device);
    if (!device) return INVALID_DEVICE;
    std::shared_ptr<void> backing = charge(*device, bytes);
    std::shared_ptr<File> file = backing ? create_file(bytes, device) : nullptr;
    if (!file) return CUDA_OUT_OF_MEMORY;
    if (machine.poison) poison(file->descriptor, bytes);
    *handle = handle_of(new Allocation{file, bytes, device, properties->handle_types, backing, {}});
    return CUDA_OK;
}

int cuMemRelease(cuda_allocation_t handle) {
    Call call;
    return allocations.destroy(call, &allocation_of(call, handle));
}

int cuMemRetainAllocationHandle(cuda_allocation_t *handle, void *at) {
    Call call;
    RegionPointer region = find_region(at);
    if (!region || !own_mappings.count(region->start)) return INVALID_VALUE;
    *handle = handle_of(new Allocation(own_mappings[region->start]));
    return CUDA_OK;
}

int cuMemGetAllocationPropertiesFromHandle(cuda_allocation_properties *properties,
                                           cuda_allocation_t handle) {
    Call call;
    Allocation &allocation = allocation_of(call, handle);
    *properties = {};
    properties->type = CUDA_ALLOCATION_PINNED;
    properties->handle_types = allocation.handle_types;
    properties->location_type = CUDA_LOCATION_DEVICE;
    properties->device = allocation.owner->ordinal;
    return CUDA_OK;
}

int cuMemGetAddressRange_v2(void **start, size_t *bytes, void *at) {
    Call call;
    RegionPointer region = find_region(at);
    if (!region) return NOT_FOUND;
    *start = region->start;
    *bytes = region->bytes;
    return CUDA_OK;
}

int cuMemExportToShareableHandle(void *exported, cuda_allocation_t handle, int type,
                                 unsigned long long) {
    Call call;
    Allocation &allocation = allocation_of(call, handle);
    if ((type != CUDA_HANDLE_DESCRIPTOR && type != CUDA_HANDLE_FABRIC) ||
        !(allocation.handle_types & type))
        return INVALID_VALUE;
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    if (type == CUDA_HANDLE_FABRIC) return fabric_export(exported, allocation.file->descriptor);
    int copy = fcntl(allocation.file->descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return CUDA_OUT_OF_MEMORY;
    *(int *)exported = copy;
    return CUDA_OK;
}

int cuMemImportFromShareableHandle(cuda_allocation_t *handle, void *exported, int type) {
    Call call;
    bool by_fabric = type == CUDA_HANDLE_FABRIC;
    call.require(by_fabric || type == CUDA_HANDLE_DESCRIPTOR,
                 "the handle type is not one of Linux");
    int opened = by_fabric ? -1 : fcntl(int(intptr_t(exported)), F_DUPFD_CLOEXEC, 0);
    if (int status = by_fabric ? fabric_import(call, exported, &opened) : CUDA_OK) return status;
    if (opened < 0 && errno != EBADF) return CUDA_OUT_OF_MEMORY;
    auto file = std::make_shared<File>(opened);
    Label label{};
    call.require(pread(opened, &label, sizeof label, lseek(opened, 0, SEEK_END) - sizeof label) >
                         0 &&
                     memcmp(label.magic, MAGIC, sizeof MAGIC) == 0,
                 "the descriptor is not an exported allocation");
    call.require(by_fabric || label.process_token != machine.process_token,
                 "the handle is imported in the process that exported it");
    call.require(by_fabric || label.host == uint64_t(machine.fabric.host()),
                 "the descriptor is another host's");
    Device *owner = label.device_number == NO_DEVICE ? nullptr : owner_of(label);
    if (owner && owner->ordinal < 0 && !by_fabric && !machine.hidden_imports) return INVALID_DEVICE;
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    *handle = handle_of(new Allocation{file, label.bytes, owner, 0, nullptr,
                                       owner ? nullptr : open_multicast(opened)});
    return CUDA_OK;
}

int cuMemGetHandleForAddressRange(void *, void *, size_t, int, unsigned long long) {
    return NOT_SUPPORTED;
}

int cuMemAddressReserve(void **start, size_t bytes, size_t alignment, void *, unsigned long long) {
    Call call;
    call.require(bytes > 0 && bytes % GRANULE_BYTES == 0, "the size is not whole granules");
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    *start = reserve_addresses(bytes, std::max(alignment, GRANULE_BYTES));
    reservations[(char *)*start] = bytes;
    machine.live_resources++;
    return CUDA_OK;
}

int cuMemAddressFree(void *start, size_t bytes) {
    Call call;
    auto found = reservations.find((char *)start);
    call.require(found != reservations.end() && found->second == bytes, "no such reservation");
    call.require(mappings_in(start, bytes).empty(), "the addresses are freed while mapped");
    reservations.erase(found);
    machine.live_resources--;
    return CUDA_OK;
}

int cuMemMap(void *start, size_t bytes, size_t offset, cuda_allocation_t handle,
             unsigned long long) {
    Call call;
    Allocation &allocation = allocation_of(call, handle);
    call.require(offset == 0 && bytes == allocation.bytes, "an allocation must be mapped whole");
    auto reservation = reservations.upper_bound((char *)start);
    call.require(reservation-- != reservations.begin() && uintptr_t(start) % GRANULE_BYTES == 0 &&
                     (char *)start + bytes <= reservation->first + reservation->second,
                 "the addresses are not reserved granules");
    call.require(mappings_in(start, bytes).empty(), "the addresses are mapped already");
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    if (std::shared_ptr<Multicast> object = allocation.multicast)
        return map_multicast(call, object, start, bytes);
    attach_pages(start, bytes, allocation.file->descriptor);
    if (allocation.backing) own_mappings[(char *)start] = allocation;
    add_region(Region::mapped, start, bytes, allocation.owner)->backing = allocation.backing;
    return CUDA_OK;
}

int cuMemUnmap(void *start, size_t bytes) {
    Call call;
    synchronise_if_asked(call);
    for (const RegionPointer &region : whole_mappings(call, start, bytes)) {
        own_mappings.erase(region->start);
        remove_region(region);
    }
    return CUDA_OK;
}

int cuMemSetAccess(void *start, size_t bytes, const cuda_access *accesses, size_t count) {
    Call call;
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    synchronise_if_asked(call);
    for (const RegionPointer &region : whole_mappings(call, start, bytes))
        for (const cuda_access *access = accesses; access < accesses + count; access++) {
            call.require(access->location_type == CUDA_LOCATION_DEVICE &&
                             access->flags == CUDA_ACCESS_READ_WRITE,
                         "only read and write access for a device is simulated");
            Device *device = device_at(access->device);
            if (!device ||
                (region->multicast ? !is_in_team(*region->multicast, *device)
                                   : link_between(*device, *region->owner) == Link::none))
                return INVALID_DEVICE;
            region->admitted |= 1U << device->ordinal;
        }
    return CUDA_OK;
}
