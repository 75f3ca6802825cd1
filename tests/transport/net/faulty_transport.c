/* The plug-in named by TEST_SOUND_PLUGIN, spoiled in the way that TEST_FAULT names. */
#include <comm_transport.h>
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Under the name that libcomm looks for, but writable. */
COMM_API comm_transport_t spoiled __asm__("comm_transport_plugin");

static const comm_transport_t *sound;
static const comm_transport_ring_t *receiving_ring; /* the tests make only one */
static void *receiving_link;

static bool has_fault(const char *name) {
    const char *fault = getenv("TEST_FAULT");
    return fault && strcmp(fault, name) == 0;
}

static comm_result_t refuse(void **context, const comm_transport_options_t *options,
                            unsigned *traits) {
    (void)context, (void)traits;
    options->explain("adapter %d is on fire", 7);
    return COMM_ERROR_SYSTEM;
}

static comm_result_t create(void **link, void *context, const comm_transport_ring_t *ring,
                            void *address) {
    comm_result_t result = sound->create(link, context, ring, address);
    if (!ring->sending) {
        receiving_ring = ring;
        receiving_link = *link;
    }
    return result;
}

static comm_result_t progress(void *link, uint64_t offered, uint64_t *done) {
    uint64_t first = *done;
    comm_result_t result = sound->progress(link, offered, done);
    if (link != receiving_link || *done == first) return result;
    size_t index = first % receiving_ring->depth;
    if (has_fault("length")) receiving_ring->slots[index].bytes++;
    if (has_fault("overrun")) *done = offered + 1;
    if (has_fault("payload")) receiving_ring->payload[index * receiving_ring->slot_bytes] ^= 1;
    return result;
}

__attribute__((constructor)) static void spoil(void) {
    sound = dlsym(dlopen(getenv("TEST_SOUND_PLUGIN"), RTLD_NOW), "comm_transport_plugin");
    spoiled = *sound;
    spoiled.create = create;
    spoiled.progress = has_fault("incomplete") ? NULL : progress;
    if (has_fault("version")) spoiled.version++;
    if (has_fault("old")) spoiled.version = 1;
    if (has_fault("name")) spoiled.name = "other";
    if (has_fault("open")) spoiled.open = refuse;
}
