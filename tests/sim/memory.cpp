// Plain allocations, registered host memory, pointer queries, copies and fills.
#include "memory.h"
#include "streams.h"
#include <cstring>
#include <map>
#include <sys/mman.h>

namespace sim {
namespace {

constexpr size_t DEVICE_BYTES = size_t(16) << 30, PAGE_BYTES = 4096;
constexpr int FRESH_PAGES = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

auto &regions = *new std::map<const char *, RegionPointer>;
// With two addresses: that of the device for each registered one.
auto &aliases = *new std::map<void *, void *>;
const int device_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);

// One side of a copy or fill: null for pageable host memory.
RegionPointer operand(const Call &call, const void *at, size_t bytes) {
    RegionPointer region = find_region(at);
    if (!region) return nullptr;
    call.require(!region->multicast, "only multimem instructions may use a multicast address");
    call.require(region->holds(at, bytes), "the range is out of bounds");
    call.require(region->kind != Region::mapped || region->admitted, "no device was given access");
    return region;
}

void *device_address(void *registered) {
    return aliases.count(registered) ? aliases[registered] : registered;
}

bool is_on_device(const RegionPointer &region) { return region && region->owner; }

// Copies between devices without peer access go through the host, and so they work.
bool is_cut_off(const Device &device, const RegionPointer &region) {
    return is_on_device(region) && region->admits(device) &&
           link_between(device, *region->owner) == Link::broken;
}

void require_still_there(const RegionPointer &region) {
    if (region && !region->admitted) fail("memory was freed while a copy or fill was to use it");
}

// A graph holds addresses, which may have been mapped anew since its capture.
RegionPointer as_of_now(const RegionPointer &region, const void *at, bool is_in_graph) {
    RegionPointer now = region;
    if (is_in_graph && region && region->kind == Region::mapped && !region->admitted) {
        Call call;
        if (RegionPointer found = find_region(at)) now = found;
    }
    require_still_there(now);
    return now;
}

// Most of a cleared arena is never used, and a hole in its memory file reads as zeros for nothing.
void fill_bytes(const Region &region, void *to, unsigned char value, size_t bytes) {
    bool may_punch =
        value == 0 && region.kind == Region::mapped && region.owner && to == region.start;
    size_t hole = may_punch ? bytes - bytes % PAGE_BYTES : 0;
    if (hole && madvise(to, hole, MADV_REMOVE)) fail("cannot clear %zu bytes: %m", hole);
    memset((char *)to + hole, value, bytes - hole);
}

int allocate(Device &device, void **pointer, size_t bytes) {
    if (bytes == 0) return INVALID_VALUE;
    std::shared_ptr<void> backing = charge(device, bytes);
    if (!backing) return CUDA_OUT_OF_MEMORY;
    *pointer = reserve_addresses(bytes, PAGE_BYTES);
    attach_pages(*pointer, bytes, -1);
    RegionPointer region = add_region(Region::allocated, *pointer, bytes, &device);
    region->admitted = 1U << device.ordinal;
    region->backing = backing;
    return CUDA_OK;
}

} // namespace

RegionPointer add_region(Region::Kind kind, void *start, size_t bytes, Device *owner) {
    static uint64_t last_id;
    machine.live_resources++;
    RegionPointer region(new Region{kind, (char *)start, bytes, owner, {0}, nullptr, ++last_id});
    return regions[region->start] = region;
}

RegionPointer find_region(const void *at) {
    auto next = regions.upper_bound((const char *)at);
    return next != regions.begin() && (--next)->second->holds(at, 1) ? next->second : nullptr;
}

void remove_region(const RegionPointer &region) {
    machine.live_resources--;
    region->admitted = 0;
    region->backing = nullptr;
    regions.erase(region->start);
    if (!region->owner) return;
    // Left readable, so that a kernel caught in the act lives to report it.
    attach_pages(region->start, region->bytes, -1);
}

std::shared_ptr<void> charge(Device &device, size_t bytes) {
    if (allocation_fails() || bytes > DEVICE_BYTES - device.used_bytes) return nullptr;
    device.used_bytes += bytes;
    return {&device, [bytes](Device *owner) { owner->used_bytes -= bytes; }};
}

char *reserve_addresses(size_t bytes, size_t alignment) {
    void *start = mmap(nullptr, bytes + alignment, PROT_NONE, FRESH_PAGES, -1, 0);
    if (start == MAP_FAILED) fail("cannot reserve %zu bytes: %m", bytes);
    return (char *)start + (-uintptr_t(start) & (alignment - 1));
}

void attach_pages(void *start, size_t bytes, int file) {
    int flags = MAP_FIXED | (file < 0 ? FRESH_PAGES : MAP_SHARED);
    if (mmap(start, bytes, PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED)
        fail("cannot map %zu bytes: %m", bytes);
    if (device_key >= 0) pkey_mprotect(start, bytes, PROT_READ | PROT_WRITE, device_key);
}

void act_as_device() {
    if (device_key >= 0) pkey_set(device_key, 0);
}

} // namespace sim

using namespace sim;

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    Call call;
    *free_bytes = DEVICE_BYTES - call.device().used_bytes;
    *total_bytes = DEVICE_BYTES;
    return CUDA_OK;
}

int cuMemAlloc_v2(void **pointer, size_t bytes) {
    Call call;
    forbid_during_capture(call);
    Device &device = call.device();
    if (int status = allocate(device, pointer, bytes)) return status;
    auto poison = [start = *pointer, bytes](unsigned) { memset(start, POISON_BYTE, bytes); };
    if (machine.poison) wait_for(call, submit({&device, 1, poison}));
    return CUDA_OK;
}

int cuMemAllocAsync(void **pointer, size_t bytes, comm_stream_t handle) {
    Call call;
    Stream &stream = current_stream(call, handle);
    if (stream.capture) stream.capture->graph->allocates = true;
    return allocate(stream.device, pointer, bytes);
}

// Poisons the memory at that point of the stream. It stays mapped, for a graph's next launch, but
// counts as free at once.
int cuMemFreeAsync(void *pointer, comm_stream_t handle) {
    Call call;
    Stream &stream = current_stream(call, handle);
    RegionPointer region = find_region(pointer);
    call.require(region && region->start == pointer && region->backing,
                 "the pointer is not a live result of cuMemAllocAsync");
    region->backing = nullptr;
    machine.live_resources--;
    auto poison = [region](unsigned) { memset(region->start, POISON_BYTE, region->bytes); };
    enqueue(call, stream, {&stream.device, 1, poison});
    return CUDA_OK;
}

int cuMemFree_v2(void *pointer) {
    Call call;
    forbid_during_capture(call);
    call.device();
    if (!pointer) return CUDA_OK;
    RegionPointer region = find_region(pointer);
    call.require(region && region->start == pointer && region->kind == Region::allocated,
                 "the pointer is not a live result of cuMemAlloc");
    call.wait_for_device(*region->owner);
    remove_region(region);
    return CUDA_OK;
}

int cuMemHostAlloc(void **pointer, size_t bytes, unsigned) {
    Call call;
    forbid_during_capture(call);
    call.device();
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, FRESH_PAGES, -1, 0);
    if (*pointer == MAP_FAILED) return CUDA_OUT_OF_MEMORY;
    memset(*pointer, POISON_BYTE, bytes);
    add_region(Region::allocated_on_host, *pointer, bytes, nullptr)->admitted = ~0U;
    return CUDA_OK;
}

int cuMemFreeHost(void *pointer) {
    Call call;
    forbid_during_capture(call);
    RegionPointer region = find_region(pointer);
    call.require(region && region->start == pointer && region->kind == Region::allocated_on_host,
                 "the pointer is not a live result of cuMemHostAlloc");
    call.wait_for_device(call.device());
    remove_region(region);
    attach_pages(region->start, region->bytes, -1);
    return CUDA_OK;
}

int cuMemHostRegister_v2(void *pointer, size_t bytes, unsigned flags) {
    Call call;
    forbid_during_capture(call);
    Device &device = call.device();
    if (!pointer || bytes == 0) return INVALID_VALUE;
    auto next = regions.lower_bound((char *)pointer);
    if (find_region(pointer) || (next != regions.end() && next->first < (char *)pointer + bytes))
        return ALREADY_REGISTERED;
    if (allocation_fails()) return CUDA_OUT_OF_MEMORY;
    if (machine.two_addresses) {
        void *alias = mremap(pointer, 0, bytes, MREMAP_MAYMOVE);
        call.require(alias != MAP_FAILED, "two addresses are simulated for shared mappings only");
        if (device_key >= 0) pkey_mprotect(alias, bytes, PROT_READ | PROT_WRITE, device_key);
        pointer = aliases[pointer] = alias;
    }
    add_region(Region::registered, pointer, bytes, nullptr)->admitted =
        flags & CUDA_HOST_PORTABLE ? ~0U : 1U << device.ordinal;
    return CUDA_OK;
}

int cuMemHostUnregister(void *pointer) {
    Call call;
    forbid_during_capture(call);
    RegionPointer region = find_region(device_address(pointer));
    if (!region || region->start != device_address(pointer) || region->kind != Region::registered)
        return NOT_REGISTERED;
    call.wait_for_device(call.device());
    remove_region(region);
    if (aliases.erase(pointer)) attach_pages(region->start, region->bytes, -1);
    return CUDA_OK;
}

int cuMemHostGetDevicePointer_v2(void **on_device, void *pointer, unsigned) {
    Call call;
    pointer = device_address(pointer);
    RegionPointer region = find_region(pointer);
    if (!region || region->owner || !region->admits(call.device())) return INVALID_VALUE;
    *on_device = pointer;
    return CUDA_OK;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, const void *at) {
    enum { MEMORY_HOST = 1, DEVICE_ORDINAL = 9, RANGE_START = 11, RANGE_BYTES = 12 };
    Call call;
    RegionPointer found = find_region(at);
    const Region unknown{}, &region = found ? *found : unknown;
    bool reachable = call.device_if_any() && region.admits(call.device());
    unsigned type = region.owner ? int(CUDA_MEMORY_DEVICE) : found ? MEMORY_HOST : 0;
    for (unsigned i = 0; i < count; i++) {
        auto give = [&](auto value) { memcpy(values[i], &value, sizeof value); };
        switch (attributes[i]) {
        case CUDA_POINTER_MEMORY_TYPE: give(type); break;
        case CUDA_POINTER_ON_DEVICE: give(reachable ? at : nullptr); break;
        case CUDA_POINTER_BUFFER_ID: give(region.id); break;
        case CUDA_POINTER_IS_MANAGED: give(0U); break;
        case DEVICE_ORDINAL: give(region.owner ? region.owner->ordinal : found ? 0 : -2); break;
        case RANGE_START: give(region.start); break;
        case RANGE_BYTES: give(region.bytes); break;
        default: fail("pointer attribute %d is not simulated", attributes[i]);
        }
    }
    return CUDA_OK;
}

int cuMemcpyAsync(void *to, const void *from, size_t bytes, comm_stream_t handle) {
    Call call;
    Stream &stream = current_stream(call, handle);
    if (bytes == 0) return CUDA_OK;
    RegionPointer target = operand(call, to, bytes), source = operand(call, from, bytes);
    // Pageable memory is read before the call returns, and written before it returns too.
    std::shared_ptr<std::string> staged;
    if (!source && !stream.capture) staged = std::make_shared<std::string>((char *)from, bytes);
    Device *device = &stream.device;
    bool is_in_graph = bool(stream.capture);
    auto copy = [=](unsigned) {
        RegionPointer read = as_of_now(source, from, is_in_graph);
        if (is_cut_off(*device, as_of_now(target, to, is_in_graph))) return;
        if (is_cut_off(*device, read))
            memset(to, 0xFF, bytes);
        else
            memmove(to, staged ? staged->data() : from, bytes);
    };
    TaskPointer task = enqueue(call, stream, {device, 1, copy});
    if (!target && !stream.capture) wait_for(call, task);
    return CUDA_OK;
}

int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, comm_stream_t handle) {
    Call call;
    Stream &stream = current_stream(call, handle);
    if (bytes == 0) return CUDA_OK;
    Device *device = &stream.device;
    RegionPointer target = operand(call, to, bytes);
    call.require(target && target->admits(*device), "the device was not given this memory");
    bool is_in_graph = bool(stream.capture);
    auto fill = [=](unsigned) {
        if (!is_cut_off(*device, as_of_now(target, to, is_in_graph)))
            fill_bytes(*target, to, value, bytes);
    };
    enqueue(call, stream, {device, 1, fill});
    return CUDA_OK;
}

int cuStreamWaitValue32_v2(comm_stream_t handle, void *at, uint32_t value, unsigned flags) {
    Call call;
    Stream &stream = current_stream(call, handle);
    RegionPointer region = operand(call, at, sizeof value);
    call.require(region && region->admits(stream.device), "the device was not given this memory");
    call.require(flags == CUDA_WAIT_AT_LEAST, "only the wait for at least a value is simulated");
    auto wait = [=](unsigned) {
        for (unsigned attempts = 0;; back_off(attempts++)) {
            require_still_there(region);
            if (int32_t(__atomic_load_n((uint32_t *)at, __ATOMIC_ACQUIRE) - value) >= 0) return;
        }
    };
    enqueue(call, stream, {&stream.device, 1, wait});
    return CUDA_OK;
}

void sim_act_as_device() { act_as_device(); }

int sim_is_device_memory(const void *at) {
    Call call;
    return is_on_device(find_region(at));
}
