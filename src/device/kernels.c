#include "device/kernels.h"
#include "base/error.h"
#include "base/types.h"
#include <stdio.h>
#include <string.h>

/* The major version of the toolkit that compiled them. */
#ifndef KERNEL_TOOLKIT
#define KERNEL_TOOLKIT 13
#endif

static bool is_any_type(comm_type_t type) { return (int)type < TYPE_COUNT; }
static bool is_uint8(comm_type_t type) { return type == COMM_UINT8; }

enum {
    BANDWIDTH = 1,
    LATENCY = 2,
    BOTH_PROTOCOLS = BANDWIDTH | LATENCY,
    NO_GENERIC_KERNELS = 4, /* See all_types.cuh. */
};

/* A file defines ncclKernel_libcomm_FILE_PROTOCOL_TYPE for both protocols and every type, unless it
 * is listed here. */
static const struct contents {
    const char *name;
    unsigned flags;
    bool (*has_type)(comm_type_t type);
} partial_files[] = {
    {"chain", BANDWIDTH, is_any_type},
    {"combine", BOTH_PROTOCOLS, is_uint8},
    {"dispatch", BANDWIDTH, is_uint8},
    {"merged_direct", LATENCY, is_any_type},
    {"moe", BANDWIDTH, is_uint8},
    {"nan_check", BANDWIDTH, is_uint8},
    {"norm", BOTH_PROTOCOLS, type_has_norm},
    {"norm_sliced", LATENCY, type_has_norm},
    {"norm_two_shot", LATENCY, type_has_norm},
    {"one_sided", BOTH_PROTOCOLS, is_uint8},
    {"pack", BANDWIDTH, is_uint8},
    {"permute", BANDWIDTH, is_uint8},
    {"probe", BANDWIDTH, is_uint8},
    {"send_recv", BOTH_PROTOCOLS, is_uint8},
    {"small_direct", LATENCY | NO_GENERIC_KERNELS, is_any_type},
    {"small_stages", LATENCY, is_any_type},
    {"tiny_direct", LATENCY | NO_GENERIC_KERNELS, is_any_type},
    {"tiny_two_shot", LATENCY | NO_GENERIC_KERNELS, is_any_type},
    {"trace_marker", BANDWIDTH, is_uint8},
    {"uneven_chain", BANDWIDTH, is_any_type},
    {"uneven_wire", BANDWIDTH, type_takes_wire},
    {"unpermute", BANDWIDTH, is_uint8},
    {"wire", BANDWIDTH, type_takes_wire},
};

static const struct contents *contents_of(const char *file) {
    static const struct contents usual = {"", BOTH_PROTOCOLS, is_any_type};
    for (size_t i = 0; i < sizeof partial_files / sizeof *partial_files; i++)
        if (strcmp(partial_files[i].name, file) == 0) return &partial_files[i];
    return &usual;
}

static const char *kernel_type_name(const struct contents *contents, int type) {
    if (contents->flags & NO_GENERIC_KERNELS || type_has_own_kernels(type)) return type_name(type);
    return type_bytes(type) == 1 ? "generic_byte" : "generic_wide";
}

/* Overlapped launches need Hopper's instructions, and this driver to be captured in graphs. */
enum { OVERLAP_PTX_VERSION = 90, OVERLAP_DRIVER_VERSION = 12030 };

bool kernels_are_built(void) { return kernel_images->bytes[0] != 0; }

const struct kernel_file *kernels_find(const struct kernels *kernels, const char *name) {
    for (int index = 0; index < kernel_image_count; index++)
        if (strcmp(kernel_images[index].name, name) == 0) return &kernels->files[index];
    return NULL;
}

/* Machine code runs under any driver of its toolkit's major version, or of a later one. */
static comm_result_t check_driver(int version) {
    if (version / 1000 >= KERNEL_TOOLKIT) return COMM_SUCCESS;
    return error_set(
        COMM_ERROR_CUDA,
        "this libcomm was built with CUDA %d and needs a driver for it%s, but the NVIDIA "
        "driver is for CUDA %d.%d. Update the driver, or build libcomm with a CUDA %d "
        "toolkit.",
        KERNEL_TOOLKIT, KERNEL_TOOLKIT == 13 ? " (580 or later)" : "", version / 1000,
        version % 1000 / 10, version / 1000);
}

static comm_result_t load_module(cuda_module_t *module, const char *image) {
    int status = cuda.module_load(module, image), device = 0;
    if (cuda_check(status, "module_load") == COMM_SUCCESS) return COMM_SUCCESS;
    if (status != CUDA_NO_BINARY && status != CUDA_NO_COMPILER && status != CUDA_NEWER_PTX &&
        status != CUDA_COMPILER_DISABLED)
        return error_set(COMM_ERROR_CUDA, "cannot load libcomm's kernels: %s", error_message());
    int major = 0, minor = 0;
    cuda.context_device(&device);
    cuda.device_attribute(&major, CUDA_CAPABILITY_MAJOR, device);
    cuda.device_attribute(&minor, CUDA_CAPABILITY_MINOR, device);
    return error_set(COMM_ERROR_CUDA,
                     "this libcomm has no kernels for GPU %d: %s. Build it again with ARCHS=%d%d.",
                     device, error_message(), major, minor);
}

static comm_result_t load_file(struct kernels *kernels, int index) {
    const struct kernel_image *image = &kernel_images[index];
    const struct contents *contents = contents_of(image->name);
    struct kernel_file *file = &kernels->files[index];
    COMM_TRY(load_module(&file->module, image->bytes));
    for (int latency = 0; latency < 2; latency++)
        for (int type = 0; type < TYPE_COUNT; type++) {
            if (!(contents->flags & (latency ? LATENCY : BANDWIDTH)) || !contents->has_type(type))
                continue;
            char name[96];
            snprintf(name, sizeof name, "ncclKernel_libcomm_%s_%s_%s", image->name,
                     latency ? "latency" : "bandwidth", kernel_type_name(contents, type));
            cuda_function_t *function = &file->functions[latency][type];
            CUDA_TRY(module_function, function, file->module, name);
            int ptx_version; /* Asking for it also forces the kernel to load. */
            CUDA_TRY(function_attribute, &ptx_version, CUDA_FUNCTION_PTX_VERSION, *function);
            if (ptx_version < OVERLAP_PTX_VERSION) kernels->overlap = false;
        }
    return COMM_SUCCESS;
}

comm_result_t kernels_load(struct kernels *kernels) {
    int driver_version;
    CUDA_TRY(driver_version, &driver_version);
    COMM_TRY(check_driver(driver_version));
    *kernels = (struct kernels){.overlap = driver_version >= OVERLAP_DRIVER_VERSION};
    comm_result_t result = COMM_SUCCESS;
    for (int index = 0; index < kernel_image_count && result == COMM_SUCCESS; index++)
        if (strcmp(kernel_images[index].name, "nvls") != 0) result = load_file(kernels, index);
    for (int index = 0; index < kernel_image_count && result != COMM_SUCCESS; index++)
        if (kernels->files[index].module) cuda.module_unload(kernels->files[index].module);
    return result;
}

/* One kernel serves all types. */
comm_result_t kernels_load_nvls(struct kernels *kernels) {
    size_t index = kernels_find(kernels, "nvls") - kernels->files;
    struct kernel_file *file = &kernels->files[index];
    if (file->functions[false][0]) return COMM_SUCCESS;
    if (!file->module) COMM_TRY(load_module(&file->module, kernel_images[index].bytes));
    cuda_function_t function;
    CUDA_TRY(module_function, &function, file->module, "ncclKernel_libcomm_nvls_bandwidth_uint8");
    CUDA_TRY(function_attribute, &(int){0}, CUDA_FUNCTION_PTX_VERSION, function);
    for (int type = 0; type < TYPE_COUNT; type++) file->functions[false][type] = function;
    return COMM_SUCCESS;
}

comm_result_t kernels_launch(const struct kernels *kernels, cuda_function_t function, int blocks,
                             int threads, void *arguments, comm_stream_t stream) {
    struct cuda_launch_attribute overlap = {CUDA_LAUNCH_OVERLAP, {.enabled = 1}};
    struct cuda_launch launch = {.grid = {blocks, 1, 1},
                                 .block = {threads, 1, 1},
                                 .stream = stream,
                                 .attributes = &overlap,
                                 .attribute_count = kernels->overlap};
    return CUDA_CALL(launch_with, &launch, function, &arguments, NULL);
}
