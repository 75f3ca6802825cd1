#include "workload.h"
#include "base/types.h"
#include "fatal.h"
#include "test_data.h"
#include <stdlib.h>
#include <sys/param.h>

/* The tile shifts by this many elements from one input set to the next, and, in collectives that
 * only copy, from one rank to the next. */
enum { INPUT_SET_SHIFT = 4099, RANK_SHIFT = 1237 };

/* A single element may be this many times further off than the RMS error of a wire type. */
static const float WIRE_MARGIN = 8;

const struct collective_traits collective_traits[COLLECTIVE_COUNT] = {
    [ALL_REDUCE] = {"allreduce", .reduces = true, .can_be_in_place = true},
    [ALL_GATHER] = {"allgather", .can_be_in_place = true, .receives_chunks = true},
    [REDUCE_SCATTER] = {"reducescatter", .reduces = true, .can_be_in_place = true,
                        .sends_chunks = true},
    [BROADCAST] = {"broadcast", .has_root = true, .can_be_in_place = true},
    [REDUCE] = {"reduce", .reduces = true, .has_root = true, .can_be_in_place = true},
    [ALL_TO_ALL] = {"alltoall", .sends_chunks = true, .receives_chunks = true},
    [SEND_RECV] = {.name = "sendrecv"},
    [PUT] = {.name = "put"},
};

static size_t send_chunks(const struct call *call) {
    return collective_traits[call->collective].sends_chunks ? call->nranks : 1;
}

static size_t recv_chunks(const struct call *call) {
    return collective_traits[call->collective].receives_chunks ? call->nranks : 1;
}

static size_t most_chunks(const struct call *call) {
    return MAX(send_chunks(call), recv_chunks(call));
}

static size_t chunk_bytes(const struct call *call) { return call->count * type_bytes(call->type); }

size_t workload_count(const struct call *call, size_t bytes) {
    return bytes / type_bytes(call->type) / most_chunks(call);
}

size_t workload_bytes(const struct call *call) { return chunk_bytes(call) * most_chunks(call); }

double workload_bus_factor(const struct call *call) {
    const struct collective_traits *traits = &collective_traits[call->collective];
    double others = (call->nranks - 1.0) / call->nranks;
    if (call->collective == ALL_REDUCE) return 2 * others;
    return traits->sends_chunks || traits->receives_chunks ? others : 1;
}

void workload_place(struct call *call, char *send, char *recv) {
    call->send = call->in_place ? recv : send;
    call->recv = recv;
    if (!call->in_place) return;
    if (call->collective == ALL_GATHER) call->send += call->rank * chunk_bytes(call);
    if (call->collective == REDUCE_SCATTER) call->recv += call->rank * chunk_bytes(call);
}

void workload_load(struct device *device, const struct call *call) {
    void *input = allocate_or_die(TILE_BYTES, 1), *result = allocate_or_die(TILE_BYTES, 1);
    if (collective_traits[call->collective].reduces) {
        test_data_for_reduction(call, input, result);
    } else {
        test_data_for_copy(input);
        test_data_for_copy(result);
    }
    device_set_tile(device, TILE_INPUT, input);
    device_set_tile(device, TILE_RESULT, result);
    free(input);
    free(result);
}

/* In a reduction each rank has a tile of its own. In other collectives all ranks have the same
 * tile, and start at different places in it. */
static uint64_t input_phase(const struct call *call, int rank, uint64_t input_set) {
    return input_set * INPUT_SET_SHIFT +
           (collective_traits[call->collective].reduces ? 0 : (uint64_t)rank * RANK_SHIFT);
}

void workload_prepare(const struct device *device, const struct call *call, uint64_t input_set) {
    device_poison(device, call->recv, recv_chunks(call) * chunk_bytes(call));
    device_fill(device, (struct span){.data = call->send,
                                      .tile = device->tiles[TILE_INPUT],
                                      .count = send_chunks(call) * call->count,
                                      .phase = input_phase(call, call->rank, input_set),
                                      .element_bytes = type_bytes(call->type)});
}

static int source_of_chunk(const struct call *call, int chunk) {
    if (call->collective == BROADCAST) return call->root;
    if (call->collective == PUT) return call_partner(call);
    return call->collective == SEND_RECV ? call_previous(call) : chunk;
}

uint64_t workload_count_wrong(const struct device *device, const struct call *call,
                              uint64_t input_set) {
    if (call->collective == REDUCE && call->rank != call->root) return 0;
    uint64_t wrong = 0, start = send_chunks(call) > 1 ? call->rank * call->count : 0;
    for (size_t chunk = 0; chunk < recv_chunks(call); chunk++) {
        struct span span = {.data = call->recv + chunk * chunk_bytes(call),
                            .tile = device->tiles[TILE_RESULT],
                            .count = call->count,
                            .phase =
                                input_phase(call, source_of_chunk(call, chunk), input_set) + start,
                            .element_bytes = type_bytes(call->type),
                            .tolerance = test_data_tolerance(call),
                            .margin = WIRE_MARGIN * call->wire_error,
                            .typical = call->wire_error > 0 ? test_data_typical_result(call) : 0,
                            .is_float16 = call->type == COMM_FLOAT16};
        wrong += device_count_wrong(device, span);
    }
    return wrong;
}
