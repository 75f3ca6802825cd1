/* A stand-in for NVML. It knows two GPUs of the machine that sysfs.py describes. */
#include <string.h>

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

/* A letter for each link: to the GPU on bus 0x14, to a switch, to a hidden end, to a processor,
 * or down. */
static const struct gpu {
    const char *bus_id, *links;
    unsigned version, c2c_links;
} gpus[] = {{"0000:13:00.0", "gdgpg", 2, 0}, {"0000:93:00.0", "sshd", 7, 5}};

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const struct gpu **gpu) {
    for (*gpu = gpus; *gpu < gpus + sizeof gpus / sizeof *gpus; ++*gpu)
        if (strcmp((*gpu)->bus_id, bus_id) == 0) return 0;
    return NOT_FOUND;
}

int nvmlDeviceGetNvLinkState(const struct gpu *gpu, unsigned link, int *active) {
    if (link >= strlen(gpu->links)) return INVALID_ARGUMENT;
    *active = gpu->links[link] != 'd';
    return 0;
}

int nvmlDeviceGetNvLinkVersion(const struct gpu *gpu, unsigned link, unsigned *version) {
    *version = gpu->version;
    return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(const struct gpu *gpu, unsigned link, int *type) {
    if (gpu->links[link] == 'h') return NOT_SUPPORTED;
    *type = gpu->links[link] == 's' ? 2 : gpu->links[link] == 'p';
    return 0;
}

/* nvmlPciInfo_t has 17 words, of which the sixth is the bus. */
int nvmlDeviceGetNvLinkRemotePciInfo_v2(const struct gpu *gpu, unsigned link, unsigned *info) {
    if (gpu->links[link] == 'h') return NOT_SUPPORTED;
    memset(info, 0, 17 * sizeof *info);
    info[5] = 0x14;
    return 0;
}

/* nvmlFieldValue_t has 10 words: the field's id is the first, its status the eighth, and its value
 * the ninth. Field 170 counts the C2C links. */
int nvmlDeviceGetFieldValues(const struct gpu *gpu, int count, unsigned (*fields)[10]) {
    for (int i = 0; i < count; i++) {
        fields[i][7] = fields[i][0] == 170 && gpu->c2c_links ? 0 : NOT_SUPPORTED;
        fields[i][8] = fields[i][7] ? 99 : gpu->c2c_links;
    }
    return 0;
}

/* nvmlGpuFabricInfo_v2_t has 9 words: its version, four of the cluster's UUID, a status, the
 * clique, the state and the health. The GPU on a switch is in a rack. */
int nvmlDeviceGetGpuFabricInfoV(const struct gpu *gpu, unsigned *info) {
    if (info[0] != (9 * sizeof *info | 2 << 24)) return INVALID_ARGUMENT;
    if (gpu->links[0] != 's') return NOT_SUPPORTED;
    memcpy(info + 1, (unsigned[8]){0, 0, 0, 0x77777777, 0, 5, 3, 0}, 8 * sizeof *info);
    return 0;
}
