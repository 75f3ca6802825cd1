// Checks each access that a kernel makes, and carries out those of hardware.cuh.
#include "block.h"

namespace sim {
namespace {

Window open_window(const void *at, const char *action) {
    const Device &device = *block->launch->device;
    std::unique_lock lock(machine.mutex);
    RegionPointer region = find_region(at);
    if (!region)
        fail_in_kernel("%s %p, which is out of bounds, freed, unmapped or unregistered", action,
                       at);
    if (!region->admits(device) && region->owner)
        fail_in_kernel("%s %p on device %d, but access was not enabled", action, at,
                       region->owner->ordinal);
    if (!region->admits(device))
        fail_in_kernel("%s %p, which is registered for another device only", action, at);
    Window::Route route = Window::peer;
    if (!region->owner)
        route = Window::host;
    else if (region->owner == &device)
        route = Window::local;
    else if (link_between(device, *region->owner) == Link::broken)
        route = Window::broken_peer;
    return {{uintptr_t(region->start), region->bytes}, route, region};
}

Window::Route route_to(const void *at, size_t bytes, size_t alignment, const char *action) {
    std::vector<Window> &windows = block->windows;
    auto window = windows.begin();
    while (window != windows.end() && !window->span.holds(at)) ++window;
    if (window == windows.end()) window = windows.insert(window, open_window(at, action));
    if (uintptr_t(at) & (alignment - 1))
        fail_in_kernel("%s %p, which is misaligned for %zu bytes", action, at, bytes);
    if (!window->span.holds((const char *)at + bytes - 1))
        fail_in_kernel("%s %zu bytes at %p, which end out of bounds", action, bytes, at);
    if (!window->region->admitted.load(std::memory_order_relaxed))
        fail_in_kernel("%s %p, which was freed or unmapped while in use", action, at);
    return window->route;
}

// Gives where the data is to be had.
const uint64_t *source(const void *at, size_t bytes, bool synchronises) {
    static const uint64_t ones[2] = {UINT64_MAX, UINT64_MAX};
    Window::Route route = route_to(at, bytes, bytes, "it loads from");
    if (synchronises && route >= Window::peer) block->fibre->loaded_remote = true;
    return route == Window::broken_peer ? ones : (const uint64_t *)at;
}

Window::Route route_of_store(void *at, size_t bytes) {
    block->idle_rounds = 0;
    return route_to(at, bytes, bytes, "it stores to");
}

uint64_t read(const uint64_t *at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
void write(uint64_t *at, uint64_t value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }

// Handles the two words in either order, and lets others look between them.
template <typename Access>
void in_halves(Access access) {
    unsigned first = machine.tear ? block->random() >> 8 & 1 : 0;
    access(first);
    if (machine.tear) {
        if (block->random() % 64 == 0) sched_yield();
        pause_fibre();
    }
    access(1 - first);
}

void check_plain(const void *at, size_t bytes, size_t alignment, bool is_store) {
    const Block &self = *block;
    if (self.stacks.holds(at) || self.shared.holds(at) || self.constants.holds(at)) return;
    if (route_to(at, bytes, alignment, is_store ? "it stores to" : "it loads from") ==
        Window::broken_peer)
        fail_in_kernel("a plain access to %p crosses a link that is broken", at);
}

} // namespace

uint64_t load_word(const void *at) { return read(source(at, sizeof(uint64_t), true)); }

Words load_words(const void *at) {
    const uint64_t *from = source(at, sizeof(Words), true);
    uint64_t words[2];
    in_halves([&](unsigned half) { words[half] = read(from + half); });
    return {words[0], words[1]};
}

Words load_bulk(const void *at) {
    const uint64_t *from = source(at, sizeof(Words), false);
    return {from[0], from[1]};
}

void store_word(void *at, uint64_t value) {
    if (route_of_store(at, sizeof value) != Window::broken_peer) write((uint64_t *)at, value);
}

void store_words(void *at, Words value) {
    if (route_of_store(at, sizeof value) == Window::broken_peer) return;
    in_halves([&](unsigned half) { write((uint64_t *)at + half, half ? value.high : value.low); });
}

void store_bulk(void *at, Words value) {
    Window::Route route = route_of_store(at, sizeof value);
    if (route == Window::broken_peer) return;
    if (machine.late && route != Window::local)
        block->late_stores.emplace_back(at, value);
    else
        *(Words *)at = value;
}

// It releases the stores of the whole block, which is more than the hardware promises.
void system_fence() {
    for (auto [at, value] : block->late_stores) *(Words *)at = value;
    block->late_stores.clear();
    std::atomic_thread_fence(std::memory_order_seq_cst);
}

void check_atomic(const void *at, uint32_t bytes) {
    if (!block->shared.holds(at) && route_to(at, bytes, bytes, "it updates") != Window::local)
        fail_in_kernel("an atomic operation on %p, which is not this device's memory", at);
}

} // namespace sim

// The kernels are compiled with -fsanitize=kernel-address, which makes each plain access call one
// of these. The compiler picks a sized one only for a type that is aligned to it, or to 8 bytes.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define CHECK_PLAIN(suffix, bytes, alignment, ...)                                                 \
    extern "C" void __asan_load##suffix##_noabort(__VA_ARGS__) {                                   \
        sim::check_plain(at, bytes, alignment, false);                                             \
    }                                                                                              \
    extern "C" void __asan_store##suffix##_noabort(__VA_ARGS__) {                                  \
        sim::check_plain(at, bytes, alignment, true);                                              \
    }

CHECK_PLAIN(1, 1, 1, void *at)
CHECK_PLAIN(2, 2, 2, void *at)
CHECK_PLAIN(4, 4, 4, void *at)
CHECK_PLAIN(8, 8, 8, void *at)
CHECK_PLAIN(16, 16, 8, void *at)
CHECK_PLAIN(N, bytes, 1, void *at, long bytes)
extern "C" void __asan_handle_no_return() {}
// NOLINTEND(bugprone-reserved-identifier)
