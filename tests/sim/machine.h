// The simulated machine's devices, and what every driver call shares.
#pragma once

#include "kernel.h"
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

extern "C" {
#include "device/cuda_driver.h"
#pragma GCC visibility push(default)
#include "sim.h"
#define SIM_DECLARE_FUNCTION(name, symbol, ...) int symbol(__VA_ARGS__);
CUDA_FUNCTIONS(SIM_DECLARE_FUNCTION)
CUDA_LATER_FUNCTIONS(SIM_DECLARE_FUNCTION)
#pragma GCC visibility pop
}

// A device and its primary context.
struct CUctx_st {
    int ordinal = -1; // as this process numbers it, if it is visible
    int number = 0;   // as the machine does
    int retains = 0;
    int lifetime = 0; // counts the times that the context was destroyed
    size_t used_bytes = 0;
    long unfinished_tasks = 0;
    int draining = 0;   // calls that wait for those, and hold up launches meanwhile
    long free_room = 0; // for blocks, in shares of a multiprocessor
};

namespace sim {

using Device = CUctx_st;

// What the driver answers to calls that a correct program may try.
enum {
    INVALID_VALUE = 1,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    UNSUPPORTED_AFFINITY = 224,
    NOT_FOUND = 500,
    CONTEXT_IS_DESTROYED = 709,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    CAPTURE_IMPLICIT = 906,
};

enum { MAX_DEVICES = 16, MULTIPROCESSOR_SHARES = 1 << 16 };
enum class Link { none, working, broken, unreadable };

// This host's place in an NVLink domain of several hosts, and what is wrong there.
struct Fabric {
    // Tests may pose as other hosts from one communicator to the next, so these two are not stored.
    int host() const;
    int rack() const { return rack_hosts ? 1 + host() / rack_hosts : 0; }

    int rack_hosts = 0, clique = 0, channel = 0;
    bool no_channel = false, no_daemon = false, no_attribute = false, is_pending = false,
         is_broken = false;
    Device remote; // the owner of all memory that is imported from other hosts
};

// The mutex guards all of the driver's state.
struct Machine {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Device> devices; // the visible ones
    Device hidden[MAX_DEVICES];  // by number: the owners of memory that is imported from the rest
    Link links[MAX_DEVICES][MAX_DEVICES] = {};
    Fabric fabric;
    int multiprocessors = 0, share = 0, driver_version = 0;
    std::string share_kind;
    bool two_addresses = false, no_virtual_memory = false, hidden_imports = false,
         synchronous_mapping = false, other_architecture = false;
    long running_blocks = 0;
    bool tear = false, late = false, jitter = false, poison = false;
    long allocations_until_failure = 0, live_resources = 0;
    uint64_t process_token = 0;
    bool started = false, forked = false;
};

extern Machine &machine;

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char *format, ...);

// Reads the settings, unless that has been done. It takes the mutex.
void start_once();

Link link_between(const Device &from, const Device &to);
Device *device_at(int ordinal);
bool allocation_fails();

// Holds the machine's mutex for one call.
class Call {
  public:
    explicit Call(const char *caller = __builtin_FUNCTION());
    void require(bool condition, const char *complaint) const;
    Device &device() const; // the current one
    Device *device_if_any() const;
    void wait_until(const std::function<bool()> &condition);
    // As the calls do that can deadlock with a kernel that spins.
    void wait_for_device(Device &device);

    const char *const name;

  private:
    std::unique_lock<std::mutex> lock;
};

// Something that belongs to a context, and ends with it.
struct InContext {
    explicit InContext(Device &owner) : device(owner), lifetime(owner.lifetime) {}
    void require_current(const Call &call, const char *kind) const;

    Device &device;
    int lifetime;
};

// The live objects of one kind, which own themselves until `destroy`.
template <typename Object>
class Handles {
  public:
    Object *add(Object *object) {
        machine.live_resources++;
        return *live.insert(object).first;
    }

    Object &get(const Call &call, Object *handle) const {
        call.require(live.count(handle), "the handle was destroyed, or never made");
        return *handle;
    }

    int destroy(const Call &call, Object *handle) {
        live.erase(&get(call, handle));
        machine.live_resources--;
        delete handle;
        return CUDA_OK;
    }

    // Never destructed, for threads that outlive main.
    std::set<Object *> &live = *new std::set<Object *>;
};

// Gives the core away, for longer the more `attempts` have been in vain.
void back_off(unsigned attempts);

} // namespace sim
