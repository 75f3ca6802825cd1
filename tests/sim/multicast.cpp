// Multicast objects, and the accesses of multimem instructions. An object is an allocation whose
// file holds a table of its team, so it is exported and imported like any other.
#include "multicast.h"
#include "allocation.h"
#include "block.h"
#include "multimem.cuh"
#include <csignal>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace sim {
namespace {

enum { ILLEGAL_STATE = 401, RECOMMENDED_BYTES = 512 << 20, SLOTS = 128, POLL_US = 1000 };

struct Member {
    std::atomic<int> device; // one more than its number among all hosts' devices
    std::atomic<bool> is_bound;
    int process, file; // where others find the memory
    size_t offset, memory_offset, bytes;
};

struct Team {
    unsigned size;
    int handle_types;
    std::atomic<unsigned> claimed, added;
    Member members[MAX_TEAM_DEVICES];
};

long used_slots, refused_binds;
std::atomic<long> accesses;

// Gives the number after `word` and a colon in SIM_MULTICAST, one if there is none, or else zero.
long option(const std::string &word) {
    const char *text = getenv("SIM_MULTICAST");
    std::string list = "," + std::string(text ? text : "") + ",";
    if (list.find("," + word + ",") != std::string::npos) return 1;
    size_t at = list.find("," + word + ":");
    return at == std::string::npos ? 0 : strtol(&list[at + word.size() + 2], nullptr, 10);
}

size_t granule_bytes() { return option("granule") ? option("granule") << 20 : GRANULE_BYTES; }

int id_of(const Device &device) { return 1 + machine.fabric.host() * MAX_DEVICES + device.number; }

} // namespace

// A process's view of an object. The memory that it has bound lasts as long as this does, and for
// those who have mapped the object, as long as theirs.
struct Multicast {
    explicit Multicast(Team *table) : team(*table) {}
    Multicast(const Multicast &) = delete;
    Multicast &operator=(const Multicast &) = delete;

    ~Multicast() {
        for (unsigned i = 0; i < team.size; i++)
            if (memories[i]) munmap(memories[i], team.members[i].bytes);
        munmap(&team, sizeof team);
        used_slots -= !bound.empty();
    }

    Member *member(const Device &device) const {
        for (Member &candidate : team.members)
            if (candidate.device == id_of(device)) return &candidate;
        return nullptr;
    }

    // The owner of some memory may have gone by now.
    void map_memories() {
        unsigned mapped = 0;
        for (unsigned i = 0; i < team.size; i++) {
            const Member &owner = team.members[i];
            std::string path =
                "/proc/" + std::to_string(owner.process) + "/fd/" + std::to_string(owner.file);
            File file(memories[i] || !owner.is_bound ? -1 : open(path.c_str(), O_RDWR | O_CLOEXEC));
            void *start = mmap(nullptr, owner.bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                               file.descriptor, off_t(owner.memory_offset));
            if (start != MAP_FAILED) memories[i] = (char *)start;
            mapped += memories[i] != nullptr;
        }
        is_complete = mapped == team.size;
    }

    Team &team;
    std::vector<Allocation> bound;
    char *memories[MAX_TEAM_DEVICES] = {};
    std::atomic<bool> is_complete{false};
};

namespace {

Allocation &object_of(const Call &call, cuda_allocation_t handle) {
    Allocation &allocation = allocation_of(call, handle);
    call.require(bool(allocation.multicast), "the handle is not that of a multicast object");
    return allocation;
}

// Other processes add their devices too, so this polls.
void await_team(const Team &team) {
    machine.mutex.unlock();
    while (team.added < team.size) usleep(POLL_US);
    machine.mutex.lock();
}

int check_properties(const Call &call, const cuda_multicast_properties &properties) {
    call.require(!properties.flags, "the flags are not zero");
    if (!reports_multicast() || option("refused")) return NOT_SUPPORTED;
    return properties.devices < 2 || properties.devices > MAX_TEAM_DEVICES ? INVALID_VALUE : 0;
}

// Calls access(address) for each device of the team.
template <typename Access>
void access_team(const void *at, uint32_t bytes, const char *action, Access access) {
    const Region &region = multicast_region(at, bytes, action);
    Multicast &object = *region.multicast;
    if (!block->has_fenced_aliases) fail_in_kernel("%s %p before any proxy fence", action, at);
    accesses.fetch_add(1, std::memory_order_relaxed);
    if (!object.is_complete) {
        std::lock_guard lock(machine.mutex);
        object.map_memories();
    }
    for (unsigned turn = 0; turn < object.team.size; turn++) {
        unsigned i = (turn + block->launch->device->number) % object.team.size;
        const Member &member = object.team.members[i];
        size_t offset = (const char *)at - region.start - member.offset;
        if (!object.memories[i] || offset >= member.bytes)
            fail_in_kernel("%s %p, where a device has bound no memory", action, at);
        access(object.memories[i] + offset);
    }
}

} // namespace

bool reports_multicast() { return getenv("SIM_MULTICAST") && !machine.no_virtual_memory; }

std::shared_ptr<Multicast> open_multicast(int file) {
    void *table = mmap(nullptr, sizeof(Team), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (table == MAP_FAILED) fail("cannot map a multicast object: %m");
    return std::make_shared<Multicast>((Team *)table);
}

// The addresses get no pages, so that no other access can work.
int map_multicast(const Call &call, const std::shared_ptr<Multicast> &object, void *start,
                  size_t bytes) {
    call.require(uintptr_t(start) % granule_bytes() == 0, "the address is not a multicast granule");
    await_team(object->team);
    if (option("illegal-map")) return ILLEGAL_STATE;
    object->map_memories();
    add_region(Region::mapped, start, bytes, nullptr)->multicast = object;
    return CUDA_OK;
}

bool is_in_team(const Multicast &object, const Device &device) { return object.member(device); }

int load_from_team(const void *at, uint32_t bytes, void *values) {
    int count = 0;
    access_team(at, bytes, "it reduces", [&](const char *from) {
        memcpy((char *)values + size_t(bytes) * count++, from, bytes);
    });
    return count;
}

void store_to_team(void *at, uint32_t bytes, const void *value) {
    block->idle_rounds = 0;
    access_team(at, bytes, "it multicasts to", [&](char *to) {
        if (machine.late && bytes == sizeof(Words))
            block->late_stores.emplace_back(to, *(const Words *)value);
        else
            memcpy(to, value, bytes);
    });
}

void alias_fence() { block->has_fenced_aliases = true; }

} // namespace sim

using namespace sim;

int cuMulticastGetGranularity(size_t *bytes, const cuda_multicast_properties *properties,
                              int which) {
    Call call;
    *bytes =
        which == CUDA_MULTICAST_LEAST_GRANULARITY ? granule_bytes() : size_t(RECOMMENDED_BYTES);
    return check_properties(call, *properties);
}

int cuMulticastCreate(cuda_allocation_t *handle, const cuda_multicast_properties *properties) {
    Call call;
    if (int status = check_properties(call, *properties)) return status;
    if (properties->bytes == 0 || properties->bytes % granule_bytes()) return INVALID_VALUE;
    int handle_types = int(properties->handle_types);
    if (int status = check_handle_types(call, handle_types)) return status;
    std::shared_ptr<File> file =
        allocation_fails() ? nullptr : create_file(properties->bytes, nullptr);
    if (!file) return CUDA_OUT_OF_MEMORY;
    std::shared_ptr<Multicast> object = open_multicast(file->descriptor);
    object->team.size = properties->devices;
    object->team.handle_types = handle_types;
    *handle =
        handle_of(new Allocation{file, properties->bytes, nullptr, handle_types, nullptr, object});
    return CUDA_OK;
}

int cuMulticastAddDevice(cuda_allocation_t handle, int ordinal) {
    Call call;
    Multicast &object = *object_of(call, handle).multicast;
    if (option("crash")) raise(SIGKILL);
    Device *device = device_at(ordinal);
    if (!device) return INVALID_DEVICE;
    if (allocation_fails() || option("no-add")) return CUDA_OUT_OF_MEMORY;
    unsigned index = object.member(*device) ? object.team.size : object.team.claimed++;
    if (index >= object.team.size) return INVALID_VALUE;
    object.team.members[index].device = id_of(*device);
    object.team.added++;
    return CUDA_OK;
}

int cuMulticastBindMem(cuda_allocation_t handle, size_t offset, cuda_allocation_t memory_handle,
                       size_t memory_offset, size_t bytes, unsigned long long flags) {
    Call call;
    const Allocation whole = object_of(call, handle), memory = allocation_of(call, memory_handle);
    Multicast &object = *whole.multicast;
    call.require(!flags && !memory.multicast, "the flags are not zero, or the memory is none");
    await_team(object.team);
    Member *member = object.member(*memory.owner);
    if (!member || bytes == 0 || (offset | memory_offset | bytes) % granule_bytes() ||
        offset + bytes > whole.bytes || memory_offset + bytes > memory.bytes ||
        (object.team.handle_types && !memory.handle_types))
        return INVALID_VALUE;
    call.require(!member->is_bound, "only one binding for each device is simulated");
    if (option("illegal-bind")) return ILLEGAL_STATE;
    if (refused_binds < option("not-ready")) return refused_binds++, CUDA_SYSTEM_NOT_READY;
    bool takes_slot = object.bound.empty();
    if (allocation_fails() || (takes_slot && used_slots + option("taken") >= SLOTS))
        return CUDA_OUT_OF_MEMORY;
    used_slots += takes_slot;
    object.bound.push_back(memory);
    member->process = getpid();
    member->file = memory.file->descriptor;
    member->offset = offset;
    member->memory_offset = memory_offset;
    member->bytes = bytes;
    member->is_bound = true;
    return CUDA_OK;
}

long sim_multicast_objects() {
    Call call;
    return used_slots;
}

long sim_multimem_accesses() { return accesses; }
