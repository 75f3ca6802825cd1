#include "topology/nvlinks.h"
#include <dlfcn.h>
#include <string.h>

/* As in nvml.h, which the build does not need. Its functions return zero for success. */
enum {
    NVML_MAX_LINKS = 36,
    NVML_REMOTE_GPU = 0,
    NVML_REMOTE_SWITCH = 2,
    NVML_LINK_VERSION_1 = 1,
    NVML_LINK_VERSION_5 = 7,
    NVML_FABRIC_NOT_SUPPORTED = 0,
    NVML_FABRIC_COMPLETED = 3,
    NVML_FIELD_C2C_LINK_COUNT = 170,
};

struct nvml_pci_info {
    char short_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

struct nvml_field {
    unsigned id, scope;
    long long timestamp, latency_us;
    int type, status;
    union {
        unsigned number;
        uint64_t padding;
    } value;
};

struct nvml_fabric_info { /* nvmlGpuFabricInfo_v2_t */
    unsigned version;
    uint8_t cluster[16];
    int status;
    unsigned clique;
    uint8_t state;
    unsigned health;
};

/* All but the first two may be NULL. */
struct nvml {
    int (*init)(void);
    int (*device_at)(const char *bus_id, void **device);
    int (*link_active)(void *device, unsigned link, int *active);
    int (*link_version)(void *device, unsigned link, unsigned *version);
    int (*remote_type)(void *device, unsigned link, int *type);
    int (*remote_pci)(void *device, unsigned link, struct nvml_pci_info *info);
    int (*read_fields)(void *device, int count, struct nvml_field *fields);
    int (*read_fabric)(void *device, struct nvml_fabric_info *info);
};

/* The boards that SXM modules sit on join every two of them, by NVSwitches or, with four, directly.
 * A card that takes an NVLink bridge is not listed, as its model does not tell if it has one. */
static const struct {
    uint16_t device, gigabytes_s;
} models[] = {
    {0x1db8, 150}, /* V100 SXM3 */
    {0x20b0, 300}, /* A100 SXM4, 40 GB */
    {0x20b2, 300}, /* A100 SXM4, 80 GB */
    {0x20bd, 200}, /* A800 SXM4, 40 GB */
    {0x20f3, 200}, /* A800 SXM4, 80 GB */
    {0x2330, 450}, /* H100 SXM5 */
    {0x2324, 200}, /* H800 */
    {0x2329, 450}, /* H20 */
    {0x232c, 450}, /* H20, HBM3e */
    {0x2335, 450}, /* H200 SXM */
    {0x2901, 900}, /* B200 */
    {0x2941, 900}, /* GB200 */
    {0x3182, 900}, /* B300 SXM6 */
    {0x31c2, 900}, /* GB300 */
    {0x1eb8, 0},   /* T4 */
    {0x2236, 0},   /* A10 */
    {0x2237, 0},   /* A10G */
    {0x26b5, 0},   /* L40 */
    {0x26b9, 0},   /* L40S */
    {0x26ba, 0},   /* L20 */
    {0x27b8, 0},   /* L4 */
    {0x2bb5, 0},   /* RTX PRO 6000 Blackwell Server Edition */
};

/* GH200 with HBM3 and with HBM3e, GB200 and GB300. */
static const uint16_t c2c_models[] = {0x2342, 0x2348, 0x2941, 0x31c2};

void nvlinks_add(struct nvlinks *nvlinks, uint32_t address, uint32_t gigabytes_s) {
    for (int i = 0; i < FACTS_MAX_NVLINK_PEERS; i++) {
        if (nvlinks->peers[i].gigabytes_s && nvlinks->peers[i].address != address) continue;
        nvlinks->peers[i].address = address;
        nvlinks->peers[i].gigabytes_s += gigabytes_s;
        return;
    }
}

static bool find_symbol(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

/* NVML stays loaded and initialised, which makes every call after the first cheap. */
static bool load_nvml(struct nvml *nvml) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!library) return false;
    find_symbol(library, "nvmlDeviceGetFieldValues", &nvml->read_fields);
    find_symbol(library, "nvmlDeviceGetGpuFabricInfoV", &nvml->read_fabric);
    find_symbol(library, "nvmlDeviceGetNvLinkState", &nvml->link_active);
    find_symbol(library, "nvmlDeviceGetNvLinkVersion", &nvml->link_version);
    find_symbol(library, "nvmlDeviceGetNvLinkRemoteDeviceType", &nvml->remote_type);
    find_symbol(library, "nvmlDeviceGetNvLinkRemotePciInfo_v2", &nvml->remote_pci);
    return find_symbol(library, "nvmlInit_v2", &nvml->init) &&
           find_symbol(library, "nvmlDeviceGetHandleByPciBusId_v2", &nvml->device_at) &&
           nvml->init() == 0;
}

static uint32_t link_gigabytes_s(const struct nvml *nvml, void *device, unsigned link) {
    unsigned version;
    if (nvml->link_version(device, link, &version) != 0) return 25;
    return version == NVML_LINK_VERSION_1 ? 20 : version < NVML_LINK_VERSION_5 ? 25 : 50;
}

bool nvlinks_ask_nvml(struct nvlinks *nvlinks, const char *bus_id) {
    struct nvml nvml;
    void *device;
    if (!load_nvml(&nvml) || !nvml.link_active || !nvml.link_version || !nvml.remote_type ||
        !nvml.remote_pci || nvml.device_at(bus_id, &device) != 0)
        return false;
    *nvlinks = (struct nvlinks){0};
    for (unsigned link = 0; link < NVML_MAX_LINKS; link++) {
        int active, type;
        struct nvml_pci_info remote;
        if (nvml.link_active(device, link, &active) != 0 || !active) continue;
        uint32_t gigabytes_s = link_gigabytes_s(&nvml, device, link);
        /* A virtual machine may hide the far end of a link, which is then the host's switch. */
        bool typed = nvml.remote_type(device, link, &type) == 0;
        if (typed && type != NVML_REMOTE_GPU && type != NVML_REMOTE_SWITCH) continue;
        if ((typed && type == NVML_REMOTE_SWITCH) || nvml.remote_pci(device, link, &remote) != 0)
            nvlinks->switch_gigabytes_s += gigabytes_s;
        else
            nvlinks_add(nvlinks, pci_address(remote.domain, remote.bus, remote.device, 0),
                        gigabytes_s);
    }
    return true;
}

bool nvlinks_ask_nvml_for_c2c(const char *bus_id) {
    struct nvml nvml;
    void *device;
    struct nvml_field links = {.id = NVML_FIELD_C2C_LINK_COUNT};
    return load_nvml(&nvml) && nvml.read_fields && nvml.device_at(bus_id, &device) == 0 &&
           nvml.read_fields(device, 1, &links) == 0 && links.status == 0 && links.value.number > 0;
}

/* The NVSwitches of a single server have a fabric too, whose cluster UUID is zero. */
struct fabric_info nvlinks_ask_nvml_for_fabric(const char *bus_id) {
    struct nvml nvml;
    void *device;
    struct nvml_fabric_info info = {.version = sizeof info | 2 << 24};
    struct fabric_info fabric = {.state = FABRIC_NONE};
    if (!load_nvml(&nvml)) return (struct fabric_info){.state = FABRIC_UNKNOWN};
    if (!nvml.read_fabric || nvml.device_at(bus_id, &device) != 0 ||
        nvml.read_fabric(device, &info) != 0 || info.state == NVML_FABRIC_NOT_SUPPORTED)
        return fabric;
    if (info.state != NVML_FABRIC_COMPLETED || info.status != 0)
        return (struct fabric_info){.state = FABRIC_PENDING};
    if (memcmp(info.cluster, fabric.cluster, sizeof fabric.cluster) == 0) return fabric;
    fabric = (struct fabric_info){.clique = info.clique, .state = FABRIC_READY};
    memcpy(fabric.cluster, info.cluster, sizeof fabric.cluster);
    return fabric;
}

static struct machine_gpu *gpu_of(const struct machine *machine, hwloc_obj_t object) {
    if (object->type == HWLOC_OBJ_OS_DEVICE) object = object->parent;
    for (int i = 0; i < machine->gpu_count; i++)
        if (machine->gpus[i].function->object == object) return &machine->gpus[i];
    return NULL;
}

/* The matrix is in megabytes a second, between GPUs, switches and processors. */
static void read_matrix(const struct machine *machine, const struct hwloc_distances_s *matrix) {
    for (unsigned row = 0; row < matrix->nbobjs; row++) {
        struct machine_gpu *gpu = gpu_of(machine, matrix->objs[row]);
        for (unsigned column = 0; gpu && column < matrix->nbobjs; column++) {
            uint16_t gigabytes_s = matrix->values[row * matrix->nbobjs + column] / 1000;
            const struct machine_gpu *peer = gpu_of(machine, matrix->objs[column]);
            if (peer == gpu || gigabytes_s == 0) continue;
            if (peer)
                nvlinks_add(&gpu->nvlinks, peer->place.address, gigabytes_s);
            else if (matrix->objs[column]->type == HWLOC_OBJ_PCI_DEVICE)
                gpu->nvlinks.switch_gigabytes_s += gigabytes_s;
        }
    }
}

static bool read_export(const struct machine *machine) {
    struct hwloc_distances_s *matrix;
    unsigned count = 1;
    if (hwloc_distances_get_by_name(machine->topology, "NVLinkBandwidth", &count, &matrix, 0) !=
            0 ||
        count == 0)
        return false;
    read_matrix(machine, matrix);
    hwloc_distances_release(machine->topology, matrix);
    for (int i = 0; i < machine->gpu_count; i++) machine->gpus[i].nvlink_source = NVLINKS_RECORDED;
    return true;
}

static void assume_from_model(struct machine_gpu *gpu) {
    if (gpu->nvlink_source == NVLINKS_RECORDED) return;
    for (size_t model = 0; model < sizeof models / sizeof *models; model++) {
        if (gpu->function->device != models[model].device) continue;
        gpu->nvlinks.switch_gigabytes_s = models[model].gigabytes_s;
        gpu->nvlink_source = NVLINKS_OF_MODEL;
    }
}

void nvlinks_read(struct machine *machine) {
    for (struct machine_gpu *gpu = machine->gpus; gpu < machine->gpus + machine->gpu_count; gpu++)
        for (size_t model = 0; model < sizeof c2c_models / sizeof *c2c_models; model++)
            gpu->has_c2c |= gpu->function->device == c2c_models[model];
    if (!machine->is_partial && read_export(machine))
        machine->nvlinks_recorded = true;
    else if (machine->gpu_count > 1)
        for (int i = 0; i < machine->gpu_count; i++) assume_from_model(&machine->gpus[i]);
}
