#include "engine/gpu/small_stages.h"
#include "collectives/stages.h"
#include "engine/gpu/launch.h"
#include "engine/gpu/small_stages_arguments.h"
#include <sys/param.h>

_Static_assert((int)SMALL_STAGES_WIDTH == (int)SHORT_ONE_SHOT_WIDTH, "the costs know the kernel");

bool gpu_fits_small_stages(const struct work *work, const struct plan *plan) {
    return work->scaling == SCALE_NONE && algorithm_is_short_one_shot(work, plan);
}

/* The flat one-shot is that along the only rail, of hosts with one rank each. */
static struct route rail_route(const struct gpu_engine *engine, const struct work *work) {
    struct route route = engine->base.view.link_plan->routes[work->route];
    if (work->stages) return route;
    route.rail = 0;
    route.rail_count = 1;
    return route;
}

static int rank_at(const struct work *work, const struct route *route, int host, int rail) {
    return work->stages ? route->ranks[host * route->rail_count + rail] : host;
}

static void find_ports(struct gpu_small_stages *arguments, const struct route *route) {
    const struct work *work = &arguments->work;
    struct cursor at = {.work = work, .route = route};
    struct phase first = direct_one_shot(work, route, 0), second = direct_one_shot(work, route, 1);
    int rail = (int)arguments->rail, neighbour = wrap(rail + 1, route->rail_count);
    uint32_t own_host = port_bit(route->index), own = port_bit(rail),
             others = stages_host_ports(route, false) & ~own;
    if ((first.from | second.from) & own_host) {
        arguments->sources = stages_sources(&at, rail, false);
        arguments->scatter_to = stages_sources(&at, neighbour, false) & own ? others : 0;
    }
    if ((first.to | second.to) & own_host) {
        arguments->targets = stages_targets(&at, rail, false);
        arguments->gather_from = stages_targets(&at, neighbour, false) & own ? others : 0;
    }
    arguments->network_to = first.to & ~own_host;
    arguments->network_from = second.from & ~own_host;
}

static void find_ranks(struct gpu_small_stages *arguments, const struct route *route) {
    const struct work *work = &arguments->work;
    for (int host = 0; host < route->size; host++)
        arguments->peers[1][host] = rank_at(work, route, host, (int)arguments->rail);
    for (int rail = 0; rail < route->rail_count; rail++) {
        arguments->peers[0][rail] = rank_at(work, route, route->index, rail);
        for (int chunk = 0; chunk < (int)arguments->chunks; chunk++) {
            int host = wrap(route->index + chunk, route->size);
            uint64_t part = work->has_chunks ? rank_at(work, route, host, rail) : rail;
            arguments->parts[chunk] |= part << 8 * rail;
        }
    }
}

/* Each line gets a thread of its own, if the block has enough. */
comm_result_t gpu_launch_small_stages(struct gpu_engine *engine, const struct work *work,
                                      cuda_function_t kernel) {
    struct route route = rail_route(engine, work);
    uint32_t lines = MAX(howmany(work->piece_bytes, LINE_PAYLOAD_BYTES), WARP_THREADS);
    struct gpu_small_stages arguments = {.me = engine->rank,
                                         .work = *work,
                                         .host = route.index,
                                         .hosts = route.size,
                                         .rail = (uint8_t)route.rail,
                                         .rails = (uint8_t)route.rail_count,
                                         .chunks = work->has_chunks ? route.size : 1,
                                         .lines_shift = 32 - __builtin_clz(lines - 1)};
    find_ports(&arguments, &route);
    find_ranks(&arguments, &route);
    int threads = MIN((int)(arguments.chunks << arguments.lines_shift),
                      sharing_block_threads(&engine->sharing, work->channels));
    return gpu_launch(engine, QUEUE_COLLECTIVES, kernel, work->channels, threads + WARP_THREADS,
                      &arguments);
}
