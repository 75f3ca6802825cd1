// Settings, devices and contexts.
#include "machine.h"
#include "multicast.h"
#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstring>
#include <pthread.h>
#include <random>
#include <sstream>
#include <unistd.h>

namespace sim {

Machine &machine = *new Machine;

namespace {

thread_local Device *current_device;

std::string text_setting(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value ? value : fallback;
}

long number_setting(const char *name, long fallback, long most) {
    const char *text = getenv(name);
    if (!text) return fallback;
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0 || value > most)
        fail("%s=%s is not a number from 0 to %ld", name, text, most);
    return value;
}

std::vector<std::string> split(const std::string &list) {
    std::vector<std::string> items;
    std::istringstream stream(list);
    for (std::string item; getline(stream, item, ',');) items.push_back(item);
    return items;
}

Link read_link(const std::string &mode, size_t from, size_t to) {
    auto working_if = [](bool condition) { return condition ? Link::working : Link::none; };
    if (from == to || mode == "full") return Link::working;
    if (mode == "partial") return working_if(from / 2 == to / 2);
    if (mode == "one-way") return working_if(from < to);
    if (mode == "none") return Link::none;
    if (mode == "broken") return Link::broken;
    if (mode == "unreadable") return Link::unreadable;
    std::vector<std::string> rows = split(mode);
    if (from >= rows.size() || to >= rows[from].size() || !strchr("ynbu", rows[from][to]))
        fail("SIM_PEER_ACCESS=%s is neither a mode nor a whole matrix", mode.c_str());
    if (rows[from][to] == 'u') return Link::unreadable;
    return rows[from][to] == 'b' ? Link::broken : working_if(rows[from][to] == 'y');
}

// Sets the flags that the setting names.
void read_words(const char *setting, std::initializer_list<std::pair<const char *, bool *>> flags) {
    for (const std::string &word : split(text_setting(setting, ""))) {
        bool known = false;
        for (auto [name, flag] : flags)
            if (word == name || word == "all") known = *flag = true;
        if (!known) fail("%s has no option %s", setting, word.c_str());
    }
}

void read_share() {
    std::string text = text_setting("SIM_SHARE", "");
    machine.share = machine.multiprocessors;
    if (text.empty()) return;
    size_t colon = text.find(':');
    const std::string &kind = machine.share_kind = text.substr(0, colon);
    machine.share = int(strtol(text.c_str() + colon + 1, nullptr, 10));
    if ((kind != "green" && kind != "mps" && kind != "left") || machine.share < 1 ||
        machine.share > machine.multiprocessors)
        fail("SIM_SHARE=%s is not a kind and a number of multiprocessors", text.c_str());
}

void read_fabric() {
    Fabric &fabric = machine.fabric;
    fabric.rack_hosts = int(number_setting("SIM_RACK_HOSTS", 0, UINT8_MAX));
    fabric.clique = int(number_setting("SIM_CLIQUE", 0, INT32_MAX));
    fabric.channel = int(number_setting("SIM_IMEX_CHANNEL", 0, INT32_MAX));
    fabric.no_channel = fabric.rack_hosts == 0;
    read_words("SIM_FABRIC_FAULTS", {{"no-channel", &fabric.no_channel},
                                     {"no-daemon", &fabric.no_daemon},
                                     {"no-attribute", &fabric.no_attribute},
                                     {"pending", &fabric.is_pending},
                                     {"broken", &fabric.is_broken}});
    fabric.no_attribute |= machine.no_virtual_memory || machine.driver_version < 12030;
}

// As in CUDA, the list ends at its first entry that names no device.
void add_visible_devices(int count) {
    for (const std::string &item :
         split(text_setting("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"))) {
        char *end;
        long number = strtol(item.c_str(), &end, 10);
        if (item.empty() || *end || number < 0 || number >= count) return;
        Device device;
        device.ordinal = int(machine.devices.size());
        device.number = int(number);
        device.free_room = long(machine.share) * MULTIPROCESSOR_SHARES;
        machine.devices.push_back(device);
    }
}

void start() {
    int count = int(number_setting("SIM_DEVICES", 4, MAX_DEVICES));
    machine.multiprocessors = int(number_setting("SIM_MULTIPROCESSORS", 4, 256));
    machine.allocations_until_failure = number_setting("SIM_FAIL_ALLOCATION", 0, INT32_MAX);
    std::string mode = text_setting("SIM_PEER_ACCESS", "full");
    for (int from = 0; from < count; from++)
        for (int to = 0; to < count; to++) machine.links[from][to] = read_link(mode, from, to);
    for (int number = 0; number < count; number++) machine.hidden[number].number = number;
    machine.driver_version = int(number_setting("SIM_DRIVER", 13000, INT32_MAX));
    read_share();
    read_words("SIM_STRESS", {{"tear", &machine.tear},
                              {"late", &machine.late},
                              {"jitter", &machine.jitter},
                              {"poison", &machine.poison}});
    read_words("SIM_TRAITS", {{"two-addresses", &machine.two_addresses},
                              {"no-virtual-memory", &machine.no_virtual_memory},
                              {"hidden-imports", &machine.hidden_imports},
                              {"synchronous-mapping", &machine.synchronous_mapping},
                              {"other-architecture", &machine.other_architecture}});
    read_fabric();
    add_visible_devices(count);
    machine.process_token = uint64_t(std::random_device()()) << 32 | uint32_t(getpid());
    pthread_atfork(nullptr, nullptr, [] { machine.forked = true; });
    machine.started = true;
}

template <typename Action>
int with_device(int ordinal, Action action, const char *caller = __builtin_FUNCTION()) {
    Call call(caller);
    Device *device = device_at(ordinal);
    if (device) action(*device);
    return device ? int(CUDA_OK) : INVALID_DEVICE;
}

} // namespace

void fail(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "sim: %s\n", text);
    abort();
}

uint64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

void back_off(unsigned attempts) {
    enum { YIELDS = 8, LONGEST_SLEEP_US = 1000 };
    if (attempts < YIELDS)
        sched_yield();
    else
        usleep(std::min<unsigned>(4 * attempts, LONGEST_SLEEP_US));
}

void start_once() {
    std::lock_guard lock(machine.mutex);
    if (!machine.started) start();
}

Link link_between(const Device &from, const Device &to) {
    if (&to == &machine.fabric.remote)
        return machine.fabric.is_broken ? Link::broken : Link::working;
    return machine.links[from.number][to.number];
}

Device *device_at(int ordinal) {
    return size_t(ordinal) < machine.devices.size() ? &machine.devices[ordinal] : nullptr;
}

bool allocation_fails() {
    return machine.allocations_until_failure > 0 && --machine.allocations_until_failure == 0;
}

Call::Call(const char *caller) : name(caller) {
    require(machine.started, "cuInit has not been called");
    require(!machine.forked, "CUDA was initialised before this process was forked");
    lock = std::unique_lock(machine.mutex);
}

void Call::require(bool condition, const char *complaint) const {
    if (!condition) fail("%s: %s", name, complaint);
}

Device *Call::device_if_any() const { return current_device; }

Device &Call::device() const {
    require(current_device, "no context is current");
    require(current_device->retains > 0, "the current context was released");
    return *current_device;
}

void Call::wait_until(const std::function<bool()> &condition) {
    machine.changed.wait(lock, condition);
}

void Call::wait_for_device(Device &device) {
    auto idle = [&] { return device.unfinished_tasks == 0; };
    device.draining++;
    if (!machine.changed.wait_for(lock, std::chrono::seconds(10), idle))
        dprintf(STDERR_FILENO, "sim: %s still waits for all work on device %d\n", name,
                device.ordinal);
    wait_until(idle);
    device.draining--;
    machine.changed.notify_all();
}

void InContext::require_current(const Call &call, const char *kind) const {
    if (&call.device() != &device)
        fail("%s: the %s belongs to device %d, but device %d is current", call.name, kind,
             device.ordinal, call.device().ordinal);
    if (lifetime != device.lifetime) fail("%s: the %s ended with its context", call.name, kind);
}

} // namespace sim

using namespace sim;

long sim_fail_allocation(long nth) {
    Call call;
    std::swap(machine.allocations_until_failure, nth);
    return nth;
}

long sim_live_resources() {
    Call call;
    return machine.live_resources;
}

long sim_running_blocks() {
    Call call;
    return machine.running_blocks;
}

void sim_cut_nvlinks_to_other_hosts() {
    Call call;
    machine.fabric.is_broken = true;
}

int cuInit(unsigned) {
    if (machine.forked) return NOT_INITIALIZED;
    start_once();
    return machine.devices.empty() ? CUDA_NO_DEVICE : CUDA_OK;
}

int cuDriverGetVersion(int *version) {
    *version = machine.driver_version;
    return CUDA_OK;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == CUDA_OUT_OF_MEMORY ? "out of memory" : "refused by the simulator";
    return CUDA_OK;
}

int cuDeviceGetCount(int *count) {
    Call call;
    *count = int(machine.devices.size());
    return CUDA_OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    return with_device(ordinal, [&](Device &) {
        switch (attribute) {
        case CUDA_MULTIPROCESSORS: *value = machine.multiprocessors; break;
        case CUDA_CAPABILITY_MAJOR: *value = 9; break;
        case CUDA_HOST_POINTERS: *value = !machine.two_addresses; break;
        case CUDA_VIRTUAL_MEMORY:
        case CUDA_SHAREABLE_MEMORY: *value = !machine.no_virtual_memory; break;
        case CUDA_FABRIC_MEMORY: *value = !machine.fabric.no_attribute; break;
        case CUDA_MULTICAST: *value = reports_multicast(); break;
        case CUDA_CAPABILITY_MINOR:
        case CUDA_PAGEABLE_ACCESS:
        case CUDA_RDMA_MEMORY:
        case CUDA_RDMA_ORDERING:
        case CUDA_DMA_BUF: *value = 0; break;
        default: fail("device attribute %d is not simulated", attribute);
        }
    });
}

int cuDeviceGetName(char *name, int bytes, int ordinal) {
    return with_device(ordinal, [&](Device &) { snprintf(name, bytes, "Simulated GPU"); });
}

int cuDeviceGetUuid_v2(void *uuid, int ordinal) {
    return with_device(ordinal, [&](Device &device) {
        memset(uuid, 0x50 + device.number, 16);
        *(unsigned char *)uuid += machine.fabric.host();
    });
}

int cuDeviceGetPCIBusId(char *id, int bytes, int ordinal) {
    return with_device(ordinal, [&](Device &device) {
        snprintf(id, bytes, "0000:%02X:00.0", 0xE0 + device.number);
    });
}

int cuDeviceCanAccessPeer(int *can, int ordinal, int peer_ordinal) {
    Call call;
    Device *device = device_at(ordinal), *peer = device_at(peer_ordinal);
    if (!device || !peer) return INVALID_DEVICE;
    *can = device != peer && link_between(*device, *peer) != Link::none;
    return CUDA_OK;
}

int cuDevicePrimaryCtxRetain(cuda_context_t *context, int ordinal) {
    return with_device(ordinal, [&](Device &device) {
        device.retains++;
        *context = &device;
    });
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    return with_device(ordinal, [](Device &device) {
        if (device.retains == 0) fail("a primary context is released more often than retained");
        if (--device.retains == 0) device.lifetime++;
    });
}

int cuCtxGetCurrent(cuda_context_t *context) {
    Call call;
    *context = current_device;
    return CUDA_OK;
}

int cuCtxSetCurrent(cuda_context_t context) {
    Call call;
    current_device = context;
    return CUDA_OK;
}

int cuCtxGetDevice(int *ordinal) {
    Call call;
    if (!current_device) return INVALID_CONTEXT;
    *ordinal = current_device->ordinal;
    return CUDA_OK;
}

int cuCtxSynchronize() {
    Call call;
    Device &device = call.device();
    call.wait_until([&] { return device.unfinished_tasks == 0; });
    return CUDA_OK;
}

int cuCtxGetId(cuda_context_t context, unsigned long long *id) {
    Call call;
    call.require(context, "only a context that is named is simulated");
    if (context->retains == 0) return CONTEXT_IS_DESTROYED;
    *id = uint64_t(context->lifetime) * MAX_DEVICES + context->ordinal;
    return CUDA_OK;
}

int cuCtxGetExecAffinity(cuda_affinity *affinity, int type) {
    Call call;
    call.device();
    if (type != CUDA_AFFINITY_MULTIPROCESSORS || machine.share_kind != "mps")
        return UNSUPPORTED_AFFINITY;
    *affinity = {type, unsigned(machine.share)};
    return CUDA_OK;
}

int cuCtxGetDevResource(cuda_context_t context, cuda_resource *resource, int type) {
    Call call;
    call.require(context && type == CUDA_RESOURCE_MULTIPROCESSORS,
                 "only a context's multiprocessors are simulated");
    resource->type = type;
    resource->multiprocessors =
        machine.share_kind == "green" ? machine.share : machine.multiprocessors;
    return CUDA_OK;
}
