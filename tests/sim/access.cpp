// Checks each access that a kernel makes, and carries out those of hardware.cuh.
#include "block.h"
#include <utility>

namespace sim {
namespace {

Aperture open_aperture(const void *at, const char *action) {
    const Device &device = *block->launch->device;
    std::unique_lock lock(machine.mutex);
    RegionPointer region = find_region(at);
    if (!region)
        fail_in_kernel("%s %p, which is out of bounds, freed, unmapped or unregistered", action,
                       at);
    if (!region->admits(device) && region->multicast)
        fail_in_kernel("%s %p, a multicast address, but access was not enabled", action, at);
    if (!region->admits(device) && region->owner)
        fail_in_kernel("%s %p on device %d, but access was not enabled", action, at,
                       region->owner->ordinal);
    if (!region->admits(device))
        fail_in_kernel("%s %p, which is registered for another device only", action, at);
    Aperture::Reach reach = Aperture::peer;
    if (!region->owner)
        reach = Aperture::host;
    else if (region->owner == &device)
        reach = Aperture::local;
    else if (link_between(device, *region->owner) == Link::broken)
        reach = Aperture::broken_peer;
    else if (link_between(device, *region->owner) == Link::unreadable)
        reach = Aperture::unreadable_peer;
    return {{uintptr_t(region->start), region->bytes}, reach, region};
}

const Aperture &aperture_for(const void *at, size_t bytes, size_t alignment, const char *action) {
    std::vector<Aperture> &apertures = block->apertures;
    auto aperture = apertures.begin();
    while (aperture != apertures.end() && !aperture->span.holds(at)) ++aperture;
    if (aperture == apertures.end())
        aperture = apertures.insert(aperture, open_aperture(at, action));
    if (uintptr_t(at) & (alignment - 1))
        fail_in_kernel("%s %p, which is misaligned for %zu bytes", action, at, bytes);
    if (!aperture->span.holds((const char *)at + bytes - 1))
        fail_in_kernel("%s %zu bytes at %p, which end out of bounds", action, bytes, at);
    if (!aperture->region->admitted.load(std::memory_order_relaxed))
        fail_in_kernel("%s %p, which was freed or unmapped while in use", action, at);
    return *aperture;
}

inline CachedAperture &cache_entry(const void *at) {
    return block->aperture_cache[(uintptr_t(at) >> 12 ^ uintptr_t(at) >> 18) % CACHED_APERTURES];
}

__attribute__((noinline)) Aperture::Reach check_and_cache(const void *at, size_t bytes,
                                                          size_t alignment, const char *action) {
    const Aperture &aperture = aperture_for(at, bytes, alignment, action);
    if (aperture.region->multicast)
        fail_in_kernel("%s %p, a multicast address, without a multimem instruction", action, at);
    cache_entry(at) = {aperture.span, &aperture.region->admitted, aperture.reach};
    return aperture.reach;
}

// Only an access that is new to the cache, or wrong, needs the full checks.
inline Aperture::Reach reach_to(const void *at, size_t bytes, size_t alignment,
                                const char *action) {
    const CachedAperture &cached = cache_entry(at);
    bool is_right = cached.span.holds(at) && cached.span.holds((const char *)at + bytes - 1) &&
                    !(uintptr_t(at) & (alignment - 1)) &&
                    cached.admitted->load(std::memory_order_relaxed);
    return is_right ? cached.reach : check_and_cache(at, bytes, alignment, action);
}

// Gives where the data is to be had.
inline const uint64_t *source(const void *at, size_t bytes, bool synchronises) {
    static const uint64_t ones[2] = {UINT64_MAX, UINT64_MAX};
    Aperture::Reach reach = reach_to(at, bytes, bytes, "it loads from");
    if (synchronises && reach >= Aperture::peer) block->fibre->loaded_remote = true;
    return reach >= Aperture::unreadable_peer ? ones : (const uint64_t *)at;
}

inline Aperture::Reach reach_of_store(void *at, size_t bytes) {
    block->idle_rounds = 0;
    return reach_to(at, bytes, bytes, "it stores to");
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

__attribute__((always_inline)) inline void check_plain(const void *at, size_t bytes,
                                                       size_t alignment, bool is_store) {
    if (is_on_stack_or_argument(at) || block->shared.holds(at) || block->constants.holds(at))
        return;
    if (is_store) block->idle_rounds = 0;
    if (reach_to(at, bytes, alignment, is_store ? "it stores to" : "it loads from") >=
        (is_store ? Aperture::broken_peer : Aperture::unreadable_peer))
        fail_in_kernel("a plain access to %p crosses a link that is broken", at);
}

} // namespace

const Region &multicast_region(const void *at, size_t bytes, const char *action) {
    const Region &region = *aperture_for(at, bytes, bytes, action).region;
    if (!region.multicast) fail_in_kernel("%s %p, which is no multicast address", action, at);
    return region;
}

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

// A block that stores to one word again and again is noting how long it has waited, and stays idle.
void store_word(void *at, uint64_t value) {
    if (std::exchange(block->last_stored_word, at) != at) block->idle_rounds = 0;
    if (reach_to(at, sizeof value, sizeof value, "it stores to") != Aperture::broken_peer)
        write((uint64_t *)at, value);
}

void store_words(void *at, Words value) {
    if (reach_of_store(at, sizeof value) == Aperture::broken_peer) return;
    in_halves([&](unsigned half) { write((uint64_t *)at + half, half ? value.high : value.low); });
}

void store_bulk(void *at, Words value) {
    Aperture::Reach reach = reach_of_store(at, sizeof value);
    if (reach == Aperture::broken_peer) return;
    if (machine.late && reach != Aperture::local)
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
    if (!block->shared.holds(at) && reach_to(at, bytes, bytes, "it updates") != Aperture::local)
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
