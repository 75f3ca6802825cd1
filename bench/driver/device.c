#include "device.h"
#include "base/error.h"
#include "base/system.h"
#include "device/kernels.h"
#include "fatal.h"
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { POISON = 0xA5 };

#ifdef BENCH_FATBIN
__asm__(".pushsection .rodata\n.balign 64\nbench_fatbin:\n.incbin \"" BENCH_FATBIN
        "\"\n.popsection");
extern const char bench_fatbin[] __attribute__((visibility("hidden")));
#else
static const char bench_fatbin[64] = ""; /* no real driver loads this */
#endif

void device_require(comm_result_t result) {
    if (result != COMM_SUCCESS) fatal(STATUS_FAILED, "%s", error_message());
}

int device_gpu_count(void) {
    int count = 0;
    if (kernels_are_built()) device_require(cuda_load(&count));
    return count;
}

static bool load_kernels(struct device *device) {
    static const char *const names[KERNEL_COUNT] = {"bench_fill", "bench_count_wrong",
                                                    "bench_empty", "bench_busy", "bench_zero_copy"};
    if (cuda.module_load(&device->module, bench_fatbin) != CUDA_OK) return false;
    for (int i = 0; i < KERNEL_COUNT; i++)
        if (cuda.module_function(&device->kernels[i], device->module, names[i]) != CUDA_OK)
            return false;
    device->wrong_total = device_allocate(device, sizeof(uint32_t));
    return true;
}

void device_open(struct device *device, int ordinal) {
    *device = (struct device){.ordinal = ordinal, .name = "host memory"};
    if (device_is_gpu(device)) {
        DRIVER(primary_retain, &device->context, ordinal);
        device_select(device);
        DRIVER(device_name, device->name, sizeof device->name, ordinal);
        DRIVER(device_uuid, device->uuid, ordinal);
        DRIVER(device_attribute, &device->multiprocessors, CUDA_MULTIPROCESSORS, ordinal);
        DRIVER(stream_create, &device->stream, CUDA_STREAM_NON_BLOCKING);
        device->has_kernels = load_kernels(device);
    }
    for (int i = 0; i < TILE_COUNT; i++)
        device->tiles[i] = device->has_kernels ? device_allocate(device, TILE_BYTES)
                                               : allocate_or_die(TILE_BYTES, 1);
}

void device_select(const struct device *device) {
    if (device_is_gpu(device)) DRIVER(context_set, device->context);
}

void device_close(struct device *device) {
    for (int i = 0; i < TILE_COUNT; i++)
        if (device->has_kernels)
            device_free(device, device->tiles[i]);
        else
            free(device->tiles[i]);
    if (!device_is_gpu(device)) return;
    if (device->has_kernels) device_free(device, device->wrong_total);
    if (device->module) DRIVER(module_unload, device->module);
    DRIVER(stream_destroy, device->stream);
}

void *device_allocate_host(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, sysconf(_SC_PAGESIZE), bytes))
        fatal(STATUS_FAILED, "no host memory for a buffer of %zu bytes. Lower -e.", bytes);
    return memory;
}

void *device_allocate(const struct device *device, size_t bytes) {
    if (!device_is_gpu(device)) return device_allocate_host(bytes);
    void *memory;
    if (CUDA_CALL(allocate, &memory, bytes) != COMM_SUCCESS)
        fatal(STATUS_FAILED, "no buffer of %zu bytes: %s. Lower -e.", bytes, error_message());
    return memory;
}

void device_free(const struct device *device, void *memory) {
    if (device_is_gpu(device))
        DRIVER(free, memory);
    else
        free(memory);
}

size_t device_free_bytes(const struct device *device) {
    size_t free_bytes = 0, total_bytes;
    if (device_is_gpu(device)) DRIVER(memory_info, &free_bytes, &total_bytes);
    return free_bytes;
}

void device_stop_spinning(struct device *device) {
    prctl(PR_SET_TIMERSLACK, 10 * 1000L);
    device->waits_asleep = true;
}

void device_wait(const struct device *device) {
    if (!device_is_gpu(device)) return;
    while (device->waits_asleep && cuda.stream_query(device->stream) == CUDA_NOT_READY)
        system_sleep_us(10);
    DRIVER(stream_synchronize, device->stream);
}

void device_copy(const struct device *device, void *to, const void *from, size_t bytes) {
    if (device_is_gpu(device))
        DRIVER(copy_async, to, from, bytes, device->stream);
    else
        memcpy(to, from, bytes);
    device_wait(device);
}

void device_set_tile(struct device *device, enum tile tile, const void *contents) {
    if (device->has_kernels)
        device_copy(device, device->tiles[tile], contents, TILE_BYTES);
    else
        memcpy(device->tiles[tile], contents, TILE_BYTES);
}

void device_poison(const struct device *device, void *memory, size_t bytes) {
    if (!device_is_gpu(device))
        memset(memory, POISON, bytes);
    else if (bytes > 0)
        DRIVER(fill_async, memory, POISON, bytes, device->stream);
}

void device_launch(const struct device *device, enum kernel kernel, size_t blocks,
                   void *arguments) {
    DRIVER(launch, device->kernels[kernel], blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, device->stream,
           &arguments, NULL);
}

void device_keep_busy(const struct device *device, int ms) {
    uint64_t nanoseconds = (uint64_t)ms * 1000000;
    if (device_is_gpu(device) && !device->has_kernels)
        fatal(STATUS_FAILED, "--behind needs the benchmark's own kernels");
    if (device_is_gpu(device))
        device_launch(device, KERNEL_BUSY, 1, &nanoseconds);
    else
        for (int64_t end_ns = system_machine_ns() + (int64_t)nanoseconds;
             system_machine_ns() < end_ns;)
            system_relax();
}

static size_t blocks_for(const struct device *device, const struct span *span) {
    size_t blocks = span->count / BLOCK_THREADS + 1;
    size_t most = 2 * BLOCKS_PER_MULTIPROCESSOR * (size_t)device->multiprocessors;
    return MIN(blocks, most);
}

/* Takes from the front of `rest` the elements up to the tile's end, as a span of phase 0. */
static struct span take_piece(struct span *rest) {
    uint64_t phase = rest->phase % TILE_ELEMENTS;
    struct span piece = *rest;
    piece.tile = (const char *)rest->tile + phase * rest->element_bytes;
    piece.phase = rest->phase = 0;
    if (piece.count > TILE_ELEMENTS - phase) piece.count = TILE_ELEMENTS - phase;
    rest->data = (char *)rest->data + piece.count * rest->element_bytes;
    rest->count -= piece.count;
    return piece;
}

void device_fill(const struct device *device, struct span span) {
    if (device->has_kernels) {
        device_launch(device, KERNEL_FILL, blocks_for(device, &span), &span);
        return;
    }
    while (span.count > 0) {
        struct span piece = take_piece(&span);
        if (device_is_gpu(device))
            DRIVER(copy_async, piece.data, piece.tile, piece.count * piece.element_bytes,
                   device->stream);
        else
            memcpy(piece.data, piece.tile, piece.count * piece.element_bytes);
    }
}

static uint64_t count_wrong_on_host(const struct device *device, struct span span) {
    void *staged = device_is_gpu(device) ? allocate_or_die(TILE_BYTES, 1) : NULL;
    uint64_t wrong = 0;
    while (span.count > 0) {
        struct span piece = take_piece(&span);
        size_t bytes = piece.count * piece.element_bytes;
        if (staged) {
            device_copy(device, staged, piece.data, bytes);
            piece.data = staged;
        }
        if (memcmp(piece.data, piece.tile, bytes) == 0) continue;
        for (uint64_t i = 0; i < piece.count; i++) wrong += span_is_wrong(&piece, i);
    }
    free(staged);
    return wrong;
}

uint64_t device_count_wrong(const struct device *device, struct span span) {
    if (!device->has_kernels) return count_wrong_on_host(device, span);
    void *total = device->wrong_total;
    uint32_t wrong = UINT32_MAX;
    DRIVER(fill_async, total, 0, sizeof wrong, device->stream);
    device_launch(device, KERNEL_COUNT_WRONG, blocks_for(device, &span),
                  &(struct count_arguments){span, total});
    device_copy(device, &wrong, total, sizeof wrong);
    return wrong;
}
