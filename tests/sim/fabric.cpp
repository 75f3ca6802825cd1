// NVLink between hosts: fabric handles, and what NVML tells of the fabric.
#include "fabric.h"
#include <cstring>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace sim {
namespace {

struct Handle {
    char magic[8];
    int32_t process, file, rack, clique, channel;
    uint64_t inode; // tells whether the descriptor has come to stand for another file
};
static_assert(sizeof(Handle) <= sizeof(cuda_fabric_handle));

constexpr char MAGIC[8] = "sim-nvl";

uint64_t inode_of(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status.st_ino : 0;
}

std::string path_of(const Handle &handle) {
    return "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
}

} // namespace

int Fabric::host() const {
    const char *id = rack_hosts ? getenv("COMM_HOST_ID") : nullptr;
    return id ? int(strtol(id + strcspn(id, "0123456789"), nullptr, 10)) : 0;
}

int fabric_allows_creation() {
    if (machine.fabric.no_attribute) return NOT_SUPPORTED;
    return machine.fabric.no_channel ? int(NOT_PERMITTED) : CUDA_OK;
}

int fabric_export(void *handle, int file) {
    const Fabric &own = machine.fabric;
    if (own.no_daemon) return NOT_SUPPORTED;
    Handle made{{}, getpid(), file, own.rack(), own.clique, own.channel, 0};
    memcpy(made.magic, MAGIC, sizeof MAGIC);
    made.inode = inode_of(path_of(made).c_str());
    memset(handle, 0, sizeof(cuda_fabric_handle));
    memcpy(handle, &made, sizeof made);
    return CUDA_OK;
}

int fabric_import(const Call &call, const void *handle, int *file) {
    const Fabric &own = machine.fabric;
    Handle theirs;
    memcpy(&theirs, handle, sizeof theirs);
    call.require(memcmp(theirs.magic, MAGIC, sizeof MAGIC) == 0, "the bytes are no fabric handle");
    if (int status = fabric_allows_creation()) return status;
    if (theirs.channel != own.channel) return NOT_PERMITTED;
    if (own.no_daemon || theirs.rack != own.rack() || theirs.clique != own.clique)
        return NOT_SUPPORTED;
    std::string path = path_of(theirs);
    if (inode_of(path.c_str()) != theirs.inode) return INVALID_VALUE;
    *file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    struct stat status;
    if (*file < 0) return errno == EMFILE ? int(CUDA_OUT_OF_MEMORY) : INVALID_VALUE;
    if (fstat(*file, &status) == 0 && status.st_ino == theirs.inode) return CUDA_OK;
    close(*file);
    return INVALID_VALUE;
}

} // namespace sim

using namespace sim;

namespace {

enum { NVML_NOT_FOUND = 6, NVML_VERSION_MISMATCH = 25, NVML_IN_PROGRESS = 2, NVML_COMPLETED = 3 };

struct FabricInfo { // nvmlGpuFabricInfo_v2_t
    unsigned version;
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
};

} // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() {
    start_once();
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **device) {
    *device = &machine.fabric;
    return strncasecmp(bus_id, "0000:E", 6) == 0 ? 0 : NVML_NOT_FOUND;
}

int nvmlDeviceGetGpuFabricInfoV(const Fabric *fabric, FabricInfo *info) {
    if (info->version != (sizeof *info | 2 << 24)) return NVML_VERSION_MISMATCH;
    *info = {info->version, {}, 0, unsigned(fabric->clique), NVML_COMPLETED, 0};
    if (fabric->is_pending)
        info->state = NVML_IN_PROGRESS;
    else
        info->cluster[15] = fabric->rack();
    return 0;
}
}
#pragma GCC visibility pop
